"""InternVL3: an image is cut into square tiles and a thumbnail, and a video frame is one tile."""

from types import MappingProxyType

import torch

from megatron_dhp.data.conversation import Medium
from megatron_dhp.data.media.files import MediaInfo
from megatron_dhp.data.processors.pixels import CLIP_MEAN, CLIP_STD, PixelFormat, Shown, Size, View
from megatron_dhp.data.processors.vision import FRAME_SETTINGS, FrameRate, VisionProcessor, bounds, processor_configs
from megatron_dhp.data.settings import DataSettings
from megatron_dhp.errors import DHPError
from megatron_dhp.hf_checkpoint import Checkpoint

START, END, CONTEXT, VIDEO = "<img>", "</img>", "<IMG_CONTEXT>", "<video>"


class InternVLProcessor(VisionProcessor):
    family = "internvl"
    sampling_settings = (*FRAME_SETTINGS, "image_min_tiles", "image_max_tiles")
    markers = MappingProxyType({"image": CONTEXT, "video": VIDEO})
    media_tokens = (START, END, CONTEXT, VIDEO)
    feature_tokens = (CONTEXT,)

    def __init__(self, checkpoint: Checkpoint, settings: DataSettings) -> None:
        super().__init__(checkpoint, settings)
        (images, videos), tower = processor_configs(checkpoint), checkpoint.vision
        self.frame_rate = FrameRate.from_config(videos, settings, fewest=1)
        self.image_format = PixelFormat.from_config(images, CLIP_MEAN, CLIP_STD)
        self.video_format = PixelFormat.from_config(videos, CLIP_MEAN, CLIP_STD)
        tile, patch = _pair(images.get("size") or tower.get("image_size", 448)), _pair(tower.get("patch_size", 14))
        patches = (tile[0] // patch[0]) * (tile[1] // patch[1])
        tokens = int(patches * checkpoint.config.get("downsample_ratio", 0.5) ** 2)
        if (stated := checkpoint.json("processor_config.json").get("image_seq_length", tokens)) != tokens:
            raise DHPError(
                f"the processor of {checkpoint.name} has image_seq_length {stated}, but its encoder makes {tokens} "
                f"tokens of a {tile[1]} x {tile[0]} tile: correct processor_config.json"
            )
        self._tile = View((0,), (tile,), tile, tokens, patches)
        low, high = bounds(settings, "image_{}_tiles", images.get("min_patches", 1), images.get("max_patches", 12))
        grids = [(across, down) for across in range(1, high + 1) for down in range(1, high // across + 1)]
        self._grids = sorted((grid for grid in grids if grid[0] * grid[1] >= low), key=lambda grid: grid[0] * grid[1])
        self._shift = videos.get("initial_shift", True)
        self.geometry = (((0,), tile, tile, tokens, patches, (0, 0)), low, high, self._shift)  # as checkpoints have it

    def show_image(self, medium: Medium, info: MediaInfo) -> Shown:
        (across, down), (height, width) = self._grid(info), self._tile.size
        views = [
            self._tile._replace(canvases=((down * height, across * width),), corner=(row * height, column * width))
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

    def show_video(self, medium: Medium, info: MediaInfo, count: int) -> Shown:
        step = info.pictures / count
        shift = step / 2 if self._shift is True else min(float(self._shift), info.pictures - 1)
        # In float32, as transformers has it: exact arithmetic would now and then pick a neighbouring frame.
        chosen = torch.arange(shift, info.pictures, step, dtype=torch.float32, device="cpu").int().tolist()[:count]
        text = "\n".join(f"Frame{number + 1}: {START}{CONTEXT}{END}" for number in range(len(chosen)))
        return Shown(text, [self._tile._replace(pictures=(min(picture, info.pictures - 1),)) for picture in chosen])


def _pair(size: int | list[int] | dict[str, int]) -> Size:
    if isinstance(size, dict):
        return size["height"], size["width"]
    return (size, size) if isinstance(size, int) else (size[0], size[1])
