"""InternVL3: an image is cut into square tiles and a thumbnail, and a video frame is one tile."""

from functools import lru_cache
from types import MappingProxyType

import torch

from megatron_dhp.data.conversation import Medium
from megatron_dhp.data.media.files import MediaInfo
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
from megatron_dhp.hf_checkpoint import Checkpoint

START, END, CONTEXT, VIDEO = "<img>", "</img>", "<IMG_CONTEXT>", "<video>"
MAX_TILES = 1024


class InternVLSampler(MediaSampler):
    flags = (*FRAME_SETTINGS, "image_min_tiles", "image_max_tiles")
    row_keys = MappingProxyType({"image": ("min_tiles", "max_tiles"), "video": (*FRAME_KEYS, "max_tiles")})

    def __init__(self, checkpoint: Checkpoint, configs: ProcessorConfigs, settings: DataSettings) -> None:
        images, videos, tower = configs.images, configs.videos, checkpoint.vision
        self.frame_rate = FrameRate.from_config(videos, settings, fewest=1)
        self.image_format = PixelFormat.from_config(images, CLIP_MEAN, CLIP_STD)
        self.video_format = PixelFormat.from_config(videos, CLIP_MEAN, CLIP_STD)
        tile, patch = _pair(images.get("size") or tower.get("image_size", 448)), _pair(tower.get("patch_size", 14))
        patches = (tile[0] // patch[0]) * (tile[1] // patch[1])
        tokens = int(patches * checkpoint.config.get("downsample_ratio", 0.5) ** 2)
        if (stated := configs.processor.get("image_seq_length", tokens)) != tokens:
            raise DHPError(
                f"the processor of {checkpoint.name} has image_seq_length {stated}, but its encoder makes {tokens} "
                f"tokens of a {tile[1]} x {tile[0]} tile: correct processor_config.json"
            )
        self._tile = View((0,), (tile,), tile, tokens, patches)
        low, high = bounds(settings, "image_{}_tiles", images.get("min_patches", 1), images.get("max_patches", 12))
        self._tiles = low, high
        _grids(low, high)  # refuses too many
        self._shift = videos.get("initial_shift", True)
        self.geometry = (((0,), tile, tile, tokens, patches, (0, 0)), low, high, self._shift)  # as checkpoints have it

    def show_image(self, medium: Medium, info: MediaInfo) -> Shown:
        (across, down), (height, width) = self._grid(medium, info), self._tile.size
        views = [
            self._tile._replace(canvases=((down * height, across * width),), corner=(row * height, column * width))
            for row in range(down)
            for column in range(across)
        ]
        if len(views) > 1:
            views.append(self._tile)
        return Shown(START + CONTEXT * len(views) + END, views)

    def _grid(self, medium: Medium, info: MediaInfo) -> tuple[int, int]:
        """The grid nearest in shape; of equals, the largest that the image would more than half fill."""
        grids = _grids(*narrowed(self._tiles, medium.sampling.min_tiles, medium.sampling.max_tiles))
        misfits = [abs(info.width / info.height - across / down) for across, down in grids]
        least, tile_area = min(misfits), self._tile.size[0] * self._tile.size[1]
        nearest = [grid for grid, misfit in zip(grids, misfits, strict=True) if misfit == least]
        filled = [grid for grid in nearest if 2 * info.height * info.width > tile_area * grid[0] * grid[1]]
        return filled[-1] if filled else nearest[0]

    def show_video(self, medium: Medium, info: MediaInfo, count: int) -> Shown:
        step = info.pictures / count
        shift = step / 2 if self._shift is True else min(float(self._shift), info.pictures - 1)
        # In float32, as transformers has it: exact arithmetic would now and then pick a neighbouring frame.
        chosen = torch.arange(shift, info.pictures, step, dtype=torch.float32, device="cpu").int().tolist()[:count]
        text = "\n".join(f"Frame{number + 1}: {START}{CONTEXT}{END}" for number in range(len(chosen)))
        return Shown(text, [self._tile._replace(pictures=(min(picture, info.pictures - 1),)) for picture in chosen])


class InternVLProcessor(VisionProcessor):
    family = "internvl"
    sampler_type = InternVLSampler
    markers = MappingProxyType({"image": CONTEXT, "video": VIDEO})
    media_tokens = (START, END, CONTEXT, VIDEO)
    feature_tokens = (CONTEXT,)


@lru_cache(maxsize=64)
def _grids(low: int, high: int) -> list[tuple[int, int]]:
    """The tiles across and down of every grid of `low` to `high` tiles, the smallest first."""
    if high > MAX_TILES:
        raise DHPError(f"{high:,} tiles an image is over the limit of {MAX_TILES:,}: ask for fewer")
    grids = [(across, down) for across in range(1, high + 1) for down in range(1, high // across + 1)]
    return sorted((grid for grid in grids if grid[0] * grid[1] >= low), key=lambda grid: grid[0] * grid[1])


def _pair(size: int | list[int] | dict[str, int]) -> Size:
    if isinstance(size, dict):
        return size["height"], size["width"]
    return (size, size) if isinstance(size, int) else (size[0], size[1])
