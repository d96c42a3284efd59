"""From a step's sizes to its plan and one rank's micro-batches. Sources do this ahead of training."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import NamedTuple, Protocol

from megatron_dhp.batch.packing import (
    TEXT_COLUMNS,
    ColumnType,
    MicroBatch,
    PixelLoader,
    RankPosition,
    SampleShare,
    build_micro_batch,
    filler,
)
from megatron_dhp.batch.sequences import Sequences
from megatron_dhp.planner import Group, Plan, Problem, SampleSize, SizeTable, step_seconds
from megatron_dhp.planner.prefixes import Marks
from megatron_dhp.planner.units import solve_in_units


@dataclass(frozen=True, kw_only=True)
class Step:
    """A planned step, as one rank sees it."""

    problem: Problem
    solver: str
    sizes: SizeTable
    names: Sequence[str]  # of the samples, for messages
    sequences: Sequences
    plan: Plan
    digest: str  # equal on all ranks, or they disagree
    predicted_seconds: float
    planned_at: float  # time.monotonic(), which all processes of a machine share
    micro_batches: tuple[MicroBatch, ...] = ()  # those that this rank runs
    broken: dict[int, str] = field(default_factory=dict)  # samples whose media this rank could not decode, with why


@dataclass(frozen=True)
class StepPlanner:
    """Turns a step's sizes into a plan, and the plan into the micro-batches of the rank at `position`."""

    problem: Problem
    solver: str
    position: RankPosition
    keeps_sequences_whole: bool = False  # a loss that couples a sequence's documents needs them in one group
    shares_prefixes: bool = False  # sources then look for samples that begin alike

    def plan(
        self,
        sizes: SizeTable,
        names: Sequence[str],
        continues: Sequence[bool] = (),
        coupled: Sequence[bool] = (),
        marks: Mapping[int, Marks] | None = None,
    ) -> Step:
        """The step without its micro-batches. It is a function of the arguments, so all ranks arrive at the same.

        `coupled` says of each sample whether one loss joins it to the sample before, so that they share a group; if the
        pool cannot hold them it raises `TooLongError`. Samples that have `marks` may share a prefix.
        """
        # Users choose a budget for the length of a sequence, and cannot know how many documents it will have.
        only_documents = self.keeps_sequences_whole and not any(coupled)
        if self.keeps_sequences_whole:
            coupled = [any(reasons) for reasons in zip_longest(coupled, continues)]
        plan = solve_in_units(self.problem, sizes, self.solver, names, coupled, marks, forgives_padding=only_documents)
        return Step(
            problem=self.problem,
            solver=self.solver,
            sizes=sizes,
            names=names,
            sequences=Sequences(sizes, continues),
            plan=plan,
            digest=plan.digest(),
            predicted_seconds=step_seconds(self.problem, sizes, plan),
            planned_at=time.monotonic(),
        )

    def pack(
        self,
        step: Step,
        share: Callable[[int, Group], SampleShare],
        load_pixels: PixelLoader,
        types: Mapping[str, ColumnType] = TEXT_COLUMNS,
    ) -> Step:
        """`step` with its micro-batches. `share` gives this rank's part of a sample; fillers get columns of `types`."""
        position, problem = self.position, self.problem
        batches = tuple(
            filler(position, problem, types, self._recompute_in_step(step.plan, number))
            if group is None
            else build_micro_batch(group, position, problem, [share(n, group) for n in group.samples], load_pixels)
            for number, group in enumerate(self._own_groups(step.plan))
        )
        return replace(step, micro_batches=batches)

    def _recompute_in_step(self, plan: Plan, number: int) -> int:
        """A second pass through experts holds collectives, which an idle rank must join."""
        return plan.recompute_in(number) if self.problem.lock_step and number < len(plan.micro_batches) else 0

    def _own_groups(self, plan: Plan) -> list[Group | None]:
        """This rank's group in each micro-batch that it runs, or None where it runs a filler."""
        problem = self.problem
        groups = [plan.group_of(self.position.pool_rank, number) for number in range(len(plan.micro_batches))]
        groups += [None] * (-len(groups) % problem.micro_batch_multiple)
        if problem.lock_step or problem.pipeline_stages > 1:
            return groups
        # Overlapped collectives start in a rank's first and last micro-batch, which must be everybody's.
        ends = (0, len(groups) - 1) if problem.sync_ends else ()
        return [group for number, group in enumerate(groups) if group is not None or number in ends] or [None]


class NamedSize(NamedTuple):
    size: SampleSize
    name: str


class StepSource(Protocol):
    """The steps of one data split. Every rank of the job has one, and all make the same calls in the same order."""

    def largest(self, problem: Problem, degree: int) -> NamedSize | None:
        """The sample that loads a group of `degree` most, where that is known beforehand."""

    def open(self, planner: StepPlanner) -> None: ...

    def step(self, start: int, count: int) -> Step:
        """The step on the samples at these places of the split's stream. A replay asks for the last one again."""

    def close(self) -> None: ...
