"""Qwen3-VL: pictures at their own aspect ratio, video in pairs of frames with timestamps, three position axes."""

import math
from collections.abc import Sequence
from types import MappingProxyType

import numpy as np
import torch

from megatron_dhp.batch.sample import Frame
from megatron_dhp.data.conversation import Medium, Sampling
from megatron_dhp.data.media.files import MediaInfo
from megatron_dhp.data.processors.pixels import PixelFormat, Shown, Size
from megatron_dhp.data.processors.sampler import (
    ProcessorConfigs,
    bounds,
)
from megatron_dhp.data.processors.vision import VisionProcessor
from megatron_dhp.data.settings import DataSettings
from megatron_dhp.families.qwen3_vl.sampler import END, IMAGE, START, USUAL_PAIR_TOKENS, VIDEO, QwenSampler, size_limits
from megatron_dhp.hf_checkpoint import Checkpoint

_INPUT_NAMES = (("pixel_values", "image_grid_thw"), ("pixel_values_videos", "video_grid_thw"))


class Qwen3VLSampler(QwenSampler):
    default_patch = 16

    def __init__(self, checkpoint: Checkpoint, configs: ProcessorConfigs, settings: DataSettings) -> None:
        super().__init__(checkpoint, configs, settings)
        videos = configs.videos
        self.video_format = PixelFormat.from_config(videos, (0.5,), (0.5,))
        self._video_pixels = bounds(settings, "video_{}_pixels", *size_limits(videos, 128 * 32 * 32, 768 * 32 * 32))
        self._budget_was_given, self._frame_pixels = bool(settings.video_max_pixels), settings.video_max_frame_pixels
        capped = videos.get("cap_pixels_per_frame") and not self._frame_pixels
        self._frame_tokens = videos.get("max_video_tokens", USUAL_PAIR_TOKENS) if capped else None
        grid = (self.patch, self.merge, self.depth)
        self.geometry = (grid, self._image_pixels, self._video_pixels, self._frame_tokens)
        if self._frame_pixels:
            self.geometry += (self._frame_pixels,)

    @staticmethod
    def published_configs(checkpoint: Checkpoint) -> ProcessorConfigs:
        images = {"size": {"shortest_edge": 65_536, "longest_edge": 16_777_216}}
        videos = {"size": {"shortest_edge": 4096, "longest_edge": 25_165_824}}
        return ProcessorConfigs.of(checkpoint, images=images, videos=videos)

    def show_video(self, medium: Medium, info: MediaInfo, count: int) -> Shown:
        size, depth = self._frame_size(medium, info), self.depth
        chosen = np.linspace(0, info.pictures - 1, count).round().astype(int).tolist()
        chosen += chosen[-1:] * (-count % depth)
        times, firsts = info.seconds(chosen, self.rate_of(medium).fps), range(0, len(chosen), depth)
        text = "".join(f"<{(times[n] + times[n + depth - 1]) / 2:.1f} seconds>{START}{VIDEO}{END}" for n in firsts)
        return Shown(text, [self._view(tuple(chosen[n : n + depth]), size) for n in firsts])

    def _frame_size(self, medium: Medium, info: MediaInfo, *, budgeted: bool = True) -> Size:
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
        tokens = self._frame_tokens or (USUAL_PAIR_TOKENS if row.total_pixels else math.inf)
        (low, budget), high = self._video_pixels, row.max_pixels or self._frame_pixels or tokens * self.cell**2
        if row.total_pixels:  # it counts a pair of frames once
            high = min(high, row.total_pixels / frames * self.depth)
        elif budgeted and (self._budget_was_given or not row.max_pixels):
            high = min(high, budget / frames)
        if row.min_pixels:
            return row.min_pixels, min(max(high, int(row.min_pixels * 1.05)), row.max_pixels or math.inf)
        return min(low / frames, high), high


class Qwen3VLProcessor(VisionProcessor):
    family = "qwen3_vl"
    sampler_type: type[QwenSampler] = Qwen3VLSampler
    sampler: QwenSampler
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

    def model_inputs(self, frames: Sequence[Frame], values: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        """Each pair of frames goes as a video of its own, since the encoder attends within one."""
        inputs, patch = {}, self.sampler.patch
        for video, (pixels, grids) in enumerate(_INPUT_NAMES):
            if own := [number for number, frame in enumerate(frames) if frame.video == video]:
                inputs[pixels] = torch.cat([values[number] for number in own])
                inputs[grids] = torch.tensor([[1, *(side // patch for side in frames[n].shape[1:])] for n in own])
        return inputs

    def positions(self, length: int, frames: Sequence[Frame]) -> np.ndarray:
        """Text counts on along all axes. Adjoining frames start together, and use up their longest axis."""
        steps, within = np.ones(length, np.int64), np.zeros((3, length), np.int64)
        end = None
        for frame in frames:
            if frame.start == end:
                steps[frame.start - 1] = 0
            rows, columns = (side // self.sampler.cell for side in frame.shape[1:])
            end = frame.start + frame.tokens
            within[0, frame.start : end] = frame.time
            within[1:, frame.start : end] = np.divmod(np.arange(frame.tokens), columns)
            steps[frame.start : end] = 0
            steps[end - 1] = max(rows, columns, frame.time + 1)
        return within + (steps.cumsum() - steps)
