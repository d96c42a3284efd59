"""Which tokens of a pack each rank of a group holds. NumPy only, so that data workers can use it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from megatron_dhp.errors import DHPError

Indices = NDArray[np.int64]


def starts_of(lengths: Indices) -> Indices:
    """Where each run begins when runs of these lengths lie end to end."""
    return np.cumsum(lengths) - lengths


def ranges(starts: Indices, lengths: Indices) -> Indices:
    """The concatenation of `arange(start, start + length)` over both arrays."""
    return np.repeat(starts - starts_of(lengths), lengths) + np.arange(lengths.sum(), dtype=np.int64)


@dataclass(frozen=True)
class PackLayout:
    """Transformer Engine's token layout, as member `index` of a group of `degree` ranks sees it.

    Each sample is padded to a multiple of 2 x degree (not at degree 1) and cut into 2 x degree chunks. The rank
    holds chunks `index` and `2 x degree - 1 - index`, sample after sample. Tail rows, which belong to no sample,
    then bring its row count to a multiple of `multiple`.

    Samples that share a prefix come as pieces, each laid out like a sample: the prefix, and later its branches. Then
    `follows` has, for each of `lengths`, the place of the prefix that it continues, or -1.
    """

    lengths: Sequence[int]
    degree: int
    index: int
    multiple: int = 1
    follows: Sequence[int] = ()

    def __post_init__(self) -> None:
        lengths = np.asarray(self.lengths)
        if lengths.ndim != 1 or not lengths.size or lengths.dtype.kind not in "iu" or lengths.min() < 1:
            raise DHPError(f"a pack needs one or more positive whole sample lengths, got {self.lengths!r:.200}")
        if not 0 <= self.index < self.degree:
            raise DHPError(f"index {self.index} is outside a group of {self.degree}; use 0 <= index < degree")
        if self.multiple < 1:
            raise DHPError(f"a pack's rows cannot be a multiple of {self.multiple}; use 1 or more")
        object.__setattr__(self, "lengths", tuple(lengths.tolist()))
        follows = tuple(map(int, self.follows))
        if len(follows) not in (0, len(lengths)) or not all(
            prefix == -1 or (0 <= prefix < place and follows[prefix] == -1) for place, prefix in enumerate(follows)
        ):
            raise DHPError(
                f"a pack of {len(lengths)} pieces cannot follow {self.follows!r:.200}; give each -1, or the place of "
                "an earlier piece that follows none"
            )
        object.__setattr__(self, "follows", follows if max(follows, default=-1) >= 0 else ())

    @property
    def first_positions(self) -> Indices:
        """Where each piece begins within its whole sample."""
        lengths = np.array([*self.lengths, 0], dtype=np.int64)
        return lengths[list(self.follows)] if self.follows else np.zeros(len(self.lengths), dtype=np.int64)

    @property
    def prefixes(self) -> list[int]:
        """The pieces that others continue."""
        return sorted(set(self.follows) - {-1})

    def positions(self) -> Indices:
        """Where each local row lies within its whole sample; 0 for padding."""
        source, starts = self.source(), starts_of(np.asarray(self.lengths, dtype=np.int64))
        piece = np.searchsorted(starts, source, side="right") - 1
        return np.where(source < 0, 0, source - (starts - self.first_positions)[piece])

    @property
    def local_lengths(self) -> Indices:
        """Rows of each sample on a rank, padding included. They are the same on every member."""
        lengths = np.asarray(self.lengths, dtype=np.int64)
        return lengths if self.degree == 1 else -(-lengths // (2 * self.degree)) * 2

    @property
    def padded_lengths(self) -> tuple[int, ...]:
        return tuple((self.local_lengths * self.degree).tolist())

    @property
    def rows(self) -> int:
        """Rows on a rank, the tail included."""
        return -(-int(self.local_lengths.sum()) // self.multiple) * self.multiple

    def source(self) -> Indices:
        """For each local row, its index in the concatenation of the unpadded samples, or -1 for padding."""
        lengths = np.asarray(self.lengths, dtype=np.int64)
        source = np.full(self.rows, -1, dtype=np.int64)
        if self.degree == 1:
            source[: lengths.sum()] = np.arange(lengths.sum())
            return source
        chunk = self.local_lengths // 2
        held = np.array([self.index, 2 * self.degree - 1 - self.index])
        position = ranges(np.outer(chunk, held).ravel(), np.repeat(chunk, 2))
        real = position < np.repeat(lengths, 2 * chunk)
        source[: len(position)] = np.where(real, position + np.repeat(starts_of(lengths), 2 * chunk), -1)
        return source

    def locate(self, tokens: ArrayLike) -> tuple[Indices, Indices]:
        """The member that holds each token of the unpadded concatenation, and the row that it has there."""
        tokens = np.asarray(tokens, dtype=np.int64)
        lengths = np.asarray(self.lengths, dtype=np.int64)
        outside = tokens[(tokens < 0) | (tokens >= lengths.sum())]
        if outside.size:
            raise DHPError(f"token {outside[0]} is outside a pack of {lengths.sum()} tokens")
        if self.degree == 1:
            return np.zeros_like(tokens), tokens.copy()
        starts, local = starts_of(lengths), self.local_lengths
        sample = np.searchsorted(starts, tokens, side="right") - 1
        chunk = local[sample] // 2
        number, offset = np.divmod(tokens - starts[sample], chunk)
        late = number >= self.degree
        owner = np.where(late, 2 * self.degree - 1 - number, number)
        return owner, starts_of(local)[sample] + late * chunk + offset
