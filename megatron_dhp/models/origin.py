"""The note beside a run's checkpoints on what it started from, since Megatron's own record of that is a pickle."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from typing_extensions import Self

from megatron_dhp.config.values import convert
from megatron_dhp.errors import DHPError
from megatron_dhp.files import load_json
from megatron_dhp.models.adapter import LoRA
from megatron_dhp.outputs import OWN_FILE, write_output

_FILE, _VERSION = "megatron_dhp.json", 2  # version 1 has only the first three fields


@dataclass(frozen=True)
class Origin:
    hf_model: str
    data: str | None = None  # the fingerprint of the training corpus
    dimensions: dict[str, object] = field(default_factory=dict)  # under the names of Megatron's arguments
    seed: int | None = None
    data_start: int = 0  # the samples that had been trained on when these data began
    lora: LoRA | None = None
    data_step: int = 0  # the steps that had been taken when these data began
    epoch_batch: int | None = None  # the batch size, if the run counts in epochs
    own_rates: dict[str, float] = field(default_factory=dict)  # the learning rates of parts of the tower
    objective: str = "sft"
    sampling: dict[str, float] = field(default_factory=dict)  # the flags for images and videos, for an export

    def save(self, folder: Path) -> None:
        with write_output(folder / _FILE, OWN_FILE) as file:
            json.dump({"version": _VERSION, **asdict(self)}, file, indent=2)

    @classmethod
    def load(cls, folder: Path) -> Self | None:
        path = folder / _FILE
        if not path.is_file():
            return None
        note = load_json(path)
        if not isinstance(note, dict) or note.get("version") not in (1, _VERSION):
            raise DHPError(f"{path} is not of version 1 or {_VERSION}: upgrade megatron-dhp, or delete the file.")
        kinds: dict[str, object] = {"hf_model": str, "data": str | None, "dimensions": dict, "seed": int | None}
        kinds |= {"data_start": int, "lora": LoRA | None, "data_step": int, "epoch_batch": int | None}
        kinds |= {"own_rates": dict[str, float], "objective": str, "sampling": dict[str, int | float]}
        note = {"hf_model": None, **note}
        values: dict[str, Any] = {key: convert(kinds[key], note[key], key, str(path)) for key in kinds if key in note}
        return cls(**values)
