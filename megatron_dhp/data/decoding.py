"""The pixels of chosen frames. Each picture is decoded once, and none that is not asked for is resized."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from megatron_dhp.data.conversation import Medium
from megatron_dhp.data.media.info import MediaInfo
from megatron_dhp.data.processors.base import View
from megatron_dhp.data.processors.pixels import PixelFormat


def decode_views(
    medium: Medium,
    root: str,
    info: MediaInfo,
    views: Sequence[View],
    pixel_format: PixelFormat,
    into: Sequence[np.ndarray] | None = None,
) -> list[np.ndarray]:
    from megatron_dhp.data.media.reader import read_pictures

    pixels = list(into or (np.empty((len(view.pictures), *view.size, 3), np.uint8) for view in views))
    uses: dict[int, list[tuple[View, np.ndarray]]] = defaultdict(list)
    for view, targets in zip(views, pixels, strict=True):
        for number, target in zip(view.pictures, targets, strict=True):
            uses[number].append((view, target))
    numbers = sorted(uses)
    for number, picture in zip(numbers, read_pictures(medium, root, info, numbers), strict=True):
        canvases = {size: pixel_format.resize(picture, size) for size in {view.canvas for view, _ in uses[number]}}
        for view, target in uses[number]:
            (top, left), (height, width) = view.corner, view.size
            target[:] = canvases[view.canvas][top : top + height, left : left + width]
    return pixels
