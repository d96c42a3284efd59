"""The rows of Parquet and Arrow files as records of JSON, a few at a time. Bytes become base64, as in a manifest."""

import base64
import json
import mmap
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any, TypeAlias, cast

import pyarrow as pa
import pyarrow.parquet as pq

from megatron_dhp.data.conversation import Json
from megatron_dhp.data.manifest import MAX_NESTING, MAX_RECORD_BYTES, TABLE_ROW, Record, parse_record
from megatron_dhp.data.rows.columns import CLASS_NAMES
from megatron_dhp.data.rows.embedded import BYTES, MAX_EMBEDDED_BYTES
from megatron_dhp.errors import DHPError

# Compressed rows are reached from the start of their block. The most rows and bytes with which that is quick enough:
# those of the Hub's blocks of text, and of its blocks of pictures.
_QUICK_BLOCKS = ((4096, 4 * 2**20), (128, 128 * 2**20))
_SLICE_ROWS, _SLICE_BYTES = 32, 2**21  # that are held at once
_PAGE_HEADER_BYTES = 2**15  # at most, between two values of a column
_SHORTEST_LEFT = 256  # bytes of a value that is left in its file

_Convert: TypeAlias = Callable[[Any, list[bytes]], Json]  # a value to JSON; it adds the bytes that it holds to the list


def scan_table(path: str, is_parquet: bool) -> Iterator[Record]:
    """Every row. Its `offset` is that of its block, and its `length` its place in that block."""
    with _reading(path):
        yield from _scan_parquet(path) if is_parquet else _scan_arrow(path)


@lru_cache(maxsize=16)  # a sample is read once to be described, and again to be decoded
def read_row(path: str, stamp: int, is_parquet: bool, block: int, place: int) -> bytes:
    with _reading(path):
        if not is_parquet:
            mapped = _ArrowFile(path)
            schema, batches = mapped.reader.schema, iter([mapped.batch_at(block)])
        else:
            file = _open_parquet(path, _parquet_metadata(path, stamp))
            schema, batches = file.schema_arrow, _slices(file, block)
        for batch in batches:
            if place < len(batch):
                return next(_texts(batch.slice(place, 1), _row_converter(schema)))[0]
            place -= len(batch)
        return b""  # the file has changed, as the row's digest will show


def restore_row(path: str, kept: bytes) -> bytes:
    """A record's `text` from its `kept`."""
    pieces = kept.split(b"\0")
    with open(path, "rb", buffering=0) as file:
        places = [map(int, piece.split()) for piece in pieces[1::2]]
        pieces[1::2] = [base64.b64encode(os.pread(file.fileno(), length, offset)) for offset, length in places]
    return b"".join(pieces)


def _scan_parquet(path: str) -> Iterator[Record]:
    file, line, passed = _open_parquet(path), 0, 0
    convert = _row_converter(file.schema_arrow)
    with open(path, "rb", buffering=0) as raw:
        for number in range(file.num_row_groups):
            group = file.metadata.row_group(number)
            is_quick, finder = _is_quick(group.num_rows, group.total_byte_size), _Finder(raw.fileno(), file, number)
            size = sum(group.column(column).total_compressed_size for column in range(group.num_columns))
            texts = (text for batch in _slices(file, number) for text in _texts(batch, convert))
            for place, (text, blobs) in enumerate(texts):
                kept, done = None if is_quick else finder.without(text, blobs), size * place // group.num_rows
                yield Record(line + place + 1, TABLE_ROW, number, place, text, passed + done, kept)
            line, passed = line + group.num_rows, passed + size


def _open_parquet(path: str, metadata: pq.FileMetaData | None = None) -> pq.ParquetFile:
    return pq.ParquetFile(path, metadata=metadata, buffer_size=2**20, pre_buffer=False)


@lru_cache(maxsize=64)
def _parquet_metadata(path: str, stamp: int) -> pq.FileMetaData:
    return pq.read_metadata(path)


def _slices(file: pq.ParquetFile, number: int) -> Iterator[pa.RecordBatch]:
    group = file.metadata.row_group(number)
    return file.iter_batches(_slice_rows(group.num_rows, group.total_byte_size), [number], use_threads=False)


class _Finder:
    """Finds the bytes of a row group's rows in the file itself, where a column of them is not compressed."""

    def __init__(self, descriptor: int, file: pq.ParquetFile, number: int) -> None:
        group, self._descriptor = file.metadata.row_group(number), descriptor
        self._cursors = [
            chunk.dictionary_page_offset or chunk.data_page_offset
            for column, chunk in enumerate(map(group.column, range(group.num_columns)))
            if (chunk.compression, chunk.physical_type) == ("UNCOMPRESSED", "BYTE_ARRAY")
            and file.schema.column(column).logical_type.type == "NONE"
        ]

    def without(self, text: bytes, blobs: list[bytes]) -> bytes:
        """The text, with an offset and a length between two NULs in place of those that it finds."""
        for blob in blobs:
            if (offset := self._find(blob)) is not None and len(blob) >= _SHORTEST_LEFT:
                text = text.replace(base64.b64encode(blob), b"\0%d %d\0" % (offset, len(blob)), 1)
        return text

    def _find(self, blob: bytes) -> int | None:
        for column, cursor in enumerate(self._cursors):
            if (found := os.pread(self._descriptor, len(blob) + _PAGE_HEADER_BYTES, cursor).find(blob)) >= 0:
                self._cursors[column] += found + len(blob)
                return cursor + found
        return None


class _ArrowFile:
    """A mapped file of either of Arrow's formats. A batch's offset is its number in one, and its byte in a stream."""

    def __init__(self, path: str) -> None:
        with open(path, "rb") as file:
            self._data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._buffer = pa.py_buffer(self._data)
        self._source, self._is_stream = pa.BufferReader(self._buffer), self._data[:6] != b"ARROW1"
        options = pa.ipc.IpcReadOptions(use_threads=False)
        self.reader = (pa.ipc.open_stream if self._is_stream else pa.ipc.open_file)(self._source, options=options)

    def batches(self) -> Iterator[tuple[int, pa.RecordBatch]]:
        if not self._is_stream:
            yield from enumerate(map(self.reader.get_batch, range(self.reader.num_record_batches)))
            return
        offset = self._source.tell()
        for batch in self.reader:
            yield offset, batch
            offset = self._source.tell()

    def batch_at(self, offset: int) -> pa.RecordBatch:
        if not self._is_stream:
            return self.reader.get_batch(offset)
        self._source.seek(offset)
        return self.reader.read_next_batch()

    def is_quick(self, batch: pa.RecordBatch) -> bool:
        """Whether a row of it can be read alone. In a stream, a dictionary's values lie in earlier messages."""
        if self._is_stream and any("dictionary<" in str(kind) for kind in batch.schema.types):
            return False
        buffers = [buffer for column in batch.columns for buffer in column.buffers() if buffer and buffer.size]
        is_mapped = all(0 <= buffer.address - self._buffer.address < self._buffer.size for buffer in buffers)
        return is_mapped or _is_quick(len(batch), batch.nbytes)

    def release(self) -> None:
        """Else every page that was read would count as this process's memory."""
        self._data.madvise(mmap.MADV_DONTNEED)


def _scan_arrow(path: str) -> Iterator[Record]:
    file, line, passed = _ArrowFile(path), 0, 0
    convert = _row_converter(file.reader.schema)
    for offset, batch in file.batches():
        batch.validate(full=True)
        is_quick, size = file.is_quick(batch), batch.nbytes
        for first in range(0, len(batch), rows := _slice_rows(len(batch), size)):
            for place, (text, _) in enumerate(_texts(batch.slice(first, rows), convert), first):
                done = passed + size * place // len(batch)
                yield Record(line + place + 1, TABLE_ROW, offset, place, text, done, None if is_quick else text)
            file.release()
        line, passed = line + len(batch), passed + size


def _is_quick(rows: int, size: int) -> bool:
    return any(rows <= most_rows and size <= most_bytes for most_rows, most_bytes in _QUICK_BLOCKS)


def _slice_rows(rows: int, size: int) -> int:
    return max(1, min(_SLICE_ROWS, rows * _SLICE_BYTES // (size or 1)))


def _texts(batch: pa.RecordBatch, convert: _Convert) -> Iterator[tuple[bytes, list[bytes]]]:
    """Each row's JSON, which is empty if it is over a limit, and the bytes in it."""
    for number, kind in enumerate(batch.schema.types):
        if pa.types.is_timestamp(kind) or pa.types.is_duration(kind):  # Python's own times have no nanoseconds
            plain = pa.duration("us") if pa.types.is_duration(kind) else pa.int64()
            batch = batch.set_column(number, batch.schema.names[number], batch.column(number).cast(plain, safe=False))
    for row in batch.to_pylist():
        blobs: list[bytes] = []
        text = json.dumps(convert(row, blobs), ensure_ascii=False, default=str).encode(errors="backslashreplace")
        embedded = sum(map(len, blobs))
        fits = embedded <= MAX_EMBEDDED_BYTES and len(text) - embedded * 4 // 3 <= MAX_RECORD_BYTES
        yield (text, blobs) if fits else (b"", [])


def _row_converter(schema: pa.Schema) -> _Convert:
    if len(set(schema.names)) < len(schema.names):
        raise DHPError("two of its columns have one name")
    convert, classes = _converter(pa.struct(schema), 1), _classes(schema)

    def with_class_names(row: dict[str, Any], blobs: list[bytes]) -> Json:
        names = {key.strip().lower(): classes[key].get(row[key]) for key in classes}  # -1 stands for no class
        return {**cast(dict[str, Json], convert(row, blobs)), CLASS_NAMES: names}

    return with_class_names if classes else convert


def _classes(schema: pa.Schema) -> dict[str, dict[int, str]]:
    """The names of the numbers in each column that `datasets` wrote as a ClassLabel."""
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        return {
            key: dict(enumerate(map(str, feature["names"])))
            for key, feature in features.items()
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
            if key in schema.names and pa.types.is_integer(schema.field(key).type)
        }
    except (KeyError, TypeError, AttributeError, ValueError, RecursionError):
        return {}


def _converter(kind: pa.DataType, depth: int) -> _Convert:
    """For values that are not null. A struct loses the nulls that fill the keys that only other rows have."""
    if depth > MAX_NESTING:
        raise DHPError(f"its columns nest deeper than the limit of {MAX_NESTING} levels")
    if pa.types.is_struct(kind):
        fields = {field.name: _converter(field.type, depth + 1) for field in kind}
        return lambda row, blobs: {key: fields[key](value, blobs) for key, value in row.items() if value is not None}
    if pa.types.is_map(kind):
        item = _converter(kind.item_type, depth + 1)
        return lambda pairs, blobs: {str(key): item(value, blobs) for key, value in pairs if value is not None}
    if pa.types.is_nested(kind) and hasattr(kind, "value_type"):
        item = _converter(kind.value_type, depth + 1)
        return lambda values, blobs: [None if value is None else item(value, blobs) for value in values]
    return _from_json if getattr(kind, "extension_name", None) == "arrow.json" else _from_scalar


def _from_json(text: str, blobs: list[bytes]) -> Json:
    with suppress(DHPError):
        return parse_record(text.encode())
    return text


def _from_scalar(value: "Json | bytes", blobs: list[bytes]) -> Json:
    if not isinstance(value, bytes):
        return value
    blobs.append(value)
    return BYTES + base64.b64encode(value).decode() if value else ""


@contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, DHPError, OSError, ValueError, OverflowError, StopIteration) as error:
        reason = " ".join(str(error).split())[:300]
        raise DHPError(f"cannot read the table {path} ({reason}): fetch it or write it again") from None
