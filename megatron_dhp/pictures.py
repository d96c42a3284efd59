"""Saves matplotlib figures as outputs, and finds fonts for users' words in them. Importing it loads no matplotlib."""

import re
import struct
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

from megatron_dhp.errors import DHPError
from megatron_dhp.files import MAX_TEXT_BYTES, FilePath
from megatron_dhp.outputs import OutputKind, check_output, write_output

if TYPE_CHECKING:
    from matplotlib.figure import Figure

NEEDS_MATPLOTLIB = "drawing needs matplotlib; pip install 'megatron-dhp[report]'"
_CREATOR_KEYS = {".png": "Software", ".svg": "Creator", ".pdf": "Creator"}
_DOTS_PER_INCH, _POINTS_PER_INCH = 110, 72
_PAGE_POINTS = re.compile(rb'(?:viewBox="|/MediaBox \[ )0 0 (\d+(?:\.\d+)?) (\d+(?:\.\d+)?)')


@dataclass(frozen=True)
class PictureKind:
    """Pictures of one subject. Each names its kind as its creator; those of release 0.1.0 are known by their size."""

    name: str  # such as "a picture of a pipeline"
    is_unsigned_size: Callable[[float, float], bool]  # of the width and the height, in inches to two decimals

    def check(self, path: FilePath, inputs: Iterable[FilePath | None] = ()) -> None:
        """Raise unless `save` may write there. Call it before the work, and before importing matplotlib."""
        if Path(path).suffix.lower() not in _CREATOR_KEYS:
            raise DHPError(f"cannot draw to {path}: end its name in {', '.join(_CREATOR_KEYS)}")
        if not can_draw():
            raise DHPError(NEEDS_MATPLOTLIB)
        check_output(path, OutputKind(self.name, self._recognises), inputs)

    def save(self, figure: "Figure", path: FilePath) -> None:
        suffix = Path(path).suffix.lower()
        signature = {_CREATOR_KEYS[suffix]: self._creator}
        with write_output(path, OutputKind(self.name, self._recognises), "wb") as stream:
            figure.savefig(stream, format=suffix[1:], dpi=_DOTS_PER_INCH, metadata=signature)

    @property
    def _creator(self) -> str:
        return f"megatron-dhp, drawing {self.name}"

    def _recognises(self, path: Path) -> bool:
        content = path.read_bytes() if path.stat().st_size <= MAX_TEXT_BYTES else b""
        if content.startswith(b"\x89PNG") and len(content) > 24:
            inches = [dots / _DOTS_PER_INCH for dots in struct.unpack(">II", content[16:24])]
        elif page := _PAGE_POINTS.search(content):
            inches = [float(points) / _POINTS_PER_INCH for points in page.groups()]
        else:
            return False
        if self._creator.encode() in content:
            return True
        return b"matplotlib.org" in content and self.is_unsigned_size(round(inches[0], 2), round(inches[1], 2))


def can_draw() -> bool:
    return find_spec("matplotlib") is not None


def fonts_for(text: str) -> list[str] | None:
    """Installed font families that draw all of `text` between them, the usual one first. None if there are none."""
    from matplotlib import font_manager

    # The Last Resort font has a box for every character.
    fonts = [font for font in font_manager.fontManager.ttflist if "Last Resort" not in font.name]
    fonts.sort(key=lambda font: (font.name != "DejaVu Sans", font.name, font.style != "normal", font.weight != 400))
    families, missing = [], set(map(ord, text.replace("\n", "")))
    for family, faces in groupby(fonts, lambda font: font.name):
        with suppress(OSError, RuntimeError, ValueError):  # a font that has gone, or is damaged
            if drawn := missing.intersection(font_manager.get_font(next(faces).fname).get_charmap()):
                families.append(family)
                missing -= drawn
        if not missing:
            return families
    return None
