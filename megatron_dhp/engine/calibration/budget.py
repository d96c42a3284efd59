"""The token budget, from the measured peaks of ever larger micro-batches.

A peak is the largest of several sums that are each linear in the rows, with no negative term. So k times the rows
take at most k times the memory, and a micro-batch is tried only once a smaller one has shown that it fits.
"""

from dataclasses import dataclass

from megatron_dhp.engine.calibration.runner import TrialRunner
from megatron_dhp.engine.calibration.trials import TrialDesign
from megatron_dhp.engine.memory import Allocator, capacity_bytes, optimizer_bytes_to_come
from megatron_dhp.planner import SizeTable
from megatron_dhp.planner.memory import measured_room, whole_budget

LARGEST_TRIAL = 1 << 16  # rows; a budget above it is extrapolated
_FIRST_ROWS, _GROWTH, _SETTLED, _MOST_RUNGS = 64, 4, 1.03, 16
_SAMPLE_TOKENS = 4096  # memory does not depend on a sample's length, and short ones are quick
_LARGEST_BUDGET = 1 << 24


@dataclass(frozen=True, kw_only=True)
class Budget:
    max_tokens_per_rank: int  # 0 if nothing fits
    tokens_per_patch: float
    room_bytes: int  # what a full micro-batch may take, on the rank that has least


def measure_budget(runner: TrialRunner, design: TrialDesign, allocator: Allocator) -> Budget:
    """The most tokens that fit on every rank. The model must have run once, so that its workspaces exist."""
    ladder = _Ladder(runner, design, allocator)
    shapes = design.shapes()
    rows = {shape: ladder.climb(_FIRST_ROWS, 0.0, shape) for shape in [(1, 1), *shapes[-2:]]}
    hungriest = min(rows, key=rows.__getitem__)
    budget, charge = rows[hungriest], design.problem.cost.tokens_per_patch
    if budget and (frame := design.frame):
        # Every mix of a full pack of text and a full pack of frames fits too, on whichever stage each peaks.
        frame_on_each_rank = frame.tokens * runner.model.config.tensor_model_parallel_size
        seen = ladder.climb(frame_on_each_rank, 1.0, hungriest)
        budget, charge = (budget, max(0, budget - seen) / seen * frame.tokens / frame.patches) if seen else (0, charge)
    room = int(-runner.largest(-ladder.room()))
    allocator.empty_cache()
    return Budget(max_tokens_per_rank=whole_budget(budget), tokens_per_patch=charge, room_bytes=room)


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

    def climb(self, rows: int, vision: float, shape: tuple[int, int]) -> int:
        """The most rows of this kind that fit on every rank."""
        for rung in range(_MOST_RUNGS):
            fitting = min(int(rows * self._headroom(rows, vision, shape)), _LARGEST_BUDGET)
            if fitting < rows and rung == 0:
                return 0
            if fitting < rows * _SETTLED or rows >= LARGEST_TRIAL:
                break
            rows = min(fitting, rows * _GROWTH, LARGEST_TRIAL)
        return max(0, fitting)

    def _headroom(self, rows: int, vision: float, shape: tuple[int, int]) -> float:
        """How many times over the fullest rank has room for this micro-batch."""
        frame = self._design.frame
        longest = max(_SAMPLE_TOKENS, 8 * frame.tokens if frame else 0)
        trial = self._design.trial(rows, -(-rows * shape[0] // longest), vision, shape)
        self._allocator.empty_cache()  # blocks of the last size would splinter
        self._allocator.reset_peak_memory_stats(self._device)
        self._runner.run(trial)
        taken = max(1, self._allocator.max_memory_allocated(self._device) - self._resting)
        # Whole frames may leave a pack short of its share of patches.
        total = SizeTable.checked(trial.sizes).total()
        reached = total.vision_tokens / total.tokens if vision else 1.0
        return -self._runner.largest(-self.room() / taken) * reached
