"""Sizes every record of a manifest, in worker processes."""

import errno
import hashlib
import json
import math
import os
import tempfile
from collections import deque
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import numpy as np

from megatron_dhp.data.blend import Manifest
from megatron_dhp.data.conversation import Conversation, Medium
from megatron_dhp.data.index.store import (
    BLOBS,
    COLUMNS,
    LENGTH_FIELDS,
    Details,
    IndexInputs,
    SizeIndex,
    Summary,
    write_index,
)
from megatron_dhp.data.keys import frame_keys, opening_key
from megatron_dhp.data.manifest import TABLE_ROW, Record, record_digest, record_name
from megatron_dhp.data.media.files import MediaInfo, file_stamp
from megatron_dhp.data.processors import Processor, VisionProcessor
from megatron_dhp.data.processors.base import Draft
from megatron_dhp.data.records import Records, parse
from megatron_dhp.data.workers import map_in_chunks, progress_bar
from megatron_dhp.errors import DHPError
from megatron_dhp.planner.sizes import SampleSize

_NO_SIZE = SampleSize(0)
_UNSURE = -2  # a stamp that no file has
_RATE_TOLERANCE = 0.05  # 29.97 and 30 are the same rate
_SAME_SIDES = "with the same answer on both sides, which teaches nothing"


class _DamageError(DHPError):
    """Damage that only decoding finds, which a later build from headers has to remember."""


@dataclass(slots=True)
class _Row:
    """What is found out about a sample. It keeps 0 tokens if it is bad."""

    digest: int
    sizes: SampleSize = _NO_SIZE
    opening: int = 0
    details: bytes = b""
    files: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)  # of those that --columns names
    shrunk: list[tuple[int, int]] = field(default_factory=list)  # the frame size of each video that was made smaller

    def keep(self, details: Details) -> None:
        self.details = json.dumps(details, separators=(",", ":")).encode()

    def fail(self, error: DHPError) -> None:
        is_damage = isinstance(error, _DamageError)
        self.keep({"error": str(error), "damage": True, "files": self.files} if is_damage else {"error": str(error)})


def _fail(rows: list[_Row], error: DHPError) -> None:
    """A pair is bad as a whole, and depends on the files of both its sides."""
    files = {path: stamp for row in rows for path, stamp in row.files.items()}
    for row in rows:
        row.files, row.notes, row.shrunk, row.opening = files, [], [], 0
        row.fail(error)


class Sizer:
    """Sizes records. What an earlier index found out about a record's media is kept if the files are unchanged."""

    def __init__(self, processor: Processor, manifest: Manifest, earlier: SizeIndex | None, decode: bool) -> None:
        self._processor, self._earlier, self._decode = processor, earlier, decode
        self._root, self.reading = manifest.root, manifest.reading
        digests = earlier.column("digests") if earlier else np.empty(0, np.int64)
        self._earlier_rows = np.argsort(digests, kind="stable")
        self._earlier_digests = digests[self._earlier_rows]

    def __call__(self, records: list[Record]) -> list[list[_Row]]:
        """Takes all records through one stage before the next, which is much faster than one record through all."""
        sides, digests = range(self.reading.sides), [record_digest(record.text) for record in records]
        found = [[_Row(digest) for _ in sides] for digest in digests]
        read, drafted = [], []
        for rows, record in zip(found, records, strict=True):
            try:
                parsed = parse(record.text, record.entry)
                rows[0].columns = self.reading.names_in(parsed)
                read.append((rows, self.reading.samples(parsed, record.entry == TABLE_ROW)))
            except DHPError as error:
                _fail(rows, error)
        for rows, conversations in read:
            try:
                drafted += self._draft_record(rows, conversations)
            except DHPError as error:
                _fail(rows, error)
        for (row, _), measured in zip(drafted, self._processor.measure([draft for _, draft in drafted]), strict=True):
            row.sizes = measured.size
            row.opening = row.opening or opening_key(measured.opening)
        return found

    def _draft_record(self, rows: list[_Row], conversations: list[Conversation]) -> list[tuple[_Row, Draft]]:
        drafted, known = [], None
        for side, (row, conversation) in enumerate(zip(rows, conversations, strict=True)):
            infos: list[MediaInfo] = []
            if media := conversation.media:
                self._processor.check_media(conversation)
                if known is not None and media == conversations[0].media:
                    infos, row.files = known, rows[0].files
                else:
                    infos = self._remembered(row.digest, side, row.files) or self._probe(media, row.files)
            drafted.append((row, self._draft(row, conversation, infos)))
            known = infos
        if len(rows) > 1:
            same = [_SAME_SIDES] if conversations[0] == conversations[1] else []
            rows[0].notes, rows[1].notes = list(dict.fromkeys(rows[0].notes + rows[1].notes + same)), []
            rows[1].shrunk = [] if rows[1].files is rows[0].files else rows[1].shrunk
        return drafted

    def _draft(self, row: _Row, conversation: Conversation, infos: list[MediaInfo]) -> Draft:
        processor, media = self._processor, conversation.media
        if not media:
            return processor.draft(conversation, [])
        pairs = list(zip(media, infos, strict=True))
        for pair in pairs:
            _check_stated_rate(*pair)
        draft = processor.draft(conversation, infos)
        row.keep({"files": row.files, "media": infos})
        if (first := draft.first_medium) and (place := draft.stretches[0].find(first.text)) >= 0:
            frames = frame_keys(media[0], self._root, infos[0], first)
            row.opening = opening_key([draft.stretches[0][:place], first.text, first.views[-1].time, frames])
        if isinstance(processor, VisionProcessor):
            row.notes = list(dict.fromkeys(remark for pair in pairs for remark in processor.remarks(*pair)))
            row.shrunk = [size for pair in pairs if (size := processor.shrunk_to(*pair))]
        return draft

    def _remembered(self, digest: int, side: int, files: dict[str, int]) -> list[MediaInfo]:
        place = int(np.searchsorted(self._earlier_digests, digest)) + side
        if self._earlier is None or digest not in self._earlier_digests[place : place + 1]:
            return []
        details = self._earlier.details(self._earlier_rows[place])
        if any(file_stamp(path) != stamp for path, stamp in details.get("files", {}).items()):
            return []
        if details["media"] or details.get("damage"):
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
                if files and (
                    isinstance(error.__cause__, MemoryError)
                    or getattr(error.__cause__, "errno", None) in errno.errorcode
                ):
                    files[next(reversed(files))] = _UNSURE  # the system failed, and may not next time
        if errors:
            raise (_DamageError if len(infos) == len(media) else DHPError)("; ".join(dict.fromkeys(errors)))
        return infos


def _check_stated_rate(medium: Medium, info: MediaInfo) -> None:
    """An "fps" beside a file is harmless as the file's own rate. Any other could be wrong, or be one to sample at."""
    stated = None if medium.sampling.sample_fps else medium.fps
    if stated and info.fps and not math.isclose(stated, info.fps, rel_tol=_RATE_TOLERANCE):
        raise DHPError(
            f'"fps" is {stated:g}, but the video has {info.fps:.4g} frames a second: write "sample_fps" to sample it '
            "at that rate, or remove the key"
        )


def build_index(
    manifest: str, files: Records, target: Path, origin: IndexInputs, sizer: Sizer, workers: int | None, bar: bool
) -> None:
    """Writes the index to `target` chunk by chunk, so that memory does not grow with the manifest."""

    def place(record: Record) -> str:
        return record_name(files.names[record.shard], record.line, record.entry)

    digest, seen, done = hashlib.sha256((origin["processor"] + sizer.reading.digest).encode()), set[str](), 0
    notes: dict[str, list[int]] = {}  # the count of rows, and the first of them
    shrunk: dict[tuple[int, int], list[int]] = {}  # likewise, of videos
    changed, content = files.changed(), files.content_digest()
    named: set[str] = set()
    with ExitStack() as stack:
        # Nameless files, so that nothing is left behind however the process ends.
        sections = {name: stack.enter_context(tempfile.TemporaryFile(dir=target.parent)) for name in (*COLUMNS, *BLOBS)}
        sized = map_in_chunks(sizer, files.scan(target.parent), workers, place, lambda record: len(record.text))
        chunks = stack.enter_context(closing(sized))
        title = f"indexing {os.path.basename(os.path.abspath(manifest))}"
        progress = stack.enter_context(progress_bar(title, files.size(), bar))
        for chunk, found in chunks:
            placed = [_keep(record, sections["kept"]) for record in chunk]
            records = [record for record, own in zip(placed, found, strict=True) for _ in own]
            rows = [row for own in found for row in own]
            fresh = {path: stamp for row in rows for path, stamp in row.files.items() if path not in seen}
            seen.update(fresh)
            columns = {
                "shards": [record.shard for record in records],
                "lines": [record.line for record in records],
                "entries": [record.entry for record in records],
                "offsets": [record.offset for record in records],
                "lengths": [record.length for record in records],
                "digests": [row.digest for row in rows],
                "sizes": [row.sizes[:LENGTH_FIELDS] for row in rows],
                "supervised": [row.sizes.supervised_tokens for row in rows],
                "openings": [row.opening for row in rows],
                "detail_ends": sections["details"].tell() + np.cumsum([len(row.details) for row in rows]),
                "stamps": list(fresh.values()),
            }
            for name, values in columns.items():
                sections[name].write(np.array(values, "<i8").tobytes())
            sections["paths"].writelines(os.fsencode(path) + b"\0" for path in fresh)
            sections["details"].writelines(row.details for row in rows)
            digest.update(np.array([(row.digest, *row.sizes[:LENGTH_FIELDS]) for row in rows], "<i8").tobytes())
            for number, row in enumerate(rows, done):
                named.update(row.columns)
                for note in row.notes:
                    notes.setdefault(note, [0, number])[0] += 1
                for size in row.shrunk:
                    shrunk.setdefault(size, [0, number])[0] += 1
            done += len(rows)
            progress.update(max(0, min(records[-1].passed, progress.total) - progress.n))
        progress.update(max(0, progress.total - progress.n))
        summary: Summary = {
            **origin,
            "changed": changed,
            "content": content,
            "columns": sorted(named),
            "digest": digest.hexdigest(),
            "reading": sizer.reading.digest,
            "notes": notes,
            "shrunk": [[*size, *counted] for size, counted in shrunk.items()],
        }
        write_index(target, summary, sections, files.most_private())


def _keep(record: Record, section: IO[bytes]) -> Record:
    """Writes what the index must hold of the record, and gives it that place."""
    if record.kept is None:
        return record
    return record._replace(offset=~section.tell(), length=section.write(record.kept))
