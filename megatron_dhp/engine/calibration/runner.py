"""Runs trials through the host's schedule. All ranks of the job make the same calls, and get the same figures."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from megatron.core.distributed import finalize_model_grads
from torch import Tensor

from megatron_dhp.batch.packing import MicroBatch, Pixels, build_micro_batch, filler, share_of
from megatron_dhp.batch.sample import Frame, Sample
from megatron_dhp.batch.sequences import Sequences
from megatron_dhp.engine.calibration.restore import clear_gradients, unreduced
from megatron_dhp.engine.calibration.trials import Trial
from megatron_dhp.engine.communicators import Communicators
from megatron_dhp.engine.model import ForwardStep, HostModel
from megatron_dhp.engine.step import run_micro_batches
from megatron_dhp.mcore.device_batch import require_batch
from megatron_dhp.planner import Problem, SampleSize, SizeTable
from megatron_dhp.planner.load import round_up
from megatron_dhp.runtime.device import synchronize
from megatron_dhp.runtime.kernels import BlockKernel


class TrialRunner:
    """Times a model on synthetic micro-batches."""

    def __init__(self, job: Communicators, model: HostModel, kernel: BlockKernel, problem: Problem) -> None:
        self.job, self.model, self._kernel, self._problem = job, model, kernel, problem
        self._schedule, self._position = model.schedule(), model.position(job.pool.rank)
        self._example = model.example_frame()
        self.frame = next(filter(None, job.gather(self._example.frame if self._example else None)), None)

    def run(self, trial: Trial) -> float:
        """The seconds that `Trial.predicted_seconds` predicts, until the last group has finished."""
        return float(self.run_groups(trial).max())

    def run_groups(self, trial: Trial) -> np.ndarray:
        """Those seconds for each of the trial's groups."""
        return self._run(trial, self._problem.micro_batch_multiple)

    def fill_pipeline(self, trial: Trial) -> None:
        """Runs the trial so often that every stage holds as many micro-batches as it ever will."""
        stages = self._problem.pipeline_stages
        self._run(trial, 1 if stages == 1 else round_up(2 * stages, 2 * self._problem.micro_batch_multiple))

    def _run(self, trial: Trial, count: int) -> np.ndarray:
        batches = [self._micro_batch(trial)] * count
        call = {
            "forward_step_func": partial(_with_plain_loss, self.model.forward_step),
            "model": self.model.chunks,
            "seq_length": batches[0].layout.rows,
            "micro_batch_size": 1,
            "forward_only": False,
        }
        sequences = Sequences(SizeTable(np.array(trial.sizes, np.int64)))
        with unreduced(self.model.chunks):
            own = self._own_seconds(
                partial(run_micro_batches, self._schedule, batches, sequences, self.job.pool, self._kernel, **call)
            )
        seconds = [own if self.job.pool.rank in group.ranks else 0.0 for group in trial.groups]
        return np.array(self.job.largest(seconds))

    def reduce_gradients(self) -> float:
        """The seconds that a step waits for the reduction of its gradients."""
        chunks, ddp = self.model.chunks, self.model.ddp_config
        if ddp is None:
            return 0.0
        clear_gradients(chunks)
        tokens = torch.ones((), dtype=torch.int, device=self.job.device)
        seconds = self.time(partial(finalize_model_grads, chunks, tokens, pg_collection=self.model.groups))
        if ddp.overlap_grad_reduce and self.job.device.type != "cpu":
            seconds /= max(1, sum(len(chunk.bucket_groups) for chunk in chunks))  # backward hides all but one
        return self.largest(seconds)

    def time(self, work: Callable[[], object]) -> float:
        """The seconds from a common start until the last rank has finished."""
        return self.largest(self._own_seconds(work))

    def largest(self, value: float) -> float:
        return self.job.largest([float(value)])[0]

    def _own_seconds(self, work: Callable[[], object]) -> float:
        synchronize(self.job.device)
        self.largest(0.0)  # a barrier on the host
        began = time.perf_counter()
        work()
        synchronize(self.job.device)
        return time.perf_counter() - began

    def _micro_batch(self, trial: Trial) -> MicroBatch:
        """This rank's part of a trial, packed and routed as real samples are."""
        rank = self.job.pool.rank
        if (group := next((group for group in trial.groups if rank in group.ranks), None)) is None:
            return filler(self._position, self._problem, recompute=trial.groups[0].recompute)
        chance = np.random.default_rng(group.ranks[0])  # alike on the ranks that share the pack
        shares = [share_of(self._sample(size, chance), group, rank) for size in trial.sizes]
        return build_micro_batch(group, self._position, self._problem, shares, self._pixels)

    def _sample(self, size: SampleSize, chance: np.random.Generator) -> Sample:
        length, frames = size.tokens, []
        if self.frame is not None:
            starts = range(length - size.vision_tokens, length, self.frame.tokens)
            frames = [replace(self.frame, start=start) for start in starts]
        tokens = chance.integers(max(1, self.model.shape.vocab // 2), size=length)  # the end may be padding
        supervised = np.append(False, chance.permutation(length - 1) < size.supervised_tokens)
        return Sample("synthetic", tokens, supervised, np.arange(length)[None], tuple(frames))

    def _pixels(self, places: Sequence[tuple[int, int]], frames: Sequence[Frame]) -> tuple[Pixels, ...]:
        example = self._example
        return (Pixels(torch.stack([example.pixels] * len(frames)), example.frame.video),) if example else ()


def _with_plain_loss(
    forward_step: ForwardStep, *args: object, **kwargs: object
) -> tuple[Tensor, Callable[..., object]]:
    """A forward step without the host's loss function, which may keep statistics, such as those that spot a spike."""
    return forward_step(*args, **kwargs)[0], _plain_loss


def _plain_loss(output: Tensor | Sequence[Tensor]) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """Weighted by the mask, as the output layer expects: it would otherwise run twice, and learn to."""
    losses, mask = (output if isinstance(output, Tensor) else output[0]).float(), require_batch().loss_mask
    total = (losses * mask).sum() if losses.shape == mask.shape else losses.mean()
    return total, torch.ones((), dtype=torch.int, device=losses.device), {}
