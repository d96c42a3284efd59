"""Reads a table of lengths as people and spreadsheets save it, and refuses what could mean two things."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from megatron_dhp.config.values import LARGEST_COUNT
from megatron_dhp.errors import DHPError
from megatron_dhp.files import FilePath, read_text

MAX_ROWS = 5_000_000
MAX_COLUMNS = 1000
_LINES_BEFORE_HEADER = 30
_LONGEST_HEADER = 2**14  # characters


class _Column(NamedTuple):
    name: str
    unit: float = 1  # what its numbers are multiplied by


_OTHER_NAMES = {
    "tokens": ("length", "lengths", "seq_len", "seqlen", "num_tokens", "total_tokens"),
    "vision_tokens": ("visual_tokens", "image_tokens", "video_tokens"),
    "patches": (),
    "supervised_tokens": ("loss_tokens", "label_tokens"),
    "text_tokens": (),
    "text_words": ("words",),
    "duration_s": ("duration", "seconds"),
    "frames": ("num_frames",),
    "fps": ("frame_rate",),
    "width": (),
    "height": (),
}
_SECONDS_IN = {"ms msec millis milliseconds": 1e-3, "s sec secs seconds": 1, "min mins minutes": 60, "h hours": 3600}
_COLUMN_OF = {name: _Column(column) for column, others in _OTHER_NAMES.items() for name in (column, *others)} | {
    f"{stem}_{unit}": _Column("duration_s", seconds)
    for stem in ("duration", "length")
    for units, seconds in _SECONDS_IN.items()
    for unit in units.split()
}
_FRACTIONAL = ("duration_s", "fps")
# Words that make an unknown column of numbers look like a measure, and the columns that leave no use for it.
_LOOK_ALIKES = {
    r"dur.*|(run|play)?time|m?secs?|(milli|micro)?seconds?|millis|[mun]s|mins?|minutes?|hours?|len|length|n?frames?"
    r"|start|end": ("duration_s", "frames", "vision_tokens", "tokens"),
    r"fps|framerate": ("fps", "duration_s", "vision_tokens", "tokens"),
    r"res|resolution|pixels|px|width|height|w|h": ("width", "vision_tokens", "tokens"),
    r"images|videos|tiles": ("vision_tokens", "tokens"),
    r"supervised": ("supervised_tokens",),
    r"tokens?|toks?|words?|chars|characters": ("tokens",),
}
_SUMMARIES = ("total", "totals", "grand total", "sum", "mean", "average")
_COMMENT = re.compile(r"\s*#+(\s|$)")  # but not a name such as #shorts, nor a spreadsheet's error such as #N/A
_TIGHT_COMMENT = re.compile(r"\s*#(?![A-Z/0]+[!?]|N/A)")  # as a line's only cell
_ABOUT_ROWS = ("count", "frequency", "unit", "units")  # columns that would change what the others mean
_MEASURE = re.compile(r"\s*(?![0-9]{4}-[0-9]{2}-[0-9]{2})[0-9]")  # begins as a number, and is no date
_CLOCK = re.compile(r"[0-9]{1,9}(:[0-5][0-9]){1,2}([.,][0-9]+)?")
# For each decimal mark: the numbers that are written with it, and the marks between their thousands.
_NOTATIONS = {
    mark: (
        re.compile(
            rf"\+?([1-9][0-9]{{0,2}}({apart}[0-9]{{3}})+|[0-9]+|(?=[{mark}][0-9]))([{mark}][0-9]*)?([eE][-+]?[0-9]+)?"
        ),
        re.compile(apart),
    )
    for mark, apart in ((".", r"[,'\s]"), (",", r"[.'\s]"))
}


@dataclass(frozen=True)
class Table:
    path: str
    columns: dict[str, np.ndarray]  # an empty cell is 0
    lines: np.ndarray  # of each row in the file
    ignored: list[str]  # names of the other columns

    def column(self, name: str) -> np.ndarray:
        """All 0 if the table lacks it."""
        return self.columns.get(name, np.zeros(len(self.lines)))

    def place(self, row: int) -> str:
        return f"{self.path}:{self.lines[row]}"


class _Header(NamedTuple):
    line: int  # 0 or the last comment's, for a file of bare numbers
    delimiter: str
    cells: list[str]


def read_table(path: FilePath) -> Table:
    """Skips titles, blank lines and comments. A file of one number a line needs no header, and holds tokens."""
    lines = read_text(path).split("\n")
    if len(lines) > MAX_ROWS + _LINES_BEFORE_HEADER:
        raise DHPError(f"{path} is over the limit of {MAX_ROWS:,} rows; give a random part of it")
    header = _find_header(str(path), lines)
    numbers, rows = _rows(str(path), header, lines)
    table = Table(str(path), {}, np.array(numbers), [])
    meanings = [_COLUMN_OF.get(_plain(cell)) for cell in header.cells]
    _check_header(f"{path}:{header.line}", header.cells, meanings, rows)
    for position, (written, meaning) in enumerate(zip(header.cells, meanings, strict=True)):
        if meaning:
            cells = [row[position].strip() if position < len(row) else "" for row in rows]
            table.columns[meaning.name] = _numbers(cells, written.strip(), meaning, header.delimiter, table)
        elif written.strip():
            table.ignored.append(written.strip())
    return table


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()).strip("_")


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+]?[0-9][-+0-9.,:'eE\s]*", cell.strip()))


def _find_header(path: str, lines: list[str]) -> _Header:
    """The last line with a column's name before the numbers begin, since a title may hold such a name too."""
    header, titled = None, False
    for number, line in enumerate(lines[:_LINES_BEFORE_HEADER], 1):
        line = line[:_LONGEST_HEADER]
        try:
            delimiter = csv.Sniffer().sniff(line, ",;\t|").delimiter
        except csv.Error:  # a single column
            delimiter = ","
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        if header and any(map(_is_number, cells)):
            break
        if not titled and _is_number(line):
            return _Header(number - 1, ",", ["tokens"])
        if any(_plain(cell) in _COLUMN_OF for cell in cells):
            header = _Header(number, delimiter, cells)
        # Numbers under a name that we do not know need not be tokens.
        titled |= bool(line.strip()) and (not _COMMENT.match(line) or len(line.split()) == 2)
    if header is None:
        raise DHPError(
            f"{path} has no header with a column that gives a length; use {', '.join(_OTHER_NAMES)}, between commas, "
            "semicolons or tabs"
        )
    if len(header.cells) > MAX_COLUMNS or len(lines[header.line - 1]) > _LONGEST_HEADER:
        raise DHPError(
            f"{path}:{header.line}: the header is over the limit of {MAX_COLUMNS:,} columns or {_LONGEST_HEADER:,} "
            "characters; keep the columns of lengths"
        )
    return header


def _rows(path: str, header: _Header, lines: list[str]) -> tuple[list[int], list[list[str]]]:
    """The line and the cells of each sample."""
    numbers, rows, width = [], [], len(header.cells)
    text = io.StringIO("\n".join(lines[header.line :]))
    reader = csv.reader(text, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            line = header.line + reader.line_num
            is_comment = cells and _COMMENT.match(cells[0]) and not any(map(_is_number, cells[1:]))
            is_lone_comment = len(cells) == 1 and _TIGHT_COMMENT.match(cells[0])
            if is_comment or is_lone_comment or not "".join(cells).strip() or cells == header.cells:
                continue
            if cells[0].strip(" :").lower() in _SUMMARIES:
                raise DHPError(f"{path}:{line}: the row {cells[0]!r} looks like a summary, not a sample; remove it")
            if "".join(cells[width:]).strip():
                raise DHPError(f"{path}:{line}: {len(cells)} cells under {width} column(s); quote those with a comma")
            numbers.append(line)
            rows.append(cells)
    except csv.Error as error:
        raise DHPError(f"{path}:{header.line + reader.line_num}: {error}; check its quotes") from None
    if not rows:
        raise DHPError(f"{path} has no rows; add a line for each sample")
    return numbers, rows


def _check_header(place: str, cells: list[str], meanings: list[_Column | None], rows: list[list[str]]) -> None:
    names = [meaning.name for meaning in meanings if meaning]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise DHPError(f"{place}: two columns mean {repeated[0]}; remove or rename one")
    if ("width" in names) != ("height" in names):
        raise DHPError(f"{place}: there is only one of width and height; give both, or neither")
    media = [name for name in ("duration_s", "frames", "fps", "width") if name in names]
    if media and "tokens" in names and not {"vision_tokens", "text_tokens"} & set(names):
        whole = next(cell for cell, meaning in zip(cells, meanings, strict=True) if meaning == _Column("tokens"))
        raise DHPError(
            f"{place}: beside {media[0]}, {whole.strip()!r} may or may not count the pictures; add vision_tokens, or "
            "rename it text_tokens or duration_s"
        )
    for position, cell in enumerate(cells):
        if _plain(cell) in _ABOUT_ROWS:
            raise DHPError(
                f"{place}: the column {cell.strip()!r} may change what a row means; remove it, write a row for each "
                "sample, and put a unit in its column's name, as in duration_ms"
            )
        words = _plain(cell).split("_")
        for look_alike, enough in _LOOK_ALIKES.items():
            if meanings[position] or set(enough) & set(names) or not any(re.fullmatch(look_alike, w) for w in words):
                continue
            if any(_MEASURE.match(row[position]) for row in rows if position < len(row)):
                raise DHPError(
                    f"{place}: the column {cell.strip()!r} may bear on a sample's length; remove it, or rename it one "
                    f"of {', '.join(_OTHER_NAMES)}, duration_ms, duration_min"
                )


def _numbers(cells: Sequence[str], written: str, column: _Column, delimiter: str, table: Table) -> np.ndarray:
    """The column's values. Its cells share one decimal mark, so 12,5 shows what 1,200 means."""

    def refusal(cell: str, reason: str) -> DHPError:
        return DHPError(f"{table.place(cells.index(cell))}: {written} is {cell[:40]!r}{reason}")

    whole = column.name not in _FRACTIONAL
    readings, marks = {cell: _readings(cell, column) for cell in cells}, {*_NOTATIONS}
    for cell, by_mark in readings.items():
        if not by_mark:
            raise refusal(cell, f"; give a {'whole ' if whole else ''}number from 0 to {LARGEST_COUNT:,}")
        if not (marks := marks & by_mark.keys()):
            raise refusal(cell, ", with another decimal mark than the rows above; use one throughout")
    if len(marks) > 1:
        for cell, by_mark in readings.items():
            # Outside the countries that part cells by semicolons, 1,200 is a count and 1.200 a duration.
            if by_mark["."] != by_mark[","] and (delimiter == ";" or whole == ("." in cell)):
                raise refusal(cell, f", which reads two ways; write {by_mark['.']:g} or {by_mark[',']:g}")
    mark = "." if "." in marks else ","
    return np.array([readings[cell][mark] for cell in cells]) * column.unit


def _readings(cell: str, column: _Column) -> dict[str, float]:
    """The cell's value under each decimal mark that gives it one that the column can hold."""
    if not cell or (cell.isascii() and cell.isdigit()):
        values = dict.fromkeys(_NOTATIONS, float(cell or 0))
    elif column == _Column("duration_s") and _CLOCK.fullmatch(cell):
        places = reversed(cell.replace(",", ".").split(":"))
        values = dict.fromkeys(_NOTATIONS, sum(float(place) * 60**power for power, place in enumerate(places)))
    else:
        values = {
            mark: float(apart.sub("", cell).replace(",", "."))
            for mark, (number, apart) in _NOTATIONS.items()
            if number.fullmatch(cell)
        }
    fractional = column.name in _FRACTIONAL
    return {mark: value for mark, value in values.items() if value <= LARGEST_COUNT and (fractional or not value % 1)}
