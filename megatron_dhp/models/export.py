"""Writes a trained Megatron checkpoint as a Hugging Face one."""

import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from megatron_dhp.errors import DHPError
from megatron_dhp.hf_checkpoint import SMALL_FILES
from megatron_dhp.models.description import HEAD, ModelDescription
from megatron_dhp.models.megatron_checkpoint import read_parameters
from megatron_dhp.models.weights import split_parameter

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_WRITTEN_ANEW = ("config.json", "*.index.json")


def export(checkpoint: Path, source: str, output: Path, dtype: torch.dtype | None = None) -> int:
    """Write the model and return its number of tensors. `source` gives the config, tokenizer and processor."""
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise DHPError(f"--output {output} exists and is not an empty folder: name a new one.")
    description, parameters = ModelDescription.load(source), read_parameters(checkpoint)
    description = description.with_tied_embeddings("output_layer.weight" not in parameters)
    tensors: dict[str, Tensor] = {}
    while parameters:  # each is dropped once it is copied, so the model is in memory about once
        parts = split_parameter(*parameters.popitem(), description)
        tensors |= {name: part.to(dtype or part.dtype, copy=True).contiguous() for name, part in parts.items()}
    count = len(tensors)
    model = _assemble(description, tensors, checkpoint)
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output.parent, prefix=f".{output.name}.") as scratch:
        whole = Path(scratch, "model")
        model.save_pretrained(whole)
        for file in (file for pattern in SMALL_FILES for file in description.checkpoint.folder.glob(pattern)):
            if not any(file.match(pattern) for pattern in _WRITTEN_ANEW):
                shutil.copyfile(file, whole / file.name)
        whole.replace(output)
    return count


def _assemble(description: ModelDescription, tensors: dict[str, Tensor], checkpoint: Path) -> "PreTrainedModel":
    if description.tied and description.embedding in tensors:
        tensors[HEAD] = tensors[description.embedding]
    model = description.empty_model()
    wanted = {description.plain_name(key): (key, value.shape) for key, value in model.state_dict().items()}
    for name in sorted(wanted.keys() | tensors.keys()):
        found = tuple(tensors[name].shape) if name in tensors else "absent"
        expected = tuple(wanted[name][1]) if name in wanted else "absent"
        if found != expected:
            raise DHPError(
                f"{name} is {found} in {checkpoint}, but {expected} in {description.checkpoint.name}: give as "
                "--hf-model the model that this run started from."
            )
    model.load_state_dict({key: tensors[name] for name, (key, _) in wanted.items()}, assign=True)
    model.tie_weights()
    for name in model.config.sub_configs:
        getattr(model.config, name).dtype = model.dtype
    return model
