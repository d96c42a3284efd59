"""The records of a manifest's files, whatever their formats: scanned once in order, and then read in any."""

import gzip
import hashlib
import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from megatron_dhp.data.conversation import Json
from megatron_dhp.data.manifest import MAX_RECORD_BYTES, TABLE_ROW, Record, parse_record, read_record, scan_records
from megatron_dhp.data.media.files import file_stamp
from megatron_dhp.data.processors.tokenizer import require_packages
from megatron_dhp.data.rows.embedded import MAX_EMBEDDED_BYTES
from megatron_dhp.errors import DHPError

_PARQUET, _ARROW, _GZIP = b"PAR1", (b"ARROW1", b"\xff\xff\xff\xff"), b"\x1f\x8b"
_LFS_POINTER = b"version https://git-lfs"


class Records:
    def __init__(self, files: Sequence[str]) -> None:
        self.names = tuple(files)
        self._paths = tuple(map(os.path.abspath, files))

    def stamp(self) -> int:
        """Changes with the files' order, times, sizes or permissions."""
        return sum(file_stamp(path) * (2 * place + 1) for place, path in enumerate(self._paths)) % 2**63

    def changed(self) -> int:
        """When a file last changed, by a clock that no program can set back."""
        return max(os.stat(path).st_ctime_ns for path in self._paths)

    def content_digest(self) -> str:
        digest = hashlib.sha256()
        for path in self._paths:
            with open(path, "rb") as file:
                for block in iter(partial(file.read, 2**20), b""):
                    digest.update(block)
        return digest.hexdigest()

    def size(self) -> int:
        return sum(map(os.path.getsize, self._paths))

    def most_private(self) -> str:
        return min(self._paths, key=lambda path: os.stat(path).st_mode & 0o044)

    def scan(self, scratch: Path) -> Iterator[Record]:
        """Every record, with `passed` counted through all files. A gzipped one is unpacked in `scratch` meanwhile."""
        passed = 0
        for shard, name in enumerate(self.names):
            for record in _scan_file(name, scratch):
                yield record._replace(shard=shard, passed=passed + record.passed) if shard else record
            passed += os.path.getsize(name)

    def read(self, shard: int, entry: int, offset: int, length: int, kept: bytes | None) -> bytes:
        """The `text` of a record, from the fields that the index has of it."""
        path = self._paths[shard]
        if entry != TABLE_ROW:
            return read_record(path, offset, length) if kept is None else kept
        from megatron_dhp.data.tables import read_row, restore_row  # needs pyarrow

        if kept is not None:
            return restore_row(path, kept)
        return read_row(path, file_stamp(path), _opening(path).startswith(_PARQUET), offset, length)


def parse(text: bytes, entry: int) -> Json:
    """The row of a record's text. That of a table was written, and held to the limits, as it was scanned."""
    if entry != TABLE_ROW:
        return parse_record(text)
    if not text:
        raise DHPError(
            f"the sample is over the limit of {MAX_RECORD_BYTES >> 20} MiB of text, or of {MAX_EMBEDDED_BYTES >> 20} "
            "MiB of media: split it, or keep the media in files"
        )
    return json.loads(text)


def _opening(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.read(len(_LFS_POINTER))


def _scan_file(path: str, scratch: Path) -> Iterator[Record]:
    opening = _opening(path)
    if opening == _LFS_POINTER:
        raise DHPError(f"{path} is only a pointer to its data: fetch that with `git lfs pull`")
    if opening.startswith(_GZIP):
        return _scan_gzip(path, scratch)
    if not opening.startswith((_PARQUET, *_ARROW)):
        return scan_records(path)
    require_packages(["pyarrow"], "Parquet and Arrow files", "text")
    try:
        from megatron_dhp.data.tables import scan_table
    except ImportError as error:  # pyarrow declares no need of NumPy, so pip lets the two disagree
        raise DHPError(f"cannot read {path}: {error}. Beside NumPy 1, pip install 'pyarrow<26'") from None
    return scan_table(path, opening.startswith(_PARQUET))


def _scan_gzip(path: str, scratch: Path) -> Iterator[Record]:
    with tempfile.TemporaryFile(dir=scratch) as unpacked:
        try:
            with gzip.open(path) as packed:
                shutil.copyfileobj(packed, unpacked)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise DHPError(f"{path} is compressed, and damaged or cut short ({error}): fetch it again") from None
        unpacked.flush()
        ratio = os.path.getsize(path) / (unpacked.tell() or 1)
        for record in scan_records(path, unpacked):
            yield record._replace(passed=int(record.passed * ratio), kept=record.text)
