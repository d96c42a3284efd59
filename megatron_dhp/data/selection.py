"""Which rows of a manifest are trained on, how thinly their videos are sampled, and what is wrong with the rest."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
from typing_extensions import Self

from megatron_dhp.data.escapes import printable
from megatron_dhp.data.index.source import Source
from megatron_dhp.data.index.store import LENGTH_FIELDS, RULES
from megatron_dhp.data.processors import Processor, VisionProcessor
from megatron_dhp.data.settings import DataSettings
from megatron_dhp.data.workers import map_in_chunks, progress_bar
from megatron_dhp.errors import DHPError
from megatron_dhp.outputs import OWN_FILE, write_output
from megatron_dhp.planner.sizes import SampleSize, SizeTable

# Sizes, as `Corpus.sizes` gives them, to bool [n]: which fit. The two samples of a pair come together, in their order.
Limit: TypeAlias = Callable[[np.ndarray], np.ndarray]

_BLOCK = 2**16  # rows that a limit sees at once, which bounds its temporaries
_SIZE = ("<i8", len(SampleSize._fields))
# The most frames that a row's videos may have, or 0 if no number will do; its size so, and with one more frame.
_THINNING = np.dtype([("frame_cap", "<i8"), ("fitting", *_SIZE), ("refused", *_SIZE)])


@dataclass(frozen=True)
class Selection:
    """The rows of one manifest, sorted into kinds. Each array of rows ascends, and holds pairs whole."""

    source: Source
    rows: int  # those that are used at all, from the first
    kept: np.ndarray  # the thinned among them
    bad: np.ndarray
    long: np.ndarray  # even when thinned, if that was asked for
    thinned: np.ndarray
    frame_caps: np.ndarray  # for each thinned row
    thinned_sizes: SizeTable

    def sizes(self, rows: np.ndarray) -> SizeTable:
        sizes = self.source.index.size_table(rows)
        if len(self.thinned):
            places = np.searchsorted(self.thinned, rows).clip(max=len(self.thinned) - 1)
            hit = self.thinned[places] == rows
            sizes.array[hit] = self.thinned_sizes[places[hit]]
        return sizes

    def opening_keys(self, rows: np.ndarray) -> np.ndarray:
        keys = self.source.index.column("openings")[rows].view(np.uint64)
        if len(self.thinned):
            places = np.searchsorted(self.thinned, rows).clip(max=len(self.thinned) - 1)
            hit = (self.thinned[places] == rows) & (keys != 0)
            keys[hit] += 2 * self.frame_caps[places[hit]].astype(np.uint64)  # keys are odd, so none becomes 0
        return keys

    def part(self, begin: float, end: float) -> Self:
        """Cut by rows of the manifest, so that skipping a sample moves no other from one part to the next."""
        sides = self.source.sides
        edges = [round(share * (self.rows // sides)) * sides for share in (begin, end)]
        first, last = np.searchsorted(self.kept, edges)
        return replace(self, kept=self.kept[first:last])

    def frame_cap(self, row: int) -> int | None:
        place = int(np.searchsorted(self.thinned, row))
        return int(self.frame_caps[place]) if row in self.thinned[place : place + 1] else None

    def problems(self, limit_name: str, *, bad: bool = True, long: bool = True) -> Iterator[str]:
        """A line for each row that is left out, with its place and the reason."""
        rows = np.union1d(self.bad if bad else self.bad[:0], self.long if long else self.long[:0])
        return (self.problem(row, limit_name) for row in rows[:: self.source.sides].tolist())

    def problem(self, row: int, limit_name: str) -> str:
        index = self.source.index
        size = max(map(SampleSize.of, index.sizes[row : row + self.source.sides]))
        reason = index.details(row).get("error") or (
            f"too long for {limit_name}: {size.tokens:,} tokens ({size.vision_tokens:,} of vision, from "
            f"{size.patches:,} patches)"
        )
        return f"{self.source.name(row)}: {printable(reason)}"

    def describe(self, limit_name: str, left_out: str) -> Iterator[str]:
        """Lines for the log: the lengths, and counts of whatever is not trained on as it was written."""
        if len(self.kept):
            sizes = self.sizes(self.kept)
            total, shares = sizes.total(), (0, 50, 90, 99, 100)
            low, median, high, higher, top = np.percentile(sizes.tokens, shares, method="inverted_cdf")
            yield f"tokens a sample: min {low:,}, median {median:,}, 90% {high:,}, 99% {higher:,}, max {top:,}"
            yield (
                f"{total.tokens:,} tokens in all, {total.vision_tokens / total.tokens:.0%} of them vision from "
                f"{total.patches:,} patches, and {total.supervised_tokens / total.tokens:.1%} supervised; "
                f"{np.count_nonzero(sizes.vision_tokens == 0):,} samples are text only"
            )
        groups = {
            f"{left_out} as bad": self.bad,
            f"{left_out} as too long for {limit_name}": self.long,
            f"thinned to fit {limit_name}": self.thinned,
        }
        notes = {text: (len(rows) // self.source.sides, rows[0]) for text, rows in groups.items() if len(rows)}
        for text, (count, first) in {**notes, **self.source.index.header["notes"]}.items():
            yield f"{count:,} {text} (first: {self.source.name(first)})"
        if shrunk := sorted(self.source.index.header["shrunk"], key=lambda entry: entry[0] * entry[1]):
            heights, widths, counts, firsts = zip(*shrunk, strict=True)
            middle = int(np.searchsorted(np.cumsum(counts), sum(counts) / 2))
            yield (
                f"{sum(counts):,} video(s) shrunk to fit --video-max-pixels: the median to {widths[middle]} x "
                f"{heights[middle]}, the smallest to {widths[0]} x {heights[0]} ({self.source.name(firsts[0])})"
            )


def select(
    source: Source, share: float, processor: Processor, settings: DataSettings, limit: Limit | None, progress: bool
) -> Selection:
    """Sorts the first `share` of the rows by whether they are sound and fit, and thins those that then would."""
    sides = source.sides
    sizes = source.index.sizes[: int(len(source.index) // sides * share) * sides]
    sound = sizes.any(axis=1)  # a bad row has no size
    usable = sound.copy()
    if limit is not None:
        for first in range(0, len(sizes), _BLOCK):
            rows = first + np.flatnonzero(sound[first : first + _BLOCK])
            usable[rows] = _fits(limit, sizes[rows], sides)
    long = np.flatnonzero(sound & ~usable)
    table = np.zeros(len(long), _THINNING)
    if limit is not None and len(long) and settings.long_samples == "thin" and isinstance(processor, VisionProcessor):
        table = _thin(source, long, processor, limit, settings.index_workers, progress)
    saved = table["frame_cap"] > 0
    usable[long[saved]] = True
    kept, bad, found = np.flatnonzero(usable), np.flatnonzero(~sound), table[saved]
    thinned_sizes = SizeTable(found["fitting"])
    return Selection(source, len(sizes), kept, bad, long[~saved], long[saved], found["frame_cap"], thinned_sizes)


def _fits(limit: Limit, sizes: np.ndarray, sides: int) -> np.ndarray:
    """For each sample, whether all of its row fit."""
    fits = np.asarray(limit(sizes[:, :LENGTH_FIELDS]), bool) if len(sizes) else np.empty(0, bool)
    return fits.reshape(-1, sides).all(axis=1).repeat(sides)


def _thin(
    source: Source, rows: np.ndarray, processor: VisionProcessor, limit: Limit, workers: int | None, progress: bool
) -> np.ndarray:
    """A `_THINNING` for each row. It is cached, and its two sizes show whether it is right for another limit too."""
    form = f"{RULES} {_THINNING.itemsize} {source.index.header['digest']}"
    key = hashlib.sha256(form.encode() + rows.tobytes()).hexdigest()[:16]
    path = source.index.path.with_suffix(f".{key}.thinned")
    table, stale = np.zeros(len(rows), _THINNING), np.ones(len(rows), bool)
    with suppress(OSError, ValueError):
        table = np.fromfile(path, _THINNING).reshape(table.shape)
        stale = _fits(limit, table["refused"], source.sides)
        thinned = table["frame_cap"] > 0
        stale[thinned] |= ~_fits(limit, table["fitting"][thinned], source.sides)
    if stale.any():
        found = []

        def search(chunk: list[int]) -> list[list[tuple[int, SampleSize, SampleSize]]]:
            return [_most_frames(source, processor, limit, row) for row in chunk]

        with (
            closing(map_in_chunks(search, iter(rows[stale][:: source.sides].tolist()), workers, source.name)) as chunks,
            progress_bar("thinning over-long videos", int(stale.sum()) // source.sides, progress) as bar,
        ):
            for _, results in chunks:
                found += [side for result in results for side in result]
                bar.update(len(results))
        table[stale] = found
        # The cache may be read-only.
        with (
            suppress(DHPError),
            write_output(path, OWN_FILE, "wb", as_private_as=source.records.most_private()) as file,
        ):
            file.write(table.tobytes())
    return table


def _most_frames(
    source: Source, processor: VisionProcessor, limit: Limit, first: int
) -> list[tuple[int, SampleSize, SampleSize]]:
    """A `_THINNING` for each sample of the record at this row. They have one cap, so that a pair sees the same."""
    rows = range(first, first + source.sides)
    samples = list(map(source.read, rows))
    cap, fitting, refused = 0, [SampleSize(0)] * len(rows), [SampleSize.of(source.index.sizes[row]) for row in rows]
    low, high = map(max, zip(*(processor.frame_caps(*sample) for sample in samples), strict=True))
    while low < high:
        middle = (low + high) // 2
        sizes = [each.size for each in processor.measure([processor.draft(*sample, middle) for sample in samples])]
        if _fits(limit, np.array(sizes, np.int64), len(rows))[0]:
            cap, fitting, low = middle, sizes, middle + 1
        else:
            refused, high = sizes, middle
    return [(cap, *each) for each in zip(fitting, refused, strict=True)]
