"""A row's images and videos: which file goes where in the turns, and how each is to be sampled."""

import math
import re
from collections.abc import Sequence
from reprlib import repr as brief
from typing import NamedTuple

from megatron_dhp.data.conversation import IMAGE_SUFFIXES, Json, Medium, Sampling, Stored
from megatron_dhp.data.rows.embedded import BYTES_KEYS, decoded, is_embedded_picture, path_or_bytes
from megatron_dhp.data.rows.values import Fields, fields_of, is_blank, one_of, quantity
from megatron_dhp.errors import DHPError

KINDS = ("image", "video")
MAX_MEDIA = 10_000
OTHER_MEDIA_KEYS = frozenset(  # they may name a file to show, or only say where something came from
    kind + ending for kind in (*KINDS, "img") for ending in ("_path", "_paths", "_file", "_files", "_url", "_urls")
) | {"img", "imgs"}

# Each field of Sampling with its greatest value.
_OF_PICTURES = {"min_pixels": 2**27, "max_pixels": 10**12, "resized_height": 2**14, "resized_width": 2**14}
_OF_IMAGES = {**_OF_PICTURES, "min_tiles": 256, "max_tiles": 256}
_OF_VIDEOS = {
    **_OF_PICTURES,
    "total_pixels": 10**12,
    **dict.fromkeys(("nframes", "sample_fps", "min_frames", "max_frames"), 10**6),
}
_SAMPLING = {"image": _OF_IMAGES, "video": _OF_VIDEOS}
_TIMING = {"image": (), "video": ("start", "end", "fps")}
_OTHER_NAMES = {
    "start": ("start_time", "video_start"),
    "end": ("end_time", "video_end"),
    "min_tiles": ("min_dynamic_patch", "min_num"),
    "max_tiles": ("max_dynamic_patch", "max_num"),
}
_NAMES = {  # also as maxPixels and max-pixels
    name: dict.fromkeys(key.replace("_", gap) for key in (name, *_OTHER_NAMES.get(name, ())) for gap in ("_", "", "-"))
    for name in (*_OF_IMAGES, *_OF_VIDEOS, *_TIMING["video"])
}
OPTION_KEYS = frozenset(key for names in _NAMES.values() for key in names) | {"clip"}

_FILE_KEYS = ("image", "video", "path", "image_path", "video_path", "frames", "value")
_URL_KEYS = ("url", "image_url", "video_url")  # beside a file, they only say where it came from
_PATH_KEYS = (*BYTES_KEYS, *_FILE_KEYS, *_URL_KEYS)
# On a medium, a key with one of these words is an instruction. Any other is metadata, such as "width" or "licence".
_INSTRUCTION = re.compile(
    r"(?:^|[-_ ])(?:pixels?|(?:n|num)?frames?|fps|tiles?|patch(?:es)?|tokens|sample(?!_id)|sampling|stride"
    r"|timestamps?|start|end|range|span|segments?|offset|trim|crop|resized?|scale|rotat(?:e|ion)|flip|edge|bytes"
    r"|base64|min|max|loss|weight)(?:[-_ ]|$)"
)
# These choose a part or a size if they hold numbers, and are metadata as text, such as "from": "the web".
_NUMERIC_INSTRUCTIONS = ("from", "to", "begin", "stop", "time", "interval", "bound", "window", "roi", "region")
# Flags of other trainers and of ours, which at the top of a row can only be meant as instructions.
_FLAG_IN_A_ROW = re.compile(r"(image|video)_(?:(?:min|max)_\w+|maxlen|total_pixels|nframes)")
# At the top of a row, these could choose a part of its video as well as describe it.
_UNCLEAR_RANGE = re.compile(r"(?:start|end)_(?:frame|idx|m?s|sec\w*)|(?:clip|frame)_(?:start|end|indices)|time_range")
_FILE_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".ts", ".mts", ".m2ts", ".mpg", ".mpeg", ".flv", ".wmv"),
    *(".ogv", ".3gp", ".gif", ".apng", *IMAGE_SUFFIXES),
)
_RANGE_AS_TEXT = re.compile(r"[\[(]?\s*[\d.:]+\s*[-,]\s*[\d.:]+\s*[\])]?")


class Place(NamedTuple):
    """Where a medium stands in a turn. Without a path among its `fields`, it takes the next file that the row lists."""

    kind: str
    fields: Fields

    @property
    def is_open(self) -> bool:
        return all(is_blank(self.fields.get(key)) for key in _PATH_KEYS)


def listed_files(row: Fields, kind: str) -> list[Json]:
    entries = one_of(row, (kind, kind + "s"), "the sample")
    return [] if is_blank(entries) else entries if isinstance(entries, list) else [entries]


def as_videos(entries: list[Json], places: int) -> list[Json]:
    """A list of pictures is the frames of one video, unless each has a place of its own, as animations do."""
    are_pictures = all(
        is_embedded_picture(entry) or (isinstance(entry, str) and entry.lower().endswith(IMAGE_SUFFIXES))
        for entry in entries
    )
    return [entries] if are_pictures and 1 < len(entries) != places else entries


def read_media(
    places: Sequence[Place], listed: dict[str, list[Json]], row: Fields, for_each: Fields, most_tiles: int | None
) -> list[Medium]:
    """The medium at each place. Its own options go before `for_each`, and those before the ones that `row` has.

    The images share `most_tiles`, as in InternVL's own training, unless the row gives a number.
    """
    if len(places) > MAX_MEDIA:
        raise DHPError(f"the sample has {len(places):,} images and videos, over the limit of {MAX_MEDIA:,}: split it")
    filled = _fill(places, listed)
    kinds = [place.kind for place in filled]
    shared = {kind: {**_options(kind, row), **_options(kind, for_each)} for kind in set(kinds)}
    if kinds.count("video") > 1 and shared["video"].keys() & {"start", "end"}:
        raise DHPError('one start or end for several videos: write each as {"path": ..., "start": ..., "end": ...}')
    if "video" in kinds and (key := next(filter(_UNCLEAR_RANGE.fullmatch, row), None)):
        raise DHPError(f'"{key}" may mean a part of the video: give "start" and "end" in seconds, or rename the key')
    if flag := next((found for found in map(_FLAG_IN_A_ROW.fullmatch, row) if found and found[1] in kinds), None):
        raise DHPError(f'"{flag[0][:40]}" cannot be followed in a row: use one of {", ".join(_SAMPLING[flag[1]])}')
    if most_tiles and "image" in shared:
        shared["image"].setdefault("max_tiles", max(1, most_tiles // kinds.count("image")))
    return [_medium(place, shared[place.kind], "fps" in for_each) for place in filled]


def _fill(places: Sequence[Place], listed: dict[str, list[Json]]) -> list[Place]:
    open_kinds = [place.kind for place in places if place.is_open]
    files = {kind: [(kind, *numbered) for numbered in enumerate(listed[kind])] for kind in KINDS}
    if not files["image"] and open_kinds == ["image"] * len(files["video"]):  # LLaVA-Video marks videos with <image>
        files = {"image": files["video"], "video": []}
    for kind in KINDS:
        if open_kinds.count(kind) != len(files[kind]):
            raise DHPError(
                f"placeholder mismatch: {open_kinds.count(kind)} <{kind}> in the user's turns for {len(files[kind])} "
                f"listed {kind} file(s): give each file one placeholder"
                + ("" if files[kind] else ', or keep it as text in a {"type": "text"} part')
            )
    waiting, filled = {kind: iter(files[kind]) for kind in KINDS}, []
    for place in places:
        if place.is_open:
            kind, number, entry = next(waiting[place.kind])
            if place.fields.get("index", number) != number:
                raise DHPError(f'{kind} part {number} has "index" {brief(place.fields["index"])}: list files as shown')
            place = Place(kind, {**place.fields, **(fields_of(entry) if isinstance(entry, dict) else {"path": entry})})
        filled.append(place)
    return filled


def _medium(place: Place, shared: dict[str, float], shares_fps: bool) -> Medium:
    kind = place.kind
    source, fields = _unwrapped(kind, place.fields)
    own = _options(kind, fields)
    _refuse_other_instructions(kind, fields)
    if own.keys() & {"nframes", "sample_fps", "fps"}:
        shared = {key: value for key, value in shared.items() if key not in ("nframes", "sample_fps")}
    options = {**shared, **own}
    start, end, fps = options.pop("start", 0.0), options.pop("end", math.inf), options.pop("fps", None) or None
    if end <= start:
        raise DHPError(f"the video ends at {end:g} s and starts at {start:g} s: give an end after the start")

    # As in qwen-vl-utils, "fps" on a file is the rate to sample at, and "sample_fps" on frames is the rate they have.
    if isinstance(source, bytes) or (isinstance(source, str) and source.lower().endswith(_FILE_SUFFIXES)):
        if fps and (shares_fps or "fps" in own):
            options.setdefault("sample_fps", fps)
    elif fps is None and "sample_fps" in options:
        fps = options.pop("sample_fps") if "nframes" in options else options["sample_fps"]
    return Medium(kind, source, start, end, fps, _sampling(options))


def _unwrapped(kind: str, fields: Fields) -> tuple[Stored | tuple[Stored, ...], Fields]:
    """A medium's source, and the keys around it. Beside bytes, a path only says what the file was called."""
    name = f"the {kind}"
    if content := one_of(fields, BYTES_KEYS, name):
        return decoded(content), fields
    source = one_of(fields, _FILE_KEYS, name) or one_of(fields, _URL_KEYS, name)
    if isinstance(source, dict):
        return _unwrapped(
            kind, {key: value for key, value in fields.items() if key not in _PATH_KEYS} | fields_of(source)
        )
    if isinstance(source, str) and source:
        return path_or_bytes(source), fields
    if kind == "video" and isinstance(source, list) and source:
        frames = [_unwrapped("frame", {"path": frame}) for frame in source]
        if all(own.keys() <= set(_PATH_KEYS) for _, own in frames):
            return tuple(frame for frame, _ in frames if not isinstance(frame, tuple)), fields
    raise DHPError(f"the {kind} is given as {brief(source)}: give the path of a local file")


def _options(kind: str, fields: Fields) -> dict[str, float]:
    """What these keys say of a medium of this kind, under our own names."""
    if fields.keys().isdisjoint(OPTION_KEYS):
        return {}
    written = {name: one_of(fields, _NAMES[name], f"the {kind}") for name in (*_SAMPLING[kind], *_TIMING[kind])}
    options = {name: quantity(name, value) for name, value in written.items() if not is_blank(value)}
    clip = fields.get("clip") if kind == "video" else None
    if (isinstance(clip, (list, dict)) and clip) or (isinstance(clip, str) and _RANGE_AS_TEXT.fullmatch(clip)):
        if not isinstance(clip, list) or len(clip) != 2:
            raise DHPError(f'"clip" is {brief(clip)}: give [start, end] in seconds')
        for name, value in zip(("start", "end"), clip, strict=True):
            if options.setdefault(name, seconds := quantity("clip", value)) != seconds:
                raise DHPError(f'the video has both "clip" and another "{name}": keep one')
    if options.get("start") and "end" not in options and not is_blank(fields.get("duration")):
        raise DHPError('beside a start, "duration" may be that of the part or of the file: give "end" in seconds')
    return options


def _refuse_other_instructions(kind: str, fields: Fields) -> None:
    names = (*_SAMPLING[kind], *_TIMING[kind])
    for key, value in fields.items():
        if key in _PATH_KEYS or is_blank(value) or any(key in _NAMES[name] for name in names):
            continue
        is_instruction = _INSTRUCTION.search(key) or (key in _NUMERIC_INSTRUCTIONS and not isinstance(value, str))
        if is_instruction or (key, value) == ("detail", "low") or (key, kind) == ("clip", "image"):
            raise DHPError(
                f'the {kind} has "{key[:40]}", which cannot be followed: apply it to the file and remove the key, or '
                f"use one of {', '.join(names)}"
            )


def _sampling(options: dict[str, float]) -> Sampling:
    values: Fields = {name: value if name == "sample_fps" else int(value) for name, value in options.items()}
    for name, value in options.items():
        most, noun = (_OF_IMAGES | _OF_VIDEOS)[name], "number" if name == "sample_fps" else "whole number"
        if not 0 < value <= most or value != values[name]:
            raise DHPError(f'"{name}" is {value:g}: give a {noun} above 0 and up to {most:,}')
    for unit in ("pixels", "tiles", "frames"):
        if values.get(f"min_{unit}", 0) > values.get(f"max_{unit}", math.inf):
            raise DHPError(f'"min_{unit}" {values[f"min_{unit}"]} is above "max_{unit}": lower it')
    if ("resized_height" in values) != ("resized_width" in values):
        raise DHPError('only one of "resized_height" and "resized_width" is given: give both')
    if "nframes" in values and "sample_fps" in values:
        raise DHPError('the video has both "nframes" and a rate to sample at: keep one')
    return Sampling(**values)
