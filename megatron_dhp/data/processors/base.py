"""What the families share: choosing how many frames, and weaving media into the tokens of a conversation."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from typing_extensions import Self

from megatron_dhp.batch.sample import Frame, Sample
from megatron_dhp.data.conversation import Conversation, Medium
from megatron_dhp.data.media.info import MediaInfo
from megatron_dhp.data.processors.chat import Chat, any_of
from megatron_dhp.data.processors.checkpoint import Checkpoint
from megatron_dhp.data.processors.pixels import PixelFormat
from megatron_dhp.data.settings import DataSettings, flag
from megatron_dhp.errors import DHPError


class View(NamedTuple):
    """How to make the pixels of one `Frame`: resize these pictures to the canvas, and cut out a window."""

    pictures: tuple[int, ...]
    canvas: tuple[int, int]
    size: tuple[int, int]
    tokens: int
    patches: int
    corner: tuple[int, int] = (0, 0)


class Shown(NamedTuple):
    """One medium as the model sees it. In `text`, one feature token stands for all the tokens of each view."""

    text: str
    views: list[View]


def bounds(settings: DataSettings, name: str, low: int, high: int) -> tuple[int, int]:
    """A pair of limits such as image_{}_pixels: the user's, else the checkpoint's, which give way to the user's."""
    low_name, high_name = name.format("min"), name.format("max")
    given_low, given_high = getattr(settings, low_name), getattr(settings, high_name)
    if given_low and given_high and given_low > given_high:
        raise DHPError(f"{flag(low_name)} {given_low} is above {flag(high_name)} {given_high}: lower it")
    return given_low or min(low, given_high or low), given_high or max(high, given_low or high)


@dataclass(frozen=True)
class FrameRate:
    fps: float
    fewest: int
    most: int

    @classmethod
    def from_config(cls, config: dict[str, Any], settings: DataSettings, fewest: int) -> Self:
        fewest, most = config.get("min_frames") or fewest, config.get("max_frames") or 768
        if config.get("num_frames") and settings.video_fps is None:
            fewest = most = config["num_frames"]
        fps = float(settings.video_fps or config.get("fps") or 2)
        return cls(fps, *bounds(settings, "video_{}_frames", fewest, most))

    def wanted(self, info: MediaInfo) -> int:
        """Frames at the full rate. Those saved at an unknown rate are taken to be sampled already."""
        return info.pictures if info.fps is None else min(info.pictures, int(info.pictures / info.fps * self.fps))

    def count(self, info: MediaInfo) -> int:
        return min(max(self.wanted(info), self.fewest), self.most, info.pictures)


class Processor(ABC):
    """Needs no media to describe a sample, only what the index knows of them. It can be pickled."""

    family: str
    image_format: PixelFormat
    video_format: PixelFormat
    _fewest_frames: int  # unless the checkpoint or the user says otherwise
    _markers: dict[str, str]  # what the chat template writes for an image and for a video
    _feature_tokens: tuple[str, ...]
    _geometry: tuple[Any, ...]  # whatever else decides tokens and pixels

    def __init__(self, checkpoint: Checkpoint, settings: DataSettings, media_tokens: Sequence[str]) -> None:
        self.chat = Chat(checkpoint, media_tokens)
        self.frame_rate = FrameRate.from_config(checkpoint.videos, settings, self._fewest_frames)
        self.context_length: int | None = checkpoint.config.get("text_config", {}).get("max_position_embeddings")

    @property
    def tokenizer(self) -> Any:
        return self.chat.tokenizer

    @property
    def digest(self) -> str:
        """Changes with anything that changes a sample. Checkpoints record it, so it holds values and no names."""
        settings = [astuple(part) for part in (self.frame_rate, self.image_format, self.video_format)]
        parts = [self.family, self.chat.digest, settings, self._geometry]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    @abstractmethod
    def normalize(self, pixels: torch.Tensor, dtype: torch.dtype, video: bool | None = None) -> torch.Tensor:
        """uint8 [n, pictures, height, width, 3] to the vision tower's `pixel_values`. `video` is `Frame.video`."""

    def show(self, medium: Medium, info: MediaInfo, frame_cap: int | None = None) -> Shown:
        if medium.kind == "image":
            return self._show_image(info)
        count = self.frame_rate.count(info)
        return self._show_video(info, min(count, frame_cap or count))

    def measure(
        self, conversation: Conversation, infos: Sequence[MediaInfo], frame_cap: int | None = None
    ) -> tuple[int, int, int]:
        """Tokens, vision tokens and patches."""
        tokens, _, views = self._weave(conversation, infos, frame_cap)
        vision = sum(view.tokens for view, _ in views)
        return len(tokens) - len(views) + vision, vision, sum(view.patches for view, _ in views)

    def describe(
        self, name: str, conversation: Conversation, infos: Sequence[MediaInfo], frame_cap: int | None = None
    ) -> Sample:
        tokens, supervised, views = self._weave(conversation, infos, frame_cap)
        places = np.flatnonzero(np.isin(tokens, [self.chat.token_id(token) for token in self._feature_tokens]))
        repeats = np.ones(len(tokens), np.int64)
        repeats[places] = [view.tokens for view, _ in views]
        starts = (repeats.cumsum() - repeats)[places].tolist()
        frames = tuple(
            Frame(start, view.tokens, view.patches, (len(view.pictures), *view.size), video)
            for start, (view, video) in zip(starts, views, strict=True)
        )
        ids = np.array(tokens, np.int64).repeat(repeats)
        return Sample(name, ids, np.array(supervised).repeat(repeats), self._positions(len(ids), frames), frames)

    def _weave(
        self, conversation: Conversation, infos: Sequence[MediaInfo], frame_cap: int | None
    ) -> tuple[list[int], list[bool], list[tuple[View, bool]]]:
        media = conversation.media
        for turn in conversation.turns:
            if turn.role in ("system", "assistant") and any(isinstance(part, Medium) for part in turn.parts):
                raise DHPError(f"the {turn.role} turn holds an image or a video: move it to a user's turn")
        pieces = any_of(self._markers.values()).split(self.chat.render(conversation))
        if pieces[1::2] != [self._markers[medium.kind] for medium in media]:
            raise DHPError(f"the chat template must write {self._markers} once for each medium, and does not")
        shown = [self.show(medium, info, frame_cap) for medium, info in zip(media, infos, strict=True)]
        pieces[1::2] = [one.text for one in shown]
        views = [(view, m.kind == "video") for m, one in zip(media, shown, strict=True) for view in one.views]
        return *self.chat.encode("".join(pieces)), views

    def _refuse_settings(self, settings: DataSettings, suffix: str) -> None:
        for name, value in vars(settings).items():
            if name.endswith(suffix) and value is not None:
                raise DHPError(f"{flag(name)} {value} means nothing to a {self.family} model: remove it")

    @abstractmethod
    def _show_image(self, info: MediaInfo) -> Shown: ...

    @abstractmethod
    def _show_video(self, info: MediaInfo, count: int) -> Shown: ...

    @abstractmethod
    def _positions(self, length: int, frames: Sequence[Frame]) -> np.ndarray: ...
