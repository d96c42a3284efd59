"""A checkpoint of LoRA adapters, merged into its base or as a folder that peft loads."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from megatron_dhp.errors import DHPError
from megatron_dhp.models.adapter import ADAPTERS
from megatron_dhp.models.description import HEAD, ModelDescription
from megatron_dhp.models.origin import Origin
from megatron_dhp.models.sources import StoredWeights

PEFT_CONFIG, PEFT_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PEFT_PREFIX, _TOWER = "base_model.model.", "tower."


def holds_adapters(parameters: Mapping[str, Tensor]) -> bool:
    return any(name.startswith(f"{ADAPTERS}.") for name in parameters)


class TrainedAdapters:
    """What a LoRA run trained, beside the base that it left frozen."""

    def __init__(self, parameters: Mapping[str, Tensor], description: ModelDescription, checkpoint: Path) -> None:
        origin = Origin.load(checkpoint.absolute().parent)
        if origin is None or (lora := origin.lora) is None:
            raise DHPError(
                f"{checkpoint} holds LoRA adapters, but no megatron_dhp.json beside it gives their settings: copy that "
                "file from the folder that --save named."
            )
        self._base, self._lora = StoredWeights(description), lora
        if self._base.fingerprint() != lora.base:
            raise DHPError(
                f"the adapters in {checkpoint} were trained on other weights than those of "
                f"{description.checkpoint.name}: give as --hf-model the model that this run started from."
            )
        self.description = description.with_tied_embeddings(description.tied and not self._base.has_own_head())
        self._tower = {
            name.removeprefix(_TOWER): value for name, value in parameters.items() if name.startswith(_TOWER)
        }
        found = {name: tuple(value.shape) for name, value in parameters.items() if not name.startswith(_TOWER)}
        expected: dict[str, tuple[int, int]] = {}
        for module in lora.modules:
            outputs, inputs = description.shapes.get(f"{module}.weight", (0, 0))
            expected |= {f"{ADAPTERS}.{module}.A": (lora.rank, inputs), f"{ADAPTERS}.{module}.B": (outputs, lora.rank)}
        if found != expected:
            raise DHPError(
                f"{checkpoint} does not hold the adapters of {lora.flags()}, as the megatron_dhp.json beside it says: "
                "put back the file that this run wrote."
            )
        self._matrices = {module: [parameters[f"{ADAPTERS}.{module}.{m}"] for m in "AB"] for module in lora.modules}
        self._dtype = self._matrices[lora.modules[0]][0].dtype

    def merged(self, dtype: torch.dtype | None) -> dict[str, Tensor]:
        """Every tensor of the model, by its plain name. A sum is rounded once."""
        tensors = {}
        for name in self.description.shapes:
            if name == HEAD and self.description.tied:
                continue
            tensor = self._tensor(name)
            if matrices := self._matrices.get(name.removesuffix(".weight")):
                tensor = torch.addmm(tensor.float(), matrices[1].float(), matrices[0].float(), alpha=self._lora.scale)
            tensors[name] = tensor.to(dtype or self._dtype, copy=True).contiguous()
        return tensors

    def save_for_peft(self, folder: Path, dtype: torch.dtype | None, base_name: str | None) -> int:
        """Returns the number of tensors. Trained parts of the tower go with the adapters, as `modules_to_save`."""
        from safetensors.torch import save_file

        model, plain_name = self.description.empty_model(), self.description.plain_name
        tensors: dict[str, Tensor] = {}
        targets: list[str] = []
        whole: list[str] = []
        for key, module in model.named_modules():
            own = [plain_name(name) for name, _ in module.named_parameters(key, recurse=False)]
            if matrices := self._matrices.get(plain_name(key)):
                targets.append(key)
                tensors[f"{key}.lora_A.weight"], tensors[f"{key}.lora_B.weight"] = matrices
            # The smallest modules that will do, as peft cannot stand in for a list, or for one called with keywords.
            elif self._tower.keys() & own and not key.startswith(tuple(f"{outer}." for outer in whole)):
                whole.append(key)
                tensors |= {name: self._tensor(plain_name(name)) for name in module.state_dict(prefix=f"{key}.")}
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base_name,
            "inference_mode": True,
            "r": self._lora.rank,
            "lora_alpha": int(self._lora.alpha) if self._lora.alpha % 1 == 0 else self._lora.alpha,
            "lora_dropout": 0.0,
            "bias": "none",
            "target_modules": targets,  # in full, since a tower may have a q_proj too
            "modules_to_save": whole or None,
        }
        (folder / PEFT_CONFIG).write_text(json.dumps(config, indent=2) + "\n")
        stored = {_PEFT_PREFIX + key: value.to(dtype or self._dtype).contiguous() for key, value in tensors.items()}
        save_file(stored, folder / PEFT_WEIGHTS, {"format": "pt"})
        return len(stored)

    def _tensor(self, name: str) -> Tensor:
        return self._tower[name] if name in self._tower else self._base(name, self.description.shapes[name])
