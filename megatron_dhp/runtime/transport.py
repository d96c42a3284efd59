"""Batched point-to-point transfers, the only traffic that groups make, under the rules of NCCL and HCCL."""

import importlib
import os
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_dhp.errors import DHPError
from megatron_dhp.runtime.device import backend_for, synchronize

# NCCL divides its channels by the number of peers that a rank might address at once, by default all of them.
# Across nodes a rank has two ring neighbours, or the peers of one all-to-all. Within a node it may address all.
_CONCURRENT_PEERS = 8

GROUP_DESCRIPTION = "MEGATRON_DHP"


class _Message(Protocol):
    def wait(self) -> object: ...


class Transfer:
    """Messages in flight. It keeps their buffers alive; on an accelerator `wait` holds the stream, not the host."""

    def __init__(self, works: Sequence[_Message] = (), buffers: Sequence[Tensor] = ()) -> None:
        self._works, self._buffers = works, buffers

    def wait(self) -> None:
        for work in self._works:
            work.wait()
        self._works, self._buffers = (), ()


class Transport(Protocol):
    """What carries a group's messages."""

    def start(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> Transfer: ...


class Communicator:
    """A real process group that carries nothing but our transfers."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device, *, all_pairs: bool = False) -> None:
        self.group, self.device, self._all_pairs = group, device, all_pairs
        self._rank = dist.get_rank()
        self._batched = _batching_wanted()

    @classmethod
    def create(
        cls, ranks: Sequence[int], device: torch.device, timeout: timedelta | None, *, all_pairs: bool = False
    ) -> "Communicator | None":
        """Every rank of the job calls this, in one order. Those outside `ranks` get None.

        With `all_pairs` it is made for ranks that address all the others at once.
        """
        backend = backend_for(device.type)
        options = _options(backend, few_peers=not all_pairs and len(ranks) > _CONCURRENT_PEERS)
        group = dist.new_group(list(ranks), timeout, backend, options, group_desc=GROUP_DESCRIPTION)
        return cls(group, device, all_pairs=all_pairs) if isinstance(group, dist.ProcessGroup) else None

    def warm(self) -> None:
        """Connect neighbours, or all pairs, now: a connection takes device memory that training may not leave."""
        token = torch.ones(1, device=self.device)
        # NCCL allows a batch among some members only after a collective of all of them.
        dist.all_reduce(token, group=self.group)
        ranks = dist.get_process_group_ranks(self.group)
        index = ranks.index(self._rank)
        for shift in range(1, len(ranks) if self._all_pairs else 2):
            following, preceding = ranks[(index + shift) % len(ranks)], ranks[index - shift]
            self.start({following: token}, {preceding: torch.empty_like(token)}).wait()
        synchronize(self.device)

    def start(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> Transfer:
        """One batch, keyed by global rank: one dense, non-empty message for each peer and direction, none to self."""
        operations = [dist.P2POp(dist.isend, tensor, peer, self.group) for peer, tensor in sends.items()]
        operations += [dist.P2POp(dist.irecv, tensor, peer, self.group) for peer, tensor in receives.items()]
        if not operations:
            return Transfer()
        works: Sequence[_Message]
        if self._batched:
            # torch_npu replaces this function, so it is looked up at each call.
            works = dist.batch_isend_irecv(operations)
        else:
            # Each call may block until its peer makes the matching one. Taking all messages in one global
            # order, by (sender, receiver), leaves no cycle of waits.
            operations.sort(key=lambda o: (self._rank, o.peer) if o.op is dist.isend else (o.peer, self._rank))
            works = [work for each in operations if (work := each.op(each.tensor, each.peer, self.group)) is not None]
        return Transfer(works, [*sends.values(), *receives.values()])


def _batching_wanted() -> bool:
    mode = os.environ.get("MEGATRON_DHP_P2P") or "batched"
    if mode not in ("batched", "pairwise"):
        raise DHPError(f"MEGATRON_DHP_P2P={mode!r} is unknown; use batched or pairwise")
    return mode == "batched"


def _options(backend: str, *, few_peers: bool = False) -> object:
    if backend == "hccl":
        return _hccl_options()
    if backend != "nccl":
        return None
    # A transfer must get its few multiprocessors while an attention kernel fills the device.
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    if few_peers and hasattr(options.config, "max_p2p_peers"):
        options.config.max_p2p_peers = _CONCURRENT_PEERS
    return options


def _hccl_options() -> object:
    """The buffer size that the user asks for. HCCL reserves twice that for each communicator: by default 400 MB."""
    megabytes = os.environ.get("MEGATRON_DHP_HCCL_BUFFER_MB")
    if not megabytes:
        return None
    if not megabytes.isdecimal() or int(megabytes) < 1:
        raise DHPError(f"MEGATRON_DHP_HCCL_BUFFER_MB={megabytes!r} is no size; use a whole number of MB, such as 100")
    options = importlib.import_module("torch_npu")._C._distributed_c10d.ProcessGroupHCCL.Options()
    options.hccl_config = {"hccl_buffer_size": int(megabytes)}
    return options
