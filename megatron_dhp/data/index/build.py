"""Sizes every record of a manifest, in worker processes."""

import errno
import hashlib
import json
import os
import tempfile
from collections import deque
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megatron_dhp.data.conversation import Conversation, Medium, read_conversation
from megatron_dhp.data.index.store import COLUMNS, Details, Origin, SizeIndex, write_index
from megatron_dhp.data.manifest import Record, parse_record, record_digest, record_name, scan_records
from megatron_dhp.data.media.files import MediaInfo, file_stamp
from megatron_dhp.data.processors import Processor, VisionProcessor
from megatron_dhp.data.workers import map_in_chunks, progress_bar
from megatron_dhp.errors import DHPError
from megatron_dhp.planner.sizes import SampleSize

_UNSURE = -2  # a stamp that no file has


class _DamageError(DHPError):
    """Damage that only decoding finds, which a later build from headers has to remember."""


class _Row(NamedTuple):
    digest: int
    sizes: SampleSize
    details: bytes
    files: dict[str, int]
    notes: list[str]


class Sizer:
    """Sizes records. What an earlier index found out about a record's media is kept if the files are unchanged."""

    def __init__(self, processor: Processor, root: str, earlier: SizeIndex | None, decode: bool) -> None:
        self._processor, self._root, self._earlier, self._decode = processor, root, earlier, decode
        digests = earlier.column("digests") if earlier else np.empty(0, np.int64)
        self._earlier_rows = np.argsort(digests)
        self._earlier_digests = digests[self._earlier_rows]

    def __call__(self, record: Record) -> _Row:
        digest, sizes, notes = record_digest(record.text), SampleSize(0), []
        files: dict[str, int] = {}
        details: Details = {}
        try:
            conversation = read_conversation(parse_record(record.text))
            self._processor.check_media(conversation)
            media = conversation.media
            if media:
                details["files"] = files
                details["media"] = self._remembered(digest, files) or self._probe(media, files)
            infos = details.get("media", [])
            sizes = self._processor.measure(conversation, infos)
            notes = self._notes(conversation, infos)
            if record.offset < 0:
                details["text"] = record.text.decode()
        except _DamageError as error:
            details = {"error": str(error), "damage": True, "files": files}
        except DHPError as error:
            details = {"error": str(error)}
        return _Row(
            digest, sizes, json.dumps(details, separators=(",", ":")).encode() if details else b"", files, notes
        )

    def _notes(self, conversation: Conversation, infos: list[MediaInfo]) -> list[str]:
        """What the user should know of a sample that is not bad. Each completes "12 samples ..."."""
        unused = set(conversation.unused)
        if any(medium.fps not in (None, info.fps) for medium, info in zip(conversation.media, infos, strict=True)):
            unused.add("fps")
        notes = [f"with the key {key[:40]!r}, which is not used" for key in sorted(unused)]
        if not isinstance(self._processor, VisionProcessor):
            return notes
        media = zip(conversation.media, infos, strict=True)
        return [*notes, *dict.fromkeys(remark for each in media for remark in self._processor.remarks(*each))]

    def _remembered(self, digest: int, files: dict[str, int]) -> list[MediaInfo]:
        place = int(np.searchsorted(self._earlier_digests, digest))
        if self._earlier is None or digest not in self._earlier_digests[place : place + 1]:
            return []
        details = self._earlier.details(self._earlier_rows[place])
        if any(file_stamp(path) != stamp for path, stamp in details.get("files", {}).items()):
            return []
        files.update(details.get("files", {}))
        if details.get("damage"):
            raise _DamageError(details["error"])
        return details["media"]

    def _probe(self, media: list[Medium], files: dict[str, int]) -> list[MediaInfo]:
        from megatron_dhp.data.media.reader import probe_medium, read_pictures

        infos, errors = [], []
        for medium in media:
            try:
                infos.append(info := probe_medium(medium, self._root, files))
                if self._decode:
                    deque(read_pictures(medium, self._root, info, range(info.pictures)), maxlen=0)
            except DHPError as error:
                errors.append(str(error))
                if (
                    isinstance(error.__cause__, MemoryError)
                    or getattr(error.__cause__, "errno", None) in errno.errorcode
                ):
                    files[next(reversed(files))] = _UNSURE  # the system failed, and may not next time
        if errors:
            raise (_DamageError if len(infos) == len(media) else DHPError)("; ".join(dict.fromkeys(errors)))
        return infos


def build_index(manifest: str, target: Path, origin: Origin, sizer: Sizer, workers: int | None, bar: bool) -> None:
    def place(record: Record) -> str:
        return record_name(manifest, record.line, record.entry)

    digest, seen, done = hashlib.sha256(origin["processor"].encode()), set[str](), 0
    notes: dict[str, list[int]] = {}  # the count of rows, and the first of them
    with ExitStack() as stack:
        # Nameless files, so that nothing is left behind however the process ends.
        sections = {
            name: stack.enter_context(tempfile.TemporaryFile(dir=target.parent))
            for name in (*COLUMNS, "paths", "details")
        }
        sized = map_in_chunks(sizer, scan_records(manifest), workers, place, lambda record: len(record.text))
        chunks = stack.enter_context(closing(sized))
        title = f"indexing {os.path.basename(manifest)}"
        progress = stack.enter_context(progress_bar(title, os.path.getsize(manifest), bar))
        for records, rows in chunks:
            fresh = {path: stamp for row in rows for path, stamp in row.files.items() if path not in seen}
            seen.update(fresh)
            columns = {
                "lines": [record.line for record in records],
                "entries": [record.entry for record in records],
                "offsets": [record.offset for record in records],
                "lengths": [len(record.text) for record in records],
                "digests": [row.digest for row in rows],
                "sizes": [row.sizes for row in rows],
                "detail_ends": sections["details"].tell() + np.cumsum([len(row.details) for row in rows]),
                "stamps": list(fresh.values()),
            }
            for name, values in columns.items():
                sections[name].write(np.array(values, "<i8").tobytes())
            sections["paths"].writelines(os.fsencode(path) + b"\0" for path in fresh)
            sections["details"].writelines(row.details for row in rows)
            digest.update(np.array([(row.digest, *row.sizes) for row in rows], "<i8").tobytes())
            for number, row in enumerate(rows, done):
                for note in row.notes:
                    notes.setdefault(note, [0, number])[0] += 1
            done += len(rows)
            progress.update(max(0, records[-1].offset + len(records[-1].text) - progress.n))
        progress.update(max(0, progress.total - progress.n))
        write_index(target, {**origin, "digest": digest.hexdigest(), "notes": notes}, sections, manifest)
