"""Still images, through Pillow."""

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, ImageOps

from megatron_dhp.data.media.files import MAX_PIXELS, MediaInfo, check_pixels
from megatron_dhp.errors import DHPError

# Pillow reads more, but some of those formats start other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")
_ENDINGS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
_TAIL_BYTES = 2**17
_LATE_PNG_TAGS = re.compile(rb"eXIf|[tzi][ET]Xt")  # chunks that may state an orientation after the pixels


def probe_image(path: str) -> MediaInfo:
    with _opened(path) as image:
        # The base method reads the header alone; that of PNG would decode the image.
        on_its_side = Image.Image.getexif(image).get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        width, height = image.size
    return MediaInfo(width, height) if on_its_side else MediaInfo(height, width)


def read_image(path: str) -> np.ndarray:
    """Upright uint8 [height, width, 3], with white behind whatever is transparent."""
    with _opened(path) as image:
        image.getexif()
        image.info.pop("exif", None)  # or Pillow would write it again, and fail at a camera's odd tags
        ImageOps.exif_transpose(image, in_place=True)
        # Pillow's own conversion of 16-bit greys clips, which leaves most of them white.
        if image.mode.startswith("I;16") or (image.mode == "I" and np.asarray(image).max() > 255):
            image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
        if "A" in image.getbands() or image.info.get("transparency") is not None:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return np.array(image.convert("RGB"))


@contextmanager
def _opened(path: str) -> Iterator[Image.Image]:
    Image.init()
    with open(path, "rb") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of size, which has our own limit, and of odd EXIF
        file.seek(max(0, os.fstat(file.fileno()).st_size - _TAIL_BYTES))
        ending = file.read()
        try:
            image = Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN])
        except Image.UnidentifiedImageError:
            raise DHPError(f"it is not an image in a known format ({', '.join(_FORMATS)})") from None
        except Image.DecompressionBombError:
            raise DHPError(f"it is over the limit of {MAX_PIXELS:,} pixels: scale it down") from None
        check_pixels(image.height, image.width)
        # A file that ends as it should is taken on trust. Only decoding shows whether another is cut short.
        ends_well = image.format in _ENDINGS and ending.endswith(_ENDINGS[image.format])
        if not ends_well or (image.format == "PNG" and _LATE_PNG_TAGS.search(ending, max(0, ending.rfind(b"IDAT")))):
            image.load()
        yield image
