"""Still images and animations, through Pillow, as a viewer shows them."""

import io
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, TiffImagePlugin

from megatron_dhp.data.conversation import Stored
from megatron_dhp.data.media.files import MAX_PIXELS, MediaInfo, check_pixels
from megatron_dhp.data.media.timeline import Timeline
from megatron_dhp.errors import DHPError

MAX_ANIMATION_FRAMES = 2**16  # each is decoded to reach the next

# Pillow reads more, but some of those formats start other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")
_ANIMATED = ("PNG", "WEBP", "GIF", "AVIF")  # a JPEG's further pictures are previews or depth maps
_ENDINGS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
_TAIL_BYTES = 2**17
_LATE_PNG_TAGS = re.compile(rb"eXIf|[tzi][ET]Xt")  # chunks that may state an orientation after the pixels
_NOT_A_PAGE = 0b101  # in a TIFF's NewSubfileType: a smaller copy, or a mask
_SHORTEST_MS, _USUAL_MS = 10, 100  # browsers show a frame that is no longer than the first for the second
_SENSOR_WHITES = (2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1)
_DIM = 1 / 4  # of 16 bits' range. Values that all lie below it may as well be of 14 bits or fewer.
_TO_8_BITS = "convert it to 8 bits, with the brightness that you mean"


def probe_image(stored: Stored) -> MediaInfo:
    with _opened(stored) as image:
        _require_still(image)
        if _is_deep(image) or image.mode not in ("RGB", "RGBA", "L", "LA", "P", "1") or not _ends_well(image, stored):
            return MediaInfo(*_as_shown(image).shape[:2])
        # The base method reads the header alone; that of PNG would decode the image.
        on_its_side = Image.Image.getexif(image).get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return MediaInfo(*(image.size if on_its_side else image.size[::-1]))


def read_image(stored: Stored) -> np.ndarray:
    """Upright uint8 [height, width, 3], with white behind whatever is transparent."""
    with _opened(stored) as image:
        return _as_shown(image)


def is_animation(stored: Stored) -> bool:
    with _opened(stored) as image:
        return _moves(image)


def probe_animation(stored: Stored, start: float, end: float) -> MediaInfo:
    with _opened(stored) as image:
        numbers, milliseconds = _frame_numbers(image), []
        for number in numbers:
            image.seek(number)
            image.load()  # a WebP tells a frame's duration only then
            duration = image.info.get("duration", 0)
            milliseconds.append(duration if duration > _SHORTEST_MS else _USUAL_MS)
        look = MediaInfo(*_as_shown(image.copy()).shape[:2])
    ends = np.cumsum(milliseconds)
    return Timeline((ends - milliseconds) / 1000, float(1000 * len(numbers) / ends[-1])).cut(look, start, end)


def read_animation(stored: Stored, info: MediaInfo, pictures: Sequence[int]) -> Iterator[np.ndarray]:
    """The given pictures, which ascend, each as `read_image` would give it."""
    with _opened(stored) as image:
        numbers = _frame_numbers(image)
        for picture in pictures:
            image.seek(numbers[info.first + picture])
            yield _as_shown(image.copy())


def on_white(rgba: np.ndarray) -> np.ndarray:
    """uint8 [height, width, 4] to [height, width, 3]."""
    image = Image.fromarray(rgba)
    return np.array(Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB"))


def is_image(content: bytes) -> bool:
    """Whether a file with this content would be named as an image. A GIF is read as a video."""
    try:
        with _opened(content) as image:
            return image.format != "GIF"
    except DHPError:
        return False


def _stream(stored: Stored) -> IO[bytes]:
    return io.BytesIO(stored) if isinstance(stored, bytes) else open(stored, "rb")


@contextmanager
def _opened(stored: Stored) -> Iterator[Image.Image]:
    Image.init()
    with _stream(stored) as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of size, which has our own limit, and of odd EXIF
        try:
            image = Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN])
        except Image.UnidentifiedImageError:
            raise DHPError(f"it is not an image in a known format ({', '.join(_FORMATS)})") from None
        except Image.DecompressionBombError:
            raise DHPError(f"it is over the limit of {MAX_PIXELS:,} pixels: scale it down") from None
        check_pixels(image.height, image.width)
        yield image


def _ends_well(image: Image.Image, stored: Stored) -> bool:
    """Whether the header can be taken on trust. Only decoding shows whether another file is cut short."""
    with _stream(stored) as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
        ending = file.read()
    if image.format == "PNG" and _LATE_PNG_TAGS.search(ending, max(0, ending.rfind(b"IDAT"))):
        return False
    return image.format in _ENDINGS and ending.endswith(_ENDINGS[image.format])


def _moves(image: Image.Image) -> bool:
    return image.format in _ANIMATED and getattr(image, "is_animated", False)


def _frame_numbers(image: Image.Image) -> range:
    """A PNG may begin with a picture for viewers that know no animation."""
    numbers = range(bool(image.info.get("default_image")), getattr(image, "n_frames", 1))
    if len(numbers) > MAX_ANIMATION_FRAMES:
        raise DHPError(f"it is over the limit of {MAX_ANIMATION_FRAMES:,} frames: convert it to a video")
    return numbers


def _require_still(image: Image.Image) -> None:
    if _moves(image):
        raise DHPError("it is an animation: give it as a video of its own, or save the frame that you mean")
    if isinstance(image, TiffImagePlugin.TiffImageFile) and image.is_animated:
        for page in _frame_numbers(image)[1:]:
            image.seek(page)
            if not image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & _NOT_A_PAGE:
                raise DHPError("it has several pages: save each as an image of its own")
        image.seek(0)


def _is_deep(image: Image.Image) -> bool:
    """Whether it has more than 8 bits a value. Of colours Pillow keeps the upper 8, and says so only until it loads."""
    stored = str(getattr(image, "tile", "")) if image.format in ("PNG", "TIFF") else ""
    return image.mode[0] in "IF" or ";16" in stored


def _as_shown(image: Image.Image) -> np.ndarray:
    deep, profile = _is_deep(image), image.info.get("icc_profile")
    image.getexif()
    image.info.pop("exif", None)  # or Pillow would write it again, and fail at a camera's odd tags
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode[0] in "IF":
        image = _grey_in_8_bits(image)
    elif deep and image.mode == "RGB" and np.asarray(image).max() < 256 * _DIM:
        raise DHPError(f"its 16-bit colours are all so low that they may be of fewer bits: {_TO_8_BITS}")
    if image.mode in ("RGBA", "LA", "PA") or image.info.get("transparency") is not None:
        image = Image.fromarray(on_white(np.asarray(image.convert("RGBA"))))
    if profile and image.mode in ("RGB", "L", "CMYK") and (transform := _to_srgb(profile, image.mode)):
        image = transform.apply(image)
    return np.array(image.convert("RGB"))


def _grey_in_8_bits(image: Image.Image) -> Image.Image:
    """Scales by the value of white. Pillow's own conversion clips, which leaves most deep greys white or black."""
    values, tags = np.asarray(image), getattr(image, "tag_v2", {})
    low, high = values.min(), values.max()
    if image.mode == "F":
        white = 1 if high <= 1 else 255 if high == 255 else 0
    elif image.format in ("PPM", "JPEG2000") or 2**16 * _DIM <= high < 2**16 or high == 0:
        white = 2**16 - 1  # those two formats state their depth, and Pillow scales them to this
    elif tags.get(TiffImagePlugin.BITSPERSAMPLE) == (12,):
        white = 2**12 - 1
    else:
        white = int(high) if high in _SENSOR_WHITES else 0
    if not white or not low >= 0:
        raise DHPError(f"its greys run from {low:g} to {high:g}, and it does not say which is white: {_TO_8_BITS}")
    grey = np.rint(values * np.float32(255)) if white == 1 else values // ((white + 1) // 256)
    if tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0:  # 0 is white
        grey = 255 - grey
    if (clear := image.info.get("transparency")) is not None:
        grey[values == clear] = 255
    return Image.fromarray(grey.astype(np.uint8))


@lru_cache(maxsize=16)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """For inks, and for another tone curve. A photograph's wider gamut is left alone, as it is at inference."""
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:  # viewers, too, pass over a profile that is damaged or for another mode
        return None
    if mode != "CMYK" and np.abs(np.asarray(transform.apply(Image.new(mode, (1, 1), "#808080")), int) - 128).max() < 8:
        return None
    return transform
