"""Resizing and normalising with torch alone, to the same values as transformers gets from torchvision."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from typing_extensions import Self

from megatron_dhp.errors import DHPError
from megatron_dhp.runtime.device import upload

CLIP_MEAN, CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_MODES = {2: "bilinear", 3: "bicubic"}  # by Pillow's numbers


@dataclass(frozen=True)
class PixelFormat:
    mode: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    scale: float

    @classmethod
    def from_config(cls, config: dict[str, Any], mean: tuple[float, ...], std: tuple[float, ...]) -> Self:
        resample = config.get("resample", 3)
        if resample not in _MODES or config.get("do_resize") is False or config.get("do_center_crop"):
            raise DHPError(
                "the checkpoint's processor must resize, bilinearly or bicubically, and not crop: "
                "set do_resize to true, resample to 2 or 3 and do_center_crop to false"
            )
        values = (config.get("image_mean", mean), config.get("image_std", std))
        mean, std = (
            tuple(np.broadcast_to(value, 3).astype(float).tolist())
            for value in (values if config.get("do_normalize", True) else (0, 1))
        )
        scale = config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1.0
        return cls(_MODES[resample], mean, std, scale)

    def resize(self, picture: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        """uint8 [height, width, 3], in and out."""
        if picture.shape[:2] == size:
            return picture
        batch = torch.from_numpy(picture)[None].permute(0, 3, 1, 2)
        resized = torch.nn.functional.interpolate(batch, size, mode=self.mode, antialias=True)
        return resized[0].permute(1, 2, 0).contiguous().numpy()

    def normalize(self, pixels: torch.Tensor) -> torch.Tensor:
        """uint8 [..., width, 3] to float32."""
        scaled = np.array([self.mean, self.std], np.float32) * np.float32(1.0 / self.scale)
        # Laid out as a whole line of pixels, so that the arithmetic runs on long vectors.
        mean, std = upload(scaled[:, None].repeat(pixels.shape[-2], axis=1), pixels.device)
        return pixels.to(torch.float32, copy=True).sub_(mean).div_(std)
