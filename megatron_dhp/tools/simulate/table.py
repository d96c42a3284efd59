"""Reads the columns of a table of lengths, as people and spreadsheets save it."""

import csv
import io
import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from megatron_dhp.errors import DHPError
from megatron_dhp.files import FilePath, read_text

_OTHER_NAMES = {
    "tokens": ("length", "lengths", "seq_len", "seqlen", "num_tokens", "total_tokens"),
    "vision_tokens": (),
    "patches": (),
    "text_tokens": (),
    "text_words": ("words",),
    "duration_s": ("duration", "seconds", "duration_sec", "duration_seconds"),
    "frames": ("num_frames",),
    "fps": ("frame_rate",),
    "width": (),
    "height": (),
}
_COLUMN_OF = {name: column for column, others in _OTHER_NAMES.items() for name in (column, *others)}
_FRACTIONAL = ("duration_s", "fps")
_SUMMARIES = ("total", "totals", "grand total", "sum", "mean", "average")
_COMMENT = re.compile(r"\s*#(?![A-Z0-9/]+[!?]\s*$|N/A\s*$)")  # but not a spreadsheet's error, such as #DIV/0!
_LINES_BEFORE_HEADER = 30


@dataclass(frozen=True)
class Table:
    path: str
    columns: dict[str, np.ndarray]  # an empty cell is 0
    lines: np.ndarray  # of each row in the file
    ignored: list[str]  # names of the other columns


def read_table(path: FilePath) -> Table:
    """Takes commas, semicolons, tabs, bars or spaces, and skips titles, blank lines and lines that start with #.

    A file of one number a line needs no header, and holds tokens.
    """
    lines = read_text(path).split("\n")
    first, delimiter, header = _find_header(str(path), lines)
    names = [_COLUMN_OF.get(_plain(name)) for name in header]
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise DHPError(f"{path}:{first}: two columns mean {repeated[0]}; remove or rename one")
    values: dict[str, list[float]] = {name: [] for name in names if name}
    numbers = []
    reader = _reader("\n".join(lines[first:]), delimiter)
    try:
        for cells in reader:
            if not "".join(cells).strip() or _COMMENT.match(cells[0]) or cells == header:
                continue
            numbers.append(first + reader.line_num)
            place = f"{path}:{numbers[-1]}"
            if cells[0].strip(" :").lower() in _SUMMARIES:
                raise DHPError(f"{place}: the row {cells[0]!r} looks like a summary, not a sample; remove it")
            if "".join(cells[len(header) :]).strip():
                raise DHPError(f"{place}: {len(cells)} cells under {len(header)} column(s); quote those with a comma")
            for name, cell in zip(names, cells + [""] * len(names), strict=False):
                if name:
                    values[name].append(_number(cell, name, place, decimal_comma=delimiter == ";"))
    except csv.Error as error:
        raise DHPError(f"{path}:{first + reader.line_num}: {error}; check its quotes") from None
    if not numbers:
        raise DHPError(f"{path} has no rows; add a line for each sample")
    ignored = [text.strip() for text, name in zip(header, names, strict=True) if not name and text.strip()]
    return Table(str(path), {name: np.array(column) for name, column in values.items()}, np.array(numbers), ignored)


def _reader(text: str, delimiter: str) -> Any:
    if delimiter == " ":
        text = "\n".join(line.strip() for line in text.split("\n"))
    return csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)


def _plain(name: str) -> str:
    return re.sub(r"\W+", "_", name.lower()).strip("_")


def _find_header(path: str, lines: list[str]) -> tuple[int, str, list[str]]:
    """The number of lines up to the first row, the delimiter, and the header's cells."""
    best: tuple[int, int, str, list[str]] = (0, 0, "", [])
    for number, line in enumerate(lines[:_LINES_BEFORE_HEADER]):
        if line.lstrip().startswith("#"):
            continue
        if not best[0] and re.fullmatch(r"\s*\d[\d.eE+]*\s*", line) and not _has_title(lines[:number]):
            return number, ",", ["tokens"]
        for delimiter in ",;\t| ":
            cells = next(csv.reader([line.strip(" ")[:10000]], delimiter=delimiter, skipinitialspace=True), [])
            known = sum(_plain(cell) in _COLUMN_OF for cell in cells)
            # Words of a title may be names too, so spaces part a header only if all its words are.
            if known > best[0] and (delimiter != " " or known == len(cells)):
                best = (known, number + 1, delimiter, cells)
    if not best[0]:
        raise DHPError(f"{path} has no header with a column that gives a length; use {', '.join(_OTHER_NAMES)}")
    return best[1:]


def _has_title(lines: list[str]) -> bool:
    """Numbers under a name that we do not know need not be tokens."""
    return any(line.strip() and not line.lstrip().startswith("#") for line in lines)


def _number(cell: str, column: str, place: str, *, decimal_comma: bool) -> float:
    text = re.sub(r"(?<=\d)[\s'](?=\d{3}(?!\d))", "", cell.strip())
    fractional = column in _FRACTIONAL
    if not text:
        return 0.0
    if column == "duration_s" and re.fullmatch(r"\d+(:[0-5]\d){1,2}(\.\d+)?", text):
        return sum(float(part) * 60**power for power, part in enumerate(reversed(text.split(":"))))
    grouped = re.fullmatch(r"[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*((?!\1)[.,]\d+)?", text)
    if grouped and (grouped[2] or grouped[3] or (not fractional and (grouped[1] == "," or decimal_comma))):
        text = text.replace(grouped[1], "")
    elif grouped and grouped[1] == "," and not decimal_comma:
        raise DHPError(f"{place}: {column} is {cell!r}, which reads two ways; write it with a decimal point alone")
    try:
        value = float(text.replace(",", "."))
    except ValueError:
        value = math.nan
    if not 0 <= value < 2**31 or not (fractional or value.is_integer()):
        raise DHPError(f"{place}: {column} is {cell!r}; give a {'' if fractional else 'whole '}number from 0 to 2e9")
    return value
