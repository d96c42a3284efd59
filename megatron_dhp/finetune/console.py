"""Who gets which output: the person gets a few lines and every error, and a log gets all that Megatron prints."""

import contextlib
import fcntl
import hashlib
import io
import logging
import os
import re
import shutil
import sys
import tempfile
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TextIO

from tqdm import tqdm

from megatron_dhp.errors import DHPError
from megatron_dhp.mcore.patching import Hook, Patches
from megatron_dhp.outputs import write_failure

_STDOUT = 1
_LAST_LINES = 10
_NEWS = r"\[dhp\] (warning|masked out|training stops|the step log ends|calibrat)|\[exiting program"
ITERATION_LINES = r"\| +consumed samples:|^ validation\S* loss at |^\[dhp\] step \d"
DHP_LINES = r"^\[dhp\]"


class Console:
    """That of `--verbose`, which hides nothing."""

    shows_progress = False  # Megatron's own lines do

    @property
    def stream(self) -> TextIO:
        return sys.stdout

    def show(self, *lines: str) -> None:
        print("".join(f"{line}\n" for line in lines), end="", flush=True)

    def let_through(self, pattern: str) -> None:
        """From now on, printed lines in which this is found are shown too."""

    def keep_log(self, folder: str | None, as_private_as: str) -> Path | None:
        """Starts the log in that folder, or else among the temporary files, and says where it is. It shows a sample."""
        return None

    def last_words(self) -> str:
        """What this rank printed last and the person has not seen."""
        return ""


class QuietConsole(Console):
    """Until the run has a log, what it prints is held in a file without a name."""

    shows_progress = True

    def __init__(self, terminal: TextIO) -> None:
        self._terminal, self._shown = terminal, re.compile(_NEWS)
        self._last: deque[str] = deque(maxlen=_LAST_LINES)
        self._log: Path | None = None

    @property
    def stream(self) -> TextIO:
        return self._terminal

    def show(self, *lines: str) -> None:
        _write_to_log("".join(f"{line}\n" for line in lines))
        self._draw("\n".join(lines))

    def let_through(self, pattern: str) -> None:
        self._shown = re.compile(f"{self._shown.pattern}|{pattern}")

    def keep_log(self, folder: str | None, as_private_as: str) -> Path:
        path = _log_path(folder)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW
            data = os.stat(as_private_as)
            with open(os.open(path, flags, _mode_like(data) if folder else 0o600), "ab") as log:
                if not folder and os.fstat(log.fileno()).st_uid != os.getuid():
                    raise DHPError(f"{path} is another user's file: give --save a folder, or add --verbose.")
                _hide_like(data, log.fileno())
                with open(_STDOUT, "rb", closefd=False) as held:
                    held.seek(0)
                    shutil.copyfileobj(held, log)
                os.dup2(log.fileno(), _STDOUT)
        except OSError as error:
            raise write_failure(path, error) from None
        self._log = path
        return path

    def last_words(self) -> str:
        return "\n".join([*self._last, *([f"The whole output is in {self._log}."] if self._log else [])])

    def take_line(self, line: str) -> None:
        _write_to_log(f"{line}\n")
        if self._shown.search(line):
            self._draw(line)
        elif line.strip():
            self._last.append(line)

    def _draw(self, text: str) -> None:
        tqdm.write(f"{text}\n", file=self._terminal, end="")  # above the bar, if there is one
        self._terminal.flush()


class _Lines(io.TextIOBase):
    """Stands in for `sys.stdout`. It hands on whole lines, so that those of several ranks do not mix."""

    encoding = "utf-8"

    def __init__(self, take: Callable[[str], None]) -> None:
        self._take, self._begun = take, ""

    def write(self, text: str) -> int:
        *lines, self._begun = (self._begun + text).split("\n")
        for line in lines:
            self._take(line)
        return len(text)

    def fileno(self) -> int:
        return _STDOUT


@contextlib.contextmanager
def quiet_console() -> Iterator[QuietConsole]:
    """Takes over the standard output, warnings and log records short of errors. The standard error stays as it is."""
    sys.stdout.flush()
    if int(os.environ.get("LOCAL_RANK", 0)) or not sys.stderr.isatty():  # the hub draws bars even for cached files
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    patches, own_stdout = Patches("Python"), sys.stdout
    with open(os.dup(_STDOUT), "w", errors="backslashreplace") as terminal:
        console = QuietConsole(terminal)
        with tempfile.TemporaryFile() as held:
            os.dup2(held.fileno(), _STDOUT)
        patches.set(sys, "stdout", _Lines(console.take_line))
        patches.set(warnings, "showwarning", _log_warning)
        patches.apply([Hook("logging:Handler.handle", _log_record, "libraries bring handlers of their own")])
        try:
            yield console
        finally:
            patches.undo()
            own_stdout.flush()
            os.dup2(terminal.fileno(), _STDOUT)


def report_error(message: str) -> None:
    """Writes it to the standard error, unless another of the ranks that this torchrun started has."""
    message = f"{message.rstrip()}\n"
    own_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))  # in a folder for the rank, in one for the attempt
    with contextlib.ExitStack() as stack:
        if len(own_file.parents) > 2:
            with contextlib.suppress(OSError):
                said = stack.enter_context(open(own_file.parents[1] / "megatron-dhp-errors", "a+"))
                fcntl.flock(said, fcntl.LOCK_EX)  # so no rank ends the job before the first has spoken
                said.seek(0)
                if (digest := hashlib.sha256(message.encode(errors="replace")).hexdigest()) in said.read():
                    return
                said.write(f"{digest}\n")
        sys.stderr.write(message)
        sys.stderr.flush()


def _log_path(folder: str | None) -> Path:
    """One file for each node, since a network file system loses lines that several append."""
    if not folder:
        return Path(tempfile.gettempdir(), f"pretrain_vlm-{os.getuid()}-{os.getppid()}.log")
    rank, ranks_of_node = int(os.environ.get("RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    node = int(os.environ.get("GROUP_RANK", rank // ranks_of_node))
    return Path(folder, f"pretrain_vlm.node{node}.log" if node else "pretrain_vlm.log")


def _mode_like(data: os.stat_result) -> int:
    return 0o666 & ~(0 if data.st_mode & 0o004 else 0o006 if data.st_mode & 0o040 else 0o066)


def _hide_like(data: os.stat_result, descriptor: int) -> None:
    """For a log that was there before, or whose group is not the data's."""
    log = os.fstat(descriptor)
    allowed = _mode_like(data) if data.st_mode & 0o004 or log.st_gid == data.st_gid else 0o600
    with contextlib.suppress(OSError):  # some network and object stores have no modes
        os.fchmod(descriptor, log.st_mode & allowed)


def _write_to_log(text: str) -> None:
    with contextlib.suppress(OSError):  # a full disk is no reason to lose the training
        os.write(_STDOUT, text.encode(errors="backslashreplace"))


def _log_warning(message: Warning | str, category: type[Warning], filename: str, lineno: int, *rest: object) -> None:
    _write_to_log(warnings.formatwarning(message, category, filename, lineno))


def _log_record(handle: Callable[..., object], handler: logging.Handler, record: logging.LogRecord) -> object:
    if getattr(handler, "stream", handler) not in (sys.stderr, sys.__stderr__) or not handler.filter(record):
        return handle(handler, record)
    try:
        text = handler.format(record)
    except Exception:  # logging's own rule: a faulty record ends no program
        handler.handleError(record)
        return True
    _write_to_log(f"{text}\n")
    if record.levelno >= logging.ERROR:
        report_error(text)
    return True
