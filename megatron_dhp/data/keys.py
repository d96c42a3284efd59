"""Keys by which samples that begin alike, and frames that show the same, are found without decoding anything."""

import hashlib
import os
from collections.abc import Hashable, Sequence

from megatron_dhp.data.conversation import Medium, Stored
from megatron_dhp.data.media.files import MediaInfo
from megatron_dhp.data.processors.pixels import Shown


def frame_keys(medium: Medium, root: str, info: MediaInfo, shown: Shown) -> list[Hashable]:
    """For each frame of a medium: where its pictures come from, and all that is done to them."""
    names = medium.source if isinstance(medium.source, tuple) else (medium.source,)
    origin = _digest([medium.kind, *(_identity(root, name) for name in names)])
    return [
        (origin, tuple(info.first + picture for picture in view.pictures), view.canvases, view.size, view.corner)
        for view in shown.views
    ]


def opening_key(opening: Sequence[object]) -> int:
    """An int64 that is 0 only for an empty opening."""
    return int.from_bytes(_digest(opening)[:8], "little", signed=True) | 1 if opening else 0


def _identity(root: str, stored: Stored) -> Stored:
    return hashlib.sha256(stored).digest() if isinstance(stored, bytes) else os.path.join(root, stored)


def _digest(values: Sequence[object]) -> bytes:
    return hashlib.blake2b(values if isinstance(values, bytes) else ascii(values).encode(), digest_size=16).digest()
