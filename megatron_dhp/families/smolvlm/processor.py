"""SmolVLM: an image is a grid of square tiles and a global view, and a video frame is a global view with its time."""

import math
from collections.abc import Sequence
from datetime import timedelta

import numpy as np
import torch

from megatron_dhp.batch.sample import Frame
from megatron_dhp.data.conversation import Json, Medium
from megatron_dhp.data.media.files import MediaInfo
from megatron_dhp.data.processors.pixels import PixelFormat, Shown, Size, View
from megatron_dhp.data.processors.sampler import (
    FRAME_KEYS,
    FRAME_SETTINGS,
    FrameRate,
    MediaSampler,
    ProcessorConfigs,
    bounds,
)
from megatron_dhp.data.processors.tokenizer import require_packages
from megatron_dhp.data.processors.vision import VisionProcessor
from megatron_dhp.data.settings import DataSettings
from megatron_dhp.errors import DHPError
from megatron_dhp.hf_checkpoint import Checkpoint

AROUND, GLOBAL, IMAGE, VIDEO = "<fake_token_around_image>", "<global-img>", "<image>", "<video>"
_GLOBAL_VIEW = AROUND + GLOBAL + IMAGE + AROUND
_WIDEST_GRID = 6  # the vocabulary has labels for no more rows or columns
_LONGEST_SIDE = 4096  # transformers enlarges no picture beyond it
_DEFAULT_TILE = 364
_SKIPPED_SECONDS = 1  # at each end of a long video


class _RoundedFrameRate(FrameRate):
    def wanted(self, info: MediaInfo) -> int:
        return info.pictures if info.fps is None else min(info.pictures, round(self.fps * (info.pictures / info.fps)))


class SmolVLMSampler(MediaSampler):
    def __init__(self, checkpoint: Checkpoint, configs: ProcessorConfigs, settings: DataSettings) -> None:
        self.flags, self.row_keys = ("image_max_tiles",), {"image": ("max_tiles",)}
        if checkpoint.model_type == "smolvlm":  # transformers has no video processor for idefics3
            require_packages(["num2words"], "SmolVLM's videos", "vision")
            self.flags += FRAME_SETTINGS
            self.row_keys = {**self.row_keys, "video": (*FRAME_KEYS, "max_tiles")}
        images, videos = configs.images, configs.videos
        self.image_format = PixelFormat.from_config(images, (0.5,), (0.5,), "lanczos")
        self.video_format = PixelFormat.from_config(videos, (0.5,), (0.5,), "lanczos")
        self._tile = _tile(checkpoint, configs)
        self._longest = images.section("size").count("longest_edge", default=4 * _DEFAULT_TILE)
        self._splits, self._max_tiles = images.get("do_image_splitting", True), settings.image_max_tiles

        sampling = videos.section("video_sampling")
        most = sampling.count("max_frames", default=videos.count("num_frames", default=64))
        fps = float(settings.video_fps or sampling.get("fps") or videos.get("fps") or 1)
        self.frame_rate = _RoundedFrameRate(fps, *bounds(settings, "video_{}_frames", 1, most))
        size = videos.section("size") or sampling.section("video_size")
        self._video_longest = size.count("longest_edge", default=4 * _DEFAULT_TILE)
        self.geometry = (self._tile, self._longest, *self._tiling(self._max_tiles), self._video_longest)

    @staticmethod
    def published_configs(checkpoint: Checkpoint) -> ProcessorConfigs:
        side = checkpoint.vision.count("image_size", default=_DEFAULT_TILE)
        sizes = {"max_image_size": {"longest_edge": side}, "size": {"longest_edge": 4 * side}}
        return ProcessorConfigs.of(checkpoint, images=sizes, videos=sizes)

    def _tiling(self, max_tiles: int | None) -> tuple[float, int]:
        """The most tiles, and the longer side to which a picture is enlarged so that it can have that many."""
        most = min(max_tiles or (math.inf if self._splits else 1), _WIDEST_GRID**2)
        return most, math.isqrt(min(max_tiles or 0, _WIDEST_GRID**2)) * self._tile.size[0]

    def show_image(self, medium: Medium, info: MediaInfo) -> Shown:
        most_tiles, enlarged = self._tiling(medium.sampling.max_tiles or self._max_tiles)
        side, longest = self._tile.size[0], max(self._longest, enlarged)
        # The checkpoint's own size, then ever fewer tiles along the longer side, until the grid is small enough.
        for edge in (longest, *range((longest - 1) // side * side, side, -side)):
            scaled = _within_limit(_scaled(info, edge))
            rows, columns = _grid(scaled, side)
            if 1 < rows * columns <= most_tiles:
                break
        else:
            return Shown(_GLOBAL_VIEW, [self._view(_within_limit(_scaled(info, self._longest)), self._tile.size)])
        canvas = (rows * side, columns * side)
        text, views = "", []
        for row in range(rows):
            text += "".join(f"{AROUND}<row_{row + 1}_col_{column + 1}>{IMAGE}" for column in range(columns)) + "\n"
            views += [self._view(scaled, canvas)._replace(corner=(row * side, n * side)) for n in range(columns)]
        return Shown(f"{text}\n{_GLOBAL_VIEW}", [*views, self._view(scaled, canvas, self._tile.size)])

    def show_video(self, medium: Medium, info: MediaInfo, count: int) -> Shown:
        from num2words import num2words

        rate = self.rate_of(medium)
        fps = info.fps or rate.fps
        duration, first, last = info.pictures / fps, 0, info.pictures - 1
        if duration - 2 * _SKIPPED_SECONDS > rate.most * rate.fps:
            first, last = int(_SKIPPED_SECONDS * fps), min(last, int(info.pictures - _SKIPPED_SECONDS * fps))
        chosen = np.unique(np.linspace(first, last, count, dtype=int)).tolist()
        if info.milliseconds:
            duration += info.seconds([0], fps)[0]  # the picture may start after the sound
        text = (
            f"You are provided the following series of {num2words(len(chosen))} frames from a "
            f"{timedelta(seconds=int(duration))} [H:MM:SS] video.\n"
        )
        for time in info.seconds(chosen, rate.fps):
            minutes, seconds = divmod(int(time), 60)
            text += f"\nFrame from {minutes:02d}:{seconds:02d}:{_GLOBAL_VIEW}"
        view = self._view(_scaled(info, min(self._video_longest, _LONGEST_SIDE)), self._tile.size)
        return Shown(text + "\n\n", [view._replace(pictures=(picture,)) for picture in chosen])

    def _view(self, *canvases: Size) -> View:
        return self._tile._replace(canvases=canvases)


class SmolVLMProcessor(VisionProcessor):
    family = "smolvlm"
    sampler_type = SmolVLMSampler
    feature_tokens = (IMAGE,)
    media_tokens = (AROUND, GLOBAL, IMAGE)

    def __init__(self, checkpoint: Checkpoint, settings: DataSettings) -> None:
        self.markers = {"image": IMAGE, "video": VIDEO} if checkpoint.model_type == "smolvlm" else {"image": IMAGE}
        super().__init__(checkpoint, settings)

    def model_inputs(self, frames: Sequence[Frame], values: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        return {name: tiles[None] for name, tiles in super().model_inputs(frames, values).items()}

    def template_part(self, kind: str) -> Json:
        """The published template passes over a video. transformers swaps in one that writes its marker like text."""
        return {"type": "text", "text": VIDEO} if kind == "video" else {"type": kind}


def _tile(checkpoint: Checkpoint, configs: ProcessorConfigs) -> View:
    side = configs.images.section("max_image_size").count("longest_edge", default=_DEFAULT_TILE)
    patches = (side // checkpoint.vision.count("patch_size", default=32)) ** 2
    tokens = patches // checkpoint.config.count("scale_factor", default=2) ** 2
    if (stated := configs.processor.get("image_seq_len", tokens)) != tokens:
        raise DHPError(
            f"the processor of {checkpoint.name} has image_seq_len {stated}, but its encoder makes {tokens} tokens "
            f"of a {side} x {side} tile: correct processor_config.json"
        )
    if side != (encoded := checkpoint.vision.count("image_size", default=side)):
        raise DHPError(
            f"the processor of {checkpoint.name} has max_image_size {side}, but its encoder takes tiles of {encoded}: "
            "correct preprocessor_config.json"
        )
    return View((0,), (), (side, side), tokens, patches)


# The three functions below round as transformers does, in floating point: exact arithmetic would now and then differ.


def _scaled(info: MediaInfo, longest: int) -> Size:
    """The picture with its longer side at `longest`, and the other rounded up to an even number."""
    ratio = info.width / info.height
    shorter = int(longest / ratio if ratio >= 1 else longest * ratio)
    shorter = max(1, shorter + shorter % 2)
    return (shorter, longest) if ratio >= 1 else (longest, shorter)


def _within_limit(size: Size) -> Size:
    ratio = size[1] / size[0]
    if max(size) <= _LONGEST_SIDE:
        return size
    shorter = max(1, int(_LONGEST_SIDE / ratio if ratio >= 1 else _LONGEST_SIDE * ratio))
    return (shorter, _LONGEST_SIDE) if ratio >= 1 else (_LONGEST_SIDE, shorter)


def _grid(size: Size, side: int) -> tuple[int, int]:
    """The rows and columns of tiles that cover a picture whose longer side is stretched to whole tiles."""
    ratio, along = size[1] / size[0], math.ceil(max(size) / side)
    across = math.ceil(int(along * side / ratio if ratio >= 1 else along * side * ratio) / side) or 1
    return (across, along) if ratio >= 1 else (along, across)
