"""What a pack takes of a rank's token budget.

load = a rank's rows * what a row keeps + tokens_per_patch * patches / degree + in a group, a charge for each sample
"""

import math
from collections.abc import Iterable, Sequence
from typing import TypeVar

import numpy as np

from megatron_dhp.planner.sizes import SampleSize, SizeTable

_Count = TypeVar("_Count", int, np.ndarray)


def round_up(value: _Count, multiple: int | _Count) -> _Count:
    return -(-value // multiple) * multiple


def padded_tokens(tokens: _Count, degree: int, pieces: int | _Count = 1) -> _Count:
    """A sample's length in a group, whose ranks hold two equal chunks each so that causal attention is balanced.

    For several pieces it is the most that they come to, however the tokens are divided among them.
    """
    return tokens if degree == 1 else ((tokens - pieces) // (2 * degree) + pieces) * 2 * degree


def _rounding_of_charges(pieces: _Count, tokens_per_patch: float) -> _Count:
    """A unit's samples have their charges rounded up one by one, which must never exceed the unit's."""
    return 2 * (pieces - 1) * (tokens_per_patch > 0)


def patch_charges(sizes: SizeTable, tokens_per_patch: float) -> np.ndarray:
    """The memory of each sample's patches, in whole tokens."""
    charges = np.ceil(tokens_per_patch * sizes.patches).astype(np.int64)
    return charges + _rounding_of_charges(sizes.pieces, tokens_per_patch)


def load_of(rows: _Count, charge: int | _Count, degree: int | _Count) -> _Count:
    """What a rank's rows take of its budget, with its share of the whole pack's charge for patches."""
    return rows + -(-charge // degree)


def rank_load(
    pack: Iterable[Sequence[int]],
    degree: int,
    *,
    tokens_per_patch: float = 0.0,
    pack_multiple: int = 1,
    tokens_per_row: float = 1.0,
    tokens_per_sample_in_group: int = 0,
) -> int:
    """What a pack takes of a rank's budget. `tokens_per_row` is `Problem.tokens_per_row`."""
    rows = charge = 0
    for size in map(SampleSize.of, pack):
        pieces = size.pieces
        rows += padded_tokens(size.tokens, degree, pieces) // degree
        charge += (
            math.ceil(tokens_per_patch * size.patches) + (degree > 1) * degree * pieces * tokens_per_sample_in_group
        )
        if pieces > 1:
            charge += _rounding_of_charges(pieces, tokens_per_patch)
    return load_of(math.ceil(round_up(rows, pack_multiple) * tokens_per_row), charge, degree)


def sample_loads(
    sizes: SizeTable | np.ndarray,
    degree: int,
    *,
    tokens_per_patch: float,
    pack_multiple: int,
    tokens_per_row: float = 1.0,
) -> np.ndarray:
    """`rank_load` of each sample, alone in its pack."""
    table = sizes if isinstance(sizes, SizeTable) else SizeTable(np.asarray(sizes))
    rows = round_up(padded_tokens(table.tokens, degree, table.pieces) // degree, pack_multiple)
    return load_of(np.ceil(rows * tokens_per_row).astype(np.int64), patch_charges(table, tokens_per_patch), degree)


def smallest_budget(size: Sequence[int], degree: int, *, tokens_per_patch: float = 0.0, pack_multiple: int = 1) -> int:
    """The `max_tokens_per_rank` at which a sample just fits a group of `degree` ranks, with nothing recomputed."""
    return rank_load([size], degree, tokens_per_patch=tokens_per_patch, pack_multiple=pack_multiple)
