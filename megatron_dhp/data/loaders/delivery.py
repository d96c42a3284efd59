"""Cuts a reader's samples into what each rank needs of them, and builds a rank's micro-batches from what arrives."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from typing_extensions import Self

from megatron_dhp.batch.packing import Columns, ColumnType, Pixels, RankPosition, SampleShare, column_types, rows_of
from megatron_dhp.batch.pieces import pieces_of
from megatron_dhp.batch.routing import deal_frames, kind_of
from megatron_dhp.batch.sample import Frame
from megatron_dhp.batch.steps import Step, StepPlanner
from megatron_dhp.data.loaders.adapters import LoadedSample
from megatron_dhp.data.loaders.likeness import Opening, gather_marks, opening_of
from megatron_dhp.data.loaders.thread import ReadAheadThread
from megatron_dhp.errors import DHPError, describe_failure
from megatron_dhp.planner import Group, Plan, SampleSize, SizeTable


@dataclass(frozen=True)
class SampleHeader:
    """What every rank learns of every sample: all but its tokens and pixels."""

    name: str
    size: SampleSize
    frames: tuple[Frame, ...]
    columns: dict[str, ColumnType]
    continues: bool
    opening: Opening

    @classmethod
    def of(cls, sample: LoadedSample, place: str) -> Self:
        name, types = sample.name or place, column_types(sample.columns)
        return cls(name, sample.size, tuple(sample.frames), types, sample.continues, opening_of(sample))


class _TensorBytes(NamedTuple):
    """A tensor for sending. NumPy has no bfloat16, and a pickled view of a tensor would bring its whole storage."""

    data: np.ndarray
    dtype: torch.dtype
    shape: tuple[int, ...]

    @classmethod
    def of(cls, pixels: torch.Tensor) -> Self:
        tensor = torch.as_tensor(pixels).detach().cpu().contiguous()
        return cls(tensor.view(-1).view(torch.uint8).numpy(), tensor.dtype, tuple(tensor.shape))

    def tensor(self) -> torch.Tensor:
        return torch.from_numpy(self.data).view(self.dtype).view(self.shape)


@dataclass
class SampleParts:
    """What one rank needs of some samples."""

    rows: dict[int, Columns] = field(default_factory=dict)  # by sample
    pixels: dict[tuple[int, int], _TensorBytes] = field(default_factory=dict)  # by sample and frame


def check_columns(headers: Sequence[SampleHeader]) -> None:
    if not headers:
        raise DHPError("the adapter found no sample in a whole step's items: make it yield one or more.")
    first = headers[0]
    if other := next((header for header in headers if header.columns != first.columns), None):
        raise DHPError(
            f"{first.name} has the columns {first.columns}, but {other.name} has {other.columns}: samples share "
            "packs, so give all of them the same columns, with the same leading axes and types."
        )


def deliver(
    planner: StepPlanner,
    thread: ReadAheadThread,
    headers: Sequence[SampleHeader],
    held: Mapping[int, LoadedSample],
    positions: Sequence[RankPosition],
    coupled: Sequence[bool] = (),
) -> Step:
    """Plans a step and sends the samples `held` here to their ranks. All ranks call it, within a task of `thread`."""
    marks = gather_marks(thread, [header.opening for header in headers], held) if planner.shares_prefixes else None
    outgoing: Mapping[int, SampleParts | DHPError]
    try:
        sizes = SizeTable(np.array([header.size for header in headers], np.int64))
        names, continues = [header.name for header in headers], [header.continues for header in headers]
        step = planner.plan(sizes, names, continues, coupled, marks)
        outgoing = parts_by_rank(step.plan, headers, held, positions)
    except Exception as error:
        failure = error if isinstance(error, DHPError) else DHPError(describe_failure(error))
        outgoing = dict.fromkeys(range(thread.size), failure)
    received = SampleParts()
    for message in thread.exchange(outgoing).values():
        if isinstance(message, DHPError):
            raise message
        received.rows |= message.rows
        received.pixels |= message.pixels
    return pack_received(planner, step, headers, received)


def parts_by_rank(
    plan: Plan, headers: Sequence[SampleHeader], held: Mapping[int, LoadedSample], positions: Sequence[RankPosition]
) -> dict[int, SampleParts]:
    """For each rank of the job, its parts of the samples that are `held` here. A frame goes to its encoder alone."""
    ranks_at = defaultdict(list)
    encoders = defaultdict(list)  # the ranks of a tensor-parallel tower share a position
    for rank, position in enumerate(positions):
        ranks_at[position.pool_rank].append(rank)
        if position.first_stage:
            encoders[position.pool_rank, position.tp_rank].append(rank)
    parts: dict[int, SampleParts] = defaultdict(SampleParts)
    for group in plan.groups():
        ours = [number for number in group.samples if number in held]
        for number, member in itertools.product(ours, group.ranks):
            rows = rows_of(held[number].columns, group, member, number)
            for rank in ranks_at[member]:
                parts[rank].rows[number] = rows
        if any(held[number].frames for number in ours):
            members = [headers[number] for number in group.samples]
            pieces = pieces_of(group, [each.size.tokens for each in members], [each.frames for each in members])
            places = [piece.place_of(f) for piece in pieces for f in range(len(piece.frames))]
            frames = [(place, frame) for place, piece in enumerate(pieces) for frame in piece.frames]
            dealt = deal_frames(frames, group.degree * positions[0].tp_size)
            for (number, f), encoder in zip(places, dealt.tolist(), strict=True):
                if number in held:
                    tp_rank, index = divmod(encoder, group.degree)
                    for rank in encoders[group.ranks[index], tp_rank]:
                        parts[rank].pixels[number, f] = _TensorBytes.of(held[number].pixels[f])
    return parts


def pack_received(planner: StepPlanner, step: Step, headers: Sequence[SampleHeader], received: SampleParts) -> Step:
    """`step` with this rank's micro-batches."""

    def share(number: int, group: Group) -> SampleShare:
        return SampleShare(headers[number].size.tokens, headers[number].frames, received.rows[number])

    def stack(places: Sequence[tuple[int, int]], frames: Sequence[Frame]) -> tuple[Pixels, ...]:
        runs = itertools.groupby(zip(places, frames, strict=True), lambda pair: kind_of(pair[1]))
        return tuple(
            Pixels(torch.stack([received.pixels[place].tensor() for place, _ in run]), video)
            for (_, video), run in runs
        )

    return planner.pack(step, share, stack, headers[0].columns)
