"""A planned step as one rank sees it, and the interface of whatever supplies steps."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from megatron_dhp.batch.packing import MicroBatch, filler
from megatron_dhp.planner import Group, Plan, Problem, solve, step_seconds


@dataclass(frozen=True)
class Step:
    planner: "StepPlanner"
    plan: Plan
    digest: str
    sizes: np.ndarray  # int64 [samples, 3]: tokens, vision tokens, patches
    predicted_seconds: float
    planned_at: float  # time.monotonic(), which all processes of a machine share
    micro_batches: tuple[MicroBatch, ...]  # those that this rank runs
    broken: dict[int, str] = field(default_factory=dict)  # samples whose media this rank could not decode, with why


@dataclass(frozen=True, kw_only=True)
class StepPlanner:
    """What one rank needs in order to turn a step's sizes into its own micro-batches."""

    problem: Problem
    solver: str
    rank: int  # in the pool
    tp_rank: int = 0
    tp_size: int = 1
    first_stage: bool = True  # only there are frames encoded

    def make_step(self, sizes: np.ndarray, names: Sequence[str], load: Callable[[Group], MicroBatch]) -> Step:
        plan = solve(self.problem, sizes, self.solver, names)
        digest, predicted = plan.digest(), step_seconds(self.problem, sizes, plan)
        planned_at = time.monotonic()
        idle = filler(self.rank, self.problem.pack_multiple)
        batches = tuple(idle if group is None else load(group) for group in self.turns(plan))
        return Step(self, plan, digest, sizes, predicted, planned_at, batches)

    def turns(self, plan: Plan) -> list[Group | None]:
        """This rank's group in each micro-batch that it runs, or None where it runs a filler."""
        problem = self.problem
        groups = [plan.group_of(self.rank, number) for number in range(len(plan.micro_batches))]
        groups += [None] * (-len(groups) % problem.micro_batch_multiple)
        if problem.lock_step or problem.pipeline_stages > 1:
            return groups
        # Overlapped collectives start in a rank's first and last micro-batch, which must be everybody's.
        ends = (0, len(groups) - 1) if problem.sync_ends else ()
        return [group for number, group in enumerate(groups) if group is not None or number in ends] or [None]


class StepSource(Protocol):
    """The steps of one data split. Every rank of the job has one, and all make the same calls in the same order."""

    def largest(self, problem: Problem, degree: int) -> tuple[np.ndarray, str] | None:
        """The size and name of the sample that loads a group of `degree` most, where that is known beforehand."""

    def open(self, planner: StepPlanner) -> None: ...

    def step(self, start: int, count: int) -> Step:
        """The step on the samples at these places of the split's stream. A replay asks for the last one again."""

    def close(self) -> None: ...
