"""The one writer of outputs. A file appears whole or not at all, and replaces only an earlier one of its own kind."""

import errno
import os
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, Literal

from megatron_dhp.errors import DHPError
from megatron_dhp.files import FilePath, load_json, parse_json, read_lines


@dataclass(frozen=True)
class OutputKind:
    """A kind of file that we write, with the test that tells an earlier one, of any release, from a user's file."""

    name: str  # such as "a cost profile"
    recognises: Callable[[Path], bool]  # may raise DHPError or OSError for a file that is not one


# For a file whose name is ours, in a folder of ours: a size index, or a note in a checkpoint.
OWN_FILE = OutputKind("a file of ours", lambda path: True)


def json_kind(name: str, recognises: Callable[[Mapping[str, Any]], bool], *, lines: bool = False) -> OutputKind:
    """The kind whose files hold a JSON object that passes a test or, with `lines`, begin with one on a line."""

    def holds_one(path: Path) -> bool:
        document = parse_json(next(read_lines(path), ""), path) if lines else load_json(path)
        return isinstance(document, dict) and recognises(document)

    return OutputKind(name, holds_one)


def check_output(path: FilePath, kind: OutputKind, inputs: Iterable[FilePath | None] = ()) -> None:
    """Raise unless `write_output` may write there. Call it before work that takes long."""
    if not os.fspath(path) or "\0" in os.fspath(path):
        raise DHPError(f"cannot write to {os.fspath(path)!r}; name a file")
    try:
        if is_stream(path):
            return
        target = Path(os.path.realpath(path))
        if target.is_dir() or os.fspath(path).endswith(os.sep):
            raise DHPError(f"cannot write {path}: it is a folder; name a file")
        if os.path.lexists(target):
            _check_replaceable(path, target, kind, inputs)
        folder = next(parent for parent in target.parents if os.path.lexists(parent))
        if not folder.is_dir():
            raise DHPError(f"cannot write {path}: {folder} is not a folder; choose another path")
        if not os.access(folder, os.W_OK | os.X_OK):
            raise DHPError(f"cannot write {path}: {folder} is closed to writing; choose another path")
    except OSError as error:
        raise write_failure(path, error) from None
    except UnicodeEncodeError:
        raise DHPError(f"cannot write {path}: this locale cannot spell its name; set PYTHONUTF8=1") from None


@contextmanager
def write_output(
    path: FilePath,
    kind: OutputKind,
    mode: Literal["w", "wb"] = "w",
    *,
    inputs: Iterable[FilePath | None] = (),
    as_private_as: FilePath | None = None,
) -> Iterator[IO[Any]]:
    """Open `path` for UTF-8 text or for bytes. The file appears, whole, only if the block succeeds.

    It replaces only an empty file or an earlier one of this `kind`, and never one of the command's `inputs`. It takes
    the permissions of the file `as_private_as`, or else of the one that it replaces. Missing folders are created.
    """
    check_output(path, kind, inputs)
    options: dict[str, Any] = {} if mode == "wb" else {"encoding": "utf-8", "newline": ""}
    target = Path(os.path.realpath(path))
    draft = target.parent / f".{target.name[:50]}.{secrets.token_hex(4)}.tmp"
    try:
        if is_stream(path):
            with open(path, mode.replace("w", "a"), **options) as stream:
                yield stream
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        model = as_private_as or (target if target.exists() else None)
        with open(draft, mode, opener=partial(_create_like, model), **options) as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(target)
    except OSError as error:
        raise write_failure(path, error) from None
    finally:
        with suppress(OSError):
            draft.unlink()


def write_failure(path: FilePath, error: OSError) -> DHPError:
    """The one line for a write that the system refused, also for those who append to a file or fill a folder."""
    is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    remedy = "free some space, or choose a path on another disk" if is_full else "choose another path"
    return DHPError(f"cannot write {path}: {error.strerror or error}; {remedy}")


def is_stream(path: FilePath) -> bool:
    """Whether it is a pipe, a terminal or a descriptor that the shell opened: written to, never read or replaced."""
    whole = os.path.abspath(path)
    is_descriptor = whole in ("/dev/stdout", "/dev/stderr") or os.path.dirname(whole) in ("/dev/fd", "/proc/self/fd")
    return is_descriptor or Path(path).is_fifo() or Path(path).is_char_device()


def _check_replaceable(path: FilePath, target: Path, kind: OutputKind, inputs: Iterable[FilePath | None]) -> None:
    for source in inputs:
        if source and os.path.exists(source) and os.path.samefile(source, target):
            raise DHPError(f"writing {path} would overwrite the input {source}; choose another name")
    size = os.path.getsize(target)
    try:
        is_ours = target.is_file() and (size == 0 or kind.recognises(target))
    except (DHPError, OSError):
        is_ours = False
    if not is_ours:
        raise DHPError(f"{path} exists and is not {kind.name}, so it is left alone; choose another name, or remove it")
    if kind is not OWN_FILE and not os.access(target, os.W_OK):
        raise DHPError(f"cannot write {path}: it is read-only; choose another name, or remove it")


def _create_like(model: FilePath | None, path: str, flags: int) -> int:
    """Creates a file that at no moment has more readers than `model`."""
    if model is None:
        return os.open(path, flags | os.O_EXCL, 0o666)
    wanted = os.stat(model)
    descriptor = os.open(path, flags | os.O_EXCL, 0o600)
    with suppress(OSError):  # the group may not be one of ours
        os.fchown(descriptor, -1, wanted.st_gid)
    shared = 0o066 if os.fstat(descriptor).st_gid == wanted.st_gid else 0o006
    # A closed folder guards `model`, whatever its own mode, and does not guard a file that lies outside it.
    for folder in map(os.stat, set(Path(os.path.realpath(model)).parents) - set(Path(path).parents)):
        if not folder.st_mode & 0o001:
            shared &= 0o060 if folder.st_mode & 0o010 and folder.st_gid == wanted.st_gid else 0
    with suppress(OSError):  # some network and object stores have no modes
        os.fchmod(descriptor, 0o600 | wanted.st_mode & shared)
    return descriptor
