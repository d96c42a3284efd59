"""Which pictures of a medium a model sees, and at what size. It needs no tokenizer, so `simulate` sizes with it too."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from typing_extensions import Self

from megatron_dhp.config.refusals import flag
from megatron_dhp.data.conversation import Medium
from megatron_dhp.data.media.files import MediaInfo
from megatron_dhp.data.processors.pixels import PixelFormat, Shown, Size
from megatron_dhp.data.settings import DataSettings
from megatron_dhp.errors import DHPError
from megatron_dhp.hf_checkpoint import Checkpoint, ConfigSection

FRAME_SETTINGS = ("video_fps", "video_min_frames", "video_max_frames")
FRAME_KEYS = ("nframes", "sample_fps", "min_frames", "max_frames")


class ProcessorConfigs(NamedTuple):
    """The settings of a checkpoint's transformers processor, and of that one's image and video processors."""

    processor: ConfigSection
    images: ConfigSection
    videos: ConfigSection

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "ProcessorConfigs | None":
        """From where transformers takes them. None if the checkpoint lacks those files."""
        processor, shared = checkpoint.json("processor_config.json"), checkpoint.json("preprocessor_config.json")
        images = processor.section("image_processor") or shared
        videos = processor.section("video_processor") or checkpoint.json("video_preprocessor_config.json")
        return cls(processor, images, videos or shared or images) if images else None

    @classmethod
    def of(cls, checkpoint: Checkpoint, images: Mapping[str, object], videos: Mapping[str, object]) -> Self:
        return cls(*(ConfigSection(values, checkpoint.name) for values in ({}, images, videos)))


def narrowed(limits: tuple[int, int], low: int | None, high: int | None) -> tuple[int, int]:
    """A lower and an upper limit with those that are given in their place. One that is not gives way to the other."""
    return low or min(limits[0], high or limits[0]), high or max(limits[1], low or limits[1])


def bounds(settings: DataSettings, name: str, low: int, high: int) -> tuple[int, int]:
    """A pair of limits such as image_{}_pixels: the user's, else the checkpoint's."""
    low_name, high_name = name.format("min"), name.format("max")
    given_low, given_high = getattr(settings, low_name), getattr(settings, high_name)
    if given_low and given_high and given_low > given_high:
        raise DHPError(f"{flag(low_name)} {given_low} is above {flag(high_name)} {given_high}: lower it")
    return narrowed((low, high), given_low, given_high)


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


class MediaSampler(ABC):
    """A family sets these attributes, and says how an image and a video are shown."""

    flags: tuple[str, ...]  # the image_* and video_* fields of DataSettings that it follows
    row_keys: Mapping[str, tuple[str, ...]]  # for each kind of medium that it takes, the fields of Sampling it follows
    frame_rate: FrameRate
    image_format: PixelFormat
    video_format: PixelFormat
    geometry: tuple[object, ...]  # for the digest: whatever else decides tokens and pixels, as JSON

    @abstractmethod
    def __init__(self, checkpoint: Checkpoint, configs: ProcessorConfigs, settings: DataSettings) -> None: ...

    @abstractmethod
    def show_image(self, medium: Medium, info: MediaInfo) -> Shown: ...

    @abstractmethod
    def show_video(self, medium: Medium, info: MediaInfo, count: int) -> Shown:
        """The video in `count` frames, which are fewer than `frame_count` gives if the sample is thinned."""

    @staticmethod
    def published_configs(checkpoint: Checkpoint) -> ProcessorConfigs:
        """What the family's published checkpoints set, for a model of which only config.json is known."""
        return ProcessorConfigs.of(checkpoint, images={}, videos={})

    def show(self, medium: Medium, info: MediaInfo, frame_cap: int | None = None) -> Shown:
        if medium.kind == "image":
            return self.show_image(medium, info)
        count = self.frame_count(medium, info)
        return self.show_video(medium, info, min(count, frame_cap or count))._replace(video=True)

    def rate_of(self, medium: Medium) -> FrameRate:
        """`frame_rate`, with what the row says of this video."""
        row, rate = medium.sampling, self.frame_rate
        limits = (rate.fewest, rate.most)
        fewest, most = narrowed(limits, row.nframes or row.min_frames, row.nframes or row.max_frames)
        return replace(rate, fps=row.sample_fps or rate.fps, fewest=fewest, most=most)

    def frame_count(self, medium: Medium, info: MediaInfo) -> int:
        # Frames that are wanted at the rate at which they were saved are all taken, whatever the rounding.
        sampled_already = medium.sampling.sample_fps == info.fps
        return self.rate_of(medium).count(info._replace(fps=None) if sampled_already else info)

    def shrunk_to(self, medium: Medium, info: MediaInfo) -> Size | None:
        """The size of a video's frames, if a budget for all of them together made them smaller."""
        return None
