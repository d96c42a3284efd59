"""Sizes and reads any medium of a conversation: an image, an animation, a video file, or a folder or list of frames."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from megatron_dhp.data.conversation import IMAGE_SUFFIXES, Medium, Stored
from megatron_dhp.data.media.files import MediaInfo, file_stamp, list_frames, locate, require_regular
from megatron_dhp.data.media.images import (
    is_animation,
    is_image,
    probe_animation,
    probe_image,
    read_animation,
    read_image,
)
from megatron_dhp.data.media.videos import probe_video, read_video
from megatron_dhp.errors import DHPError


def probe_medium(medium: Medium, root: str, stamps: dict[str, int]) -> MediaInfo:
    """Adds the files that the answer depends on to `stamps`, also when it fails."""
    source = _resolve(medium, root, stamps)
    if not isinstance(source, list):
        with _reading(source):
            if medium.kind == "image":
                return probe_image(source)
            if _named_as_image(source):
                return probe_animation(source, medium.start, medium.end)
            return probe_video(source, stamps[source] if isinstance(source, str) else 0, medium.start, medium.end)

    first, last = 0, len(source)
    if medium.start > 0 or medium.end < math.inf:
        if medium.fps is None:
            raise DHPError('a start or end time in a folder or list of frames needs their rate: add "fps"')
        first, last = (math.ceil(min(last, time * medium.fps) - 1e-6) for time in (medium.start, medium.end))
        if first >= last:
            raise DHPError(f"none of the {len(source)} frames lies from {medium.start:g} s to {medium.end:g} s")
    sizes = []
    for path in source[first:last]:
        if isinstance(path, str):
            stamps[path] = file_stamp(path)
        with _reading(path):
            sizes.append(probe_image(path))
    return sizes[0]._replace(pictures=last - first, fps=medium.fps, first=first)


def read_pictures(medium: Medium, root: str, info: MediaInfo, pictures: Sequence[int]) -> Iterator[np.ndarray]:
    """The given pictures, which ascend, as upright uint8 [height, width, 3]."""
    source = _resolve(medium, root, {})
    if not isinstance(source, list):
        with _reading(source):
            if medium.kind == "image":
                yield read_image(source)
            else:
                yield from (read_animation if _named_as_image(source) else read_video)(source, info, pictures)
        return
    if len(source) < info.first + info.pictures:
        raise DHPError(f"{os.path.dirname(source[0])!r} has lost frames since it was indexed")
    for picture in pictures:
        with _reading(source[info.first + picture]) as path:
            yield read_image(path)


def _resolve(medium: Medium, root: str, stamps: dict[str, int]) -> Stored | list[Stored]:
    """One file, or the frames of a video."""
    names = medium.source if isinstance(medium.source, tuple) else (medium.source,)
    path, *others = (name if isinstance(name, bytes) else locate(root, name, stamps) for name in names)
    if others:
        return [path, *others]
    if medium.kind == "image":
        return path
    if isinstance(path, bytes) or not os.path.isdir(path):
        with _reading(path):
            return [path] if _named_as_image(path) and not is_animation(path) else path
    try:
        frames = list_frames(path)
    except OSError as error:
        raise DHPError(f"cannot read {path!r}: {error.strerror}") from None
    if not frames:
        raise DHPError(f"the folder {path!r} holds no frames ({', '.join(IMAGE_SUFFIXES)})")
    return [*frames]


def _named_as_image(path: Stored) -> bool:
    return is_image(path) if isinstance(path, bytes) else path.lower().endswith(IMAGE_SUFFIXES)


@contextmanager
def _reading(path: Stored) -> Iterator[Stored]:
    try:
        if isinstance(path, str):
            require_regular(path)
        yield path
    except Exception as error:  # decoders raise nearly anything at a damaged file
        name = repr(path) if isinstance(path, str) else f"the {len(path):,} bytes that the sample holds"
        raise DHPError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from error
