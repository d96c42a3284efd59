"""Media as files: finding them from a manifest's paths, what the index remembers of them, and seeing them change."""

import base64
import os
import re
import stat
import unicodedata
import zlib
from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

import numpy as np

from megatron_dhp.data.conversation import IMAGE_SUFFIXES
from megatron_dhp.errors import DHPError

MAX_PIXELS = 2**27  # in one picture, as stored and as resized
MAX_PICTURES = 2**23  # in one video: a day and a half at 60 a second
MISSING = -1  # the stamp of a file that is not there

_ADDRESS = re.compile(r"[a-z][a-z0-9+.-]+://|data:[a-z]+/", re.IGNORECASE)
# With formats that cannot be read, so that such frames are refused and not passed over.
_FRAME_SUFFIXES = (*IMAGE_SUFFIXES, ".gif", ".jfif", ".jpe", ".heic", ".heif", ".jxl", ".exr")


class MediaInfo(NamedTuple):
    """What the index remembers of a medium: enough to size it, and to find its pictures again."""

    height: int  # as a viewer shows it: upright, and in square pixels
    width: int
    pictures: int = 1  # between the start and the end time
    fps: float | None = None  # on average; None for an image, and for frames saved at an unknown rate
    first: int = 0  # pictures before the start time
    milliseconds: str = ""  # packed times at which the pictures appear; empty where they are evenly spaced
    turns: int = 0  # quarter turns, counter-clockwise, that set a video upright
    mirrored: bool = False  # left and right change places before those turns
    times: str = ""  # packed timestamps of the pictures; empty where a video can only be read from its start
    keys: str = ""  # packed timestamps of the key frames

    def seconds(self, pictures: Sequence[int], assumed_fps: float) -> list[float]:
        """When these pictures appear, counted from the start time."""
        if self.milliseconds:
            return (unpack(self.milliseconds)[list(pictures)] / 1000).tolist()
        return [picture / (self.fps or assumed_fps) for picture in pictures]


def pack(times: np.ndarray) -> str:
    """Ascending whole numbers as short text."""
    return base64.b64encode(zlib.compress(np.diff(times, prepend=0).astype("<i8").tobytes())).decode()


def unpack(text: str) -> np.ndarray:
    return np.frombuffer(zlib.decompress(base64.b64decode(text)), "<i8").cumsum()


def check_pixels(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise DHPError(f"{width} x {height} is over the limit of {MAX_PIXELS:,} pixels: scale it down")


def check_pictures(count: int) -> None:
    if count > MAX_PICTURES:
        raise DHPError(f"it is over the limit of {MAX_PICTURES:,} frames: cut it into parts")


def file_stamp(path: str | bytes) -> int:
    """A number that changes with the file's time, size or permissions."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return MISSING
    return (status.st_mtime_ns + status.st_size * 0x9E3779B97F4A7C15 + status.st_mode * 0xC2B2AE3D27D4EB4F) % 2**63


def locate(root: str, written: str, stamps: dict[str, int]) -> str:
    """The file or folder that a manifest names. Every path that the answer depends on is added to `stamps`."""
    name = written.removeprefix("file://")
    if _ADDRESS.match(name):
        raise DHPError(f"{written[:80]!r} is not a local file: save it to disk and give its path")
    if "\0" in name or len(name) > 4096 or re.search("[\ud800-\udc7f\udd00-\udfff]", name):
        raise DHPError(f"{written[:80]!r} cannot be the name of a file")
    # As written, then as another system would have spelt it: macOS takes accents apart, Windows turns slashes.
    portable = os.path.expanduser(name.replace("\\", "/"))
    for spelling in (name, portable, unicodedata.normalize("NFC", portable), unicodedata.normalize("NFD", portable)):
        path = os.path.join(root, spelling)
        stamps[path] = file_stamp(path)
        if stamps[path] != MISSING:
            return path
    raise DHPError(f"{os.path.join(root, name)!r} is missing: correct the path, or set --media-root")


def require_regular(path: str) -> None:
    """Refuses a pipe or a device, since opening one could wait for ever."""
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise DHPError("it is not a regular file")


def list_frames(folder: str) -> list[str]:
    """The images of a folder, with numbers in their names taken as numbers: 2.jpg comes before 10.jpg."""

    def in_order(number: str) -> list[str]:
        def key(name: str) -> tuple[list[str | Decimal], str]:
            pieces = re.split(f"({number})", name.lower())
            return [Decimal(piece) if place % 2 else piece for place, piece in enumerate(pieces)], name

        return sorted(names, key=key)

    names = [name for name in os.listdir(folder) if name.lower().endswith(_FRAME_SUFFIXES) and name[0] != "."]
    ordered = in_order("[0-9]+")
    if any(name.count(".") > 1 for name in names):
        for one, other in zip(ordered, in_order(r"[0-9]+(?:\.[0-9]+)?"), strict=True):
            if one != other:
                raise DHPError(
                    f"in {folder!r}, either of {one!r} and {other!r} could come first: give the frames as a list"
                )
    return [os.path.join(folder, name) for name in ordered]
