"""Sample sizes for a simulation: from a table of lengths, a size index or a manifest."""

import dataclasses
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from megatron_dhp.config.values import LARGEST_COUNT
from megatron_dhp.data.settings import DataSettings, flag
from megatron_dhp.errors import DHPError
from megatron_dhp.files import load_json
from megatron_dhp.planner import Problem, SizeTable
from megatron_dhp.planner.memory import patch_charges
from megatron_dhp.planner.models import TOKENS_PER_FRAME, Model
from megatron_dhp.registry import Encoder
from megatron_dhp.tools.simulate.table import Table, read_table

_FPS = 2.0
_TOKENS_PER_WORD = 1.3
_TEMPLATE_TOKENS = 16  # of the chat template, around a sample's words
_MOST_TILES = 12
_USUAL_ENCODER = Encoder(
    layers=1, hidden=1, ffn_hidden=1, patch=16, merge=2, frames_per_span=2
)  # counts for a text model
_TABLE_SETTINGS = ("video_fps", "video_max_frames", "long_samples")


@dataclass(frozen=True)
class Lengths:
    """The samples of one input."""

    sizes: SizeTable
    name: Callable[[int], str]  # of a sample, for messages
    notes: list[str] = field(default_factory=list)  # what was assumed or left out


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How a table's durations and sizes in pixels become tokens. None is the default, or what the table gives."""

    data: DataSettings = field(default_factory=DataSettings)
    tokens_per_frame: int | None = None
    source_fps: float | None = None


def load_lengths(path: str, model: Model, sampling: Sampling) -> Lengths:
    path = os.path.expanduser(path)
    try:
        with open(path, "rb") as file:
            start = file.read(256)
    except OSError as error:
        raise DHPError(f"cannot read {path}: {error.strerror}; check the path") from None
    opening = bytes(byte for byte in start if 32 < byte < 127)[:2]  # past any byte-order mark, in any UTF
    if path.endswith(".index"):
        _refuse_settings(sampling, f"the index {path}", ("long_samples",))
        return _from_index(path)
    if opening[:1] == b"[" and opening[1:].isdigit():
        _refuse_settings(sampling, f"the list {path}", ("long_samples",))
        return _from_list(path)
    if opening[:1] in (b"[", b"{") or path.lower().endswith((".json", ".jsonl")):
        _refuse_settings(
            sampling, f"the manifest {path}", tuple(each.name for each in dataclasses.fields(DataSettings))
        )
        return _from_manifest(path, model, sampling.data)
    _refuse_settings(sampling, f"the table {path}", (*_TABLE_SETTINGS, "tokens_per_frame", "source_fps"))
    return _from_table(read_table(path), model.encoder or _USUAL_ENCODER, sampling)


def longest_like(problem: Problem, sizes: SizeTable) -> np.ndarray:
    """For each sample, a length that the pool holds at its ratio of patches to tokens: its own, if it fits."""
    memory = sizes.tokens + patch_charges(sizes, problem.cost.tokens_per_patch)
    sure = problem.longest_sample() - (problem.pack_multiple + 3) * problem.ranks  # whatever the rounding
    return np.where(problem.holds(sizes), sizes.tokens, np.floor(sizes.tokens * (sure / memory))).astype(np.int64)


def limit_lengths(lengths: Lengths, longest: np.ndarray, policy: str | None, limit_name: str) -> Lengths:
    """Deals with samples that have more tokens than their entry of `longest`, as --long-samples says."""
    sizes = lengths.sizes
    over = sizes.tokens > longest
    if not over.any():
        return lengths
    count = f"{over.sum():,} of {len(sizes):,} samples"
    if policy == "skip" and not over.all():
        kept = np.flatnonzero(~over)
        note = f"left out {count}, too long for {limit_name}"
        return Lengths(sizes[kept], lambda sample: lengths.name(int(kept[sample])), [*lengths.notes, note])
    if policy == "thin" and longest.min() >= 1:
        shrunk = SizeTable(np.floor(sizes.array * np.minimum(longest / sizes.tokens, 1)[:, None]).astype(np.int64))
        shrunk.tokens[:] = np.minimum(sizes.tokens, longest)
        return Lengths(shrunk, lengths.name, [*lengths.notes, f"shortened {count} to fit {limit_name}"])
    worst = int(np.where(over, sizes.tokens, 0).argmax())
    raise DHPError(
        f"{count} are too long for {limit_name}; the longest is {lengths.name(worst)}, with {sizes[worst].tokens:,} "
        "tokens. Raise the limit, or pass --long-samples thin or --long-samples skip"
    )


def _refuse_settings(sampling: Sampling, source: str, usable: tuple[str, ...]) -> None:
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
    return Lengths(sizes, lambda sample: f"entry {sample} of {path}")


def _from_index(path: str) -> Lengths:
    from megatron_dhp.data.index.store import SizeIndex

    if (index := SizeIndex.try_open(Path(path))) is None:
        raise DHPError(f"{path} is not a size index of this release; give its manifest, and it is built again")
    rows, lines = np.flatnonzero(SizeTable(index.sizes).tokens), index.column("lines")
    if not len(rows):
        raise DHPError(f"{path} has no usable sample; `megatron-dhp index` on its manifest says why")
    notes = [f"left out {len(index) - len(rows):,} bad samples"] if len(rows) < len(index) else []
    return Lengths(
        SizeTable(index.sizes[rows]), lambda sample: f"line {lines[rows[sample]]} of the manifest of {path}", notes
    )


def _from_manifest(path: str, model: Model, settings: DataSettings) -> Lengths:
    # Imported late: these load torch and transformers.
    from megatron_dhp.data.corpus import open_corpus
    from megatron_dhp.data.processors import load_processor

    corpus = open_corpus(
        [(None, path)],
        load_processor(model.checkpoint.name if model.checkpoint.on_hub else str(model.checkpoint.folder), settings),
        settings,
    )
    left_out = sum(1 for _ in corpus.problems())
    notes = [f"left out {left_out:,} bad samples"] if left_out else []
    return Lengths(SizeTable(corpus.sizes(np.arange(len(corpus)))), corpus.name, notes)


def _from_table(table: Table, encoder: Encoder, sampling: Sampling) -> Lengths:
    columns, zeros = table.columns, np.zeros(len(table.lines))
    notes = [f"ignored the column(s) {', '.join(table.ignored)}"] if table.ignored else []
    if "vision_tokens" in columns:
        vision = columns["vision_tokens"]
    elif "tokens" in columns:
        vision = zeros
        if media := [name for name in ("duration_s", "frames", "width", "height") if name in columns]:
            notes.append(f"took tokens as text and ignored {', '.join(media)}; add vision_tokens to charge the encoder")
    else:
        vision = _video_tokens(table, encoder, sampling, notes)
        vision = np.where(vision > 0, vision, _image_tokens(table, encoder))
    if "tokens" in columns:
        tokens = columns["tokens"]
    elif "text_tokens" in columns:
        tokens = vision + columns["text_tokens"]
    else:
        words = columns.get("text_words", zeros)
        tokens = vision + np.floor(_TOKENS_PER_WORD * words) + _TEMPLATE_TOKENS * (vision + words > 0)
        notes.append(f"assumed {_TOKENS_PER_WORD} tokens a word, and {_TEMPLATE_TOKENS} for the chat template")
    patches = columns.get("patches", vision * encoder.patches_per_token)
    if (bad := (tokens < 1) | (vision > tokens) | (np.maximum(tokens, patches) > LARGEST_COUNT)).any():
        row = int(bad.argmax())
        raise DHPError(
            f"{table.path}:{table.lines[row]}: the sample comes to {tokens[row]:,.0f} tokens, {vision[row]:,.0f} of "
            "them vision tokens; correct or remove the line"
        )
    sizes = SizeTable.from_columns(tokens=tokens, vision_tokens=vision, patches=patches)
    return Lengths(sizes, lambda sample: f"{table.path}:{table.lines[sample]}", notes)


def _pixels(table: Table) -> np.ndarray:
    zeros = np.zeros(len(table.lines))
    return table.columns.get("width", zeros) * table.columns.get("height", zeros)


def _video_tokens(table: Table, encoder: Encoder, sampling: Sampling, notes: list[str]) -> np.ndarray:
    """0 for rows that are not videos."""
    columns, zeros = table.columns, np.zeros(len(table.lines))
    seconds, frames = columns.get("duration_s", zeros), columns.get("frames", zeros)
    source_fps = columns.get("fps", zeros)
    source_fps = np.where(source_fps > 0, source_fps, sampling.source_fps or 0)
    seconds = np.where((seconds == 0) & (source_fps > 0), frames / np.maximum(source_fps, 1e-9), seconds)
    fps = sampling.data.video_fps or _FPS
    if (seconds > 0).any():
        notes.append(f"sampled videos at {fps:g} frames a second (--video-fps)")
    if ((seconds == 0) & (frames > 0)).any():
        notes.append("took frames as already sampled; if they are all the frames of a file, give --source-fps")
    if ("duration_s" in columns or "frames" in columns) and (still := np.sum(seconds + frames == 0)):
        notes.append(f"took {still:,} row(s) without a duration or frames as images or text")
    frames = np.where(seconds > 0, np.maximum(np.round(seconds * fps), 1), frames)
    spans = np.ceil(np.minimum(frames, sampling.data.video_max_frames or np.inf) / encoder.frames_per_span)
    per_frame = sampling.tokens_per_frame or encoder.tile_tokens or TOKENS_PER_FRAME
    by_size = (_pixels(table) > 0) & (not sampling.tokens_per_frame and not encoder.tile_tokens)
    if ((spans > 0) & ~by_size).any():
        notes.append(f"counted {per_frame} tokens a frame (--tokens-per-frame)")
    by_pixels = np.maximum(np.round(_pixels(table) / encoder.pixels_per_token), 1)
    return spans * np.where(by_size, by_pixels, per_frame * encoder.frames_per_span)


def _image_tokens(table: Table, encoder: Encoder) -> np.ndarray:
    tokens = np.ceil(_pixels(table) / encoder.pixels_per_token)
    if not encoder.tile_tokens:
        return tokens
    tiles = np.clip(np.round(tokens / encoder.tile_tokens), tokens > 0, _MOST_TILES)
    return (tiles + (tiles > 1)) * encoder.tile_tokens  # several tiles come with a thumbnail
