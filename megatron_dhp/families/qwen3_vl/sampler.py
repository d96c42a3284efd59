"""What the samplers of Qwen's families share: pictures at their own aspect ratio, and video in pairs of frames."""

import math
from abc import abstractmethod
from dataclasses import replace
from types import MappingProxyType

from megatron_dhp.data.conversation import Medium, Sampling
from megatron_dhp.data.media.files import MAX_PIXELS, MediaInfo
from megatron_dhp.data.processors.pixels import CLIP_MEAN, CLIP_STD, PixelFormat, Shown, Size, View
from megatron_dhp.data.processors.sampler import (
    FRAME_KEYS,
    FRAME_SETTINGS,
    FrameRate,
    MediaSampler,
    ProcessorConfigs,
    bounds,
    narrowed,
)
from megatron_dhp.data.settings import DataSettings
from megatron_dhp.errors import DHPError
from megatron_dhp.hf_checkpoint import Checkpoint, ConfigSection

START, END, IMAGE, VIDEO = "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"
MAX_ASPECT_RATIO = 200
_PIXEL_KEYS = ("min_pixels", "max_pixels", "resized_height", "resized_width")
USUAL_PAIR_TOKENS = 768  # the most that qwen-vl-utils gives a pair of frames


class QwenSampler(MediaSampler):
    """The flags mean what transformers' settings do, and a row's keys what they do in qwen-vl-utils."""

    flags = (
        *FRAME_SETTINGS,
        "image_min_pixels",
        "image_max_pixels",
        "video_min_pixels",
        "video_max_pixels",
        "video_max_frame_pixels",
    )
    row_keys = MappingProxyType({"image": _PIXEL_KEYS, "video": (*FRAME_KEYS, *_PIXEL_KEYS, "total_pixels")})
    default_patch: int  # where config.json states none

    def __init__(self, checkpoint: Checkpoint, configs: ProcessorConfigs, settings: DataSettings) -> None:
        tower = checkpoint.vision
        self.frame_rate = FrameRate.from_config(configs.videos, settings, fewest=4)
        self.image_format = PixelFormat.from_config(configs.images, CLIP_MEAN, CLIP_STD)
        self.patch = tower.count("patch_size", default=self.default_patch)
        self.merge = tower.count("spatial_merge_size", default=2)
        self.depth = tower.count("temporal_patch_size", default=2)
        self.cell = self.patch * self.merge  # the side of what becomes one token
        self._image_pixels = bounds(
            settings, "image_{}_pixels", *picture_limits(configs.images, 56 * 56, 28 * 28 * 1280)
        )

    def show_image(self, medium: Medium, info: MediaInfo) -> Shown:
        row = medium.sampling
        limits = narrowed(self._image_pixels, row.min_pixels, row.max_pixels)
        size = self._stated_size(row) or self._fit(1, info.height, info.width, *limits)
        return Shown(START + IMAGE + END, [self._view((0,), size)])

    def frame_count(self, medium: Medium, info: MediaInfo) -> int:
        """A row that says how to sample gets whole pairs, rounded as qwen-vl-utils rounds."""
        row, rate, depth = medium.sampling, self.rate_of(medium), self.depth
        if row.nframes:
            return min(max(round(row.nframes / depth), 1) * depth, info.pictures)
        if info.fps in (None, row.sample_fps) or not any(key in FRAME_KEYS for key in row.given()):
            return super().frame_count(medium, info)
        count = replace(rate, fewest=rate.fewest + -rate.fewest % depth).count(info)
        return count - count % depth or count

    def shrunk_to(self, medium: Medium, info: MediaInfo) -> Size | None:
        size = self._frame_size(medium, info)
        return size if size != self._frame_size(medium, info, budgeted=False) else None

    @abstractmethod
    def _frame_size(self, medium: Medium, info: MediaInfo, *, budgeted: bool = True) -> Size:
        """From the full count of frames: were a thinned video given the same budget, it would get no shorter."""

    def _stated_size(self, row: Sampling) -> Size | None:
        if row.resized_height is None or row.resized_width is None:
            return None
        return self._fit(1, row.resized_height, row.resized_width, 4 * self.cell**2, math.inf)

    def _fit(self, pictures: int, height: int, width: int, low: float, high: float) -> Size:
        """Sides in whole cells, such that the pictures together have from `low` to `high` pixels."""
        if max(height, width) / min(height, width) > MAX_ASPECT_RATIO:
            raise DHPError(f"a picture of {width} x {height} is over Qwen's {MAX_ASPECT_RATIO}:1: crop or pad it")
        cell, area = self.cell, pictures * height * width
        rows, columns = round(height / cell), round(width / cell)
        if pictures * rows * columns * cell**2 > high:
            shrink = math.sqrt(area / high)
            rows, columns = (max(1, math.floor(side / shrink / cell)) for side in (height, width))
        elif pictures * rows * columns * cell**2 < low:
            grow = math.sqrt(low / area)
            rows, columns = (math.ceil(side * grow / cell) for side in (height, width))
        return rows * cell, columns * cell

    def _view(self, pictures: tuple[int, ...], size: Size) -> View:
        if size[0] * size[1] > MAX_PIXELS:
            raise DHPError(
                f"a picture would be resized to {size[1]} x {size[0]}, over the limit of {MAX_PIXELS:,} pixels: ask "
                "for fewer"
            )
        return View(pictures, (size,), size, size[0] * size[1] // self.cell**2, size[0] * size[1] // self.patch**2)


def size_limits(config: ConfigSection, low: int, high: int) -> tuple[int, int]:
    """The fewest and the most pixels under a processor's `size`, or else these."""
    size = config.get("size") or {}
    return size.get("shortest_edge") or low, size.get("longest_edge") or high


def picture_limits(config: ConfigSection, low: int, high: int) -> tuple[int, int]:
    """Likewise for one picture, whose limits also have keys of their own."""
    low, high = size_limits(config, low, high)
    return config.get("min_pixels") or low, config.get("max_pixels") or high
