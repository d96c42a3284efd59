"""Runs trials through the host's schedule. All ranks of the job make the same calls, and get the same figures."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import pipeline_parallel
from megatron.core.distributed import finalize_model_grads
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.utils import get_attr_wrapped_model, get_model_config

from megatron_dhp.batch.steps import StepPlanner
from megatron_dhp.engine.calibration.synthetic import synthetic_batch, typical_picture
from megatron_dhp.engine.calibration.traceless import clear_gradients, unreduced
from megatron_dhp.engine.calibration.trials import Trial
from megatron_dhp.engine.schedule import run_micro_batches
from megatron_dhp.engine.session import Session
from megatron_dhp.planner import Group, ModelShape, Plan, Problem, group_seconds, step_seconds
from megatron_dhp.planner.memory import round_up
from megatron_dhp.runtime.device import synchronize


class Rig:
    def __init__(
        self,
        session: Session,
        model: Sequence[Any],
        forward_step: Callable[..., Any] | None,
        problem: Problem,
        shape: ModelShape,
    ) -> None:
        self.session, self.model, self._vocab = session, list(model), shape.vocab
        self._forward_step = partial(_with_plain_loss, forward_step or _gpt_forward_step)
        self._groups = groups = get_attr_wrapped_model(model[0], "pg_collection")
        self._schedule = _host_schedule(get_model_config(model[0]), groups)
        self._place = StepPlanner(
            problem=problem,
            solver="default",
            rank=session.pool.rank,
            tp_rank=groups.tp.rank(),
            tp_size=shape.tensor_parallel,
            first_stage=groups.pp.rank() == 0,
        )
        self._picture = typical_picture(model, shape.vision) if shape.vision else None
        self.frame = next(filter(None, session.agreement.gather(self._picture and self._picture.frame)), None)
        # Enough to fill a pipeline: its memory then peaks, and its slowest stage sets the pace.
        stages = problem.pipeline_stages
        self._count = 1 if stages == 1 else round_up(2 * stages, 2 * problem.micro_batch_multiple)
        self._stretch = _pipeline_stretch(problem, self._count)

    def run(self, trial: Trial) -> float:
        """The seconds of one micro-batch through the whole model, until the last group has finished."""
        return float(self.run_groups(trial).max())

    def run_groups(self, trial: Trial) -> np.ndarray:
        """Those seconds for each of the trial's groups."""
        batches = [synthetic_batch(trial, self._place, self._picture, self._vocab)] * self._count
        call = {
            "forward_step_func": self._forward_step,
            "model": self.model,
            "seq_length": batches[0].layout.rows,
            "micro_batch_size": 1,
            "forward_only": False,
        }
        with unreduced(self.model):
            own = self._own_seconds(partial(run_micro_batches, self.session, self._schedule, batches, **call))
        seconds = [own * (self._place.rank in group.ranks) for group in trial.groups]
        return np.array(self._each_largest(seconds)) / self._stretch

    def reduce_gradients(self) -> float:
        """The seconds that a step waits for it."""
        if not hasattr(self.model[0], "finish_grad_sync"):
            return 0.0
        clear_gradients(self.model)
        tokens = torch.ones((), dtype=torch.int, device=self.session.device)
        seconds = self.time(partial(finalize_model_grads, self.model, tokens, pg_collection=self._groups))
        if self.model[0].ddp_config.overlap_grad_reduce and self.session.device.type != "cpu":
            seconds /= max(1, sum(len(chunk.bucket_groups) for chunk in self.model))  # backward hides all but one
        return self.largest(seconds)

    def time(self, work: Callable[[], Any]) -> float:
        """From a common start until the last rank has finished."""
        return self.largest(self._own_seconds(work))

    def largest(self, value: float) -> float:
        return self._each_largest([value])[0]

    def _own_seconds(self, work: Callable[[], Any]) -> float:
        synchronize(self.session.device)
        self.largest(0.0)  # a barrier on the host
        began = time.perf_counter()
        work()
        synchronize(self.session.device)
        return time.perf_counter() - began

    def _each_largest(self, values: Sequence[float]) -> list[float]:
        tensor = torch.tensor(values, dtype=torch.float64, device="cpu")
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self.session.agreement.group)
        return tensor.tolist()


def _host_schedule(config: Any, groups: Any) -> Callable[..., Any]:
    """On the model's own groups, since a host may keep none in `parallel_state`."""
    choose = pipeline_parallel.get_forward_backward_func
    while hasattr(choose, "dhp_hook"):  # ours would hand back a schedule that draws real data
        choose = choose.__wrapped__
    schedule = choose(pp_size=groups.pp.size(), vp_size=config.virtual_pipeline_model_parallel_size)
    between_stages = P2PCommunicator(pp_group=groups.pp, config=config) if groups.pp.size() > 1 else None
    return partial(schedule, pg_collection=groups, p2p_communicator=between_stages)


def _pipeline_stretch(problem: Problem, count: int) -> float:
    """The predicted time of `count` equal micro-batches, in units of one's time through the whole model."""
    alone = replace(problem, cost=replace(problem.cost, seconds_per_step=0.0))
    sizes, groups = [(1, 0, 0)] * count, [Group((0,), (number,)) for number in range(count)]
    plan = Plan(tuple((group,) for group in groups))
    return step_seconds(alone, sizes, plan) / group_seconds(alone, sizes, groups[0])


def _gpt_forward_step(batches: Iterator[dict[str, Any]], model: Any, *unused: Any) -> tuple[torch.Tensor, None]:
    batch = next(batches)
    passed = {name: batch[name] for name in ("labels", "packed_seq_params")}
    return model(batch["tokens"], batch["position_ids"], None, **passed), None


def _with_plain_loss(forward_step: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, Callable[..., Any]]:
    """A host's loss function may keep statistics, such as those by which it spots a spike."""
    return forward_step(*args, **kwargs)[0], _plain_loss


def _plain_loss(output: Any) -> tuple[torch.Tensor, torch.Tensor, dict[str, Any]]:
    losses = output[0] if isinstance(output, tuple | list) else output
    return losses.float().mean(), torch.ones((), dtype=torch.int, device=losses.device), {}
