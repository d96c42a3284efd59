"""Cuts a plan's samples into what each rank needs of them, and builds a rank's micro-batches from what arrives."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from typing_extensions import Self

from megatron_dhp.batch.adapters import LoadedSample
from megatron_dhp.batch.packing import Columns, MicroBatch, Pixels, filler
from megatron_dhp.batch.routing import deal_frames, kind_of, route_frames
from megatron_dhp.batch.sample import Frame
from megatron_dhp.batch.steps import StepPlanner
from megatron_dhp.errors import DHPError
from megatron_dhp.planner import Group, Plan, SampleSize
from megatron_dhp.runtime.layout import PackLayout

Parcel: TypeAlias = dict[int | tuple[int, int], Any]  # a sample's rows by its number, and pixels by (sample, frame)


class Seat(NamedTuple):
    """Where a rank of the job sits."""

    pool_rank: int
    tp_rank: int
    first_stage: bool


@dataclass(frozen=True)
class Outline:
    """What every rank learns of every sample."""

    name: str
    size: SampleSize
    frames: tuple[Frame, ...]
    columns: dict[str, tuple[tuple[int, ...], str]]  # the leading axes and the dtype of each

    @classmethod
    def of(cls, sample: LoadedSample, place: str) -> Self:
        columns = {key: (column.shape[:-1], column.dtype.name) for key, column in sample.columns.items()}
        return cls(sample.name or place, sample.size, tuple(sample.frames), columns)


def check_columns(outlines: Sequence[Outline]) -> None:
    if not outlines:
        raise DHPError("the adapter found no sample in a whole step's items: make it yield one or more.")
    first = outlines[0]
    if other := next((outline for outline in outlines if outline.columns != first.columns), None):
        raise DHPError(
            f"{first.name} has the columns {first.columns}, but {other.name} has {other.columns}: samples share "
            "packs, so give all of them the same columns, with the same leading axes and types."
        )


def address(
    plan: Plan, outlines: Sequence[Outline], held: Mapping[int, LoadedSample], seats: Sequence[Seat]
) -> dict[int, Parcel]:
    """For each rank of the job, its part of the samples that are `held` here. A frame goes to its encoder alone."""
    ranks_at = defaultdict(list)
    encoders = defaultdict(list)  # the ranks of a tensor-parallel tower share a seat
    for rank, seat in enumerate(seats):
        ranks_at[seat.pool_rank].append(rank)
        if seat.first_stage:
            encoders[seat.pool_rank, seat.tp_rank].append(rank)
    tp_size = 1 + max(seat.tp_rank for seat in seats)
    parcels: dict[int, Parcel] = defaultdict(dict)
    for group in plan.groups():
        ours = [number for number in group.samples if number in held]
        for number, (index, member) in itertools.product(ours, enumerate(group.ranks)):
            rows = _rows_of(held[number].columns, group.degree, index)
            for rank in ranks_at[member]:
                parcels[rank][number] = rows
        if any(held[number].frames for number in ours):
            places = [(number, f) for number in group.samples for f in range(len(outlines[number].frames))]
            dealt = deal_frames([(number, outlines[number].frames[f]) for number, f in places], group.degree * tp_size)
            for (number, f), encoder in zip(places, dealt.tolist(), strict=True):
                if number in held:
                    tp_rank, index = divmod(encoder, group.degree)
                    for rank in encoders[group.ranks[index], tp_rank]:
                        parcels[rank][number, f] = _as_bytes(held[number].pixels[f])
    return parcels


def assemble(group: Group | None, outlines: Sequence[Outline], arrived: Parcel, planner: StepPlanner) -> MicroBatch:
    """This rank's micro-batch in `group`, or a filler with the samples' columns."""
    multiple = planner.problem.pack_multiple
    if group is None:
        idle = filler(planner.rank, multiple)
        return replace(idle, columns=_blank(outlines[0], idle.layout.rows))
    members = [outlines[number] for number in group.samples]
    layout = PackLayout([m.size.tokens for m in members], group.degree, group.ranks.index(planner.rank), multiple)
    tail = _blank(members[0], layout.rows - int(layout.local_lengths.sum()))
    pieces = [*(arrived[number] for number in group.samples), tail]
    columns = {key: np.concatenate([piece[key] for piece in pieces], axis=-1) for key in tail}
    source = layout.source()
    sample_of_row = np.where(source >= 0, np.repeat(group.samples, layout.lengths)[source], -1)
    batch = MicroBatch(group.ranks, group.a2a, layout, columns, sample_of_row)
    route = planner.first_stage and route_frames(members, layout, planner.tp_rank, planner.tp_size)  # type: ignore[arg-type]
    if not route:
        return batch
    encoded = [(members[m].frames[f], _from_bytes(*arrived[group.samples[m], f])) for m, f in route.encoded]
    kinds = itertools.groupby(encoded, lambda pair: kind_of(pair[0]))
    pixels = tuple(Pixels(torch.stack([tensor for _, tensor in run]), video) for (_, video), run in kinds)
    return replace(batch, route=route, pixels=pixels, frames=tuple(frame for frame, _ in encoded))


def _rows_of(columns: Columns, degree: int, index: int) -> Columns:
    if degree == 1:
        return columns
    source = PackLayout([len(columns["tokens"])], degree, index).source()
    rows = {key: column[..., source] for key, column in columns.items()}
    for column in rows.values():
        column[..., source < 0] = 0
    return rows


def _blank(like: Outline, rows: int) -> Columns:
    return {key: np.zeros((*axes, rows), dtype) for key, (axes, dtype) in like.columns.items()}


def _as_bytes(pixels: Any) -> tuple[np.ndarray, torch.dtype, tuple[int, ...]]:
    """NumPy has no bfloat16, and a pickled view of a tensor would bring its whole storage."""
    tensor = torch.as_tensor(pixels).detach().cpu().contiguous()
    return tensor.view(-1).view(torch.uint8).numpy(), tensor.dtype, tuple(tensor.shape)


def _from_bytes(data: np.ndarray, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.from_numpy(data).view(dtype).view(shape)
