"""A sample as its author meant it, whatever the layout of its row: turns, and the media that they show."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import TypeAlias

Json: TypeAlias = "bool | int | float | str | Sequence[Json] | Mapping[str, Json] | None"

Stored: TypeAlias = str | bytes  # a file's path, or its content where the row holds that

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".ppm", ".pgm", ".avif", ".jp2")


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
    source: Stored | tuple[Stored, ...]  # a file or a folder, or a list of frames
    start: float = 0.0  # seconds
    end: float = math.inf
    fps: float | None = None  # the rate at which a folder or list of frames was saved
    sampling: Sampling = Sampling()


@dataclass(slots=True)
class Turn:
    number: int  # its place among the row's turns, from 1, for messages
    role: str  # "system", "user", "assistant" or "tool"
    parts: list[str | Medium]
    supervised: bool = False
    extras: dict[str, Json] = field(default_factory=dict)  # reasoning and tool calls, which the template must write
    labels: dict[str, Json] = field(default_factory=dict)  # a name or a call's id, which the template may write


@dataclass(slots=True)
class Conversation:
    turns: list[Turn]
    extras: dict[str, Json] = field(default_factory=dict)  # the chat template's variables, such as tools
    document: str | None = None  # plain text in place of turns, which is supervised throughout
    context: str = ""  # plain text before the document, which is not

    @property
    def media(self) -> list[Medium]:
        return [part for turn in self.turns for part in turn.parts if isinstance(part, Medium)]
