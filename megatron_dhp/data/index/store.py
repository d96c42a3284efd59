"""The index file: a line of JSON, then columns that are mapped into memory and read only when touched."""

import json
import mmap
import os
import shutil
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, TypedDict

import numpy as np
from typing_extensions import Self

from megatron_dhp.data.media.files import MediaInfo
from megatron_dhp.data.records import Records
from megatron_dhp.errors import DHPError
from megatron_dhp.outputs import OWN_FILE, write_output
from megatron_dhp.planner.sizes import SizeTable

VERSION = 2  # of the file's layout
# Raise it with anything that decides a size or refuses a sample, and with `MediaInfo`: older indexes are built again.
RULES = 2

_MAGIC = b"megatron-dhp size index\n"
_ALIGNMENT = 8
_LONGEST_PATH = 2**16  # bytes, with room for the media root
# All int64. One value a sample, but for sizes those of `LENGTH_FIELDS`, and for stamps one a media file.
COLUMNS = (
    "shards",
    "lines",
    "entries",
    "offsets",
    "lengths",
    "digests",
    "sizes",
    "supervised",
    "openings",
    "detail_ends",
    "stamps",
)
BLOBS = ("paths", "details", "kept")  # the sections that are no columns
LENGTH_FIELDS = 3  # a size's first fields: tokens, vision tokens and patches


class IndexInputs(TypedDict):
    """What an index was built from. It is built again when any of this changes."""

    rules: int
    processor: str  # its digest
    manifest: int  # its stamp
    decoders: list[str]  # their versions, since another may read a file that this one cannot


class Summary(IndexInputs):
    changed: int  # when the manifest last changed, by a clock that no program can set back
    content: str  # the digest of its bytes
    columns: list[str]  # of those that --columns names, the ones that some row has
    reading: str  # its digest; absent in earlier releases, which had the defaults alone
    digest: str  # of the processor, and of every record with its `LENGTH_FIELDS`
    notes: dict[str, list[int]]  # for each remark on samples: how many, and the first one's row
    shrunk: list[list[int]]  # for each size of frame that videos were shrunk to: height, width, how many, the first row


class _Header(Summary):
    version: int
    sections: dict[str, int]  # bytes


class Details(TypedDict, total=False):
    """What a row holds beside its columns."""

    media: list[MediaInfo]
    files: dict[str, int]  # the stamp of each path that it depends on
    error: str
    damage: bool  # the error shows only in decoding


class SizeIndex:
    """A row for every sample of a manifest; a bad one has 0 tokens. Forks share it, and it outlives a replaced file.

    The two samples of a preference pair have one record, and adjoining rows.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with open(path, "rb") as file:
            if file.read(len(_MAGIC)) != _MAGIC:
                raise ValueError("not a size index")
            self.header: _Header = json.loads(file.readline())
            if self.header["version"] != VERSION:
                raise ValueError("another version")
            offset, self._spans = file.tell(), {}
            for name, size in self.header["sections"].items():
                self._spans[name] = (offset, size)
                offset += size
            if offset != os.fstat(file.fileno()).st_size:
                raise ValueError("cut short")
            self._data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            # Paths and details are most of the file. They are read, since mapped pages would stay resident.
            self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        self.sizes = self.column("sizes").reshape(-1, LENGTH_FIELDS)
        self.counts_supervised = "supervised" in self._spans  # those of earlier releases do not
        self.has_every_column = self._spans.keys() >= {"supervised", "openings", "shards"}

    @classmethod
    def try_open(cls, path: Path) -> Self | None:
        try:
            return cls(path)
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return None

    def __len__(self) -> int:
        return len(self.sizes)

    def __reduce__(self) -> tuple[object, ...]:
        return _reopen, (self.path, self.header["digest"])

    def is_untouched(self, records: Records) -> bool:
        """Whether the file system says that nothing has happened to the manifest since it was indexed."""
        return records.stamp() == self.header["manifest"] and records.changed() == self.header["changed"]

    def column(self, name: str) -> np.ndarray:
        offset, size = self._spans[name]
        return np.frombuffer(self._data, "<i8", size // 8, offset)

    def size_table(self, rows: np.ndarray) -> SizeTable:
        """A copy of these rows' sizes. Unless it `counts_supervised`, all their text is taken to be supervised."""
        table = SizeTable(self.sizes[rows])
        if self.counts_supervised:
            table.supervised_tokens[:] = self.column("supervised")[rows]
        return table

    def details(self, row: int) -> Details:
        ends = self.column("detail_ends")
        begin, end = int(ends[row - 1]) if row else 0, int(ends[row])
        details = json.loads(os.pread(self._descriptor, end - begin, self._spans["details"][0] + begin) or b"{}")
        media = details.get("media", ()) if self.header.get("rules") == RULES else ()
        details["media"] = [MediaInfo(*info) for info in media]
        return details

    def kept(self, row: int) -> bytes | None:
        """What it holds of a record whose file has no quick way to it. The offset of such a one is negative."""
        offset, length = (int(self.column(name)[row]) for name in ("offsets", "lengths"))
        return os.pread(self._descriptor, length, self._spans["kept"][0] + ~offset) if offset < 0 else None

    def files(self, size: int) -> Iterator[tuple[bytes, np.ndarray]]:
        """The media files in batches: about `size` bytes of paths, with NUL between them, and their stamps."""
        (offset, left), stamps = self._spans["paths"], self.column("stamps")
        while len(stamps):
            paths = os.pread(self._descriptor, min(left, size + _LONGEST_PATH), offset)
            paths = paths[: paths.index(b"\0", min(left, size) - 1)]
            count = paths.count(b"\0") + 1
            yield paths, stamps[:count]
            offset, left, stamps = offset + len(paths) + 1, left - len(paths) - 1, stamps[count:]


def write_index(path: Path, header: Summary, sections: Mapping[str, IO[bytes]], manifest: str) -> None:
    """Writes the index, as private as its manifest. `sections` are the columns and `BLOBS`, as files."""
    sizes = {name: sections[name].tell() for name in (*COLUMNS, *BLOBS)}
    line = _MAGIC + json.dumps({**header, "version": VERSION, "sections": sizes}).encode()
    with write_output(path, OWN_FILE, "wb", as_private_as=manifest) as file:
        file.write(line + b" " * (-(len(line) + 1) % _ALIGNMENT) + b"\n")
        for name in sizes:
            sections[name].seek(0)
            shutil.copyfileobj(sections[name], file)


def _reopen(path: Path, digest: str) -> SizeIndex:
    index = SizeIndex.try_open(path)
    if index is None or index.header["digest"] != digest:
        raise DHPError(f"the index {path} was removed or built again while in use: start the job again")
    return index
