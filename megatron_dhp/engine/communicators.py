"""All that a process communicates through. It is made once, right after the host's own groups and before any loader."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from megatron_dhp.data.loaders.thread import ReadAheadThread
from megatron_dhp.errors import DHPError, describe_failure
from megatron_dhp.runtime.device import accelerator
from megatron_dhp.runtime.groups import RankPool

Value = TypeVar("Value")
Number = TypeVar("Number", int, float)


class Communicators:
    """The rank's pool, and a gloo group over the whole job on which ranks agree, so that no fault ends in a hang.

    Every rank of the job makes one, and then makes the same calls on it from its training thread.
    """

    def __init__(self, dp_cp_group: dist.ProcessGroup, *, cpu: bool, timeout: timedelta | None) -> None:
        kind = "cpu" if cpu else accelerator()
        self.device = torch.device(kind) if kind == "cpu" else torch.device(kind, getattr(torch, kind).current_device())
        self._job = cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=timeout))
        pools = self.gather(tuple(sorted(dist.get_process_group_ranks(dp_cp_group))))
        self.pool = RankPool.create(sorted(set(pools)), device=self.device, timeout=timeout)
        self._timeout = timeout
        self._read_ahead: ReadAheadThread | None = None

    def read_ahead(self) -> ReadAheadThread:
        """The thread that reads loaders. Indexed data needs none, so its group is made at the first call."""
        if self._read_ahead is None:
            self._read_ahead = ReadAheadThread(self.device, self._timeout)
        return self._read_ahead

    def close(self) -> None:
        if self._read_ahead is not None:
            self._read_ahead.close()

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, in the order of ranks."""
        values: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(values, value, group=self._job)
        return values

    def largest(self, values: Sequence[Number]) -> list[Number]:
        """Each place's maximum over all ranks, in one small reduction."""
        dtype = torch.float64 if any(isinstance(value, float) for value in values) else torch.int64
        tensor = torch.tensor(values, dtype=dtype, device="cpu")
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self._job)
        return tensor.tolist()

    def together(self, attempt: Callable[[], Value]) -> Value:
        """This rank's result; or, if any rank's attempt failed, the same error on all. It must not communicate."""
        try:
            result = attempt()
        except Exception as error:
            self.raise_first_failure(error)
            raise
        self.raise_first_failure(None)
        return result

    def raise_first_failure(self, own: Exception | None) -> None:
        """Raises on every rank what went wrong on the lowest one, if anything did."""
        failures = self.gather(None if own is None else describe_failure(own))
        for rank, message in enumerate(failures):
            if message is not None:
                raise DHPError(message if len(set(failures)) == 1 else f"rank {rank}: {message}") from own
