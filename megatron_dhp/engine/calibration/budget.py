"""The token budget, from the measured peaks of ever larger micro-batches.

A peak is the largest of several sums that are each linear in the rows, with no negative term. So k times the rows
take at most k times the memory, and a micro-batch is tried only once a smaller one has shown that it fits.
"""

import math
from dataclasses import dataclass, replace

from megatron_dhp.engine.calibration.runner import TrialRunner
from megatron_dhp.engine.calibration.trials import ONE_RANK, TEXT, Mix, Shape, TrialDesign
from megatron_dhp.engine.memory import Allocator, capacity_bytes, optimizer_bytes_to_come
from megatron_dhp.planner import CostModel, SizeTable
from megatron_dhp.planner.memory import measured_room, whole_budget

LARGEST_TRIAL = 1 << 16  # rows; a budget above it is extrapolated
_FIRST_ROWS, _GROWTH, _SETTLED, _MOST_RUNGS = 64, 4, 1.03, 16
_SAMPLE_TOKENS = 4096  # memory does not depend on a sample's length, and short ones are quick
_LARGEST_BUDGET = 1 << 24


@dataclass(frozen=True, kw_only=True)
class Budget:
    """What memory holds, as a profile records it."""

    memory: dict[str, int]  # without max_tokens_per_rank if nothing fits
    cost: CostModel  # with the measured charges


def measure_budget(runner: TrialRunner, design: TrialDesign, allocator: Allocator) -> Budget:
    """The most tokens that fit on every rank. The model must have run once, so that its workspaces exist."""
    ladder, cost = _Ladder(runner, design, allocator), design.problem.cost
    widest = design.shapes()[-2:]
    alone = ladder.climb(_FIRST_ROWS, TEXT, ONE_RANK)
    first_in_groups = max(_FIRST_ROWS, alone // _GROWTH)  # a group's buffers add far less
    rows = {ONE_RANK: alone} | {shape: ladder.climb(first_in_groups, TEXT, shape) for shape in widest}
    hungriest = min(rows, key=rows.__getitem__)
    budget, memory = rows[hungriest], {}
    # Every mix of a full pack of text and a full pack of frames fits too, on whichever stage each peaks.
    seen = ladder.climb_with_frames(0, TEXT, hungriest) if budget else 0
    charges = [ladder.patch_charge(budget, seen, 1.0)]
    if design.problem.most_recompute and seen:
        again = Mix(recomputed=1.0)
        rows = {shape: ladder.climb(budget, again, shape) for shape in widest or [ONE_RANK]}
        ring = min((shape for shape in rows if shape.a2a == 1), key=rows.__getitem__)
        share, with_a2a = (budget / max(budget, fitting) for fitting in (rows[ring], min(rows.values())))
        if design.problem.pipeline_stages > 1:  # a recomputed pack among others takes more than among its like
            share, with_a2a = max(share, cost.recomputed_share(1)), max(with_a2a, cost.recomputed_share(2))
        cost = replace(cost, recomputed_memory_share=share, recomputed_memory_share_with_a2a=with_a2a)
        charges.append(ladder.patch_charge(budget, ladder.climb_with_frames(seen // 2, again, ring), share))
        memory["recomputed_tokens_per_rank"] = int(budget / share)
    room = {"room_bytes": int(-runner.largest(-ladder.room()))}
    allocator.empty_cache()
    if max(charges) == math.inf or not whole_budget(budget):
        return Budget(memory=room, cost=design.problem.cost)
    memory = {"max_tokens_per_rank": whole_budget(budget), **memory, **room}
    return Budget(memory=memory, cost=replace(cost, tokens_per_patch=max(charges)))


class _Ladder:
    """Tries ever larger micro-batches."""

    def __init__(self, runner: TrialRunner, design: TrialDesign, allocator: Allocator) -> None:
        self._runner, self._design, self._allocator, self._device = runner, design, allocator, runner.job.device
        self._resting = allocator.memory_allocated(self._device)
        self._optimizer = optimizer_bytes_to_come(runner.model, runner.job.pool.size)

    def room(self) -> float:
        """The bytes that a micro-batch may take. Read afresh, since communicators take theirs on first use."""
        free = capacity_bytes(self._allocator, self._device) - self._resting - self._optimizer
        return measured_room(free, has_experts=self._runner.model.config.num_moe_experts is not None)

    def patch_charge(self, budget: int, seen: int, tokens_per_row: float) -> float:
        """What a patch takes of the budget beside its row, if `seen` rows of frames fit. Infinite if none do."""
        if not seen:
            return math.inf
        if (frame := self._design.frame) is None:
            return self._design.problem.cost.tokens_per_patch
        return max(0.0, budget / seen - tokens_per_row) * frame.tokens / frame.patches

    def climb_with_frames(self, rows: int, mix: Mix, shape: Shape) -> int:
        """The most rows of frames that fit. They set no limit to a model that takes none."""
        if (frame := self._design.frame) is None:
            return _LARGEST_BUDGET
        frame_on_each_rank = frame.tokens * self._runner.model.config.tensor_model_parallel_size
        return self.climb(max(rows, frame_on_each_rank), mix._replace(vision=1.0), shape)

    def climb(self, rows: int, mix: Mix, shape: Shape) -> int:
        """The most rows of this kind that fit on every rank."""
        rows = min(rows, LARGEST_TRIAL)
        for rung in range(_MOST_RUNGS):
            fitting = min(int(rows * self._headroom(rows, mix, shape)), _LARGEST_BUDGET)
            if fitting < rows and rung == 0:
                return 0
            if fitting < rows * _SETTLED or rows >= LARGEST_TRIAL:
                break
            rows = min(fitting, rows * _GROWTH, LARGEST_TRIAL)
        return max(0, fitting)

    def _headroom(self, rows: int, mix: Mix, shape: Shape) -> float:
        """How many times over the fullest rank has room for this micro-batch."""
        frame = self._design.frame
        longest = max(_SAMPLE_TOKENS, 8 * frame.tokens if frame else 0)
        trial = self._design.trial(rows, mix._replace(samples=-(-rows * shape.degree // longest)), shape)
        self._allocator.empty_cache()  # blocks of the last size would splinter
        self._allocator.reset_peak_memory_stats(self._device)
        self._runner.fill_pipeline(trial)
        taken = max(1, self._allocator.max_memory_allocated(self._device) - self._resting)
        # Whole frames may leave a pack short of its share of patches.
        total = SizeTable.checked(trial.sizes).total()
        reached = total.vision_tokens / total.tokens if mix.vision else 1.0
        return -self._runner.largest(-self.room() / taken) * reached
