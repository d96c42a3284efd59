"""One step, from top to bottom: fetch its plan and micro-batches, agree on them, and run the host's schedule."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from megatron_dhp.batch.packing import MicroBatch
from megatron_dhp.batch.sequences import Sequences
from megatron_dhp.batch.shifting import shifted_mask_sums
from megatron_dhp.batch.steps import Step, StepPlanner, StepSource
from megatron_dhp.engine.communicators import Communicators
from megatron_dhp.engine.console import say
from megatron_dhp.engine.faults import MaskedSamples, RejectedLossError, RowLosses, describe_failed_step, screen_losses
from megatron_dhp.engine.model import ForwardStep, Reports, Schedule
from megatron_dhp.engine.step_log import StepLog, StepRecord
from megatron_dhp.errors import DHPError
from megatron_dhp.mcore.device_batch import DeviceBatch
from megatron_dhp.mcore.patching import Patches
from megatron_dhp.mcore.prefixes import guard_terms_around_decoder
from megatron_dhp.planner import ModelShape
from megatron_dhp.runtime.device import synchronize
from megatron_dhp.runtime.groups import RankPool
from megatron_dhp.runtime.kernels import BlockKernel

_MICROSECONDS = 1_000_000


@dataclass(frozen=True, kw_only=True)
class Engine:
    """Runs the steps of one model. `start_engine` builds it."""

    communicators: Communicators
    planner: StepPlanner
    shape: ModelShape
    kernel: BlockKernel
    sources: Mapping[str, StepSource]  # by split, and open
    log: StepLog
    masked: MaskedSamples = field(default_factory=MaskedSamples)
    patches: Patches  # what the model needs changed in Megatron
    prediction_depth: int = 0  # the model's layers of multi-token prediction

    def run_step(
        self, schedule: Schedule, split: str, start: int, count: int, **call: Any
    ) -> tuple[Reports, StepRecord]:
        """Runs `count` samples of a split's stream through `schedule`, whose keyword arguments `call` holds."""
        began = time.perf_counter()
        step, plan_wait, data_wait = self._fetch(self.sources[split], start, count)
        say(*self.masked.add(step))
        reports, record = self.run_planned(schedule, step, **call)
        return reports, replace(record, began=began, plan_wait_seconds=plan_wait, data_wait_seconds=data_wait)

    def run_planned(self, schedule: Schedule, step: Step, **call: Any) -> tuple[Reports, StepRecord]:
        """Likewise for a step on which the ranks have agreed."""
        batches = step.micro_batches
        if step.broken:
            batches = tuple(batch.without_loss_on(step.broken) for batch in batches)
        if self.prediction_depth:
            batches = self._with_mask_sums(batches)
        scheduled = time.perf_counter()
        pool = self.communicators.pool
        try:
            reports, losses = run_micro_batches(schedule, batches, step.sequences, pool, self.kernel, **call)
        except RejectedLossError as error:
            raise DHPError(f"the run stops, as {describe_failed_step(step, error.samples)}.") from error.__cause__
        synchronize(self.communicators.device)
        return reports, StepRecord(step, scheduled, 0.0, 0.0, time.perf_counter() - scheduled, losses)

    def describe_failure(self, record: StepRecord) -> str:
        """Says on which samples a step's loss was not finite. Every rank calls it."""
        found = self.communicators.gather({number for rows in record.losses for number in rows.samples()})
        return describe_failed_step(record.step, sorted(set().union(*found)))

    def _with_mask_sums(self, batches: Sequence[MicroBatch]) -> tuple[MicroBatch, ...]:
        """One small reduction. All pools hold the same rows, so each place in a pool counts once."""
        pool = self.communicators.pool
        parts = np.zeros((pool.size, 1 + self.prediction_depth))
        parts[pool.rank] = shifted_mask_sums(batches, self.prediction_depth)
        sums = np.reshape(self.communicators.largest(parts.ravel().tolist()), parts.shape).sum(axis=0)
        return tuple(replace(batch, step_mask_sums=tuple(sums.tolist())) for batch in batches)

    def _fetch(self, source: StepSource, start: int, count: int) -> tuple[Step, float, float]:
        """The step, with the broken samples that any rank found, and the longest waits for its plan and its data.

        It takes one small reduction, unless some rank has something to tell.
        """
        job, asked = self.communicators, time.monotonic()
        try:
            step = source.step(start, count)
        except Exception as error:
            job.largest([1, 0, 0, 0, 0])
            job.raise_first_failure(error)
            raise
        digest = int(step.digest[:15], 16)
        plan_wait = round(max(0.0, step.planned_at - asked) * _MICROSECONDS)
        data_wait = round((time.monotonic() - asked) * _MICROSECONDS) - plan_wait
        news, highest, minus_lowest, plan_wait, data_wait = job.largest(
            [len(step.broken), digest, -digest, plan_wait, data_wait]
        )
        if news:
            job.raise_first_failure(None)
            step = replace(step, broken={n: why for found in job.gather(step.broken) for n, why in found.items()})
        if highest != -minus_lowest:
            digests = job.gather(step.digest)
            other = next(rank for rank, each in enumerate(digests) if each != digests[0])
            raise DHPError(
                f"ranks 0 and {other} made different plans for this step (digests {digests[0]} and {digests[other]}). "
                "Give every node the same data files, flags and version of megatron-dhp."
            )
        return step, plan_wait / _MICROSECONDS, data_wait / _MICROSECONDS


def run_micro_batches(
    schedule: Schedule,
    batches: Sequence[MicroBatch],
    sequences: Sequences,
    pool: RankPool,
    kernel: BlockKernel,
    **call: Any,
) -> tuple[Reports, list[RowLosses]]:
    """Calls `schedule` with these micro-batches, and their count, in place of the host's."""
    chunks = len(call["model"]) if isinstance(call["model"], list) else 1
    on_device = partial(DeviceBatch, sequences=sequences, pool=pool, kernel=kernel)
    iterators = [map(on_device, batches) for _ in range(chunks)]
    losses: list[RowLosses] = []
    planned = {
        "forward_step_func": partial(_forward_step, call["forward_step_func"], losses),
        "data_iterator": iterators if chunks > 1 else iterators[0],
        "num_microbatches": len(batches),
    }
    return schedule(**call | planned), losses


def _forward_step(
    forward_step: ForwardStep, losses: list[RowLosses], batches: Iterator[DeviceBatch], *args: object, **kwargs: object
) -> tuple[Tensor, Callable[..., Any] | None]:
    # Drawn here, since a host's forward step leaves its iterator alone on some stages and TP ranks.
    batch = next(batches)
    with batch.running():
        output, loss_function = forward_step(iter([batch.by_key]), *args, **kwargs)
    return output, None if loss_function is None else partial(_loss, batch, loss_function, losses)


def _loss(
    batch: DeviceBatch, loss_function: Callable[..., Any], losses: list[RowLosses], output: object, **kwargs: object
) -> Any:
    mask, rows = batch.by_key.get("loss_mask"), None  # the script may have changed the mask
    if isinstance(output, Tensor) and isinstance(mask, Tensor) and output.shape == mask.shape == (1, batch.rows):
        output, not_finite = screen_losses(output, mask)
        losses.append(rows := RowLosses(batch.sample_of_row, not_finite))
    try:
        with batch.running():
            result = loss_function(output, **kwargs)
    except RuntimeError as error:  # where it reruns no step, as in evaluation and by Bridge's default, Megatron raises
        if rows is not None and (samples := rows.samples()):
            raise RejectedLossError(samples) from error
        raise
    if not kwargs.get("non_loss_data") and len(result) != 3:
        raise DHPError(
            f"the loss function returned {len(result)} values, so a token's weight would depend on the plan. Return "
            "three: the loss summed over this rank's tokens, their count, and {name: tensor([sum, count])}."
        )
    if batch.on_host.layout.follows and not kwargs.get("non_loss_data"):
        guard_terms_around_decoder(result[0])
    return result
