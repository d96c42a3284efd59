"""All that the planner knows about a sample."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple, TypeAlias

import numpy as np

from megatron_dhp.errors import DHPError
from megatron_dhp.planner.checks import LARGEST_COUNT


class SampleSize(NamedTuple):
    tokens: int  # the language model's sequence length, vision tokens included
    vision_tokens: int = 0
    patches: int = 0  # rows of encoder input


Sizes: TypeAlias = Sequence[SampleSize] | Sequence[Sequence[int]] | np.ndarray


def size_array(sizes: Sizes) -> np.ndarray:
    """Checked sizes as int64 [n, 3]. A row may leave out its patches, or its vision tokens too."""
    if not isinstance(sizes, Sequence | np.ndarray):
        raise DHPError(f"sizes are {sizes!r:.80}; give a list with [tokens, vision_tokens, patches] for each sample")
    if len(sizes) == 0:
        raise DHPError("a step has no samples; give at least one")
    table = sizes if isinstance(sizes, np.ndarray) else _stack(sizes)
    if table.ndim != 2 or not 1 <= table.shape[1] <= 3 or table.dtype.kind not in "iu":
        raise DHPError(
            f"sizes are {table.dtype} {list(table.shape)}; give whole numbers, "
            "[tokens, vision_tokens, patches] for each sample"
        )
    table = np.ascontiguousarray(table, dtype=np.int64)
    if table.shape[1] < 3:
        table = np.pad(table, ((0, 0), (0, 3 - table.shape[1])))
    bad = (table[:, 0] < 1) | (table[:, 1] > table[:, 0]) | ((table < 0) | (table > LARGEST_COUNT)).any(axis=1)
    if bad.any():
        index = int(bad.argmax())
        raise DHPError(
            f"sample {index} has the size {table[index].tolist()} (tokens, vision tokens, patches); it needs 1 to "
            f"{LARGEST_COUNT} tokens, no more vision tokens than tokens, and no negative count"
        )
    return table


def _stack(sizes: Sequence[Sequence[int]]) -> np.ndarray:
    for index, row in enumerate(sizes):
        if not isinstance(row, tuple | list | np.ndarray) or not 1 <= len(row) <= 3 or not all(map(_is_count, row)):
            raise DHPError(f"sample {index} has the size {row!r}; give whole numbers: [tokens, vision_tokens, patches]")
    flat = chain.from_iterable((*row, 0, 0)[:3] for row in sizes)
    return np.fromiter(flat, dtype=np.int64, count=3 * len(sizes)).reshape(-1, 3)


def _is_count(value: object) -> bool:
    if type(value) is int or isinstance(value, np.integer) or (isinstance(value, float) and value.is_integer()):
        return abs(int(value)) < 2**62
    return False
