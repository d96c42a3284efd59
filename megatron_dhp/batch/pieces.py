"""A group's pack as pieces: whole samples, shared prefixes, and the branches that continue those."""

from collections.abc import Sequence
from typing import NamedTuple

from megatron_dhp.batch.sample import Frame
from megatron_dhp.planner import Group
from megatron_dhp.planner.plan import Prefix


class Piece(NamedTuple):
    sample: int  # in the step; for a prefix, the first of its family, whose branch comes next
    tokens: int
    follows: int  # the piece that is its prefix, or -1
    frames: Sequence[Frame]  # their starts count from that of the whole sample
    frame_numbers: Sequence[int]  # of those, in the sample

    def place_of(self, frame: int) -> tuple[int, int]:
        """One of its frames, as (sample of the step, frame of the sample)."""
        return self.sample, self.frame_numbers[frame]


def prefix_of(group: Group, sample: int | None) -> Prefix | None:
    return next((prefix for prefix in group.prefixes if sample in prefix.samples), None)


def pieces_of(group: Group, tokens: Sequence[int], frames: Sequence[Sequence[Frame]]) -> list[Piece]:
    """From the lengths and frames of the group's whole samples, in their order."""
    prefixes = {sample: prefix for prefix in group.prefixes for sample in prefix.samples}
    pieces: list[Piece] = []
    led_from: dict[int, int] = {}  # by a family's first sample, the place of its prefix
    for sample, length, own in zip(group.samples, tokens, frames, strict=True):
        if (prefix := prefixes.get(sample)) is None:
            pieces.append(Piece(sample, length, -1, own, range(len(own))))
            continue
        shared = [number for number, frame in enumerate(own) if frame.start < prefix.tokens]
        later = [number for number, frame in enumerate(own) if frame.start >= prefix.tokens]
        if sample == prefix.samples[0]:
            led_from[sample] = len(pieces)
            pieces.append(Piece(sample, prefix.tokens, -1, [own[n] for n in shared], shared))
        pieces.append(
            Piece(sample, length - prefix.tokens, led_from[prefix.samples[0]], [own[n] for n in later], later)
        )
    return pieces
