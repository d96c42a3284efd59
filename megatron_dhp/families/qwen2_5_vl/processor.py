"""Qwen2.5-VL: Qwen3-VL's images, and video whose pairs of frames tell their time by position, with no timestamps."""

import math

import numpy as np
import torch

from megatron_dhp.data.conversation import Medium
from megatron_dhp.data.media.files import MediaInfo
from megatron_dhp.data.processors.pixels import CLIP_MEAN, CLIP_STD, PixelFormat, Shown, Size
from megatron_dhp.data.processors.sampler import ProcessorConfigs, bounds, narrowed
from megatron_dhp.data.settings import DataSettings
from megatron_dhp.families.qwen2_5_vl.spec import tokens_per_second
from megatron_dhp.families.qwen3_vl.processor import Qwen3VLProcessor
from megatron_dhp.families.qwen3_vl.sampler import END, START, USUAL_PAIR_TOKENS, VIDEO, QwenSampler, picture_limits
from megatron_dhp.hf_checkpoint import Checkpoint

_NO_LIMIT = 2**53


class Qwen25VLSampler(QwenSampler):
    """The checkpoint limits each frame. The flags for all of a video's frames together come on top of that."""

    default_patch = 14

    def __init__(self, checkpoint: Checkpoint, configs: ProcessorConfigs, settings: DataSettings) -> None:
        super().__init__(checkpoint, configs, settings)
        videos = configs.videos
        self.video_format = PixelFormat.from_config(videos, CLIP_MEAN, CLIP_STD)
        self._tokens_per_second = tokens_per_second(checkpoint)
        limits = picture_limits(videos, 128 * 28 * 28, 768 * 28 * 28)
        self._frame_pixels = narrowed(limits, None, settings.video_max_frame_pixels)
        self._frame_limit_was_given = bool(settings.video_max_frame_pixels)
        self._video_pixels = bounds(settings, "video_{}_pixels", 0, _NO_LIMIT)
        capped = videos.get("cap_pixels_per_frame") and not settings.video_max_pixels
        self._pair_budget = int(videos.get("max_video_tokens", 128_000) * self.cell**2 * 0.9) if capped else None
        self.geometry = (
            (self.patch, self.merge, self.depth, self._tokens_per_second),
            *(self._image_pixels, self._frame_pixels, self._frame_limit_was_given),
            *(self._video_pixels, self._pair_budget),
        )

    @staticmethod
    def published_configs(checkpoint: Checkpoint) -> ProcessorConfigs:
        limits = {"min_pixels": 3136, "max_pixels": 12_845_056}
        return ProcessorConfigs.of(checkpoint, images=limits, videos=limits)

    def frame_count(self, medium: Medium, info: MediaInfo) -> int:
        """Whole pairs, but for frames that were sampled already and are all taken."""
        count = super().frame_count(medium, info)
        if count == info.pictures and info.fps in (None, medium.sampling.sample_fps):
            return count
        return count - count % self.depth or count

    def show_video(self, medium: Medium, info: MediaInfo, count: int) -> Shown:
        """It rounds in single precision where transformers does, since that decides frames and positions."""
        size, depth = self._frame_size(medium, info), self.depth
        spread = torch.arange(0, info.pictures, info.pictures / count, dtype=torch.float32, device="cpu")
        chosen = spread[:count].long().clamp(max=info.pictures - 1).tolist()
        chosen += chosen[-1:] * (-count % depth)
        sampled_fps = count / info.pictures * (info.fps or self.rate_of(medium).fps)
        interval = np.float32(self._tokens_per_second) * np.float32(depth / sampled_fps)
        times = (np.arange(len(chosen) // depth, dtype=np.float32) * interval).astype(np.int64).tolist()
        views = [
            self._view(tuple(chosen[n * depth : (n + 1) * depth]), size)._replace(time=time)
            for n, time in enumerate(times)
        ]
        return Shown(START + VIDEO * len(views) + END, views)

    def _frame_size(self, medium: Medium, info: MediaInfo, *, budgeted: bool = True) -> Size:
        row, count = medium.sampling, self.frame_count(medium, info)
        if stated := self._stated_size(row):
            return stated
        padded, (fewest, most), limits = count + -count % self.depth, self._video_pixels, self._frame_pixels
        if row.total_pixels and not self._frame_limit_was_given:
            limits = narrowed(limits, None, USUAL_PAIR_TOKENS * self.cell**2)
        if fewest:
            limits = min(math.ceil(fewest / padded), limits[1]), limits[1]
        low, high = narrowed(limits, row.min_pixels, row.max_pixels)
        if pair_budget := row.total_pixels or (budgeted and self._pair_budget):  # it counts a pair of frames once
            high = max(min(high, pair_budget * self.depth // count), int(low * 1.05))
        if budgeted and not row.total_pixels:
            high = min(high, max(most // padded, row.min_pixels or 1))
        return self._fit(1, info.height, info.width, min(low, high), high)


class Qwen25VLProcessor(Qwen3VLProcessor):
    family = "qwen2_5_vl"
    sampler_type = Qwen25VLSampler
