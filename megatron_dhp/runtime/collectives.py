"""torch.distributed's collectives for a group that can only exchange messages."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_dhp.errors import DHPError
from megatron_dhp.runtime.transport import Transfer

# Below this size latency matters more than volume, so an all-reduce sends everything to everyone in one round.
_ONE_ROUND_BYTES = 1 << 16

_FOLDS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


class _Finished(dist.Work):
    """The handle that a collective returns. Ours are ordered on the caller's stream by then."""

    def wait(self, timeout: object = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True


def _reduce(parts: Tensor, options: Any) -> Tensor:
    """Fold the first dimension in member order, so that every member gets the same bits."""
    operation = getattr(options, "reduceOp", options)
    name = "SUM" if operation is None else getattr(operation, "op", operation).name
    if name not in _FOLDS:
        raise DHPError(f"a DHP group cannot reduce by {name}; use one of {', '.join(_FOLDS)}")
    total = parts[0].float() if parts.dtype in (torch.float16, torch.bfloat16) else parts[0]
    for part in parts[1:]:
        total = _FOLDS[name](total, part)
    return (total / len(parts) if name == "AVG" else total).to(parts.dtype)


def _split(tensor: Tensor, sizes: Sequence[int] | None, members: int) -> Sequence[Tensor]:
    if sizes and len(sizes) == members and sum(sizes) == len(tensor):
        return tensor.split(list(sizes))
    if not sizes and len(tensor) % members == 0:
        return tensor.tensor_split(members)
    raise DHPError(f"{len(tensor)} rows cannot be split {sizes or 'evenly'} among a group of {members}")


def _lacking(name: str, substitute: str) -> Any:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise DHPError(f"a DHP group has no {name}; use {substitute}")

    return refuse


class ExchangeGroup(dist.ProcessGroup):
    """A process group whose collectives are built on `exchange`. The method names are the ones that torch calls."""

    device: torch.device

    @property
    def _device_types(self) -> list[torch.device]:  # type: ignore[override]
        """Where torch puts the bytes of `all_gather_object` and its kin."""
        return [torch.device(self.device.type)]

    def exchange(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> Transfer:
        raise NotImplementedError

    @torch.no_grad()
    def _swap(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> dist.Work:
        """An exchange, finished, whose receiving tensors may be strided."""
        dense = {peer: tensor.contiguous() for peer, tensor in receives.items()}
        self.exchange(sends, dense).wait()
        for peer, tensor in receives.items():
            if dense[peer] is not tensor:
                tensor.copy_(dense[peer])
        return _Finished()

    def _gathered(self, parts: Sequence[Tensor]) -> Tensor:
        """Send part i to member i, and stack what the members send here."""
        own = parts[self.rank()]
        stacked = own.new_empty((self.size(), *own.shape))
        self.alltoall(stacked.unbind(), parts)
        return stacked

    def alltoall(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: object = None) -> dist.Work:  # type: ignore[override]
        if not len(outputs) == len(inputs) == self.size():
            raise DHPError(f"a group of {self.size()} needs as many tensors, got {len(inputs)} in, {len(outputs)} out")
        return self._swap(dict(enumerate(inputs)), dict(enumerate(outputs)))

    def alltoall_base(  # type: ignore[override]
        self,
        output: Tensor,
        input: Tensor,
        output_sizes: Sequence[int],
        input_sizes: Sequence[int],
        opts: object = None,
    ) -> dist.Work:
        outputs = _split(output.detach(), output_sizes, self.size())
        return self.alltoall(outputs, _split(input, input_sizes, self.size()))

    def allgather(  # type: ignore[override]
        self, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], opts: object = None
    ) -> dist.Work:  # type: ignore[override]
        for gathered, tensor in zip(outputs, inputs, strict=True):
            self.alltoall(gathered, [tensor.contiguous()] * self.size())
        return _Finished()

    @torch.no_grad()
    def _allgather_base(self, output: Tensor, input: Tensor, opts: object = None) -> dist.Work:
        self._check_whole(output, input)
        dense = output.contiguous()
        self.allgather([dense.view(self.size(), input.numel()).unbind()], [input])
        if dense is not output:
            output.copy_(dense)
        return _Finished()

    @torch.no_grad()
    def reduce_scatter(  # type: ignore[override]
        self, outputs: Sequence[Tensor], inputs: Sequence[Sequence[Tensor]], opts: object = None
    ) -> dist.Work:
        for output, parts in zip(outputs, inputs, strict=True):
            output.copy_(_reduce(self._gathered(parts), opts).view(output.shape))
        return _Finished()

    def _reduce_scatter_base(self, output: Tensor, input: Tensor, opts: object = None) -> dist.Work:
        self._check_whole(input, output)
        return self.reduce_scatter([output], [input.reshape(self.size(), output.numel()).unbind()], opts)

    @torch.no_grad()
    def allreduce(self, tensors: Sequence[Tensor] | Tensor, opts: object = None) -> dist.Work:  # type: ignore[override]
        for tensor in [tensors] if isinstance(tensors, Tensor) else tensors:
            flat = tensor.contiguous().view(-1)
            if flat.nbytes <= _ONE_ROUND_BYTES or self.size() <= 2:
                total = _reduce(self._gathered([flat] * self.size()), opts)
            else:
                share = _reduce(self._gathered(flat.tensor_split(self.size())), opts)
                total = torch.empty_like(flat)
                self.allgather([total.tensor_split(self.size())], [share])
            tensor.copy_(total.view(tensor.shape))
        return _Finished()

    def broadcast(self, tensors: Sequence[Tensor], opts: dist.BroadcastOptions) -> dist.Work:  # type: ignore[override]
        for tensor in tensors:
            if self.rank() == opts.rootRank:
                self._swap(dict.fromkeys(set(range(self.size())) - {opts.rootRank}, tensor.contiguous()), {})
            else:
                self._swap({}, {opts.rootRank: tensor})
        return _Finished()

    def barrier(self, opts: object = None) -> dist.Work:  # type: ignore[override]
        self._gathered([torch.zeros(1, device=self.device)] * self.size()).cpu()
        return _Finished()

    def _check_whole(self, whole: Tensor, part: Tensor) -> None:
        if whole.numel() != part.numel() * self.size():
            raise DHPError(f"shape {tuple(whole.shape)} is not {self.size()} parts of shape {tuple(part.shape)}")

    # torch would answer these with "no backend type associated with device type".
    reduce = _lacking("reduce", "all_reduce")
    gather = _lacking("gather", "all_gather")
    scatter = _lacking("scatter", "all_to_all_single")
    send = _lacking("send", "its exchange method")
    recv = _lacking("recv", "its exchange method")

    # The names that newer releases of torch call.
    all_gather_single = _allgather_base
    reduce_scatter_single = _reduce_scatter_base  # type: ignore[assignment]
    all_to_all_single = alltoall_base  # type: ignore[assignment]
