"""Qwen3-VL: pictures at their own aspect ratio, video in pairs of frames with timestamps, three position axes."""

import math
from collections.abc import Sequence
from types import MappingProxyType

import numpy as np
import torch

from megatron_dhp.batch.sample import Frame
from megatron_dhp.data.conversation import Medium
from megatron_dhp.data.media.files import MediaInfo
from megatron_dhp.data.processors.pixels import CLIP_MEAN, CLIP_STD, PixelFormat, Shown, Size, View
from megatron_dhp.data.processors.vision import FRAME_SETTINGS, FrameRate, VisionProcessor, bounds, processor_configs
from megatron_dhp.data.settings import DataSettings
from megatron_dhp.errors import DHPError
from megatron_dhp.hf_checkpoint import Checkpoint, ConfigSection

START, END, IMAGE, VIDEO = "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"
MAX_ASPECT_RATIO = 200


class Qwen3VLProcessor(VisionProcessor):
    family = "qwen3_vl"
    sampling_settings = (
        *FRAME_SETTINGS,
        "image_min_pixels",
        "image_max_pixels",
        "video_min_pixels",
        "video_max_pixels",
    )
    markers = MappingProxyType({"image": START + IMAGE + END, "video": START + VIDEO + END})
    media_tokens = (START, END, IMAGE, VIDEO)
    feature_tokens = (IMAGE, VIDEO)

    def __init__(self, checkpoint: Checkpoint, settings: DataSettings) -> None:
        super().__init__(checkpoint, settings)
        (images, videos), tower = processor_configs(checkpoint), checkpoint.vision
        self.frame_rate = FrameRate.from_config(videos, settings, fewest=4)
        self.image_format = PixelFormat.from_config(images, CLIP_MEAN, CLIP_STD)
        self.video_format = PixelFormat.from_config(videos, (0.5,), (0.5,))
        self._patch: int = tower.get("patch_size", 16)
        self._merge: int = tower.get("spatial_merge_size", 2)
        self._depth: int = tower.get("temporal_patch_size", 2)
        self._cell = self._patch * self._merge  # the side of what becomes one token
        low, high = _budget(images, 56 * 56, 28 * 28 * 1280)
        low, high = images.get("min_pixels") or low, images.get("max_pixels") or high
        self._image_pixels = bounds(settings, "image_{}_pixels", low, high)
        self._video_pixels = bounds(settings, "video_{}_pixels", *_budget(videos, 128 * 32 * 32, 768 * 32 * 32))
        self._frame_tokens = videos.get("max_video_tokens", 768) if videos.get("cap_pixels_per_frame") else None
        grid = (self._patch, self._merge, self._depth)
        self.geometry = (grid, self._image_pixels, self._video_pixels, self._frame_tokens)

    def normalize(self, pixels: torch.Tensor, dtype: torch.dtype, video: bool | None = None) -> torch.Tensor:
        count, pictures, height, width, _ = pixels.shape
        is_video = pictures > 1 if video is None else video
        values = self.pixel_format(is_video).normalize(pixels).to(dtype)
        side = (self._merge, self._patch)
        cells = values.reshape(count, pictures, height // self._cell, *side, width // self._cell, *side, 3)
        # Rows go cell by cell, then patch by patch within a cell; a row is [channel, time, y, x].
        rows = cells.expand(-1, self._depth, *[-1] * 7).permute(0, 2, 5, 3, 6, 8, 1, 4, 7)
        return rows.reshape(-1, 3 * self._depth * self._patch**2)

    def show_image(self, medium: Medium, info: MediaInfo) -> Shown:
        size = self._fit(1, info.height, info.width, *self._image_pixels)
        return Shown(START + IMAGE + END, [self._view((0,), size)])

    def show_video(self, medium: Medium, info: MediaInfo, count: int) -> Shown:
        size, fps = self._frame_size(info), info.fps or self.frame_rate.fps
        chosen = np.linspace(0, info.pictures - 1, count).round().astype(int).tolist()
        chosen += chosen[-1:] * (-count % self._depth)
        groups = [tuple(chosen[first : first + self._depth]) for first in range(0, len(chosen), self._depth)]
        text = "".join(f"<{(group[0] / fps + group[-1] / fps) / 2:.1f} seconds>{START}{VIDEO}{END}" for group in groups)
        return Shown(text, [self._view(group, size) for group in groups])

    def _frame_size(self, info: MediaInfo) -> Size:
        """From the full count of frames: were a thinned video given the same budget, it would get no shorter."""
        count, (low, high) = max(self.frame_rate.count(info), self._depth), self._video_pixels
        if self._frame_tokens is not None:
            high = count * max(min(self._frame_tokens * self._cell**2, high // count), int(low * 1.05))
        height, width = info.height, info.width
        if min(height, width) < self._cell:
            scale = self._cell / min(height, width)
            height, width = int(height * scale), int(width * scale)
        return self._fit(count + -count % self._depth, height, width, low, high)

    def _fit(self, pictures: int, height: int, width: int, low: int, high: int) -> Size:
        """Sides in whole cells, such that the pictures together have from `low` to `high` pixels."""
        if max(height, width) / min(height, width) > MAX_ASPECT_RATIO:
            raise DHPError(f"a picture of {width} x {height} is over Qwen3-VL's {MAX_ASPECT_RATIO}:1: crop or pad it")
        cell, area = self._cell, pictures * height * width
        rows, columns = round(height / cell), round(width / cell)
        if pictures * rows * columns * cell**2 > high:
            shrink = math.sqrt(area / high)
            rows, columns = (max(1, math.floor(side / shrink / cell)) for side in (height, width))
        elif pictures * rows * columns * cell**2 < low:
            grow = math.sqrt(low / area)
            rows, columns = (math.ceil(side * grow / cell) for side in (height, width))
        return rows * cell, columns * cell

    def _view(self, pictures: tuple[int, ...], size: Size) -> View:
        return View(pictures, (size,), size, size[0] * size[1] // self._cell**2, size[0] * size[1] // self._patch**2)

    def positions(self, length: int, frames: Sequence[Frame]) -> np.ndarray:
        """Text counts on along all axes. A frame spreads over height and width, and uses up its longer side."""
        steps, within = np.ones(length, np.int64), np.zeros((3, length), np.int64)
        for frame in frames:
            rows, columns = frame.shape[1] // self._cell, frame.shape[2] // self._cell
            end = frame.start + frame.tokens
            within[1:, frame.start : end] = np.divmod(np.arange(frame.tokens), columns)
            steps[frame.start : end] = 0
            steps[end - 1] = max(rows, columns)
        return within + (steps.cumsum() - steps)


def _budget(config: ConfigSection, low: int, high: int) -> tuple[int, int]:
    size = config.get("size") or {}
    return size.get("shortest_edge") or low, size.get("longest_edge") or high
