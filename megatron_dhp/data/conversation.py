"""Reads one record, in the LLaVA or the `messages` layout, into turns and the media that they show."""

import math
import re
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, TypeAlias

from megatron_dhp.errors import DHPError

Json: TypeAlias = "bool | int | float | str | Sequence[Json] | Mapping[str, Json] | None"

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".ppm", ".pgm", ".avif", ".jp2")

_KINDS = ("image", "video")
_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    "human": "user",
    "gpt": "assistant",
    "observation": "tool",
}
_PLACEHOLDER = re.compile(r"<(image|video)>(?:\r?\n)?")  # the chat template decides what follows a picture
_PATH_KEYS = ("image", "video", "path", "url", "image_url", "video_url", "frames")
_START_KEYS = ("start", "start_time", "video_start")
_END_KEYS = ("end", "end_time", "video_end")
_MEDIA_KEYS = {"type", "fps", *_PATH_KEYS, *_START_KEYS, *_END_KEYS}
_TEMPLATE_KEYS = ("tool_calls", "reasoning_content")
_LOSS_KEYS = ("loss", "weight")


@dataclass(frozen=True, slots=True)
class Sampling:
    """How a row asks for one of its media to be sampled. Each value that is given goes before the flags."""

    min_pixels: int | None = None  # in one resized picture: the image, or each frame
    max_pixels: int | None = None
    total_pixels: int | None = None  # the most in all frames together
    resized_height: int | None = None  # given with resized_width, or not at all
    resized_width: int | None = None
    min_tiles: int | None = None
    max_tiles: int | None = None
    nframes: int | None = None  # exactly so many frames, if the video has them; never given with sample_fps
    sample_fps: float | None = None
    min_frames: int | None = None
    max_frames: int | None = None

    def given(self) -> list[str]:
        """The names of the values that the row gives, which are also keys that users write."""
        return [each.name for each in fields(self) if getattr(self, each.name) is not None]


@dataclass(frozen=True, slots=True)
class Medium:
    kind: str  # "image" or "video"
    source: str | tuple[str, ...]  # a file or a folder, or a list of frames
    start: float = 0.0  # seconds
    end: float = math.inf
    fps: float | None = None  # the rate at which a folder or list of frames was saved
    sampling: Sampling = Sampling()


@dataclass
class Turn:
    role: str
    parts: list[str | Medium]
    extras: dict[str, Any] = field(default_factory=dict)  # for the chat template, as they are
    supervised: bool = False


@dataclass
class Conversation:
    turns: list[Turn]
    extras: dict[str, Any]
    unused: set[str]  # keys that look like instructions to us and are not followed, for the summary
    document: str | None = None  # plain text in place of turns, which is supervised throughout

    @property
    def media(self) -> list[Medium]:
        return [part for turn in self.turns for part in turn.parts if isinstance(part, Medium)]


@dataclass(frozen=True)
class _Slot:
    """A place for the next of the files that the record lists."""

    kind: str


def read_conversation(record: Any) -> Conversation:
    if not isinstance(record, dict):
        raise DHPError(f"a sample must be a JSON object, not {reprlib.repr(record)}")
    messages = record.get("conversations") or record.get("messages")
    if messages is None and isinstance(record.get("text"), str):
        if any(record.get(kind + ending) for kind in (*_KINDS, "audio") for ending in ("", "s")):
            raise DHPError('a sample of plain "text" has no place for media: write it as "messages"')
        if not record["text"].strip():
            raise DHPError('the "text" is empty, so there is nothing to learn from: remove the sample')
        return Conversation([], {}, set(), record["text"])
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise DHPError(
            f'the sample needs a list of turns under "conversations" or "messages", or a "text": {reprlib.repr(record)}'
        )
    if record.get("conversations") and record.get("messages"):
        raise DHPError('the sample has both "conversations" and "messages": keep one')
    if record.get("audio") or record.get("audios"):
        raise DHPError("the sample has audio, which these models do not take: remove it")
    if record.get("system"):
        messages = [{"role": "system", "content": record["system"]}, *messages]

    unused: set[str] = set()
    listed = {kind: _listed_media(record, kind, unused) for kind in _KINDS}
    roles = [_role(message, number) for number, message in enumerate(messages, 1)]
    contents = [_content(message, number, unused) for number, message in enumerate(messages, 1)]
    if "assistant" not in roles:
        raise DHPError("the sample has no assistant turn, so nothing to learn from: add one")

    # Typed parts say where the media go, so their text is only text, unless listed files have no other place.
    needs_places = any(listed.values()) and not any(isinstance(part, _Slot) for parts in contents for part in parts)
    for number, (role, message) in enumerate(zip(roles, messages, strict=True)):
        if role in ("user", "tool") and (needs_places or isinstance(_body(message), str)):
            contents[number] = [piece for part in contents[number] for piece in _split_placeholders(part)]

    turns = []
    for role, parts, message in zip(roles, _fill_slots(contents, listed), messages, strict=True):
        if role in ("system", "assistant") and any(isinstance(part, Medium) for part in parts):
            raise DHPError(f"the {role} turn holds an image or a video: move it to a user's turn")
        extras = {key: message[key] for key in _TEMPLATE_KEYS if message.get(key)}
        turns.append(Turn(role, parts, extras, supervised=role == "assistant"))
        unused.update(key for key in _LOSS_KEYS if message.get(key) is not None)
    return Conversation(turns, {"tools": record["tools"]} if record.get("tools") else {}, unused)


def _first(mapping: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((mapping[key] for key in keys if mapping.get(key) is not None), None)


def _body(message: dict[str, Any]) -> Any:
    return _first(message, ("content", "value"))


def _role(message: dict[str, Any], number: int) -> str:
    written = _first(message, ("role", "from"))
    role = _ROLES.get(str(written).strip().lower())
    if role is None:
        raise DHPError(f"turn {number} has the role {reprlib.repr(written)}: use one of {', '.join(_ROLES)}")
    if role == "system" and number > 1:
        raise DHPError(f"turn {number} is a system turn: only the first may be")
    return role


def _content(message: dict[str, Any], number: int, unused: set[str]) -> list[str | Medium | _Slot]:
    body = _body(message)
    if body is None and message.get("tool_calls"):
        return []
    parts: list[str | Medium | _Slot] = []
    for part in body if isinstance(body, list) else [body]:
        kind = None
        if isinstance(part, dict):
            kind = part.get("type") or next((key for key in ("text", *_KINDS) if part.get(key) is not None), None)
            kind = str(kind).removesuffix("_url")
        if kind in _KINDS:
            unused.update(_unused_keys(part))
            parts.append(_Slot(kind) if _first(part, _PATH_KEYS) is None else _medium(kind, part, {}, unused))
            continue
        text = part.get("text") if kind == "text" else part
        if type(text) not in (str, int):
            raise DHPError(f"turn {number} holds {reprlib.repr(part)}: give text, or text, image and video parts")
        if parts and isinstance(parts[-1], str):
            parts[-1] += str(text)
        else:
            parts.append(str(text))
    return parts


def _split_placeholders(part: str | Medium | _Slot) -> list[str | Medium | _Slot]:
    if not isinstance(part, str):
        return [part]
    return [_Slot(piece) if place % 2 else piece for place, piece in enumerate(_PLACEHOLDER.split(part)) if piece]


def _fill_slots(
    contents: list[list[str | Medium | _Slot]], listed: dict[str, list[Medium]]
) -> list[list[str | Medium]]:
    slots = [part.kind for parts in contents for part in parts if isinstance(part, _Slot)]
    if not listed["image"] and slots == ["image"] * len(listed["video"]):  # LLaVA-Video marks videos with <image>
        listed = {"image": listed["video"], "video": []}
    for kind in _KINDS:
        if slots.count(kind) != len(listed[kind]):
            raise DHPError(
                f"placeholder mismatch: {slots.count(kind)} <{kind}> in the user's turns for {len(listed[kind])} "
                f"listed {kind} file(s): give each file one placeholder"
                + ("" if listed[kind] else ', or keep it as text in a {"type": "text"} part')
            )
    files = {kind: iter(media) for kind, media in listed.items()}
    return [[next(files[part.kind]) if isinstance(part, _Slot) else part for part in parts] for parts in contents]


def _listed_media(record: dict[str, Any], kind: str, unused: set[str]) -> list[Medium]:
    one, many = record.get(kind), record.get(kind + "s")
    if one and many:
        raise DHPError(f'the sample has both "{kind}" and "{kind}s": keep one')
    entries = one or many or []
    if not isinstance(entries, list) or (kind == "video" and _is_frame_list(entries)):
        entries = [entries]
    shared = record if kind == "video" else {}
    if len(entries) > 1 and _first(shared, _START_KEYS + _END_KEYS) is not None:
        raise DHPError('one start or end for several videos: write each as {"path": ..., "start": ..., "end": ...}')
    return [_medium(kind, entry if isinstance(entry, dict) else {"path": entry}, shared, unused) for entry in entries]


def _is_frame_list(entries: list[Any]) -> bool:
    return bool(entries) and all(isinstance(entry, str) and entry.lower().endswith(IMAGE_SUFFIXES) for entry in entries)


def _unused_keys(entry: dict[str, Any]) -> list[str]:
    return [key for key, value in entry.items() if value is not None and key not in _MEDIA_KEYS]


def _medium(kind: str, entry: dict[str, Any], shared: dict[str, Any], unused: set[str]) -> Medium:
    source = _first(entry, _PATH_KEYS)
    if isinstance(source, dict):
        return _medium(kind, source, {**shared, **entry}, unused)
    if kind == "video" and isinstance(source, list) and source and all(isinstance(name, str) for name in source):
        source = tuple(source)
    elif not isinstance(source, str) or not source:
        raise DHPError(f"the {kind} is given as {reprlib.repr(source)}: give the path of a local file")
    unused.update(_unused_keys(entry))
    if kind == "image":
        return Medium(kind, source)

    def quantity(keys: tuple[str, ...]) -> float | None:
        value = _first(entry, keys)
        return _number(keys[0], _first(shared, keys) if value is None else value)

    start, end, fps = quantity(_START_KEYS) or 0.0, quantity(_END_KEYS), quantity(("fps",))
    if end is not None and end <= start:
        raise DHPError(f"the video ends at {end:g} s and starts at {start:g} s: give an end after the start")
    return Medium(kind, source, start, math.inf if end is None else end, fps or None)


def _number(key: str, value: Any) -> float | None:
    """A number, perhaps in quotes, a time such as 1:02:03.5 or a rate such as 30000/1001."""
    if value is None or value == "":
        return None
    try:
        text, _, divisor = str(value).partition("/")
        places = [float(place) / float(divisor or 1) for place in text.split(":")]
    except (ValueError, ZeroDivisionError):
        places = []
    if not 1 <= len(places) <= 3 or not all(0 <= place < 1e9 for place in places):
        raise DHPError(f'the video\'s "{key}" is {reprlib.repr(value)}: give a number that is not negative')
    return sum(place * 60**power for power, place in enumerate(reversed(places)))
