"""What the families that see share: their processor's settings, and how many frames of a video are taken."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import astuple, dataclass

import torch
from typing_extensions import Self

from megatron_dhp.config.refusals import flag
from megatron_dhp.data.conversation import Conversation, Medium
from megatron_dhp.data.media.files import MediaInfo
from megatron_dhp.data.processors.base import Processor
from megatron_dhp.data.processors.pixels import PixelFormat, Shown
from megatron_dhp.data.processors.tokenizer import require_packages
from megatron_dhp.data.settings import DataSettings
from megatron_dhp.errors import DHPError
from megatron_dhp.hf_checkpoint import Checkpoint, ConfigSection

FRAME_SETTINGS = ("video_fps", "video_min_frames", "video_max_frames")


def require_vision_extra() -> None:
    require_packages(("transformers", "jinja2", "av", "PIL"), "images and videos", "vision")


def processor_configs(checkpoint: Checkpoint) -> tuple[ConfigSection, ConfigSection]:
    """The settings of the checkpoint's image processor and video processor, from where transformers takes them."""
    processor, shared = checkpoint.json("processor_config.json"), checkpoint.json("preprocessor_config.json")
    images = processor.section("image_processor") or shared
    if not images:
        raise DHPError(
            f"{checkpoint.name} has no preprocessor_config.json: copy the processor's files from its base model"
        )
    videos = processor.section("video_processor") or checkpoint.json("video_preprocessor_config.json")
    return images, videos or shared or images


def bounds(settings: DataSettings, name: str, low: int, high: int) -> tuple[int, int]:
    """A pair of limits such as image_{}_pixels: the user's, else the checkpoint's, which give way to the user's."""
    low_name, high_name = name.format("min"), name.format("max")
    given_low, given_high = getattr(settings, low_name), getattr(settings, high_name)
    if given_low and given_high and given_low > given_high:
        raise DHPError(f"{flag(low_name)} {given_low} is above {flag(high_name)} {given_high}: lower it")
    return given_low or min(low, given_high or low), given_high or max(high, given_low or high)


@dataclass(frozen=True)
class FrameRate:
    """How many frames are taken from a video."""

    fps: float
    fewest: int
    most: int

    @classmethod
    def from_config(cls, config: ConfigSection, settings: DataSettings, fewest: int) -> Self:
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


class VisionProcessor(Processor, ABC):
    """A family sets the attributes here and those of `Processor`, and says how an image and a video are shown."""

    frame_rate: FrameRate
    image_format: PixelFormat
    video_format: PixelFormat
    geometry: tuple[object, ...]  # for the digest: whatever else decides tokens and pixels, as JSON

    def __init__(self, checkpoint: Checkpoint, settings: DataSettings) -> None:
        require_vision_extra()
        super().__init__(checkpoint, settings)

    @abstractmethod
    def show_image(self, medium: Medium, info: MediaInfo) -> Shown: ...

    @abstractmethod
    def show_video(self, medium: Medium, info: MediaInfo, count: int) -> Shown:
        """The video in `count` frames, which are fewer than `frame_rate` gives if the sample is thinned."""

    def show(self, conversation: Conversation, infos: Sequence[MediaInfo], frame_cap: int | None = None) -> list[Shown]:
        self.check_media(conversation)
        shown = []
        for medium, info in zip(conversation.media, infos, strict=True):
            if medium.kind == "image":
                shown.append(self.show_image(medium, info))
            else:
                count = self.frame_rate.count(info)
                shown.append(self.show_video(medium, info, min(count, frame_cap or count))._replace(video=True))
        return shown

    def media_settings(self) -> list[object]:
        return [[astuple(part) for part in (self.frame_rate, self.image_format, self.video_format)], self.geometry]

    def pixel_format(self, video: bool) -> PixelFormat:
        return self.video_format if video else self.image_format

    def normalize(self, pixels: torch.Tensor, dtype: torch.dtype, video: bool | None = None) -> torch.Tensor:
        """As [n, 3, height, width], which towers of one picture a frame take."""
        if video is None and self.video_format != self.image_format:
            raise DHPError("this checkpoint normalises videos and images differently: pass video=frame.video")
        return self.pixel_format(bool(video)).normalize(pixels[:, 0]).to(dtype).permute(0, 3, 1, 2).contiguous()
