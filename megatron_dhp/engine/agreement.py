"""The job's ranks compare notes before each step, on the host, so that a fault ends in a message and not a hang."""

import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from megatron_dhp.batch.steps import Step
from megatron_dhp.errors import DHPError

Result = TypeVar("Result")


@dataclass(frozen=True)
class AgreedStep:
    step: Step
    broken: dict[int, str]  # as found by any rank
    plan_wait_seconds: float  # the longest of any rank
    data_wait_seconds: float


class Agreement:
    """Every rank of the job makes the same calls, from its training thread."""

    def __init__(self, timeout: timedelta | None) -> None:
        self.group: Any = dist.new_group(backend="gloo", timeout=timeout)

    def gather(self, value: Any) -> list[Any]:
        values: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(values, value, group=self.group)
        return values

    def together(self, attempt: Callable[[], Result]) -> Result:
        """This rank's result; or, if any rank's attempt failed, the same error on all. It must not communicate."""
        result, failure = _try(attempt)
        _raise_first(self.gather(_describe(failure)), failure)
        return result

    def step(self, fetch: Callable[[], Step]) -> AgreedStep:
        """One small reduction, unless some rank has something to tell."""
        asked = time.monotonic()
        step, failure = _try(fetch)
        digest = plan_wait = data_wait = 0
        if step is not None:
            digest = int(step.digest[:15], 16)
            plan_wait = round(max(0.0, step.planned_at - asked) * 1e6)
            data_wait = round((time.monotonic() - asked) * 1e6) - plan_wait
        notes = torch.tensor([step is None or bool(step.broken), digest, -digest, plan_wait, data_wait])
        dist.all_reduce(notes, dist.ReduceOp.MAX, group=self.group)
        news, highest, minus_lowest, plan_wait, data_wait = notes.tolist()
        broken: dict[int, str] = {}
        if news:
            _raise_first(self.gather(_describe(failure)), failure)
            for found in self.gather(step.broken):
                broken |= found
        if highest != -minus_lowest:
            digests = self.gather(step.digest)
            other = next(rank for rank, digest in enumerate(digests) if digest != digests[0])
            raise DHPError(
                f"ranks 0 and {other} made different plans for this step (digests {digests[0]} and {digests[other]}). "
                "Give every node the same data files, flags and version of megatron-dhp."
            )
        return AgreedStep(step, broken, plan_wait / 1e6, data_wait / 1e6)


def _try(attempt: Callable[[], Any]) -> tuple[Any, Exception | None]:
    try:
        return attempt(), None
    except Exception as error:
        return None, error


def _describe(failure: Exception | None) -> str | None:
    if failure is None:
        return None
    return str(failure) if isinstance(failure, DHPError) else "".join(traceback.format_exception(failure))


def _raise_first(failures: list[str | None], own: Exception | None) -> None:
    for rank, message in enumerate(failures):
        if message is not None:
            raise DHPError(message if all(m == message for m in failures) else f"rank {rank}: {message}") from own
