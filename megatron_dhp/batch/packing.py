"""A rank's share of one micro-batch, as arrays on the host."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import numpy as np
import torch

from megatron_dhp.batch.pieces import pieces_of, prefix_of
from megatron_dhp.batch.routing import FrameRoute, route_frames
from megatron_dhp.batch.sample import Frame, Sample
from megatron_dhp.planner import Group, Problem
from megatron_dhp.runtime.layout import PackLayout

Columns: TypeAlias = Mapping[str, np.ndarray]  # a value for each token, on the last axis, under Megatron's batch keys
_FILLER_TOKENS = 2


class ColumnType(NamedTuple):
    leading_axes: tuple[int, ...]
    dtype: str


TEXT_COLUMNS = {
    "tokens": ColumnType((), "int64"),
    "labels": ColumnType((), "int64"),
    "loss_mask": ColumnType((), "float32"),
    "position_ids": ColumnType((), "int64"),
}


class RankPosition(NamedTuple):
    """Where a rank stands in the job, as far as that decides which rows and frames it gets."""

    pool_rank: int
    tp_rank: int = 0
    tp_size: int = 1  # 1 also where a TP group encodes each frame together
    first_stage: bool = True  # only there are frames encoded


class SampleShare(NamedTuple):
    """One rank's rows of a sample, as `rows_of` gives them, with what all members of its group know of the whole."""

    tokens: int
    frames: Sequence[Frame]
    rows: Columns


class Pixels(NamedTuple):
    frames: torch.Tensor  # uint8 [frames, pictures, height, width, 3], or a stack of what a loader gave
    video: bool


# From the frames that a rank encodes, each as (sample of the step, frame of the sample), to a stack for each kind.
PixelLoader: TypeAlias = Callable[[Sequence[tuple[int, int]], Sequence[Frame]], tuple[Pixels, ...]]


@dataclass(frozen=True)
class MicroBatch:
    ranks: tuple[int, ...]
    a2a: int
    layout: PackLayout
    columns: Columns  # of this rank's rows; zero in padding
    sample_of_row: np.ndarray  # within the step, or -1 for padding; in a prefix, the first of its family
    samples: tuple[int, ...] = ()  # those of the whole group, of which this rank may hold only padding
    route: FrameRoute | None = None
    pixels: tuple[Pixels, ...] = ()  # of the frames that this rank encodes, in the route's order
    frames: tuple[Frame, ...] = ()  # those frames
    uses_all_parameters: bool = False  # overlapped collectives wait for each, so a tower must run even without frames
    recompute: int = 0  # layers of the whole model
    one_exchange: bool = False
    step_mask_sums: tuple[float, ...] = ()  # over the whole step, after 0, 1, ... shifts: for multi-token prediction

    def without_loss_on(self, samples: Collection[int]) -> "MicroBatch":
        mask = self.columns["loss_mask"].copy()
        mask[np.isin(self.sample_of_row, list(samples))] = 0
        return replace(self, columns={**self.columns, "loss_mask": mask})


def build_micro_batch(
    group: Group, position: RankPosition, problem: Problem, shares: Sequence[SampleShare], load_pixels: PixelLoader
) -> MicroBatch:
    """Packs a rank's `shares` of the group's samples, in their order."""
    pieces = pieces_of(group, [share.tokens for share in shares], [share.frames for share in shares])
    lengths, index = [piece.tokens for piece in pieces], group.ranks.index(position.pool_rank)
    layout = PackLayout(lengths, group.degree, index, problem.pack_multiple, [piece.follows for piece in pieces])
    tail = _blank(column_types(shares[0].rows), layout.rows - int(layout.local_lengths.sum()))
    parts = [*(share.rows for share in shares), tail]
    columns = {name: np.concatenate([part[name] for part in parts], axis=-1) for name in tail}
    source = layout.source()
    sample_of_row = np.where(source >= 0, np.repeat([piece.sample for piece in pieces], lengths)[source], -1)
    batch = MicroBatch(
        group.ranks,
        group.a2a,
        layout,
        columns,
        sample_of_row,
        tuple(group.samples),
        uses_all_parameters=problem.sync_ends,
        recompute=group.recompute,
        one_exchange=group.one_exchange,
    )
    if not position.first_stage:
        return batch
    route = route_frames([piece.frames for piece in pieces], layout, position.tp_rank, position.tp_size)
    if route is None or not route.encoded:
        return replace(batch, route=route)
    frames = tuple(pieces[piece].frames[frame] for piece, frame in route.encoded)
    pixels = load_pixels([pieces[piece].place_of(frame) for piece, frame in route.encoded], frames)
    return replace(batch, route=route, pixels=pixels, frames=frames)


def filler(
    position: RankPosition, problem: Problem, types: Mapping[str, ColumnType] = TEXT_COLUMNS, recompute: int = 0
) -> MicroBatch:
    """What an idle rank runs where it must keep in step with the others: a few rows of padding, with no loss."""
    layout = PackLayout([_FILLER_TOKENS], 1, 0, problem.pack_multiple)
    columns, no_sample = _blank(types, layout.rows), np.full(layout.rows, -1)
    return MicroBatch(
        (position.pool_rank,), 1, layout, columns, no_sample, uses_all_parameters=problem.sync_ends, recompute=recompute
    )


def columns_of(sample: Sample) -> Columns:
    """Labels are shifted before the sample is cut, so that none crosses a rank or a sample."""
    return {
        "tokens": sample.tokens,
        "labels": np.append(sample.tokens[1:], 0),
        "loss_mask": np.append(sample.supervised[1:], False).astype(np.float32),
        "position_ids": sample.positions,
    }


def share_of(sample: Sample, group: Group, pool_rank: int, number: int | None = None) -> SampleShare:
    return SampleShare(len(sample.tokens), sample.frames, rows_of(columns_of(sample), group, pool_rank, number))


def rows_of(columns: Columns, group: Group, pool_rank: int, number: int | None = None) -> Columns:
    """The rows of one whole sample, the step's `number`, that a member of `group` holds.

    A family's first sample brings the prefix, and the others only their branches.
    """
    lengths, skipped = [len(columns["tokens"])], 0
    if prefix := prefix_of(group, number):
        branch = lengths[0] - prefix.tokens
        lengths, skipped = ([prefix.tokens, branch], 0) if number == prefix.samples[0] else ([branch], prefix.tokens)
        columns = {name: column[..., skipped:] for name, column in columns.items()}
    if group.degree == 1:
        return columns
    source = PackLayout(lengths, group.degree, group.ranks.index(pool_rank)).source()
    rows = {name: column[..., source] for name, column in columns.items()}
    for column in rows.values():
        column[..., source < 0] = 0
    return rows


def column_types(columns: Columns) -> dict[str, ColumnType]:
    return {name: ColumnType(column.shape[:-1], column.dtype.name) for name, column in columns.items()}


def _blank(types: Mapping[str, ColumnType], rows: int) -> Columns:
    return {name: np.zeros((*axes, rows), dtype) for name, (axes, dtype) in types.items()}
