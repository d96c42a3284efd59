"""What each member of a ring computes, as data: which of its queries attend to whose keys.

Every member holds an early and a late chunk of each sample. With its own keys it runs a causal block. Keys of a lower
member are visible to all of its queries, but only their early chunks; keys of a higher member are all visible, but
only to its late chunks. So every other block is unmasked, and nothing masked is computed.
"""

import enum
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

import torch
from torch import Tensor

from megatron_dhp.runtime.device import upload
from megatron_dhp.runtime.kernels.base import Block
from megatron_dhp.runtime.layout import Indices, ranges, starts_of


class Chunks(enum.Enum):
    """Which rows of each sample, of those that a member holds."""

    EARLY = enum.auto()
    LATE = enum.auto()
    BOTH = enum.auto()


@dataclass(frozen=True)
class Span:
    """One kernel call: in each sample, these `queries` of a member attend to these `keys` of all the `owners`."""

    queries: Chunks
    owners: range
    keys: Chunks
    causal: bool = False


def visible_span(member: int, owners: range) -> Span:
    """What causal attention within each sample needs of these owners."""
    if member in owners:
        return Span(Chunks.BOTH, owners, Chunks.BOTH, causal=True)
    return Span(Chunks.BOTH, owners, Chunks.EARLY) if owners[0] < member else Span(Chunks.LATE, owners, Chunks.BOTH)


def whole_span(member: int, owners: range) -> Span:
    """The same with all of the owners' keys, as branches need of a prefix."""
    return replace(visible_span(member, owners), keys=Chunks.BOTH)


SpanRule: TypeAlias = Callable[[int, range], Span]


def ring_spans(member: int, size: int, rule: SpanRule) -> list[Span]:
    """A call for each member's keys, its own first, in the order in which they come round. All are of equal work."""
    owners = [(member - step) % size for step in range(size)]
    return [rule(member, range(owner, owner + 1)) for owner in owners]


def exchange_spans(member: int, size: int, rule: SpanRule) -> list[Span]:
    """A call for its own keys, one for those of all lower members, and one for those of all higher ones."""
    sides = range(member, member + 1), range(member), range(member + 1, size)
    return [rule(member, owners) for owners in sides if owners]


class ChunkRows:
    """Where the chunks lie in a pack, on members that each hold `lengths` rows of its samples."""

    def __init__(self, lengths: Indices, device: torch.device) -> None:
        self.device = device
        self._lengths = lengths
        self._indices: dict[Chunks, Tensor | None] = {Chunks.BOTH: None}
        self._blocks: dict[tuple[Chunks, int, Chunks, bool], Block] = {}

    def lengths(self, chunks: Chunks) -> Indices:
        return self._lengths if chunks is Chunks.BOTH else self._lengths // 2

    def index(self, chunks: Chunks) -> Tensor | None:
        """Their rows, or None for all rows."""
        if chunks not in self._indices:
            lengths = self.lengths(chunks)
            starts = starts_of(self._lengths) + (lengths if chunks is Chunks.LATE else 0)
            self._indices[chunks] = upload(ranges(starts, lengths), self.device)
        return self._indices[chunks]

    def take(self, tensor: Tensor, chunks: Chunks, dim: int = 0) -> Tensor:
        index = self.index(chunks)
        return tensor if index is None else tensor.index_select(dim, index)

    def block(self, span: Span) -> Block:
        """The span as a kernel takes it, with each sample's keys from all owners side by side."""
        key = span.queries, len(span.owners), span.keys, span.causal
        if key not in self._blocks:
            keys = self.lengths(span.keys) * len(span.owners)
            self._blocks[key] = Block(self.lengths(span.queries), keys, causal=span.causal, device=self.device)
        return self._blocks[key]
