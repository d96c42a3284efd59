"""Finds a manifest's index, tells whether it is still true, and has it built if not."""

import hashlib
import importlib
import os
from collections.abc import Iterable
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path

import numpy as np
from filelock import FileLock

from megatron_dhp.data.blend import Manifest
from megatron_dhp.data.index.build import Sizer, build_index
from megatron_dhp.data.index.store import RULES, VERSION, IndexInputs, SizeIndex
from megatron_dhp.data.media.files import file_stamp
from megatron_dhp.data.processors import Processor
from megatron_dhp.data.records import Records
from megatron_dhp.data.settings import DataSettings
from megatron_dhp.data.workers import map_in_chunks
from megatron_dhp.errors import DHPError

_PATH_BYTES = 2**15  # checked in one go


def open_index(
    manifest: Manifest, processor: Processor, settings: DataSettings, *, progress: bool, check_media: bool, decode: bool
) -> SizeIndex:
    """The manifest's index, which is built if none is true any longer, or if `decode` asks to look for damage."""
    path, records = os.path.abspath(manifest.shards.name), Records(manifest.shards.files)
    decoders = [importlib.import_module(name).__version__ for name in ("av", "PIL") if processor.markers]
    origin = IndexInputs(rules=RULES, processor=processor.digest, manifest=records.stamp(), decoders=decoders)
    prefix = hashlib.sha256(os.fsencode(f"{path}\0{manifest.root}\0{VERSION}")).hexdigest()[:16]
    parts = (prefix, processor.digest[:16], manifest.reading.most_tiles, manifest.reading.digest)
    name = "-".join(str(part) for part in parts if part) + ".index"
    folders, workers = _cache_folders(manifest.shards.folder, prefix, settings), settings.index_workers
    stamps = {folder: file_stamp(str(folder / name)) for folder in folders}
    open_if_true = partial(_open_if_true, records=records, origin=origin, check_media=check_media, workers=workers)
    for folder in () if decode else folders:
        if (index := open_if_true(folder / name)) is not None:
            return index

    for folder in folders:
        _make_as_private(folder.glob(f"{prefix}-*"), Path(records.most_private()))
    folder = _first_writable(folders)
    with ExitStack() as stack:
        # The lock only saves work: where there is none, each process builds the same index, and the last stands.
        with suppress(OSError, NotImplementedError):
            stack.enter_context(FileLock(folder / f"{prefix}.lock"))
        built_meanwhile = not decode and file_stamp(str(folder / name)) != stamps[folder]
        if built_meanwhile and (index := open_if_true(folder / name)) is not None:
            return index
        earlier = None if decode else _earlier_index([folder, *folders], name, prefix, manifest.reading.digest)
        sizer = Sizer(processor, manifest, earlier, decode)
        try:
            build_index(manifest.shards.name, records, folder / name, origin, sizer, workers, progress)
        except OSError as error:
            raise DHPError(
                f"cannot index {manifest.shards.name} into {folder}: {error}; try another --index-cache"
            ) from None
        return SizeIndex(folder / name)


def _cache_folders(beside: str, prefix: str, settings: DataSettings) -> list[Path]:
    """Where an index may be. The user's own cache stands in for a folder that is read-only."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    own = Path(os.path.abspath(home), "megatron-dhp", "index")
    if settings.index_cache is None:
        return [Path(os.path.abspath(beside), ".dhp-index"), own]
    named = Path(os.path.abspath(os.path.expanduser(settings.index_cache)))
    is_published = not os.access(named, os.W_OK) and os.access(named, os.X_OK) and any(named.glob(f"{prefix}-*.index"))
    return [named, own] if is_published else [named]


def _first_writable(folders: list[Path]) -> Path:
    for folder in folders:
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            if os.access(folder, os.W_OK | os.X_OK):
                return folder
    raise DHPError(f"cannot write an index to {' or '.join(map(str, folders))}: give a writable --index-cache")


def _earlier_index(folders: list[Path], name: str, prefix: str, reading: str) -> SizeIndex | None:
    """Any index of the same samples, since what it knows of the media holds under any processor.

    One that follows other rules still knows which files are damaged.
    """
    paths = [path for folder in folders for path in (folder / name, *sorted(folder.glob(f"{prefix}-*.index")))]
    opened = filter(None, map(SizeIndex.try_open, dict.fromkeys(paths)))
    indexes = (index for index in opened if index.header.get("reading", "") == reading)
    return min(indexes, key=lambda index: index.header.get("rules") != RULES, default=None)


def _make_as_private(paths: Iterable[Path], manifest: Path) -> None:
    """Indexes for other models and of earlier releases stay behind, and must have no more readers than it has."""
    for path in paths:
        with suppress(OSError):
            path.chmod(path.stat().st_mode & (0o600 | manifest.stat().st_mode & 0o066))


def _open_if_true(
    path: Path, records: Records, origin: IndexInputs, check_media: bool, workers: int | None
) -> SizeIndex | None:
    index = SizeIndex.try_open(path)
    if (
        index is None
        or not index.has_every_column
        or any(index.header.get(key) != value for key, value in origin.items())
    ):
        return None
    # An edit can keep the size and the time, and so does each node's faithful copy: only the bytes tell them apart.
    if not index.is_untouched(records) and index.header["content"] != records.content_digest():
        return None
    if not check_media:
        return index
    with closing(map_in_chunks(_unchanged, index.files(_PATH_BYTES), workers, lambda _: f"files of {path}")) as chunks:
        return index if all(all(results) for _, results in chunks) else None


def _unchanged(batches: list[tuple[bytes, np.ndarray]]) -> list[bool]:
    return [list(map(file_stamp, paths.split(b"\0"))) == stamps.tolist() for paths, stamps in batches]
