"""A sample as the model sees it, described in full without decoding any media."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, slots=True)
class Frame:
    """What the encoder attends within: an image, a pair of video frames or a tile. One rank encodes it."""

    start: int  # where its features go: tokens [start, start + tokens) of the sample
    tokens: int
    patches: int  # rows of encoder input
    shape: tuple[int, int, int]  # pictures, height and width of its pixels, after resizing
    video: bool = False  # a checkpoint may normalise videos and images differently
    time: int = 0  # its rotary position in time, from its video's first frame, where positions follow seconds


@dataclass(frozen=True)
class Sample:
    """One conversation. Its length for the planner is `len(tokens)`; the last token predicts nothing."""

    name: str  # where it came from, for messages
    tokens: np.ndarray  # int64 [T]
    supervised: np.ndarray  # bool [T]: token t is a target, so the loss falls on position t - 1
    positions: np.ndarray  # int64 [axes, T]: three axes under mRoPE, else one; they start at 0
    frames: tuple[Frame, ...] = ()
