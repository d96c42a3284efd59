"""Media that a row holds itself: bytes in a table, or base64 in JSON."""

import base64
import re
from reprlib import repr as brief

from megatron_dhp.data.conversation import Json
from megatron_dhp.errors import DHPError

BYTES = "data:application/x-table-bytes;base64,"  # before the bytes of a table
BYTES_KEYS = ("bytes", "base64", "b64_json")
MAX_EMBEDDED_BYTES = 256 * 2**20  # in one row of a table

_DATA_URL = re.compile(r"data:[^,]{0,100};base64,", re.IGNORECASE)
# How JPEG, PNG, WebP, BMP, TIFF and AVIF begin in base64; then GIF, MP4, Matroska and AVI.
_PICTURE = re.compile(r"/9j/|iVBORw0KGgo|UklGR.{6}XRUJQ|Qk.{6}AAAA|SUkqA|TU0AK|AAAA..Z0eXBhdmlm")
_MOVING = re.compile(r"R0lGOD|AAAA..Z0eX|GkXfo|UklGR")
_SHORTEST_BARE = 40  # characters


def _payload(value: Json) -> str | None:
    """The base64 of a data URL, or of a medium that is written bare. None for a path."""
    if isinstance(value, dict):
        return next(filter(None, (_payload(value.get(key)) for key in BYTES_KEYS)), None)
    if not isinstance(value, str):
        return None
    if url := _DATA_URL.match(value):
        return value[url.end() :]
    is_bare = len(value) >= _SHORTEST_BARE and (_PICTURE.match(value) or _MOVING.match(value)) and "." not in value
    return value if is_bare else None


def is_embedded_picture(value: Json) -> bool:
    return bool(_PICTURE.match(_payload(value) or ""))


def holds_media(value: Json) -> bool:
    """Whether a column's value is an embedded image or video, or a list that begins with one."""
    payload = _payload(value[0] if isinstance(value, list) and value else value) or ""
    return bool(_PICTURE.match(payload) or _MOVING.match(payload))


def path_or_bytes(text: str) -> str | bytes:
    return text if _payload(text) is None else decoded(text)


def decoded(text: Json) -> bytes:
    """Lines, the alphabet for URLs and missing padding are all taken."""
    try:
        if not isinstance(text, str):
            raise ValueError
        payload = "".join((_payload(text) or text).split()).rstrip("=")
        return base64.b64decode(payload + "=" * (-len(payload) % 4), b"-_", validate=True)
    except ValueError:
        raise DHPError(f"the medium {brief(text)} is not valid base64: write it again, or give a file's path") from None
