"""The token budget, from the measured peaks of ever larger micro-batches.

A peak is the largest of several sums that are each linear in the rows, with no negative term. So k times the rows
take at most k times the memory, and a micro-batch is tried only once a smaller one has shown that it fits.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from megatron.core.utils import get_model_config

from megatron_dhp.engine.calibration.rig import Rig
from megatron_dhp.engine.calibration.trials import Designer
from megatron_dhp.engine.sizing import capacity_bytes, optimizer_bytes

LARGEST_TRIAL = 1 << 16  # rows; a budget above it is extrapolated
# The shares of the room that a budget may fill. The rest is for fragmentation, and for frames and experts that
# fall unevenly on the ranks.
_FILL, _FILL_WITH_EXPERTS = 0.85, 0.7
_FIRST_ROWS, _GROWTH, _SETTLED, _MOST_RUNGS = 64, 4, 1.03, 16
_SAMPLE_TOKENS = 4096  # memory does not depend on a sample's length, and short ones are quick
_LARGEST_BUDGET = 1 << 24


@dataclass(frozen=True, kw_only=True)
class Budget:
    max_tokens_per_rank: int  # 0 if nothing fits
    tokens_per_patch: float
    room_bytes: int  # what a full micro-batch may take, on the rank that has least


def measure_budget(rig: Rig, designer: Designer, backend: Any) -> Budget:
    """`backend` is `torch.cuda` or its like. The model must have run once, so that its workspaces exist."""
    ladder = _Ladder(rig, designer, backend)
    shapes = designer.shapes()
    rows = {shape: ladder.climb(_FIRST_ROWS, 0.0, shape) for shape in [(1, 1), *shapes[-2:]]}
    hungriest = min(rows, key=rows.__getitem__)
    budget, charge = rows[hungriest], designer.problem.cost.tokens_per_patch
    if budget and (frame := designer.frame):
        # Every mix of a full pack of text and a full pack of frames fits too, on whichever stage each peaks.
        frame_on_each_rank = frame.tokens * get_model_config(rig.model[0]).tensor_model_parallel_size
        seen = ladder.climb(frame_on_each_rank, 1.0, hungriest)
        budget, charge = (budget, max(0, budget - seen) / seen * frame.tokens / frame.patches) if seen else (0, charge)
    room = int(-rig.largest(-ladder.room()))
    backend.empty_cache()
    return Budget(max_tokens_per_rank=budget // 64 * 64, tokens_per_patch=charge, room_bytes=room)


class _Ladder:
    def __init__(self, rig: Rig, designer: Designer, backend: Any) -> None:
        self._rig, self._designer, self._backend, self._device = rig, designer, backend, rig.session.device
        self._resting = backend.memory_allocated(self._device)
        self._optimizer = optimizer_bytes(rig.model, rig.session.pool.size, rig.session.optimizer)
        self._fill = _FILL if get_model_config(rig.model[0]).num_moe_experts is None else _FILL_WITH_EXPERTS

    def room(self) -> float:
        """Read afresh, since communicators take their memory on first use."""
        return self._fill * (capacity_bytes(self._backend, self._device) - self._resting - self._optimizer)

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
        frame = self._designer.frame
        longest = max(_SAMPLE_TOKENS, 8 * frame.tokens if frame else 0)
        trial = self._designer.trial(rows, -(-rows * shape[0] // longest), vision, shape)
        self._backend.empty_cache()  # blocks of the last size would splinter
        self._backend.reset_peak_memory_stats(self._device)
        self._rig.run(trial)
        taken = max(1, self._backend.max_memory_allocated(self._device) - self._resting)
        # Whole frames may leave a pack short of its share of patches.
        reached = _vision_share(trial.sizes) if vision else 1.0
        return -self._rig.largest(-self.room() / taken) * reached


def _vision_share(sizes: Sequence[Sequence[int]]) -> float:
    return sum(size[1] for size in sizes) / sum(size[0] for size in sizes)
