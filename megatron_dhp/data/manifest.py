"""Finds the records of a JSON or JSONL manifest without holding the file in memory."""

import codecs
import hashlib
import json
import mmap
import os
import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import IO, NamedTuple

from megatron_dhp.data.conversation import Json
from megatron_dhp.data.escapes import printable
from megatron_dhp.errors import DHPError
from megatron_dhp.files import decode

MAX_RECORD_BYTES = 16 * 2**20
MAX_NESTING = 32
TABLE_ROW = -1  # the `entry` of a record of a Parquet or Arrow file, whose `line` is its row

_STRING = rb'"[^"\\]*(?:\\.[^"\\]*)*"'
_NEXT_MARK = re.compile(_STRING + rb'|([\[\]{}"])', re.DOTALL)  # a whole string, a bracket, or a quote left open
_SPACE = re.compile(rb"\s*(?:\xef\xbb\xbf\s*)*")
_SEPARATOR = re.compile(rb"[\s,]*(?:\xef\xbb\xbf[\s,]*)*")
_SCALAR = re.compile(_STRING + rb"|[^,\]\n]+", re.DOTALL)
_LINE = re.compile(rb"[^\r\n]*")
_REST_OF_CHARACTER = re.compile(rb"[\x80-\xbf]{0,3}\n?")  # or of a line's end
_OPENS_ALONE = re.compile(rb"\{[ \t]*[\r\n]")
_BLOCK = 2**20
_TOO_LARGE = f"the sample is over the limit of {MAX_RECORD_BYTES >> 20} MiB: split it, and keep media in files"


class Record(NamedTuple):
    line: int
    entry: int  # its place in a JSON array, from 1, since the array may be all on one line; 0 in JSONL
    offset: int  # in the file's own bytes, as is the length
    length: int
    text: bytes  # in UTF-8; cut one byte past the limit, which `parse_record` then refuses
    passed: int  # about how many bytes lie before it, for the progress bar
    kept: bytes | None = None  # what the index must hold of it, where its file has no quick way to it
    shard: int = 0  # which of the manifest's files it is in


def record_name(path: str, line: int, entry: int) -> str:
    return f"{printable(path)}:{line}" + (f" (entry {entry})" if entry > 0 else "")


def record_digest(text: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little", signed=True)


def _encoding(path: str, file: IO[bytes]) -> str:
    start = os.pread(file.fileno(), 4, 0)
    pieces, encoding = decode([start], "ignore")
    if start.startswith(
        (b"\x1f\x8b", b"PK\x03\x04", b"PAR1", b"\x28\xb5\x2f\xfd", b"BZh", b"\xfd7zX")
    ) or "\0" in "".join(pieces):
        raise DHPError(
            f"{path} is compressed, binary or in a rare encoding: give Parquet, Arrow, or JSON or JSONL in UTF-8, "
            "plain or gzipped"
        )
    return codecs.lookup(encoding).name


def scan_records(path: str, unpacked: IO[bytes] | None = None) -> Iterator[Record]:
    """Every record with its place, unparsed, so that one bad record does not hide the others."""
    with ExitStack() as stack:
        file: IO[bytes] = unpacked or stack.enter_context(open(path, "rb"))
        encoding = _encoding(path, file)
        if not os.fstat(file.fileno()).st_size:
            return
        if encoding != "utf-8":
            file.seek(0)
            blocks = iter(partial(file.read, _BLOCK), b"")
            file = stack.enter_context(tempfile.TemporaryFile())
            _recode(path, blocks, encoding, file)
        data = stack.enter_context(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        cursor = _Cursor(data, encoding)
        first = _skip(_SPACE, data, 0)
        is_array = data[first : first + 1] == b"["
        is_spread = is_array or _OPENS_ALONE.match(data, first)
        try:
            for entry, (begin, end) in enumerate(_values(data, first, is_array) if is_spread else _lines(data, first)):
                text = data[begin : min(end, begin + MAX_RECORD_BYTES + 1)]
                cursor.move_to(begin)
                number = entry + 1 if is_array else 0
                yield Record(cursor.line, number, cursor.offset, cursor.length_of(text), text, cursor.offset)
        except _Malformed as error:
            reason, offset = error.args
            cursor.move_to(offset)
            raise DHPError(f"{path}:{cursor.line}: {reason}") from None


def read_record(path: str, offset: int, length: int) -> bytes:
    """The `text` of a record from its place in the file."""
    with open(path, "rb", buffering=0) as file:  # afresh, since forks would share a file's position
        file.seek(offset)
        return file.read(length).decode(_encoding(path, file), "replace").encode()


def parse_record(text: bytes) -> Json:
    if len(text) > MAX_RECORD_BYTES:
        raise DHPError(_TOO_LARGE)
    try:
        if text.count(b"[") + text.count(b"{") > MAX_NESTING:
            _value_end(text, 0)
        return _DECODER.decode(text.decode())
    except _Malformed as error:
        raise DHPError(error.args[0]) from None
    except UnicodeDecodeError as error:
        raise DHPError(f"byte {error.start + 1} of the sample is not UTF-8: save the manifest as UTF-8") from None
    except json.JSONDecodeError as error:
        raise DHPError(f"not valid JSON ({error.msg}: character {error.pos + 1}): correct or remove it") from None
    except (ValueError, RecursionError) as error:
        raise DHPError(f"not valid JSON ({error})") from None


class _Malformed(Exception):
    """A reason, and the offset of a structure that is too broken to find the next record."""


def _mapping(pairs: list[tuple[str, Json]]) -> dict[str, Json]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        repeated = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise _Malformed(f"the key {repeated[:40]!r} is given twice: keep one, or give it a list", 0)
    return mapping


_DECODER = json.JSONDecoder(object_pairs_hook=_mapping, strict=False)  # a tab or newline in a string is harmless


class _Cursor:
    """Follows a scan of UTF-8 `data`, with the line and the offset in the file that it was made from."""

    def __init__(self, data: mmap.mmap, encoding: str) -> None:
        self.line, self.offset = 1, 0
        self._data, self._encoding, self._place, self._released = data, encoding, 0, 0

    def length_of(self, text: bytes) -> int:
        return len(text if self._encoding == "utf-8" else text.decode(errors="ignore").encode(self._encoding))

    def move_to(self, place: int) -> None:
        while place - self._place > MAX_RECORD_BYTES:  # a gzipped line may unpack to more than memory holds
            self._pass(min(place, _skip(_REST_OF_CHARACTER, self._data, self._place + _BLOCK)))
        self._pass(place)

    def _pass(self, place: int) -> None:
        passed = self._data[self._place : place]
        self.line += passed.count(b"\n") + passed.count(b"\r") - passed.count(b"\r\n")
        self.offset += self.length_of(passed)
        self._place = place
        if place - self._released > 2 * _BLOCK:  # else every page that was read would count as this process's memory
            self._data.madvise(mmap.MADV_DONTNEED, self._released, place - place % _BLOCK - self._released)
            self._released = place - place % _BLOCK


def _recode(path: str, blocks: Iterator[bytes], encoding: str, target: IO[bytes]) -> None:
    try:
        target.writelines(piece.encode() for piece in codecs.iterdecode(blocks, encoding))
    except UnicodeError:
        raise DHPError(f"{path} starts as UTF-16 but does not go on so: save it as UTF-8") from None
    target.flush()


def _skip(pattern: re.Pattern[bytes], data: mmap.mmap, offset: int) -> int:
    match = pattern.match(data, offset)
    return match.end() if match else offset


def _lines(data: mmap.mmap, offset: int) -> Iterator[tuple[int, int]]:
    while offset < len(data):
        end = _skip(_LINE, data, offset)
        yield offset, end
        offset = _skip(_SPACE, data, end)


def _values(data: mmap.mmap, offset: int, is_array: bool) -> Iterator[tuple[int, int]]:
    """The elements of an array, or objects that follow one another and span several lines each."""
    offset += is_array
    while (offset := _skip(_SEPARATOR, data, offset)) < len(data):
        opening = data[offset : offset + 1]
        if opening == b"]":
            if not is_array or (offset := _skip(_SPACE, data, offset + 1)) < len(data):
                raise _Malformed("text follows the end of the array: give one array, or one object a line", offset)
            return
        end = _value_end(data, offset) if opening in b"[{" else _skip(_SCALAR, data, offset)
        yield offset, end
        offset = end
    if is_array:
        raise _Malformed("the array has no closing ]: is the file cut short?", offset)


def _value_end(data: bytes | mmap.mmap, start: int) -> int:
    depth = 0
    for match in _NEXT_MARK.finditer(data, start, start + MAX_RECORD_BYTES):
        if match[1] is None:
            continue
        if match[1] == b'"':
            break
        depth += 1 if match[1] in b"[{" else -1
        if depth > MAX_NESTING:
            raise _Malformed(f"the sample nests deeper than the limit of {MAX_NESTING} levels", start)
        if depth <= 0:
            return match.end()
    if len(data) - start > MAX_RECORD_BYTES:
        raise _Malformed(f"a quote or bracket never closes, or {_TOO_LARGE}", start)
    raise _Malformed("not valid JSON (a quote or bracket in the sample never closes)", start)
