"""InternVL3: an image is cut into square tiles and a thumbnail, and a video frame is one tile."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from megatron_dhp.batch.sample import Frame
from megatron_dhp.data.media.info import MediaInfo
from megatron_dhp.data.processors.base import Processor, Shown, View, bounds
from megatron_dhp.data.processors.checkpoint import Checkpoint
from megatron_dhp.data.processors.pixels import CLIP_MEAN, CLIP_STD, PixelFormat
from megatron_dhp.data.settings import DataSettings
from megatron_dhp.errors import DHPError

START, END, CONTEXT, VIDEO = "<img>", "</img>", "<IMG_CONTEXT>", "<video>"


class InternVLProcessor(Processor):
    family = "internvl"
    _fewest_frames = 1

    def __init__(self, checkpoint: Checkpoint, settings: DataSettings) -> None:
        self._refuse_settings(settings, "_pixels")
        super().__init__(checkpoint, settings, (START, END, CONTEXT, VIDEO))
        images, videos, tower = checkpoint.images, checkpoint.videos, checkpoint.config.get("vision_config", {})
        self._markers = {"image": CONTEXT, "video": VIDEO}
        self._feature_tokens = (CONTEXT,)
        self.image_format = PixelFormat.from_config(images, CLIP_MEAN, CLIP_STD)
        self.video_format = PixelFormat.from_config(videos, CLIP_MEAN, CLIP_STD)
        tile, patch = _pair(images.get("size") or tower.get("image_size", 448)), _pair(tower.get("patch_size", 14))
        patches = (tile[0] // patch[0]) * (tile[1] // patch[1])
        tokens = int(patches * checkpoint.config.get("downsample_ratio", 0.5) ** 2)
        if (stated := checkpoint.processor.get("image_seq_length", tokens)) != tokens:
            raise DHPError(
                f"the processor of {checkpoint.name} has image_seq_length {stated}, but its encoder makes {tokens} "
                f"tokens of a {tile[1]} x {tile[0]} tile: correct processor_config.json"
            )
        self._tile = View((0,), tile, tile, tokens, patches)
        low, high = bounds(settings, "image_{}_tiles", images.get("min_patches", 1), images.get("max_patches", 12))
        grids = [(across, down) for across in range(1, high + 1) for down in range(1, high // across + 1)]
        self._grids = sorted((grid for grid in grids if grid[0] * grid[1] >= low), key=lambda grid: grid[0] * grid[1])
        self._shift = videos.get("initial_shift", True)
        self._geometry = (tuple(self._tile), low, high, self._shift)

    def normalize(self, pixels: torch.Tensor, dtype: torch.dtype, video: bool | None = None) -> torch.Tensor:
        if video is None and self.video_format != self.image_format:
            raise DHPError("this checkpoint normalises videos and images differently: pass video=frame.video")
        values = (self.video_format if video else self.image_format).normalize(pixels[:, 0])
        return values.to(dtype).permute(0, 3, 1, 2).contiguous()

    def _show_image(self, info: MediaInfo) -> Shown:
        (across, down), (height, width) = self._grid(info), self._tile.size
        views = [
            self._tile._replace(canvas=(down * height, across * width), corner=(row * height, column * width))
            for row in range(down)
            for column in range(across)
        ]
        if len(views) > 1:
            views.append(self._tile)
        return Shown(START + CONTEXT * len(views) + END, views)

    def _grid(self, info: MediaInfo) -> tuple[int, int]:
        """The grid nearest in shape; of equals, the largest that the image would more than half fill."""
        misfits = [abs(info.width / info.height - across / down) for across, down in self._grids]
        least, tile_area = min(misfits), self._tile.size[0] * self._tile.size[1]
        nearest = [grid for grid, misfit in zip(self._grids, misfits, strict=True) if misfit == least]
        filled = [grid for grid in nearest if 2 * info.height * info.width > tile_area * grid[0] * grid[1]]
        return filled[-1] if filled else nearest[0]

    def _show_video(self, info: MediaInfo, count: int) -> Shown:
        step = info.pictures / count
        shift = step / 2 if self._shift is True else min(float(self._shift), info.pictures - 1)
        # In float32, as transformers has it: exact arithmetic would now and then pick a neighbouring frame.
        chosen = torch.arange(shift, info.pictures, step, dtype=torch.float32, device="cpu").int().tolist()[:count]
        text = "\n".join(f"Frame{number + 1}: {START}{CONTEXT}{END}" for number in range(len(chosen)))
        return Shown(text, [self._tile._replace(pictures=(min(picture, info.pictures - 1),)) for picture in chosen])

    def _positions(self, length: int, frames: Sequence[Frame]) -> np.ndarray:
        return np.arange(length, dtype=np.int64)[None]


def _pair(size: Any) -> tuple[int, int]:
    if isinstance(size, dict):
        return size["height"], size["width"]
    return (size, size) if isinstance(size, int) else (size[0], size[1])
