"""A note beside a run's checkpoints on what it started from, since Megatron's own record of that is a pickle."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from typing_extensions import Self

from megatron_dhp.errors import DHPError
from megatron_dhp.files import atomic_write, load_json

FILE_NAME, FORMAT_VERSION = "megatron_dhp.json", 1


@dataclass(frozen=True)
class Origin:
    hf_model: str
    data: str | None  # the fingerprint of the training corpus
    dimensions: dict[str, Any]  # under the names of Megatron's arguments

    def save(self, folder: Path) -> None:
        with atomic_write(folder / FILE_NAME) as file:
            json.dump({"version": FORMAT_VERSION, **asdict(self)}, file, indent=2)

    @classmethod
    def load(cls, folder: Path) -> Self | None:
        path = folder / FILE_NAME
        if not path.is_file():
            return None
        note = load_json(path)
        if not isinstance(note, dict) or note.get("version") != FORMAT_VERSION or "hf_model" not in note:
            raise DHPError(f"{path} is not of version {FORMAT_VERSION}: upgrade megatron-dhp, or delete the file.")
        return cls(str(note["hf_model"]), note.get("data"), dict(note.get("dimensions") or {}))
