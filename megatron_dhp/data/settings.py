"""What a user can set about data, shared by `megatron-dhp index` and the training script."""

import argparse
import math
from dataclasses import dataclass, field, fields
from typing import Any

from typing_extensions import Self

from megatron_dhp.errors import DHPError


def _option(kind: type, metavar: str, text: str) -> Any:
    return field(default=None, metadata={"type": kind, "metavar": metavar, "help": text})


def _choice(default: str | None, choices: tuple[str, ...], text: str) -> Any:
    return field(default=default, metadata={"choices": choices, "help": text})


def flag(name: str) -> str:
    """The command-line flag of a field."""
    return "--" + name.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    """Each field has a flag of the same name. Sampling left at None is as the checkpoint's processor has it."""

    media_root: str | None = _option(str, "DIR", "where relative media paths start (default: the manifest's folder)")
    video_fps: float | None = _option(float, "FPS", "frames sampled for each second of video")
    video_min_frames: int | None = _option(int, "N", "fewest frames sampled from a video that has that many")
    video_max_frames: int | None = _option(int, "N", "most frames sampled from a video, spread over all of it")
    video_min_pixels: int | None = _option(int, "N", "Qwen3-VL: fewest pixels in all frames of a video together")
    video_max_pixels: int | None = _option(int, "N", "Qwen3-VL: most pixels in all frames of a video together")
    image_min_pixels: int | None = _option(int, "N", "Qwen3-VL: fewest pixels in a resized image")
    image_max_pixels: int | None = _option(int, "N", "Qwen3-VL: most pixels in a resized image")
    image_min_tiles: int | None = _option(int, "N", "InternVL: fewest tiles that an image is cut into")
    image_max_tiles: int | None = _option(int, "N", "InternVL: most tiles that an image is cut into")
    bad_samples: str = _choice(
        "stop", ("stop", "skip"), "what to do with malformed samples and unreadable files (default: stop)"
    )
    long_samples: str | None = _choice(
        None,
        ("stop", "skip", "thin"),
        "what to do with over-long samples; thin samples their videos more thinly (default: as --bad-samples)",
    )
    broken_media: str = _choice(
        "stop", ("stop", "mask"), "what to do when a file breaks during training (default: stop)"
    )
    index_cache: str | None = _option(str, "DIR", "where size indexes are kept (default: .dhp-index by the manifest)")
    index_workers: int | None = _option(int, "N", "processes that build an index (default: one a core, up to 32)")

    def __post_init__(self) -> None:
        for entry in fields(self):
            value, kind = getattr(self, entry.name), entry.metadata.get("type")
            if value is None and entry.default is None:
                continue
            if kind is None:
                if value not in entry.metadata["choices"]:
                    raise DHPError(f"{flag(entry.name)} is {value!r}: use {' or '.join(entry.metadata['choices'])}")
            elif kind is str:
                object.__setattr__(self, entry.name, str(value))
            elif type(value) not in (int, float) or not 0 < value < math.inf or kind(value) != value:
                wanted = "whole number" if kind is int else "number"
                raise DHPError(f"{flag(entry.name)} is {value!r}: give a {wanted} above 0")
            else:
                object.__setattr__(self, entry.name, kind(value))

    @classmethod
    def from_arguments(cls, arguments: argparse.Namespace) -> Self:
        return cls(
            **{entry.name: getattr(arguments, entry.name) for entry in fields(cls) if hasattr(arguments, entry.name)}
        )


def number(text: str) -> int | float:
    """Lets a count be written as 2e6; `DataSettings` refuses fractions."""
    value = float(text)
    return int(value) if value.is_integer() else value


def add_data_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    group = parser.add_argument_group("media and manifests", "Sampling defaults to the checkpoint's processor.")
    for entry in fields(DataSettings):
        options = dict(entry.metadata)
        if options.get("type") is int:
            options["type"] = number
        group.add_argument(flag(entry.name), default=entry.default, **options)
    return parser
