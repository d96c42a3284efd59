"""The one builder of a job's `Problem`, for training and for `simulate` alike."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import NamedTuple

from megatron_dhp.planner.cost import CostModel, estimate_cost
from megatron_dhp.planner.memory import DeviceMemory, estimated_budget, lowered_budget, no_room
from megatron_dhp.planner.problem import Problem
from megatron_dhp.planner.profile import Profile
from megatron_dhp.planner.shapes import ModelShape

_UNLIMITED_TOKENS = 1 << 30
_SHARE_FOR_LONGEST = 0.75  # of the pool, where memory sets no limit


@dataclass(frozen=True, kw_only=True)
class Parallelism:
    """How a job is spread over its devices. Tensor parallelism is part of the model's shape."""

    pools: Sequence[Sequence[Hashable]]  # for each TP rank of each stage, the node of every rank of its pool
    pipeline_stages: int = 1
    stage_layers: Sequence[int] = ()  # the layers of each stage; by default as even as can be
    plans_recompute: bool = True  # never beside Megatron's own recompute of whole layers
    virtual_stages: int | None = None
    micro_batches_per_wave: int | None = None  # that pass one virtual stage before the next; by default one a stage
    sequence_parallel: bool = False
    overlaps_data_parallel: bool = False  # gradient reduction or parameter gathering runs beside the passes
    max_a2a: int | None = None
    fixed_a2a: int | None = None
    static_degree: int | None = None


class BudgetOrigin(Enum):
    """Where a token budget comes from, in the words of the log."""

    GIVEN = "as given"
    MEASURED = "from measured memory"
    ESTIMATED = "estimated from free memory"
    LONGEST_SAMPLE = "from the pool and the longest sample"
    UNLIMITED = "without a limit"


class TokenBudget(NamedTuple):
    """The tokens that a rank may hold in one micro-batch."""

    tokens: int
    origin: BudgetOrigin


NO_BUDGET = TokenBudget(_UNLIMITED_TOKENS, BudgetOrigin.UNLIMITED)


def build_problem(
    shape: ModelShape, parallelism: Parallelism, device: str, budget: TokenBudget, profile: Profile | None = None
) -> Problem:
    """The problem that every pool of the job solves. `device` is a key of DEVICES; a profile's costs replace its."""
    cost = estimate_cost(shape, device)
    stages, virtual_stages = parallelism.pipeline_stages, parallelism.virtual_stages or 1
    node_of = _shared_nodes(parallelism.pools)
    return Problem(
        ranks=len(node_of),
        node_of=node_of,
        max_tokens_per_rank=budget.tokens,
        kv_heads=shape.kv_heads_per_rank,
        cost=_measured_cost(profile, cost, budget) if profile else cost,
        pipeline_stages=stages,
        virtual_stages=virtual_stages,
        micro_batch_multiple=(parallelism.micro_batches_per_wave or stages) if virtual_stages > 1 else 1,
        lock_step=shape.moe_top_k > 0,
        sync_ends=parallelism.overlaps_data_parallel,
        pack_multiple=shape.tensor_parallel if parallelism.sequence_parallel else 1,
        max_a2a=parallelism.max_a2a,
        fixed_a2a=parallelism.fixed_a2a,
        static_degree=parallelism.static_degree,
    )


def choose_budget(
    shape: ModelShape,
    parallelism: Parallelism,
    *,
    given: int | None,
    memory: DeviceMemory | None,
    profile: Profile | None = None,
) -> TokenBudget:
    """The given budget, else the measured one, else an estimate. A CPU has no `memory`, and gets NO_BUDGET."""
    if given is not None:
        return TokenBudget(given, BudgetOrigin.GIVEN)
    if memory is None:
        return NO_BUDGET
    if profile is None or (measured := measured_budget(profile, memory)) is None:
        return TokenBudget(estimated_budget(shape, memory.free_bytes), BudgetOrigin.ESTIMATED)
    if not measured:
        raise no_room(profile.memory["room_bytes"] - profile.memory["capacity_bytes"] + memory.capacity_bytes)
    return TokenBudget(measured, BudgetOrigin.MEASURED)


def measured_budget(profile: Profile, memory: DeviceMemory) -> int | None:
    """The profile's budget, lowered if the device has less to give than it had then. None if it has none."""
    measured = profile.memory
    if "max_tokens_per_rank" not in measured:
        return None
    lost = measured["capacity_bytes"] - memory.capacity_bytes
    return lowered_budget(measured["max_tokens_per_rank"], measured["room_bytes"], lost)


def degree_of_longest(problem: Problem) -> int:
    """The ranks over which the longest sample spreads where memory sets no limit, as on a CPU."""
    allowed, wanted = problem.degrees(), math.ceil(_SHARE_FOR_LONGEST * problem.ranks)
    return problem.static_degree or next((degree for degree in allowed if degree >= wanted), allowed[-1])


def budget_for_longest(problem: Problem, sizes: Sequence[Sequence[int]]) -> TokenBudget:
    """What takes the place of NO_BUDGET: the least at which each of these samples fits `degree_of_longest` ranks."""
    degree = degree_of_longest(problem)
    return TokenBudget(max(problem.load([size], degree) for size in sizes), BudgetOrigin.LONGEST_SAMPLE)


def _shared_nodes(pools: Sequence[Sequence[Hashable]]) -> tuple[int, ...]:
    """Numbers the ranks' nodes. All pools follow one plan, so neighbours must share a node in every pool."""
    numbers: dict[tuple[Hashable, ...], int] = {}
    return tuple(numbers.setdefault(nodes, len(numbers)) for nodes in zip(*pools, strict=True))


def _measured_cost(profile: Profile, estimate: CostModel, budget: TokenBudget) -> CostModel:
    """The profile's costs, with this data's frame size."""
    # A budget that was not measured keeps its charge for patches, as samples were chosen by it.
    charged_by = profile.cost if budget.origin is BudgetOrigin.MEASURED else estimate
    return replace(
        profile.cost, patches_per_frame=estimate.patches_per_frame, tokens_per_patch=charged_by.tokens_per_patch
    )
