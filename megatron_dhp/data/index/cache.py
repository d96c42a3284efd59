"""Finds a manifest's index, tells whether it is still true, and has it built if not."""

import hashlib
import importlib
import os
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import numpy as np
from filelock import FileLock

from megatron_dhp.data.conversation import Conversation, read_conversation
from megatron_dhp.data.index.build import Sizer, build_index
from megatron_dhp.data.index.store import VERSION, Origin, SizeIndex
from megatron_dhp.data.manifest import parse_record, record_digest, record_name
from megatron_dhp.data.media.files import MediaInfo, file_stamp
from megatron_dhp.data.processors import Processor
from megatron_dhp.data.settings import DataSettings
from megatron_dhp.data.workers import map_in_chunks
from megatron_dhp.errors import DHPError

_PATH_BYTES = 2**15  # checked in one go


class Source:
    """One manifest with its index, which reads any row on demand."""

    def __init__(self, manifest: str, root: str, index: SizeIndex) -> None:
        self.manifest, self.root, self.index = manifest, root, index
        self._path = os.path.abspath(manifest)

    def name(self, row: int) -> str:
        return record_name(self.manifest, self.index.column("lines")[row], self.index.column("entries")[row])

    def read(self, row: int) -> tuple[Conversation, list[MediaInfo]]:
        details = self.index.details(row)
        text = details["text"].encode() if "text" in details else self._text(row)
        return read_conversation(parse_record(text)), details["media"]

    def _text(self, row: int) -> bytes:
        try:
            with open(self._path, "rb", buffering=0) as file:  # afresh, since forks would share a file's position
                file.seek(int(self.index.column("offsets")[row]))
                text = file.read(int(self.index.column("lengths")[row]))
        except OSError as error:
            raise DHPError(f"{self.name(row)}: cannot read the manifest: {error.strerror}") from None
        if record_digest(text) != self.index.column("digests")[row]:
            raise DHPError(f"{self.name(row)}: the manifest has changed since it was indexed: start the job again")
        return text


def media_root(manifest: str, settings: DataSettings) -> str:
    root = os.path.abspath(os.path.expanduser(settings.media_root or os.path.dirname(manifest)))
    if not os.path.isdir(root):
        raise DHPError(f"--media-root {settings.media_root} is not a folder")
    return root


def open_index(
    manifest: str, processor: Processor, settings: DataSettings, *, progress: bool, check_media: bool, decode: bool
) -> SizeIndex:
    if not os.path.isfile(manifest) or not os.access(manifest, os.R_OK):
        raise DHPError(f"the manifest {manifest} is not a file that can be read: give a JSON or JSONL file")
    root, path = media_root(manifest, settings), Path(os.path.abspath(manifest))
    decoders = [importlib.import_module(name).__version__ for name in ("av", "PIL") if processor.markers]
    origin: Origin = {"processor": processor.digest, "manifest": file_stamp(manifest), "decoders": decoders}
    prefix = hashlib.sha256(os.fsencode(f"{path}\0{root}\0{VERSION}")).hexdigest()[:16]
    name = f"{prefix}-{processor.digest[:16]}.index"
    folders, workers = _cache_folders(path, settings), settings.index_workers
    stamps = {folder: file_stamp(str(folder / name)) for folder in folders}
    for folder in () if decode else folders:
        if (index := _open_if_true(folder / name, origin, check_media, workers)) is not None:
            return index

    folder = _first_writable(folders)
    with ExitStack() as stack:
        # The lock only saves work: where there is none, each process builds the same index, and the last stands.
        with suppress(OSError, NotImplementedError):
            stack.enter_context(FileLock(folder / f"{prefix}.lock"))
        built_meanwhile = not decode and file_stamp(str(folder / name)) != stamps[folder]
        if built_meanwhile and (index := _open_if_true(folder / name, origin, check_media, workers)) is not None:
            return index
        earlier = None if decode else _earlier_index(folder, name, prefix)
        sizer = Sizer(processor, root, earlier, decode)
        try:
            build_index(manifest, folder / name, origin, sizer, workers, progress)
        except OSError as error:
            raise DHPError(f"cannot index {manifest} into {folder}: {error}; try another --index-cache") from None
        return SizeIndex(folder / name)


def _cache_folders(manifest: Path, settings: DataSettings) -> list[Path]:
    if settings.index_cache is not None:
        return [Path(os.path.abspath(os.path.expanduser(settings.index_cache)))]
    own = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return [manifest.parent / ".dhp-index", Path(os.path.abspath(own), "megatron-dhp", "index")]


def _first_writable(folders: list[Path]) -> Path:
    for folder in folders:
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            if os.access(folder, os.W_OK | os.X_OK):
                return folder
    raise DHPError(f"cannot write an index to {' or '.join(map(str, folders))}: give a writable --index-cache")


def _earlier_index(folder: Path, name: str, prefix: str) -> SizeIndex | None:
    """Any index of the same manifest, since what it knows of the media holds under any processor."""
    paths = [folder / name, *sorted(folder.glob(f"{prefix}-*.index"))]
    return next(filter(None, map(SizeIndex.try_open, paths)), None)


def _open_if_true(path: Path, origin: Origin, check_media: bool, workers: int | None) -> SizeIndex | None:
    index = SizeIndex.try_open(path)
    if index is None or any(index.header.get(key) != value for key, value in origin.items()):
        return None
    if not check_media:
        return index
    with closing(map_in_chunks(_unchanged, index.files(_PATH_BYTES), workers, lambda _: f"files of {path}")) as chunks:
        return index if all(all(results) for _, results in chunks) else None


def _unchanged(files: tuple[bytes, np.ndarray]) -> bool:
    paths, stamps = files
    return list(map(file_stamp, paths.split(b"\0"))) == stamps.tolist()
