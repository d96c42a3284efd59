"""When the pictures of a video or an animation appear, and which of them lie between two times."""

from dataclasses import dataclass

import numpy as np

from megatron_dhp.data.media.files import MediaInfo, pack
from megatron_dhp.errors import DHPError

_TOLERANCE = 1e-6  # seconds, so that a picture exactly at the start time is in and one at the end time is out
_JITTER = 0.025  # seconds off an even pace that count as none, since models are told times to a tenth


@dataclass(frozen=True)
class Timeline:
    seconds: np.ndarray  # of every picture, on a player's clock
    fps: float  # on average

    def cut(self, look: MediaInfo, start: float, end: float) -> MediaInfo:
        """Adds to `look` the pictures from `start` up to `end`, timed as if that part had been cut out."""
        seconds, duration = self.seconds, self.seconds[-1] + 1 / self.fps
        first, last = np.searchsorted(seconds, [start - _TOLERANCE, end - _TOLERANCE]).tolist()
        even = _is_even(seconds, self.fps)
        if not even and start < duration:  # the picture that is up at the start may stay for long
            first = max(0, int(np.searchsorted(seconds, start + _TOLERANCE)) - 1)
        if first >= last:
            raise DHPError(
                f"it lasts {duration:.2f} s and has no frame from {start:g} s to {end:g} s: correct the times"
            )
        part = seconds[first:last] - seconds[first] if even else np.maximum(seconds[first:last] - start, 0)
        fps = self.fps if len(part) == len(seconds) else average_rate(part, self.fps)
        milliseconds = "" if even or _is_even(part, fps) else pack(np.round(part * 1000))
        return look._replace(pictures=len(part), fps=fps, first=first, milliseconds=milliseconds)


def average_rate(seconds: np.ndarray, stated: float) -> float:
    """The stated rate stands, as in transformers, unless the pictures are more than one frame off it."""
    steps, span = len(seconds) - 1, float(seconds[-1] - seconds[0])
    return stated if abs(span * stated - steps) <= 1 else steps / span


def _is_even(seconds: np.ndarray, fps: float) -> bool:
    return bool(np.abs(seconds - np.arange(len(seconds)) / fps).max() <= _JITTER)
