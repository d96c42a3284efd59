"""Manifests as one indexed collection of samples, whose sizes are known before anything is decoded."""

import hashlib
import os
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import chain, islice

import numpy as np
import torch
from typing_extensions import Self

from megatron_dhp.batch.sample import Sample
from megatron_dhp.data.blend import check_weights, manifests_of
from megatron_dhp.data.conversation import Medium
from megatron_dhp.data.index.cache import open_index
from megatron_dhp.data.index.source import Source
from megatron_dhp.data.index.store import LENGTH_FIELDS
from megatron_dhp.data.keys import frame_keys
from megatron_dhp.data.media.files import MediaInfo
from megatron_dhp.data.order import stream_order
from megatron_dhp.data.processors import Processor, VisionProcessor
from megatron_dhp.data.processors.pixels import Shown
from megatron_dhp.data.records import Records
from megatron_dhp.data.rows.columns import parse_columns
from megatron_dhp.data.selection import Limit, Selection, select
from megatron_dhp.data.settings import DataSettings
from megatron_dhp.errors import DHPError
from megatron_dhp.planner.sizes import SampleSize, SizeTable

_PROBLEMS_SHOWN = 20
_SAMPLES_FOR_FRAME_SIZE = 32


class BrokenMediaError(DHPError):
    """A media file that was sound when it was indexed cannot be decoded now."""


class Corpus:
    """The usable samples of all manifests, numbered through from 0. It survives a fork and a pickle.

    In a corpus of `pairs`, sample 2p is the chosen side of pair p, and 2p + 1 the rejected one.
    """

    def __init__(
        self, selections: Sequence[Selection], weights: Sequence[float], processor: Processor, limit_name: str
    ) -> None:
        self.processor = processor
        self._selections, self._weights, self._limit_name = list(selections), list(weights), limit_name
        self._lengths = [len(selection.kept) for selection in selections]
        self._starts = np.cumsum([0, *self._lengths])
        self._opener = os.getpid()
        self._sides = selections[0].source.sides
        self.pairs = self._sides == 2
        self.rows = len(self) // self._sides  # samples, or pairs: the places of the stream that an epoch takes

    def __len__(self) -> int:
        return int(self._starts[-1])

    def sizes(self, indices: Sequence[int] | np.ndarray) -> np.ndarray:
        """int64 [n, 3]: tokens, vision tokens and patches."""
        return np.ascontiguousarray(self.size_table(indices).array[:, :LENGTH_FIELDS])

    def size_table(self, indices: Sequence[int] | np.ndarray) -> SizeTable:
        """The whole sizes, with the counts of supervised tokens."""
        sizes = np.empty((np.size(indices), len(SampleSize._fields)), np.int64)
        for selection, places, rows in self._find_all(indices):
            sizes[places] = selection.sizes(rows)
        return SizeTable(sizes)

    def opening_keys(self, indices: Sequence[int] | np.ndarray) -> np.ndarray:
        """uint64 [n], from the index alone: a filter for samples that may share a prefix. 0 shares with none.

        Samples of one key have the same tokens and frames up to the end of their first medium. Where none comes before
        the first answer, they have the same first 128 tokens or more, or the same shorter prompt, all unsupervised.
        """
        keys = np.empty(np.size(indices), np.uint64)
        for selection, places, rows in self._find_all(indices):
            keys[places] = selection.opening_keys(rows)
        return keys

    def media_keys(self, index: int) -> list[Hashable]:
        """For each of `sample(index).frames`, a key that is equal only for equal pixels. It opens no media."""
        root = self._find(index)[0].source.root
        return [key for medium, info, shown in self.media(index) for key in frame_keys(medium, root, info, shown)]

    def media(self, index: int) -> list[tuple[Medium, MediaInfo, Shown]]:
        """The sample's media, each as its row has it, as its file is, and as the model sees it."""
        selection, row = self._find(index)
        conversation, infos = selection.source.read(row)
        shown = self.processor.show(conversation, infos, selection.frame_cap(row))
        return list(zip(conversation.media, infos, shown, strict=True))

    def samples_of(self, row: int) -> range:
        """The sample or the pair of a row, counted from 0 through all manifests. It raises for one that is left out."""
        first, sides = row * self._sides, self._sides
        for selection, start in zip(self._selections, self._starts.tolist(), strict=False):
            if first < selection.rows:
                place = int(np.searchsorted(selection.kept, first))
                if first not in selection.kept[place : place + 1]:
                    raise DHPError(selection.problem(first, self._limit_name))
                return range(start + place, start + place + sides)
            first -= selection.rows
        raise IndexError(f"the data has {sum(selection.rows for selection in self._selections) // sides:,} rows")

    def name(self, index: int) -> str:
        selection, row = self._find(index)
        return selection.source.name(row)

    def sample(self, index: int) -> Sample:
        """The sample's tokens, positions and frames. It reads one row of the manifest, and opens no media."""
        selection, row = self._find(index)
        sample = self.processor.describe(self.name(index), *selection.source.read(row), selection.frame_cap(row))
        if len(sample.tokens) != (indexed := selection.sizes(np.array([row]))[0].tokens):
            raise DHPError(
                f"{sample.name}: {len(sample.tokens)} tokens, but the index says {indexed}: "
                f"delete {selection.source.index.path} and start the job again"
            )
        return sample

    def decode(self, index: int, frames: Sequence[int] | Mapping[int, np.ndarray]) -> list[np.ndarray]:
        """uint8 [pictures, height, width, 3] for these entries of `sample(index).frames`, in the order given.

        Where they are mapped to arrays, those are filled in place of new ones.
        """
        selection, row = self._find(index)
        processor, root = self.processor, selection.source.root
        pixels: dict[int, np.ndarray] = {}
        first, asked = 0, set(map(int, frames))
        for medium, info, shown in self.media(index):
            own = {number: view for number, view in enumerate(shown.views, first) if number in asked}
            first += len(shown.views)
            if not own or not isinstance(processor, VisionProcessor):
                continue
            from megatron_dhp.data.media.reader import read_pictures  # needs the vision extra

            targets = [frames[number] for number in own] if isinstance(frames, Mapping) else None
            read = partial(read_pictures, medium, root, info)
            try:
                with self._single_threaded_in_worker():
                    decoded = processor.pixel_format(shown.video).cut(list(own.values()), read, targets)
            except DHPError as error:
                selection.source.refuse_replaced_media(row, unless_broken=True)
                raise BrokenMediaError(f"{self.name(index)}: {error}") from None
            pixels.update(zip(own, decoded, strict=True))
        selection.source.refuse_replaced_media(row)
        if len(pixels) != len(asked):
            raise IndexError(f"frames {sorted(asked - pixels.keys())} of a sample with {first}")
        return [pixels[int(number)] for number in frames]

    def patches_per_frame(self) -> int:
        """The typical size of a frame: the mean, weighted by patches as the encoder's work is."""
        indices = np.unique(np.linspace(0, len(self) - 1, _SAMPLES_FOR_FRAME_SIZE).astype(int))
        patches = np.array([frame.patches for index in indices for frame in self.sample(int(index)).frames], float)
        return round(patches @ patches / patches.sum()) if len(patches) else 1

    def order(self, start: int, count: int, seed: int) -> np.ndarray:
        """int64: the samples at these positions of the endless stream. A pair takes one, and gives both sides."""
        lengths = [length // self._sides for length in self._lengths]
        return self._sides_of_rows(stream_order(lengths, self._weights, int(start), int(count), int(seed)))

    def _sides_of_rows(self, rows: np.ndarray) -> np.ndarray:
        """Each row's sample, or both of its pair."""
        return (rows[:, None] * self._sides + np.arange(self._sides)).reshape(-1)

    def part(self, begin: float, end: float, name: str = "the part") -> Self:
        """The samples in this stretch, from 0 to 1, of each manifest. `name` is for the error if one has none."""
        parts = [selection.part(begin, end) for selection in self._selections]
        for part in parts:
            if not len(part.kept):
                raise DHPError(
                    f"{name} holds no usable sample of the {part.rows // self._sides:,} in {part.source.manifest}: "
                    "make it larger, or add samples"
                )
        return type(self)(parts, self._weights, self.processor, self._limit_name)

    @cached_property
    def fingerprint(self) -> str:
        """Identifies the stream for a resume: its records, sizes, weights and thinning, wherever the files lie."""
        digest = hashlib.sha256()
        for selection, weight in zip(self._selections, self._weights, strict=True):
            digest.update(f"{selection.source.index.header['digest']} {weight / sum(self._weights):.12g}".encode())
            for rows in (selection.kept, selection.thinned, selection.frame_caps):
                digest.update(np.array([len(rows)], "<i8").tobytes() + rows.astype("<i8").tobytes())
        return digest.hexdigest()

    def most_private_file(self) -> str:
        """Of the manifests' files. Whatever shows their rows should have no more readers."""
        return Records([selection.source.records.most_private() for selection in self._selections]).most_private()

    def problems(self) -> Iterator[str]:
        """A line for every sample that is left out, with its place and the reason."""
        return chain.from_iterable(selection.problems(self._limit_name) for selection in self._selections)

    def summary(self, left_out: str = "skipped") -> list[str]:
        """Lines for the log: the lengths, and counts of whatever is not trained on as it was written."""
        lines = []
        for selection, weight in zip(self._selections, self._weights, strict=True):
            share = f", {weight / (sum(self._weights) or 1):.1%} of the stream" if len(self._selections) > 1 else ""
            count, files = len(selection.kept) // self._sides, len(selection.source.records.names)
            share = f" in {files:,} files{share}" if files > 1 else share
            lines.append(f"{selection.source.manifest}: {count:,} {'pairs' if self.pairs else 'samples'}{share}")
            lines += ["  " + line for line in selection.describe(self._limit_name, left_out)]
        return lines

    def refuse_problems(self, settings: DataSettings, shown: int) -> None:
        """Raises unless the settings allow what is left out, and lists `shown` of those samples."""
        parts, limit_name = self._selections, self._limit_name
        stop_bad = settings.bad_samples == "stop"
        stop_long = settings.long_samples == "stop" or (stop_bad and settings.long_samples != "skip")
        bad = sum(len(part.bad) for part in parts) // self._sides * stop_bad
        long = sum(len(part.long) for part in parts) // self._sides * stop_long
        if bad or long:
            found = chain.from_iterable(part.problems(limit_name, bad=stop_bad, long=stop_long) for part in parts)
            lines = list(islice(found, shown))
            if lines and bad + long > shown:
                lines.append(f"and {bad + long - shown:,} more; `megatron-dhp index` lists them all")
            remedies = [f"{bad:,} bad sample(s): correct them, or pass --bad-samples skip"] if bad else []
            if long:
                thinner = "shorten them" if settings.long_samples == "thin" else "pass --long-samples thin"
                remedies.append(f"{long:,} sample(s) too long for {limit_name}: {thinner}, or pass --long-samples skip")
            raise DHPError("\n  ".join(["; ".join(remedies), *lines]))
        for part in parts:
            if not len(part.kept):
                first = next(part.problems(limit_name), "it is empty")
                raise DHPError(f"{part.source.manifest} has no usable sample ({first})")

    def _find_all(self, indices: Sequence[int] | np.ndarray) -> Iterator[tuple[Selection, np.ndarray, np.ndarray]]:
        """Each manifest, with the places among `indices` of its samples, and their rows in it."""
        wanted = np.asarray(indices, np.int64).reshape(-1)
        if len(wanted) and not 0 <= wanted.min() <= wanted.max() < len(self):
            raise IndexError(f"samples {wanted.min()} to {wanted.max()} of {len(self)}")
        for selection, start, end in zip(self._selections, self._starts, self._starts[1:], strict=False):
            own = (start <= wanted) & (wanted < end)
            yield selection, own, selection.kept[wanted[own] - start]

    def _find(self, index: int) -> tuple[Selection, int]:
        if not 0 <= index < len(self):
            raise IndexError(f"sample {index} of {len(self)}")
        place = int(np.searchsorted(self._starts, index, side="right")) - 1
        return self._selections[place], int(self._selections[place].kept[index - self._starts[place]])

    @contextmanager
    def _single_threaded_in_worker(self) -> Iterator[None]:
        """Keeps torch to one thread in a forked process, which would wait for ever for its parent's OpenMP threads."""
        threads = torch.get_num_threads()
        limited = threads > 1 and os.getpid() != self._opener
        if limited:
            torch.set_num_threads(1)
        try:
            yield
        finally:
            if limited:
                torch.set_num_threads(threads)


def open_corpus(
    manifests: Sequence[tuple[float | None, str]],
    processor: Processor,
    settings: DataSettings,
    *,
    limit: Limit | None = None,
    limit_name: str = "the limit",
    progress: bool = True,
    check_media: bool = True,
    split: str = "train",
) -> Corpus:
    """Opens (weight, path) pairs, and builds the indexes that are missing or out of date.

    A path may be one of InternVL's meta files, which stands for the manifests that it lists. Of a folder that has
    several splits, `split` is taken: "train", "valid" or "test".
    A weight is a path's share of the stream; if all are None, shares follow the numbers of samples. `limit`
    tells which sizes fit, and `limit_name` completes "too long for ...". `check_media` looks for changed media
    files, at one stat each: a rank that opens after another has checked can leave it off.
    """
    corpus = survey_corpus(manifests, processor, settings, limit, limit_name, progress, check_media, split=split)
    corpus.refuse_problems(settings, _PROBLEMS_SHOWN)
    return corpus


def survey_corpus(
    manifests: Sequence[tuple[float | None, str]],
    processor: Processor,
    settings: DataSettings,
    limit: Limit | None,
    limit_name: str,
    progress: bool,
    check_media: bool = True,
    decode: bool = False,
    split: str = "train",
) -> Corpus:
    """As `open_corpus`, but leaves out bad and over-long samples whatever the settings say."""
    check_weights(manifests)
    selections: list[Selection] = []
    weights: list[float] = []
    for weight, path in manifests:
        counts = []
        for manifest in manifests_of(path, settings, "image_max_tiles" in processor.sampling_settings, split):
            index = open_index(manifest, processor, settings, progress=progress, check_media=check_media, decode=decode)
            share = min(1, manifest.repeats)
            selections.append(select(Source(manifest, index), share, processor, settings, limit, progress))
            counts.append(len(selections[-1].kept) * max(1, manifest.repeats))
        weights += [weight * (count / (sum(counts) or 1)) for count in counts] if weight else counts
    found = {name for selection in selections for name in selection.source.index.header["columns"]}
    missing = [(theirs, ours) for theirs, ours in parse_columns(settings.columns) if theirs not in found]
    if split != "train":  # held-out data may have our names already
        missing = [(theirs, ours) for theirs, ours in missing if ours and ours not in found]
    if missing:
        paths = ", ".join(path for _, path in manifests)
        raise DHPError(
            f"--columns names {missing[0][0]!r}, which no row of {paths} has: write THEIRS=OURS, or correct it"
        )
    return Corpus(selections, weights, processor, limit_name)
