"""Media as files: finding them from a manifest's paths, what the index remembers of them, and seeing them change."""

import os
import re
import stat
import unicodedata
from typing import NamedTuple

from megatron_dhp.data.conversation import IMAGE_SUFFIXES
from megatron_dhp.errors import DHPError

MAX_PIXELS = 2**27  # in one picture as stored
MISSING = -1  # the stamp of a file that is not there

_ADDRESS = re.compile(r"[a-z][a-z0-9+.-]+://|data:[a-z]+/", re.IGNORECASE)


class MediaInfo(NamedTuple):
    """What the index remembers of a medium: enough to size it, and to find its pictures again."""

    height: int  # upright
    width: int
    pictures: int = 1  # between the start and the end time
    fps: float | None = None  # on average; None for an image, and for frames saved at an unknown rate
    first: int = 0  # pictures before the start time
    turns: int = 0  # quarter turns, counter-clockwise, that set a video upright
    times: str = ""  # packed timestamps of the pictures; empty where a video can only be read from its start
    keys: str = ""  # packed timestamps of the key frames
    ends_early: bool = False  # by the duration in its header


def check_pixels(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise DHPError(f"{width} x {height} is over the limit of {MAX_PIXELS:,} pixels: scale it down")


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

    def natural(name: str) -> tuple[list[str | int], str]:
        return [int(piece) if place % 2 else piece for place, piece in enumerate(re.split("([0-9]+)", name))], name

    names = [name for name in os.listdir(folder) if name.lower().endswith(IMAGE_SUFFIXES) and name[0] != "."]
    return [os.path.join(folder, name) for name in sorted(names, key=natural)]
