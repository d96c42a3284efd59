"""Finds how many frames of an over-long sample's videos fit."""

import hashlib
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import TypeAlias

import numpy as np

from megatron_dhp.data.index.pool import map_in_chunks, progress_bar
from megatron_dhp.data.processors import Processor, VisionProcessor
from megatron_dhp.data.source import Source
from megatron_dhp.errors import DHPError
from megatron_dhp.files import atomic_write

Limit: TypeAlias = Callable[[np.ndarray], np.ndarray]  # sizes [n, 3] to bool [n]: which fit

_CAP, _FITTING, _REFUSED, _WIDTH = 0, slice(1, 4), slice(4, 7), 7


def fits(limit: Limit, sizes: np.ndarray) -> np.ndarray:
    return np.asarray(limit(sizes), bool) if len(sizes) else np.empty(0, bool)


def thin(
    source: Source, rows: np.ndarray, processor: Processor, limit: Limit, workers: int | None, progress: bool
) -> tuple[np.ndarray, np.ndarray]:
    """For each row, the most frames a video may have, or 0 if no number will do; and the sizes with that many.

    The result is cached with the sizes at one more frame, which show whether it is right for another limit too.
    """
    key = hashlib.sha256(source.index.header["digest"].encode() + rows.tobytes()).hexdigest()[:16]
    path = source.index.path.with_suffix(f".{key}.thinned")
    table = np.zeros((len(rows), _WIDTH), "<i8")
    stale = np.ones(len(rows), bool)
    with suppress(OSError, ValueError):
        table = np.fromfile(path, "<i8").reshape(table.shape)
        stale = fits(limit, table[:, _REFUSED])
        thinned = table[:, _CAP] > 0
        stale[thinned] |= ~fits(limit, table[thinned, _FITTING])
    if stale.any():
        search, found = partial(_search, source, processor, limit), []
        with (
            closing(map_in_chunks(search, iter(rows[stale].tolist()), workers, source.name)) as chunks,
            progress_bar("thinning over-long videos", int(stale.sum()), progress) as bar,
        ):
            for _, results in chunks:
                found += results
                bar.update(len(results))
        table[stale] = found
        with suppress(DHPError), atomic_write(path, "wb") as file:  # the cache may be read-only
            file.write(table.tobytes())
    return table[:, _CAP], table[:, _FITTING]


def _search(source: Source, processor: Processor, limit: Limit, row: int) -> tuple[int, ...]:
    conversation, infos = source.read(row)
    cap, fitting, refused = 0, (0, 0, 0), tuple(source.index.sizes[row])
    if not isinstance(processor, VisionProcessor):
        return cap, *fitting, *refused
    rate = processor.frame_rate
    low, high = rate.fewest, max((rate.count(info) for info in infos), default=0)
    while low < high:
        middle = (low + high) // 2
        sizes = processor.measure(conversation, infos, middle)
        if fits(limit, np.array([sizes], np.int64))[0]:
            cap, fitting, low = middle, sizes, middle + 1
        else:
            refused, high = sizes, middle
    return cap, *fitting, *refused
