"""Which rows of a manifest are trained on, and what is wrong with the rest."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from typing_extensions import Self

from megatron_dhp.data.processors import Processor
from megatron_dhp.data.settings import DataSettings
from megatron_dhp.data.source import Source
from megatron_dhp.data.thinning import Limit, fits, thin

_BLOCK = 2**16  # rows that a limit sees at once, which bounds its temporaries


@dataclass(frozen=True)
class Selection:
    """Rows are in ascending order throughout."""

    source: Source
    kept: np.ndarray  # the thinned among them
    bad: np.ndarray
    long: np.ndarray  # even when thinned, if that was asked for
    thinned: np.ndarray
    frame_caps: np.ndarray  # for each thinned row
    thinned_sizes: np.ndarray

    def sizes(self, rows: np.ndarray) -> np.ndarray:
        sizes = self.source.index.sizes[rows]
        if len(self.thinned):
            places = np.searchsorted(self.thinned, rows).clip(max=len(self.thinned) - 1)
            hit = self.thinned[places] == rows
            sizes[hit] = self.thinned_sizes[places[hit]]
        return sizes

    def part(self, begin: float, end: float) -> Self:
        """Cut by rows of the manifest, so that skipping a sample moves no other from one part to the next."""
        first, last = np.searchsorted(self.kept, [round(share * len(self.source.index)) for share in (begin, end)])
        return replace(self, kept=self.kept[first:last])

    def frame_cap(self, row: int) -> int | None:
        place = int(np.searchsorted(self.thinned, row))
        return int(self.frame_caps[place]) if row in self.thinned[place : place + 1] else None

    def problems(self, limit_name: str, *, bad: bool = True, long: bool = True) -> Iterator[str]:
        index = self.source.index
        for row in np.union1d(self.bad if bad else self.bad[:0], self.long if long else self.long[:0]):
            tokens, vision, patches = index.sizes[row]
            reason = index.details(row).get("error") or (
                f"too long for {limit_name}: {tokens:,} tokens ({vision:,} of vision, from {patches:,} patches)"
            )
            yield f"{self.source.name(row)}: {reason}"

    def describe(self, limit_name: str, left_out: str) -> Iterator[str]:
        if len(self.kept):
            tokens, vision, patches = self.sizes(self.kept).T
            low, median, high, higher, top = np.percentile(tokens, (0, 50, 90, 99, 100), method="inverted_cdf")
            yield f"tokens a sample: min {low:,}, median {median:,}, 90% {high:,}, 99% {higher:,}, max {top:,}"
            yield (
                f"{tokens.sum():,} tokens in all, {vision.sum() / tokens.sum():.0%} of them vision "
                f"from {patches.sum():,} patches; {np.count_nonzero(vision == 0):,} samples are text only"
            )
        groups = {
            f"{left_out} as bad": self.bad,
            f"{left_out} as too long for {limit_name}": self.long,
            f"thinned to fit {limit_name}": self.thinned,
        }
        notes = {text: (len(rows), rows[0]) for text, rows in groups.items() if len(rows)}
        for text, (count, first) in {**notes, **self.source.index.header["notes"]}.items():
            yield f"{count:,} {text} (first: {self.source.name(first)})"


def select(
    source: Source, processor: Processor, settings: DataSettings, limit: Limit | None, progress: bool
) -> Selection:
    sizes = source.index.sizes
    usable = sizes[:, 0] > 0
    bad = np.flatnonzero(~usable)
    for first in range(0, len(sizes), _BLOCK):
        if limit is not None:
            rows = first + np.flatnonzero(usable[first : first + _BLOCK])
            usable[rows] = fits(limit, sizes[rows])
    long = np.flatnonzero(~usable & (sizes[:, 0] > 0))
    caps, thinned_sizes = np.zeros(len(long), np.int64), np.zeros((len(long), 3), np.int64)
    if limit is not None and len(long) and settings.long_samples == "thin":
        caps, thinned_sizes = thin(source, long, processor, limit, settings.index_workers, progress)
    saved = caps > 0
    usable[long[saved]] = True
    return Selection(source, np.flatnonzero(usable), bad, long[~saved], long[saved], caps[saved], thinned_sizes[saved])
