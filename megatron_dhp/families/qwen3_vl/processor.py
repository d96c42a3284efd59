"""Qwen3-VL: pictures at their own aspect ratio, video in pairs of frames with timestamps, three position axes."""

import math
from collections.abc import Sequence
from dataclasses import replace
from types import MappingProxyType

import numpy as np
import torch

from megatron_dhp.batch.sample import Frame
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
from megatron_dhp.data.processors.vision import VisionProcessor
from megatron_dhp.data.settings import DataSettings
from megatron_dhp.errors import DHPError
from megatron_dhp.hf_checkpoint import Checkpoint, ConfigSection

START, END, IMAGE, VIDEO = "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"
MAX_ASPECT_RATIO = 200
_PIXEL_KEYS = ("min_pixels", "max_pixels", "resized_height", "resized_width")
_USUAL_PAIR_TOKENS = 768  # the most that qwen-vl-utils gives a pair of frames


class Qwen3VLSampler(MediaSampler):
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

    def __init__(self, checkpoint: Checkpoint, configs: ProcessorConfigs, settings: DataSettings) -> None:
        images, videos, tower = configs.images, configs.videos, checkpoint.vision
        self.frame_rate = FrameRate.from_config(videos, settings, fewest=4)
        self.image_format = PixelFormat.from_config(images, CLIP_MEAN, CLIP_STD)
        self.video_format = PixelFormat.from_config(videos, (0.5,), (0.5,))
        self.patch: int = tower.get("patch_size", 16)
        self.merge: int = tower.get("spatial_merge_size", 2)
        self.depth: int = tower.get("temporal_patch_size", 2)
        self.cell = self.patch * self.merge  # the side of what becomes one token
        low, high = _budget(images, 56 * 56, 28 * 28 * 1280)
        low, high = images.get("min_pixels") or low, images.get("max_pixels") or high
        self._image_pixels = bounds(settings, "image_{}_pixels", low, high)
        self._video_pixels = bounds(settings, "video_{}_pixels", *_budget(videos, 128 * 32 * 32, 768 * 32 * 32))
        self._budget_was_given, self._frame_pixels = bool(settings.video_max_pixels), settings.video_max_frame_pixels
        capped = videos.get("cap_pixels_per_frame") and not self._frame_pixels
        self._frame_tokens = videos.get("max_video_tokens", _USUAL_PAIR_TOKENS) if capped else None
        grid = (self.patch, self.merge, self.depth)
        self.geometry = (grid, self._image_pixels, self._video_pixels, self._frame_tokens)
        if self._frame_pixels:
            self.geometry += (self._frame_pixels,)

    @staticmethod
    def published_configs(checkpoint: Checkpoint) -> ProcessorConfigs:
        images = {"size": {"shortest_edge": 65_536, "longest_edge": 16_777_216}}
        videos = {"size": {"shortest_edge": 4096, "longest_edge": 25_165_824}}
        return ProcessorConfigs.of(checkpoint, images=images, videos=videos)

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

    def show_video(self, medium: Medium, info: MediaInfo, count: int) -> Shown:
        size, depth = self._frame_size(medium, info), self.depth
        chosen = np.linspace(0, info.pictures - 1, count).round().astype(int).tolist()
        chosen += chosen[-1:] * (-count % depth)
        times, firsts = info.seconds(chosen, self.rate_of(medium).fps), range(0, len(chosen), depth)
        text = "".join(f"<{(times[n] + times[n + depth - 1]) / 2:.1f} seconds>{START}{VIDEO}{END}" for n in firsts)
        return Shown(text, [self._view(tuple(chosen[n : n + depth]), size) for n in firsts])

    def shrunk_to(self, medium: Medium, info: MediaInfo) -> Size | None:
        size = self._frame_size(medium, info)
        return size if size != self._frame_size(medium, info, budgeted=False) else None

    def _frame_size(self, medium: Medium, info: MediaInfo, *, budgeted: bool = True) -> Size:
        """From the full count of frames: were a thinned video given the same budget, it would get no shorter."""
        row, count = medium.sampling, max(self.frame_count(medium, info), self.depth)
        if stated := self._stated_size(row):
            return stated
        padded, (low, budget) = count + -count % self.depth, self._video_pixels
        height, width = info.height, info.width
        if row.min_pixels or row.max_pixels or row.total_pixels:
            return self._fit(1, height, width, *self._limits_of_row(row, padded, budgeted))
        high = budget if budgeted else math.inf
        if self._frame_tokens is not None:
            each = min(self._frame_tokens * self.cell**2, budget // count if budgeted else math.inf)
            high = count * max(each, int(low * 1.05))
        elif self._frame_pixels:
            high = min(high, padded * self._frame_pixels)
        if min(height, width) < self.cell:
            scale = self.cell / min(height, width)
            height, width = int(height * scale), int(width * scale)
        return self._fit(padded, height, width, min(low, high), high)

    def _limits_of_row(self, row: Sampling, frames: int, budgeted: bool) -> tuple[float, float]:
        """The fewest and the most pixels in one frame of a video whose row limits them."""
        tokens = self._frame_tokens or (_USUAL_PAIR_TOKENS if row.total_pixels else math.inf)
        (low, budget), high = self._video_pixels, row.max_pixels or self._frame_pixels or tokens * self.cell**2
        if row.total_pixels:  # it counts a pair of frames once
            high = min(high, row.total_pixels / frames * self.depth)
        elif budgeted and (self._budget_was_given or not row.max_pixels):
            high = min(high, budget / frames)
        if row.min_pixels:
            return row.min_pixels, min(max(high, int(row.min_pixels * 1.05)), row.max_pixels or math.inf)
        return min(low / frames, high), high

    def _stated_size(self, row: Sampling) -> Size | None:
        if row.resized_height is None or row.resized_width is None:
            return None
        return self._fit(1, row.resized_height, row.resized_width, 4 * self.cell**2, math.inf)

    def _fit(self, pictures: int, height: int, width: int, low: float, high: float) -> Size:
        """Sides in whole cells, such that the pictures together have from `low` to `high` pixels."""
        if max(height, width) / min(height, width) > MAX_ASPECT_RATIO:
            raise DHPError(f"a picture of {width} x {height} is over Qwen3-VL's {MAX_ASPECT_RATIO}:1: crop or pad it")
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


class Qwen3VLProcessor(VisionProcessor):
    family = "qwen3_vl"
    sampler_type = Qwen3VLSampler
    sampler: Qwen3VLSampler
    markers = MappingProxyType({"image": START + IMAGE + END, "video": START + VIDEO + END})
    media_tokens = (START, END, IMAGE, VIDEO)
    feature_tokens = (IMAGE, VIDEO)

    def normalize(self, pixels: torch.Tensor, dtype: torch.dtype, video: bool | None = None) -> torch.Tensor:
        (count, pictures, height, width, _), grid = pixels.shape, self.sampler
        is_video = pictures > 1 if video is None else video
        values = self.pixel_format(is_video).normalize(pixels).to(dtype)
        side = (grid.merge, grid.patch)
        cells = values.reshape(count, pictures, height // grid.cell, *side, width // grid.cell, *side, 3)
        # Rows go cell by cell, then patch by patch within a cell; a row is [channel, time, y, x].
        rows = cells.expand(-1, grid.depth, *[-1] * 7).permute(0, 2, 5, 3, 6, 8, 1, 4, 7)
        return rows.reshape(-1, 3 * grid.depth * grid.patch**2)

    def positions(self, length: int, frames: Sequence[Frame]) -> np.ndarray:
        """Text counts on along all axes. A frame spreads over height and width, and uses up its longer side."""
        steps, within = np.ones(length, np.int64), np.zeros((3, length), np.int64)
        for frame in frames:
            rows, columns = (side // self.sampler.cell for side in frame.shape[1:])
            end = frame.start + frame.tokens
            within[1:, frame.start : end] = np.divmod(np.arange(frame.tokens), columns)
            steps[frame.start : end] = 0
            steps[end - 1] = max(rows, columns)
        return within + (steps.cumsum() - steps)


def _budget(config: ConfigSection, low: int, high: int) -> tuple[int, int]:
    size = config.get("size") or {}
    return size.get("shortest_edge") or low, size.get("longest_edge") or high
