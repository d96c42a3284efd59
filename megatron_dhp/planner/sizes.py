"""Sample sizes, which are all that the planner knows about samples: one as `SampleSize`, many as `SizeTable`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import NamedTuple, TypeAlias, cast, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from megatron_dhp.config.values import LARGEST_COUNT
from megatron_dhp.errors import DHPError


class _Counts(NamedTuple):
    tokens: int  # the language model's sequence length, vision tokens included
    vision_tokens: int
    patches: int  # rows of encoder input
    supervised_tokens: int  # rows on which a loss falls, and so those of the output layer


class SampleSize(_Counts):
    """What a sample brings to a step. Unless it says otherwise, all its text is supervised."""

    __slots__ = ()
    pieces = 1  # these two differ in a `UnitSize`
    density = 1.0

    def __new__(
        cls, tokens: int, vision_tokens: int = 0, patches: int = 0, supervised_tokens: int | None = None
    ) -> "SampleSize":
        supervised = tokens - vision_tokens if supervised_tokens is None else supervised_tokens
        return tuple.__new__(cls, (tokens, vision_tokens, patches, supervised))

    @classmethod
    def of(cls, size: "Sequence[int] | np.ndarray") -> "SampleSize":
        """Names the numbers of one row, which may leave out the last ones."""
        return size if isinstance(size, cls) else cls(*map(int, size))


class UnitSize(SampleSize):
    """The sum of several samples that go to one group together, with any prefix that they share counted once.

    Each of its `pieces`, a sample, a prefix or a branch, is padded by itself. `density` is its attention, as a share of
    that of one sample of as many tokens.
    """

    @classmethod
    def summed(cls, counts: Sequence[int], pieces: int, density: float) -> "UnitSize":
        size = cls(*counts)
        vars(size).update(pieces=pieces, density=density)
        return cast(UnitSize, size)

    def __eq__(self, other: object) -> bool:
        return super().__eq__(other) is True and self.pieces == getattr(other, "pieces", 1)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = SampleSize.__hash__


_FIELDS = SampleSize._fields
_ROW = f"[{', '.join(_FIELDS)}]"


@dataclass(frozen=True, eq=False)
class SizeTable:
    """The sizes of many samples, by name: a view of an array that has a column for each field of `SampleSize`.

    `SizeTable(array)` does not check, and copies only to add the columns that the array leaves out, with the defaults
    of `SampleSize`. `SizeTable.checked` takes sizes from outside.
    """

    array: np.ndarray
    units: tuple[np.ndarray, np.ndarray] | None = None  # where rows are `UnitSize`s: their pieces and densities

    def __post_init__(self) -> None:
        if (given := self.array.shape[1]) < len(_FIELDS):
            object.__setattr__(self, "array", np.pad(self.array, ((0, 0), (0, len(_FIELDS) - given))))
            self.supervised_tokens[:] = self.tokens - self.vision_tokens

    @classmethod
    def checked(cls, sizes: "Sizes") -> "SizeTable":
        """At least one valid size, as contiguous int64. A row may leave out its last fields."""
        if not isinstance(sizes, Sequence | np.ndarray | SizeTable):
            raise DHPError(f"sizes are {sizes!r:.80}; give a list with {_ROW} for each sample")
        if len(sizes) == 0:
            raise DHPError("a step has no samples; give at least one")
        array = _stack(sizes) if isinstance(sizes, Sequence) else np.asarray(sizes)
        if array.ndim != 2 or not 1 <= array.shape[1] <= len(_FIELDS) or array.dtype.kind not in "iu":
            raise DHPError(f"sizes are {array.dtype} {list(array.shape)}; give whole numbers, {_ROW} for each sample")
        table = cls(np.ascontiguousarray(array, dtype=np.int64), sizes.units if isinstance(sizes, SizeTable) else None)
        out_of_range = ((table.array < 0) | (table.array > LARGEST_COUNT)).any(axis=1)
        too_many = np.maximum(table.vision_tokens, table.supervised_tokens) > table.tokens
        if (bad := out_of_range | (table.tokens < 1) | too_many).any():
            index = int(bad.argmax())
            written = [int(count) for count in sizes[index]]
            raise DHPError(
                f"sample {index} has the size {written} ({', '.join(_FIELDS[: len(written)]).replace('_', ' ')}); it "
                f"needs 1 to {LARGEST_COUNT} tokens, no more vision or supervised tokens than tokens, and no negative "
                "count"
            )
        return table

    @classmethod
    def of(cls, sizes: Sequence[SampleSize]) -> "SizeTable":
        """It keeps what `UnitSize`s add."""
        pieces = np.array([size.pieces for size in sizes], np.int64)
        units = (pieces, np.array([size.density for size in sizes])) if (pieces > 1).any() else None
        return cls(np.array(sizes, np.int64), units)

    @classmethod
    def from_columns(
        cls,
        *,
        tokens: ArrayLike,
        vision_tokens: ArrayLike = 0,
        patches: ArrayLike = 0,
        supervised_tokens: ArrayLike | None = None,
    ) -> "SizeTable":
        columns = [tokens, vision_tokens, patches] + ([] if supervised_tokens is None else [supervised_tokens])
        return cls(np.stack(np.broadcast_arrays(*columns), axis=1).astype(np.int64))

    @classmethod
    def joined(cls, tables: "Sequence[SizeTable]") -> "SizeTable":
        return cls(np.concatenate([table.array for table in tables]))

    @property
    def tokens(self) -> np.ndarray:
        return self.array[:, _FIELDS.index("tokens")]

    @property
    def vision_tokens(self) -> np.ndarray:
        return self.array[:, _FIELDS.index("vision_tokens")]

    @property
    def patches(self) -> np.ndarray:
        return self.array[:, _FIELDS.index("patches")]

    @property
    def supervised_tokens(self) -> np.ndarray:
        return self.array[:, _FIELDS.index("supervised_tokens")]

    @property
    def pieces(self) -> np.ndarray:
        return np.ones(len(self), np.int64) if self.units is None else self.units[0]

    @property
    def density(self) -> np.ndarray:
        return np.ones(len(self)) if self.units is None else self.units[1]

    def in_pairs(self) -> "SizeTable":
        """A unit for every two neighbours, with nothing shared."""
        summed = self.array[::2] + self.array[1::2]
        squares = self.tokens[::2] ** 2.0 + self.tokens[1::2] ** 2.0
        return SizeTable(summed, (np.full(len(summed), 2), squares / SizeTable(summed).tokens ** 2.0))

    def total(self) -> SampleSize:
        return SampleSize._make(self.array.sum(axis=0).tolist())

    def describe(self) -> str:
        median, p90, p99, longest = np.percentile(self.tokens, (50, 90, 99, 100), method="inverted_cdf")
        return f"{len(self):,} samples; tokens: median {median:,}, p90 {p90:,}, p99 {p99:,}, longest {longest:,}"

    def __len__(self) -> int:
        return len(self.array)

    def __iter__(self) -> Iterator[SampleSize]:
        if self.units is not None:
            return map(UnitSize.summed, self.array.tolist(), self.pieces.tolist(), self.density.tolist())
        return map(partial(tuple.__new__, SampleSize), self.array.tolist())

    @overload
    def __getitem__(self, samples: int | np.integer) -> SampleSize: ...

    @overload
    def __getitem__(self, samples: slice | list[int] | np.ndarray) -> "SizeTable": ...

    def __getitem__(self, samples: int | np.integer | slice | list[int] | np.ndarray) -> "SampleSize | SizeTable":
        rows = self.array[samples]
        if self.units is None:
            return SampleSize._make(rows.tolist()) if rows.ndim == 1 else SizeTable(rows)
        pieces, density = self.pieces[samples], self.density[samples]
        if rows.ndim == 1:
            return UnitSize.summed(rows.tolist(), int(pieces), float(density))
        return SizeTable(rows, (pieces, density))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.array, dtype=dtype) if copy else np.asarray(self.array, dtype=dtype)


Sizes: TypeAlias = SizeTable | Sequence[Sequence[int]] | np.ndarray


def _stack(sizes: Sequence[Sequence[int]]) -> np.ndarray:
    width = len(_FIELDS)
    for index, row in enumerate(sizes):
        is_row = isinstance(row, tuple | list | np.ndarray) and 1 <= len(row) <= width
        if not is_row or not all(map(_is_count, row)):
            raise DHPError(f"sample {index} has the size {row!r:.80}; give whole numbers: {_ROW}")
    flat = chain.from_iterable(row if len(row) == width else SampleSize(*row) for row in sizes)
    return np.fromiter(flat, dtype=np.int64, count=width * len(sizes)).reshape(-1, width)


def _is_count(value: object) -> bool:
    if type(value) is int or isinstance(value, np.integer) or (isinstance(value, float) and value.is_integer()):
        return abs(int(value)) < 2**62
    return False
