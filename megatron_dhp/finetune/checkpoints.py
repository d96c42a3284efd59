"""Which of a run's checkpoints stay. A ledger beside them names those that the run wrote, and no other is deleted."""

import json
import math
import shutil
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from megatron_dhp.config.values import convert
from megatron_dhp.errors import DHPError
from megatron_dhp.files import load_json, read_text
from megatron_dhp.outputs import OWN_FILE, write_output

_FILE, _VERSION = "dhp_checkpoints.json", 1
_TRACKER = "latest_checkpointed_iteration.txt"
_CONTENTS, _SHARDS = ".metadata", "*.distcp"  # a big job writes too many shards to list


@dataclass(frozen=True)
class _Ledger:
    """Its keys are steps."""

    validation: str | None = None  # what the losses were measured on
    losses: dict[str, float] = field(default_factory=dict)
    files: dict[str, list[str]] = field(default_factory=dict)  # in each checkpoint's folder, besides the shards


class Checkpoints:
    """One rank keeps it. `resumed_step` is 0 unless the run resumes from this very folder."""

    def __init__(self, folder: Path, keep: int | None, validation: str | None, resumed_step: int) -> None:
        self._folder, self._keep = folder, keep
        earlier = _load(folder / _FILE) if resumed_step else _Ledger()
        past = {step for step in (*earlier.losses, *earlier.files) if step.isdecimal() and int(step) <= resumed_step}
        comparable = validation in (None, earlier.validation)
        self._ledger = _Ledger(
            validation or earlier.validation,
            {step: loss for step, loss in earlier.losses.items() if step in past and comparable},
            {step: names for step, names in earlier.files.items() if step in past},
        )
        self._unfinished: dict[int, set[str]] = {}  # with what their folders held before

    def folder_of(self, step: int) -> Path:
        return self._folder / f"iter_{step:07d}"

    def best(self) -> tuple[int, float] | None:
        """The step and the validation loss of the best checkpoint that there is."""
        losses, saved = self._ledger.losses, {*self._finished(), *self._unfinished}
        found = [(losses[str(step)], step) for step in saved if str(step) in losses]
        return min(found)[::-1] if found else None

    def note_loss(self, step: int, loss: float) -> bool:
        """Says whether no checkpoint has so low a loss."""
        best = self.best()
        if math.isfinite(loss):
            self._ledger.losses[str(step)] = loss
            self._write()
        return math.isfinite(loss) and (best is None or loss < best[1])

    def begin_saving(self, step: int) -> None:
        self._unfinished[step] = self._names_in(step) - set(self._ledger.files.get(str(step), ()))

    def tidy(self) -> list[str]:
        """Enters the saves that have finished, and deletes what they make needless. Returns warnings."""
        if self._unfinished:
            tracker = self._folder / _TRACKER
            latest = read_text(tracker).strip() if tracker.is_file() else ""
            if latest not in map(str, self._unfinished):  # under --async-save, not yet
                return []
            for step in [step for step in self._unfinished if step <= int(latest)]:
                self._ledger.files[str(step)] = sorted(self._names_in(step) - self._unfinished.pop(step))
        best = self.best()
        older = self._finished()[: -self._keep] if self._keep else []
        # While the best is still being written, the one that it beat is the best that a crash would leave.
        needless = [] if best and best[0] in self._unfinished else [s for s in older if not best or s != best[0]]
        warnings = [warning for step in needless if (warning := self._delete(step))]
        self._write()
        return warnings

    @property
    def is_saving(self) -> bool:
        return bool(self._unfinished)

    def _finished(self) -> list[int]:
        return sorted(step for step in map(int, self._ledger.files) if self.folder_of(step).is_dir())

    def _names_in(self, step: int) -> set[str]:
        return {path.name for path in self.folder_of(step).glob("*") if not path.match(_SHARDS)}

    def _delete(self, step: int) -> str | None:
        """What somebody has put into the folder since stays, and so does a folder that has become a link."""
        folder, own = self.folder_of(step), set(self._ledger.files.pop(str(step)))
        if folder.is_symlink():
            return None
        try:
            (folder / _CONTENTS).unlink(missing_ok=True)  # first, so that a part is never taken for a checkpoint
            for path in [path for path in folder.iterdir() if path.name in own or path.match(_SHARDS)]:
                shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
        except OSError as error:
            return f"warning: {folder} could not be deleted: {error.strerror}"
        with suppress(OSError):
            folder.rmdir()
        return None

    def _write(self) -> None:
        with write_output(self._folder / _FILE, OWN_FILE) as file:
            json.dump({"version": _VERSION, **asdict(self._ledger)}, file)


def _load(path: Path) -> _Ledger:
    if not path.is_file():
        return _Ledger()
    note = convert(dict[str, object], load_json(path), str(path))
    if note.pop("version", None) != _VERSION:
        raise DHPError(f"{path} is not of version {_VERSION}: upgrade megatron-dhp, or delete the file.")
    return convert(_Ledger, note, str(path))
