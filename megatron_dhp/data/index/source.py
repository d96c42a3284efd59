"""Reads the rows of an indexed manifest during a job, and notices when they or their media have changed."""

import os
import time
from contextlib import suppress

from megatron_dhp.data.blend import Manifest
from megatron_dhp.data.conversation import Conversation
from megatron_dhp.data.escapes import printable
from megatron_dhp.data.index.store import SizeIndex
from megatron_dhp.data.manifest import record_digest, record_name
from megatron_dhp.data.media.files import MediaInfo, file_stamp
from megatron_dhp.data.records import Records, parse
from megatron_dhp.errors import DHPError

_CLOCK_SLACK = 1.0  # seconds by which a file system's clock may lag


class Source:
    """One manifest with its index, which reads any row on demand."""

    def __init__(self, manifest: Manifest, index: SizeIndex) -> None:
        self.manifest, self.root, self.index = printable(manifest.shards.name), manifest.root, index
        self.records, self._reading = Records(manifest.shards.files), manifest.reading
        self.sides = manifest.reading.sides
        self._opened = time.time() - _CLOCK_SLACK

    def name(self, row: int) -> str:
        shard, line, entry = self._values(row, "shards", "lines", "entries")
        return record_name(self.records.names[shard], line, entry)

    def read(self, row: int) -> tuple[Conversation, list[MediaInfo]]:
        record = parse(self._text(row), *self._values(row, "entries"))
        return self._reading.samples(record)[row % self.sides], self.index.details(row)["media"]

    def refuse_replaced_media(self, row: int, *, unless_broken: bool = False) -> None:
        """Raises if other media stand where the row's were, since the plan has the sizes of the old ones.

        With `unless_broken`, a file that is gone or cannot be opened is left to the caller.
        """
        stamps = self.index.details(row).get("files", {})
        if not (changed := [path for path, stamp in stamps.items() if file_stamp(path) != stamp]):
            return
        from megatron_dhp.data.media.reader import probe_medium  # needs the vision extra

        conversation, infos = self.read(row)
        try:
            is_alike = [probe_medium(medium, self.root, {}) for medium in conversation.media] == infos
        except DHPError:
            if unless_broken:
                return
            is_alike = False
        # A node's own copy of the media has other times than the index, but was there before the job.
        if recent := [path for path in changed if not is_alike or self._is_recent(path)]:
            raise DHPError(
                f"{self.name(row)}: {recent[0]!r} has changed since it was indexed: put the old file back, or start "
                "the job again, with the same files on every node"
            )

    def _is_recent(self, path: str) -> bool:
        return os.path.exists(path) and os.stat(path).st_ctime > self._opened

    def _values(self, row: int, *columns: str) -> list[int]:
        return [int(self.index.column(name)[row]) for name in columns]

    def _text(self, row: int) -> bytes:
        shard, entry, offset, length = self._values(row, "shards", "entries", "offsets", "lengths")
        try:
            text = self.records.read(shard, entry, offset, length, self.index.kept(row))
        except OSError as error:
            raise DHPError(f"{self.name(row)}: cannot read the manifest: {error.strerror}") from None
        if record_digest(text) != self.index.column("digests")[row]:
            if self.index.is_untouched(self.records):  # the file system shows no change, so the next start sees none
                with suppress(OSError):
                    self.index.path.unlink()
            raise DHPError(f"{self.name(row)}: the manifest has changed since it was indexed: start the job again")
        return text
