"""From pictures to the encoder's frames: resizing, cutting and normalising, to the values that transformers gets."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from typing_extensions import Self

from megatron_dhp.errors import DHPError
from megatron_dhp.hf_checkpoint import ConfigSection
from megatron_dhp.runtime.device import upload

Size: TypeAlias = tuple[int, int]  # height and width

CLIP_MEAN, CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # by their numbers in Pillow
# transformers resizes with torch where torch has the filter. Pillow's results differ from torch's by rounding.
_IN_TORCH = ("bilinear", "bicubic", "lanczos") if torch.__version__ >= "2.12" else ("bilinear", "bicubic")


class View(NamedTuple):
    """How to make the pixels of one `Frame`: resize these pictures to each canvas in turn, and cut out a window."""

    pictures: tuple[int, ...]  # by their numbers in the medium
    canvases: tuple[Size, ...]
    size: Size
    tokens: int
    patches: int
    corner: tuple[int, int] = (0, 0)  # the window's top and left
    time: int = 0  # as in `Frame`


class Shown(NamedTuple):
    """One medium as the model sees it. In `text`, one feature token stands for all the tokens of each view."""

    text: str
    views: list[View]
    video: bool = False


@dataclass(frozen=True)
class PixelFormat:
    filter: str  # the name of one of Pillow's, in lower case
    mean: tuple[float, ...]
    std: tuple[float, ...]
    scale: float

    @classmethod
    def from_config(
        cls, config: ConfigSection, mean: tuple[float, ...], std: tuple[float, ...], filter_name: str = "bicubic"
    ) -> Self:
        """The arguments after `config` are the defaults of the family's processor in transformers."""
        if config.get("do_resize") is False or config.get("do_center_crop"):
            raise DHPError(
                f"{config.source}: the processor must resize and not crop: set do_resize to true and do_center_crop "
                "to false"
            )
        config.require("resample", *range(len(_FILTERS)))
        if "resample" in config:
            filter_name = _FILTERS[int(config["resample"])]
        values = (config.get("image_mean", mean), config.get("image_std", std))
        mean, std = (
            tuple(np.broadcast_to(value, 3).astype(float).tolist())
            for value in (values if config.get("do_normalize", True) else (0, 1))
        )
        scale = config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1.0
        return cls(filter_name, mean, std, scale)

    def resize(self, picture: np.ndarray, size: Size) -> np.ndarray:
        """uint8 [height, width, 3], in and out."""
        if picture.shape[:2] == size:
            return picture
        if self.filter not in _IN_TORCH:
            from PIL import Image

            return np.asarray(Image.fromarray(picture).resize(size[::-1], Image.Resampling[self.filter.upper()]))
        batch = torch.from_numpy(picture)[None].permute(0, 3, 1, 2)
        resized = torch.nn.functional.interpolate(batch, size, mode=self.filter, antialias=True)
        return resized[0].permute(1, 2, 0).contiguous().numpy()

    def cut(
        self,
        views: Sequence[View],
        read: Callable[[list[int]], Iterator[np.ndarray]],
        into: Sequence[np.ndarray] | None = None,
    ) -> list[np.ndarray]:
        """uint8 [pictures, height, width, 3] for each view. `read` is asked once, for the pictures that they use."""
        pixels = list(into or (np.empty((len(view.pictures), *view.size, 3), np.uint8) for view in views))
        uses: dict[int, list[tuple[View, np.ndarray]]] = defaultdict(list)
        for view, targets in zip(views, pixels, strict=True):
            for number, target in zip(view.pictures, targets, strict=True):
                uses[number].append((view, target))
        numbers = sorted(uses)
        for number, picture in zip(numbers, read(numbers), strict=True):
            resized: dict[tuple[Size, ...], np.ndarray] = {(): picture}
            for view, target in uses[number]:
                for done, canvas in enumerate(view.canvases):
                    if (steps := view.canvases[: done + 1]) not in resized:
                        resized[steps] = self.resize(resized[steps[:-1]], canvas)
                (top, left), (height, width) = view.corner, view.size
                target[:] = resized[view.canvases][top : top + height, left : left + width]
        return pixels

    def normalize(self, pixels: torch.Tensor) -> torch.Tensor:
        """uint8 [..., width, 3] to float32."""
        scaled = np.array([self.mean, self.std], np.float32) * np.float32(1.0 / self.scale)
        # Laid out as a whole line of pixels, so that the arithmetic runs on long vectors.
        mean, std = upload(scaled[:, None].repeat(pixels.shape[-2], axis=1), pixels.device)
        return pixels.to(torch.float32, copy=True).sub_(mean).div_(std)
