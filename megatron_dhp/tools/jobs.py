"""One job, set up in several ways: as DHP runs it, and as Megatron does, with full logits and uniform recompute."""

import dataclasses
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from megatron_dhp.config.values import LARGEST_COUNT
from megatron_dhp.planner import CostModel, Group, ModelShape, Plan, Problem, SizeTable, estimate_cost, step_seconds
from megatron_dhp.planner.activations import Activations
from megatron_dhp.planner.timing import group_parts, idle_share, work_seconds

_TIMED = ("seconds_per_", "ring_", "a2a_", "halo_", "state_")  # the costs that Megatron's recompute raises
_MOST_COUNTS = 128
_ANY_DEVICE = "h100"  # its rates cancel in a ratio of estimates


class Setup(NamedTuple):
    """What a launch fixes for all its steps."""

    tensor_parallel: int = 1
    recomputed_layers: int = 0  # Megatron's own recompute: whole layers, in every micro-batch
    recomputes_encoder: bool = False
    full_logits: bool = False  # Megatron's own output layer
    even_stages: bool = False  # in place of the split that evens out their work

    @classmethod
    def of(cls, shape: ModelShape) -> "Setup":
        encoder = shape.vision is not None and shape.vision.recompute
        return cls(shape.tensor_parallel, shape.recomputed_layers, encoder, shape.full_logits)

    def applied_to(self, shape: ModelShape) -> ModelShape:
        return replace(
            shape,
            tensor_parallel=self.tensor_parallel,
            recompute=self.recomputed_layers > 0,
            spared_layers=shape.layers - self.recomputed_layers if self.recomputed_layers else 0,
            full_logits=self.full_logits,
            vision=shape.vision and replace(shape.vision, recompute=self.recomputes_encoder),
        )

    def without_recompute(self) -> "Setup":
        return self._replace(recomputed_layers=0, recomputes_encoder=False)


class Work(NamedTuple):
    """Compute, in seconds."""

    useful: float
    recompute: float
    unused_logits: float  # of rows on which no loss falls


@dataclass(frozen=True, eq=False)
class Job:
    """A setup, and the problem that it poses."""

    problem: Problem
    setup: Setup = dataclasses.field(default_factory=Setup)
    single_pass_cost: CostModel | None = None  # were nothing recomputed; left out, the problem's
    split_heads: int = 0  # that a group's size must divide, as some of Megatron's layers demand; 0: any size will do

    def allows(self, degree: int) -> bool:
        return self.split_heads % degree == 0

    def priced(self, sizes: SizeTable) -> SizeTable:
        """The sizes by which it is planned and timed."""
        return with_all_rows_supervised(sizes) if self.setup.full_logits else sizes

    def own_recompute(self) -> tuple[str, int]:
        """Megatron's recompute method and its number of layers, which counts in each chunk of the model."""
        count = self.setup.recomputed_layers
        return ("uniform", 1) if count == self.problem.layers else ("block", count // self.problem.chunks)

    def work_of(self, sizes: SizeTable, groups: Iterable[Group]) -> list[Work]:
        """What each rank of each group computes. The rest of its time is overhead."""
        rows = list(sizes)
        by_sample, works = self._by_sample(sizes), []
        for group in groups:
            own = self._by_sample(SizeTable.of(group.pack(rows))) if group.prefixes else by_sample[list(group.samples)]
            work = Work(*(own.sum(axis=0) / group.degree).tolist())
            planned = group_parts(self.problem, rows, group).again if group.recompute else 0.0
            works.append(work._replace(recompute=work.recompute + planned))
        return works

    def _by_sample(self, sizes: SizeTable) -> np.ndarray:
        cost = self.problem.cost
        useful, repeated = work_seconds(self.single_pass_cost or cost, sizes), work_seconds(cost, sizes)
        return np.stack([useful, repeated - useful, work_seconds(cost, self.priced(sizes)) - repeated], axis=1)

    def time_shares(self, sizes: SizeTable, plan: Plan) -> tuple[float, float, float]:
        """The shares of all ranks' time that are idle, overhead and extra work. The rest is useful compute."""
        problem, priced = self.problem, self.priced(sizes)
        whole = step_seconds(problem, priced, plan) * problem.ranks * problem.pipeline_stages
        if not whole:
            return 0.0, 0.0, 0.0
        groups, idle = plan.groups(), idle_share(problem, priced, plan)
        seconds = np.dot([group.degree for group in groups], self.work_of(sizes, groups))
        work = Work(*(seconds / whole).tolist())
        return idle, max(0.0, 1 - idle - sum(work)), work.recompute + work.unused_logits


def recompute_counts(layers: int, chunks: int) -> list[int]:
    """The layers that Megatron can recompute: as many of every chunk, or all. A very deep model gets fewer choices."""
    return [*range(0, layers, chunks * (1 + layers // chunks // _MOST_COUNTS)), layers]


def with_all_rows_supervised(sizes: SizeTable) -> SizeTable:
    table = SizeTable(sizes.array.copy(), sizes.units)
    table.supervised_tokens[:] = table.tokens
    return table


def as_megatron_runs(problem: Problem) -> Problem:
    """The problem without the choices that only DHP's runtime has."""
    return replace(problem, may_recompute=False, cost=replace(problem.cost, exchange_tokens_per_key=None))


def rescaled(cost: CostModel, shape: ModelShape, setup: Setup) -> CostModel:
    """Costs that hold for `shape`, perhaps measured ones, for another setup. Each time grows as its estimate does."""
    before, after = (estimate_cost(each, _ANY_DEVICE).to_json() for each in (shape, setup.applied_to(shape)))
    changed = {
        name: value * new / old
        for name, value in cost.to_json().items()
        if name.startswith(_TIMED) and value and (old := before[name]) and (new := after[name]) and new != old
    }
    return cost.with_amounts(changed)


def in_same_memory(problem: Problem, shape: ModelShape, setups: Iterable[Setup]) -> Iterator[Job]:
    """Megatron's jobs in the memory that `problem` takes for `shape`. A setup that holds nothing there is left out."""
    own = Activations(
        shape,
        problem.stage_layers,
        problem.virtual_stages,
        problem.micro_batch_multiple,
        sequence_parallel=problem.pack_multiple > 1,
    )
    own_charge = own.tokens_per_patch(problem.least_tokens_per_row(1))
    for setup in setups:
        peer = replace(own, shape=setup.applied_to(shape))
        tokens = problem.max_tokens_per_rank * (own.bytes_per_token / peer.bytes_per_token)
        held = int(tokens + (own.reserve_bytes - peer.reserve_bytes) / peer.bytes_per_token)
        if held < problem.pack_multiple:
            continue
        charge = own_charge and problem.cost.tokens_per_patch * (peer.tokens_per_patch() / own_charge)
        cost = replace(rescaled(problem.cost, shape, setup), tokens_per_patch=charge)
        posed = replace(problem, max_tokens_per_rank=min(held, LARGEST_COUNT), cost=cost)
        yield Job(as_megatron_runs(posed), setup, rescaled(problem.cost, shape, setup.without_recompute()))
