"""The gated delta rule in plain torch, by the chunked form of Yang, Kautz and Hatamizadeh (arXiv 2412.06464).

All work within tiles of rows is batched. What remains in order is one matrix product for each tile of the longest run.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatron_dhp.runtime.device import upload
from megatron_dhp.runtime.layout import Indices, ranges, starts_of

_MOST_TILE_ROWS = 64


class _Tiling(NamedTuple):
    """Tiles go by step: the first of every run, then the second of those that have one, longest runs first."""

    rows: int  # of a tile
    runs_at_step: list[int]
    place_of_row: Tensor  # among the rows of all tiles
    run_at_place: Tensor  # within a step
    place_of_run: Tensor


class Runs:
    """Runs of rows that lie end to end, each with a state of its own. None is empty."""

    def __init__(self, lengths: Indices, device: torch.device) -> None:
        self.lengths, self._device = lengths, device

    @cached_property
    def offsets(self) -> Tensor:
        return upload(np.pad(np.cumsum(self.lengths), (1, 0)), self._device)

    @cached_property
    def tiling(self) -> _Tiling:
        lengths = self.lengths
        rows = min(_MOST_TILE_ROWS, 1 << (int(lengths.mean()) - 1).bit_length())  # so short runs are not mostly filling
        tiles = -(-lengths // rows)
        run_at_place = np.argsort(-tiles, kind="stable")
        place_of_run = np.argsort(run_at_place)
        runs_at_step = len(tiles) - np.cumsum(np.bincount(tiles))[:-1]
        step, within = np.divmod(ranges(np.zeros_like(lengths), lengths), rows)
        place_of_row = (starts_of(runs_at_step)[step] + np.repeat(place_of_run, lengths)) * rows + within
        indices = (upload(each, self._device) for each in (place_of_row, run_at_place, place_of_run))
        return _Tiling(rows, runs_at_step.tolist(), *indices)


def chunked_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, initial: Tensor | None, runs: Runs
) -> tuple[Tensor, Tensor]:
    """As `DeltaKernel.run`, in at least fp32."""
    tiling, dtype, precise = runs.tiling, v.dtype, torch.promote_types(v.dtype, torch.float32)

    def tiled(rows: Tensor) -> Tensor:
        """[tiles, heads, rows, ...]. Zeros fill a run's last tile, and leave its state as it is."""
        filled = rows.new_zeros(sum(tiling.runs_at_step) * tiling.rows, *rows.shape[1:])
        filled.index_copy_(0, tiling.place_of_row, rows)
        return filled.unflatten(0, (-1, tiling.rows)).transpose(1, 2).to(precise).contiguous()

    q, k, v, log_decay, beta = map(tiled, (q, k, v, log_decay[..., None], beta[..., None]))
    # Summed for each pair of rows: a difference of running sums loses the small decays that follow a large one.
    between = log_decay.expand(-1, -1, -1, tiling.rows).tril(-1).cumsum(2).exp().tril()
    since_start, until_end = log_decay.cumsum(2).exp(), between[:, :, -1:]
    # A row writes `written - recalled @ state`, where `state` is that at the start of its tile.
    identity = torch.eye(tiling.rows, dtype=precise, device=v.device)
    overlaps = ((k * beta) @ k.mT * between).tril(-1) + identity
    solution = torch.linalg.solve_triangular(overlaps, identity, upper=False, unitriangular=True) * beta.mT
    written, recalled = solution @ v, (solution * since_start.mT) @ k
    keys_at_end = k.mT * until_end
    kept = torch.diag_embed(since_start[:, :, -1].expand(-1, -1, k.shape[3])) - keys_at_end @ recalled
    states, final = _carry(kept, keys_at_end @ written, initial, tiling)
    out = (q * since_start) @ states + (q @ k.mT * between) @ (written - recalled @ states)
    out = (out * k.shape[3] ** -0.5).to(dtype)
    return out.transpose(1, 2).flatten(0, 1).index_select(0, tiling.place_of_row), final


def _carry(kept: Tensor, added: Tensor, initial: Tensor | None, tiling: _Tiling) -> tuple[Tensor, Tensor]:
    """The state before each tile, which maps it to `kept @ state + added`, and each run's state after its last."""
    heads = kept.shape[1]
    sizes = [runs * heads for runs in tiling.runs_at_step]
    if initial is None:
        state = added.new_zeros(sizes[0], *added.shape[2:])
    else:
        state = initial.index_select(0, tiling.run_at_place).flatten(0, 1).to(added.dtype)
    before, ended = [], []
    for step_kept, step_added in zip(kept.flatten(0, 1).split(sizes), added.flatten(0, 1).split(sizes), strict=True):
        if len(step_kept) < len(state):
            state, last = state.split([len(step_kept), len(state) - len(step_kept)])
            ended.append(last)
        before.append(state)
        state = torch.baddbmm(step_added, step_kept, state)
    final = torch.cat([state, *reversed(ended)]).unflatten(0, (-1, heads))
    return torch.cat(before).unflatten(0, (-1, heads)), final.index_select(0, tiling.place_of_run)
