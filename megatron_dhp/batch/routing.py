"""Which rank encodes each frame of a pack, and where the frame's features go."""

import heapq
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from megatron_dhp.batch.sample import Frame
from megatron_dhp.runtime.layout import PackLayout, ranges, starts_of


@dataclass(frozen=True)
class FrameRoute:
    """One rank's part. Features move between the members of a group that share a TP rank, then are summed over TP."""

    encoded: tuple[tuple[int, int], ...]  # (piece of the pack, frame of the piece), with those of a kind together
    send_order: np.ndarray  # the encoder's output rows, sorted by the member that they go to
    send_counts: tuple[int, ...]
    receive_rows: np.ndarray  # the local row of each feature that arrives, member after member
    receive_counts: tuple[int, ...]
    is_vision: np.ndarray  # bool [rows], whichever rank encodes it


def kind_of(frame: Frame) -> tuple[tuple[int, int, int], bool]:
    """What frames must have in common to be encoded as one batch."""
    return frame.shape, frame.video


def deal_frames(frames: Sequence[tuple[int, Frame]], encoders: int) -> np.ndarray:
    """The encoder of each (sample, frame): largest first to the least loaded, and a clip in unbroken stretches."""
    clips = [(sample, kind_of(frame)) for sample, frame in frames]
    runs = [list(run) for _, run in itertools.groupby(range(len(frames)), clips.__getitem__)]
    loads = [(0, encoder) for encoder in range(encoders)]
    dealt = np.empty(len(frames), dtype=np.int64)
    for run in sorted(runs, key=lambda run: -frames[run[0]][1].patches):
        patches = frames[run[0]][1].patches
        chosen = [heapq.heapreplace(loads, (loads[0][0] + patches, loads[0][1]))[1] for _ in run]
        dealt[run] = sorted(chosen)  # so that a rank seeks once
    return dealt


def route_frames(
    frames_of: Sequence[Sequence[Frame]], layout: PackLayout, tp_rank: int, tp_size: int
) -> FrameRoute | None:
    """One rank's route, given the frames of each piece of its pack. None if there are none."""
    places = [(s, f) for s, own in enumerate(frames_of) for f in range(len(own))]
    if not places:
        return None
    frames = [(s, frames_of[s][f]) for s, f in places]
    tp_of, member_of = np.divmod(deal_frames(frames, layout.degree * tp_size), layout.degree)
    # Frames count from their sample's start.
    sample_starts = starts_of(np.asarray(layout.lengths)) - layout.first_positions
    starts = np.array([sample_starts[s] + frame.start for s, frame in frames])
    counts = np.array([frame.tokens for _, frame in frames])

    owners, rows = layout.locate(ranges(starts, counts))
    is_vision = np.zeros(layout.rows, dtype=bool)
    is_vision[rows[owners == layout.index]] = True

    ours = sorted(np.flatnonzero(tp_of == tp_rank).tolist(), key=lambda i: (member_of[i], kind_of(frames[i][1])))
    owners, rows = layout.locate(ranges(starts[ours], counts[ours]))
    senders = np.repeat(member_of[ours], counts[ours])
    sent_to, arriving = owners[senders == layout.index], owners == layout.index
    return FrameRoute(
        encoded=tuple(places[i] for i in ours if member_of[i] == layout.index),
        send_order=np.argsort(sent_to, kind="stable"),
        send_counts=tuple(np.bincount(sent_to, minlength=layout.degree).tolist()),
        receive_rows=rows[arriving],
        receive_counts=tuple(np.bincount(senders[arriving], minlength=layout.degree).tolist()),
        is_vision=is_vision,
    )
