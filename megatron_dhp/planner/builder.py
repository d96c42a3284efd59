"""The one builder of a job's `Problem`, for training and for `simulate` alike."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import NamedTuple

from megatron_dhp.planner.activations import Activations, even_split
from megatron_dhp.planner.cost import CostModel, estimate_cost, with_charges
from megatron_dhp.planner.memory import (
    DeviceMemory,
    estimated_room,
    lowered_budget,
    no_room,
    tokens_per_patch,
    whole_budget,
)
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

    def layers_of_stages(self, shape: ModelShape) -> tuple[int, ...]:
        return tuple(self.stage_layers) or even_split(shape.layers, self.pipeline_stages)

    @property
    def micro_batch_multiple(self) -> int:
        return (self.micro_batches_per_wave or self.pipeline_stages) if (self.virtual_stages or 1) > 1 else 1

    def activations(self, shape: ModelShape) -> Activations:
        return Activations(
            shape,
            self.layers_of_stages(shape),
            self.virtual_stages or 1,
            self.micro_batch_multiple,
            self.sequence_parallel,
        )

    def may_recompute(self, shape: ModelShape) -> bool:
        return self.plans_recompute and not shape.recompute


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
    cost = _with_charges(estimate_cost(shape, device), shape, parallelism, budget)
    node_of = _shared_nodes(parallelism.pools)
    return Problem(
        ranks=len(node_of),
        node_of=node_of,
        max_tokens_per_rank=budget.tokens,
        kv_heads=shape.kv_heads_per_rank,
        cost=_measured_cost(profile, cost, budget) if profile else cost,
        layers=shape.layers,
        stage_layers=parallelism.layers_of_stages(shape),
        may_recompute=parallelism.may_recompute(shape),
        pipeline_stages=parallelism.pipeline_stages,
        virtual_stages=parallelism.virtual_stages or 1,
        micro_batch_multiple=parallelism.micro_batch_multiple,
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
    if profile is None or (measured := measured_budget(shape, profile, memory)) is None:
        activations = parallelism.activations(shape)
        room = estimated_room(memory.free_bytes, has_experts=shape.moe_top_k > 0) - activations.reserve_bytes
        if not (estimated := whole_budget(room / activations.bytes_per_token)):
            raise no_room(memory.free_bytes)
        return TokenBudget(estimated, BudgetOrigin.ESTIMATED)
    if not measured:
        raise no_room(profile.memory["room_bytes"] - profile.memory["capacity_bytes"] + memory.capacity_bytes)
    return TokenBudget(measured, BudgetOrigin.MEASURED)


def measured_budget(shape: ModelShape, profile: Profile, memory: DeviceMemory) -> int | None:
    """The profile's budget, lowered if the device has less to give than it had then. None if it has none."""
    measured = profile.memory
    if "max_tokens_per_rank" not in measured:
        return None
    budget, lost = measured["max_tokens_per_rank"], float(measured["capacity_bytes"] - memory.capacity_bytes)
    if profile.shape.full_logits and not shape.full_logits:  # at a small budget, chunks take more than all logits did
        then, now = (Activations(replace(shape, full_logits=kept)) for kept in (True, False))
        lost += max(0, now.reserve_bytes - then.reserve_bytes - budget * (then.bytes_per_token - now.bytes_per_token))
    return lowered_budget(budget, measured["room_bytes"], lost)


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


def _with_charges(cost: CostModel, shape: ModelShape, parallelism: Parallelism, budget: TokenBudget) -> CostModel:
    """`cost` with the estimated charges for memory that go with this budget."""
    may_recompute = parallelism.may_recompute(shape)
    if budget.origin is BudgetOrigin.ESTIMATED:
        return with_charges(cost, parallelism.activations(shape), may_recompute=may_recompute)
    # Other budgets say how many rows fit, and not in how many bytes. The leaner a row, the more all else counts.
    lean = replace(shape, fused_layers=True)
    if budget.origin is not BudgetOrigin.GIVEN:
        return with_charges(cost, parallelism.activations(lean), may_recompute=may_recompute)
    # Samples are chosen by a given budget before the layers are split, and a resumed run must choose the same.
    cost = with_charges(cost, replace(parallelism, stage_layers=()).activations(lean), may_recompute=may_recompute)
    return cost if may_recompute else replace(cost, tokens_per_patch=tokens_per_patch(shape))


def _measured_cost(profile: Profile, estimate: CostModel, budget: TokenBudget) -> CostModel:
    """The profile's costs, with this data's frame size, and the estimate for what was not measured."""
    cost, fills_memory = profile.cost, budget.origin is BudgetOrigin.MEASURED
    cost = replace(
        cost,
        patches_per_frame=estimate.patches_per_frame,
        encoder_backward_share=estimate.encoder_backward_share,
        tokens_per_sample_in_group=estimate.tokens_per_sample_in_group,
        # A profile that knows nothing of the one exchange has no time for it, so none is planned.
        exchange_tokens_per_key=cost.exchange_tokens_per_key and estimate.exchange_tokens_per_key,
    )
    if not cost.recompute_seconds_per_token:
        expected = estimate.seconds_per_token + profile.shape.full_logits * estimate.seconds_per_supervised_token
        slowdown = cost.seconds_per_token / expected or 1.0
        cost = replace(cost, recompute_seconds_per_token=slowdown * estimate.recompute_seconds_per_token)
    if fills_memory and ("recomputed_tokens_per_rank" in profile.memory or estimate.recomputed_memory_share == 1):
        return cost
    return replace(
        cost,
        # Beside fewer activations, an encoder's passing ones may show, which the measured peaks had hidden.
        tokens_per_patch=max(estimate.tokens_per_patch, cost.tokens_per_patch if fills_memory else 0.0),
        recomputed_memory_share=estimate.recomputed_memory_share,
        recomputed_memory_share_with_a2a=estimate.recomputed_memory_share_with_a2a,
    )
