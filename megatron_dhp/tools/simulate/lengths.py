"""Sample sizes for a simulation: from a table of lengths, a size index or a manifest."""

import dataclasses
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from megatron_dhp.config.refusals import flag
from megatron_dhp.config.values import LARGEST_COUNT
from megatron_dhp.data.settings import DataSettings
from megatron_dhp.data.shards import names_shards
from megatron_dhp.errors import DHPError
from megatron_dhp.files import decode, load_json
from megatron_dhp.outputs import is_stream
from megatron_dhp.planner import Problem, SampleSize, SizeTable
from megatron_dhp.planner.load import patch_charges
from megatron_dhp.planner.models import Model
from megatron_dhp.planner.prefixes import Marks
from megatron_dhp.tools.simulate.media import SAMPLING_SETTINGS, size_media
from megatron_dhp.tools.simulate.table import Table, read_table

_TOKENS_PER_WORD = 1.3
_TEMPLATE_TOKENS = 16  # of the chat template, around a sample's words
_TABLE_SETTINGS = (*SAMPLING_SETTINGS, "long_samples", "tokens_per_frame", "source_fps")
_OPENING_BYTES = 4096
_ALL_TEXT = "took all text as supervised"


@dataclass(frozen=True)
class Lengths:
    """The samples of one input."""

    sizes: SizeTable
    name: Callable[[int], str]  # of a sample, for messages
    notes: list[str] = field(default_factory=list)  # what was assumed or left out
    patches_per_frame: int | None = None  # of a typical frame, where the input tells
    marks: Callable[[Sequence[int]], dict[int, Marks]] = lambda samples: {}  # by place, of those that may share
    pairs: bool = False  # every two samples are drawn, and placed, together


@dataclass(frozen=True, kw_only=True)
class TableSampling:
    """How a table's durations and sizes in pixels become tokens. None is the default, or what the table gives."""

    data: DataSettings = field(default_factory=DataSettings)
    tokens_per_frame: int | None = None
    source_fps: float | None = None


def load_lengths(path: str, model: Model, sampling: TableSampling) -> Lengths:
    path = os.path.expanduser(path)
    opening = "{" if names_shards(path) else _opening(path)  # shards hold a manifest's rows
    if path.endswith(".index"):
        _refuse_settings(sampling, f"the index {path}", ("long_samples",))
        return _from_index(path)
    if re.match(r"\[[\s[]*[-0-9]", opening):
        _refuse_settings(sampling, f"the list {path}", ("long_samples",))
        return _from_list(path)
    if re.match(r"\[?\s*\{", opening) or path.lower().endswith((".json", ".jsonl")):
        _refuse_settings(
            sampling, f"the manifest {path}", tuple(each.name for each in dataclasses.fields(DataSettings))
        )
        return _from_manifest(path, model, sampling.data)
    _refuse_settings(sampling, f"the table {path}", _TABLE_SETTINGS)
    return _from_table(read_table(path), model, sampling)


def typical_patches(patches: np.ndarray, weights: np.ndarray) -> int | None:
    """The mean of frames' sizes, where each counts as much as the patches that have it. None if there are none."""
    return round(np.average(patches, weights=weights)) if weights.any() else None


def longest_like(problem: Problem, sizes: SizeTable) -> np.ndarray:
    """For each sample, a length that the pool holds at its ratio of patches to tokens: its own, if it fits."""
    per_row = problem.least_tokens_per_row(problem.degrees()[-1])
    memory = sizes.tokens * per_row + patch_charges(sizes, problem.cost.tokens_per_patch)
    sure = problem.longest_sample() * per_row - (problem.pack_multiple + 3) * problem.ranks  # whatever the rounding
    return np.where(problem.holds(sizes), sizes.tokens, np.floor(sizes.tokens * (sure / memory))).astype(np.int64)


def limit_lengths(lengths: Lengths, longest: np.ndarray, policy: str | None, limit_name: str) -> Lengths:
    """Deals with samples that have more tokens than their entry of `longest`, as --long-samples says."""
    sizes = lengths.sizes
    over = sizes.tokens > longest
    if not over.any():
        return lengths
    if lengths.pairs and policy == "skip":
        over = over.reshape(-1, 2).any(axis=1).repeat(2)
    count = f"{over.sum():,} of {len(sizes):,} samples"
    if policy == "skip" and not over.all():
        kept = np.flatnonzero(~over)
        note = f"left out {count}, too long for {limit_name}"
        return dataclasses.replace(
            lengths,
            sizes=sizes[kept],
            name=lambda row: lengths.name(int(kept[row])),
            marks=lambda rows: lengths.marks(kept[list(rows)].tolist()),
            notes=[*lengths.notes, note],
        )
    if policy == "thin" and longest.min() >= 1:
        shrunk = SizeTable(np.floor(sizes.array * np.minimum(longest / sizes.tokens, 1)[:, None]).astype(np.int64))
        shrunk.tokens[:] = np.minimum(sizes.tokens, longest)
        text = shrunk.tokens - shrunk.vision_tokens  # fewer frames leave the answer as it is
        shrunk.supervised_tokens[:] = np.maximum(shrunk.supervised_tokens, np.minimum(sizes.supervised_tokens, text))
        return dataclasses.replace(
            lengths,
            sizes=shrunk,
            marks=lambda rows: {n: marks for n, marks in lengths.marks(rows).items() if not over[rows[n]]},
            notes=[*lengths.notes, f"shortened {count} to fit {limit_name}"],
        )
    worst = int(np.where(over, sizes.tokens, 0).argmax())
    raise DHPError(
        f"{count} are too long for {limit_name}; the longest is {lengths.name(worst)}, with {sizes[worst].tokens:,} "
        "tokens. Raise the limit, or pass --long-samples thin or --long-samples skip"
    )


def _opening(path: str) -> str:
    """The text with which a file begins. A pipe can be read only once, so it has none, and holds a table."""
    if is_stream(path):
        return ""
    try:
        with open(path, "rb") as file:
            return "".join(decode([file.read(_OPENING_BYTES)], "replace")[0]).lstrip()
    except OSError as error:
        raise DHPError(f"cannot read {path}: {error.strerror}; check the path") from None


def _refuse_settings(sampling: TableSampling, source: str, usable: tuple[str, ...]) -> None:
    given = {"tokens_per_frame": sampling.tokens_per_frame, "source_fps": sampling.source_fps}
    given |= {
        each.name: getattr(sampling.data, each.name)
        for each in dataclasses.fields(DataSettings)
        if getattr(sampling.data, each.name) != each.default
    }
    if unused := [name for name, value in given.items() if value is not None and name not in usable]:
        raise DHPError(f"{flag(unused[0])} has no effect on {source}; drop it")


def _from_list(path: str) -> Lengths:
    entries = load_json(path)
    try:
        sizes = SizeTable.checked([entry if isinstance(entry, list) else [entry] for entry in entries])
    except DHPError as error:
        raise DHPError(f"{path}: {error}") from None
    counted = all(isinstance(entry, list) and len(entry) == len(SampleSize._fields) for entry in entries)
    notes = [] if counted else [f"{_ALL_TEXT}, where an entry has no fourth number"]
    return Lengths(sizes, lambda sample: f"entry {sample} of {path}", notes)


def _from_index(path: str) -> Lengths:
    from megatron_dhp.data.index.store import SizeIndex

    if (index := SizeIndex.try_open(Path(path))) is None:
        raise DHPError(f"{path} is not a size index of this release; give its manifest, and it is built again")
    rows, lines = np.flatnonzero(SizeTable(index.sizes).tokens), index.column("lines")
    if not len(rows):
        raise DHPError(f"{path} has no usable sample; `megatron-dhp index` on its manifest says why")
    notes = [f"left out {len(index) - len(rows):,} bad samples"] if len(rows) < len(index) else []
    if not index.counts_supervised:
        notes.append(f"{_ALL_TEXT}, as this index has no counts; give its manifest")
    return Lengths(
        index.size_table(rows), lambda sample: f"line {lines[rows[sample]]} of the manifest of {path}", notes
    )


def _from_manifest(path: str, model: Model, settings: DataSettings) -> Lengths:
    # Imported late: these load torch and transformers.
    from megatron_dhp.data.corpus import open_corpus
    from megatron_dhp.data.corpus_steps import corpus_marks
    from megatron_dhp.data.processors import load_processor

    corpus = open_corpus(
        [(None, path)],
        load_processor(model.checkpoint.name if model.checkpoint.on_hub else str(model.checkpoint.folder), settings),
        settings,
    )
    left_out = sum(1 for _ in corpus.problems())
    notes = [f"left out {left_out:,} bad samples"] if left_out else []
    sizes = corpus.size_table(np.arange(len(corpus)))
    per_frame = corpus.patches_per_frame() if sizes.patches.any() else None
    return Lengths(
        sizes, corpus.name, notes, per_frame, lambda rows: corpus_marks(corpus, rows, corpus.sample), corpus.pairs
    )


def _from_table(table: Table, model: Model, sampling: TableSampling) -> Lengths:
    columns, per_token = table.columns, model.encoder.patches_per_token if model.encoder else 4
    notes = [f"ignored the column(s) {', '.join(table.ignored)}"] if table.ignored else []
    markers, per_frame = 0, None
    if "vision_tokens" in columns or "tokens" in columns:
        vision = columns.get(
            "vision_tokens", table.column("tokens") - columns.get("text_tokens", table.column("tokens"))
        )
        patches = vision * per_token
    else:
        media = size_media(table, model, sampling.data, sampling.tokens_per_frame, sampling.source_fps, notes)
        vision, patches, frames, markers = np.array([size[:-1] for size in media], float).T
        per_frame = typical_patches(patches / np.maximum(frames, 1), patches)
    if "tokens" in columns:
        tokens = columns["tokens"]
    elif "text_tokens" in columns:
        tokens = vision + markers + columns["text_tokens"]
    else:
        words = table.column("text_words")
        tokens = vision + markers + np.floor(_TOKENS_PER_WORD * words) + _TEMPLATE_TOKENS * (vision + words > 0)
        notes.append(f"assumed {_TOKENS_PER_WORD} tokens a word, and {_TEMPLATE_TOKENS} for the chat template")
    patches = columns.get("patches", patches)
    if (bad := (tokens < 1) | (vision < 0) | (vision > tokens) | (np.maximum(tokens, patches) > LARGEST_COUNT)).any():
        row = int(bad.argmax())
        raise DHPError(
            f"{table.place(row)}: the sample comes to {tokens[row]:,.0f} tokens, {vision[row]:,.0f} of them vision "
            "tokens; correct or remove the line"
        )
    counted = table.column("supervised_tokens")
    supervised = np.where(counted > 0, counted, tokens - vision - markers)
    if not counted.all():
        notes.append(f"{_ALL_TEXT} in {np.count_nonzero(counted == 0):,} row(s) without supervised_tokens")
    if (bad := supervised > tokens).any():
        row = int(bad.argmax())
        raise DHPError(
            f"{table.place(row)}: the sample comes to {tokens[row]:,.0f} tokens, fewer than its {supervised[row]:,.0f} "
            "supervised ones; correct or remove the line"
        )
    sizes = SizeTable.from_columns(tokens=tokens, vision_tokens=vision, patches=patches, supervised_tokens=supervised)
    return Lengths(sizes, table.place, notes, per_frame)
