"""Writes a trained Megatron checkpoint as a Hugging Face one, in a folder that is fit to publish."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from megatron_dhp.errors import DHPError
from megatron_dhp.models.adapter_export import PEFT_CONFIG, TrainedAdapters, holds_adapters
from megatron_dhp.models.description import HEAD, ModelDescription
from megatron_dhp.models.megatron_checkpoint import read_parameters
from megatron_dhp.models.origin import Origin
from megatron_dhp.models.sources import as_in_source
from megatron_dhp.models.weights import split_parameter
from megatron_dhp.outputs import write_failure

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# All that is taken from the starting model's folder, where people also keep tokens, data and notes.
_COPIED = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "tokenizer.model", "tiktoken.model", "tekken.json"),
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja", "generation_config.json"),
)
_LICENCE = re.compile(
    r"((model|code)[-_])?(licen[cs]e|notice|copying|copyright|patents|use_policy)"
    r"([-_.](mit|apache|bsd|model|code|lesser))?(\.(md|txt|rst|pdf))?",
    re.IGNORECASE,
)
_CONFIG = "config.json"
SAMPLING_NOTE = "dhp_sampling.json"


def export(checkpoint: Path, source: str, output: Path, dtype: torch.dtype | None = None) -> int:
    """Write the model and return its number of tensors. `source` gives the config, tokenizer and processor."""
    with _new_folder(output) as draft:
        description = ModelDescription.load(source)
        copies, parameters = _files_to_copy(description) | _sampling_note(checkpoint), read_parameters(checkpoint)
        if holds_adapters(parameters):
            adapters = TrainedAdapters(parameters, description, checkpoint)
            description, tensors = adapters.description, adapters.merged(dtype)
        else:
            description = description.with_tied_embeddings("output_layer.weight" not in parameters)
            tensors = _split_all(parameters, description, dtype)
        count = len(tensors)
        _save(_assemble(description, tensors, checkpoint), description, draft)
        _write_copies(copies, draft)
    return count


def check_export(description: ModelDescription, output: Path) -> None:
    """Raise for what would keep `export` from writing there. Call it before training."""
    _files_to_copy(description)
    try:
        with tempfile.TemporaryDirectory(dir=_places(output)[1], prefix=".export-"):
            pass
    except OSError as error:
        raise write_failure(output, error) from None


def export_adapter(
    checkpoint: Path, source: str, output: Path, dtype: torch.dtype | None = None, *, names_source: bool = False
) -> int:
    """Write a LoRA run's adapters for peft. A base that is a folder on this machine is named only if asked."""
    with _new_folder(output) as draft:
        description = ModelDescription.load(source)
        copies, parameters = _files_to_copy(description) | _sampling_note(checkpoint), read_parameters(checkpoint)
        if not holds_adapters(parameters):
            raise DHPError(f"{checkpoint} was trained without --lora-rank, so it has no adapter: drop --adapter.")
        base_name = source if names_source or description.checkpoint.on_hub else None
        with _writing_weights(draft, PEFT_CONFIG):
            count = TrainedAdapters(parameters, description, checkpoint).save_for_peft(draft, dtype, base_name)
        _write_copies(copies, draft)
    return count


def _split_all(
    parameters: dict[str, Tensor], description: ModelDescription, dtype: torch.dtype | None
) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    while parameters:  # each is dropped once it is copied, so the model is in memory about once
        parts = split_parameter(*parameters.popitem(), description)
        tensors |= {name: part.to(dtype or part.dtype, copy=True).contiguous() for name, part in parts.items()}
    return tensors


def _write_copies(copies: dict[Path, bytes], folder: Path) -> None:
    for name, content in copies.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def _files_to_copy(description: ModelDescription) -> dict[Path, bytes]:
    folder = description.checkpoint.folder
    try:
        files = [file for pattern in (*_COPIED, *description.family.extra_files) for file in folder.glob(pattern)]
        files += [file for file in folder.iterdir() if _LICENCE.fullmatch(file.name)]
        return {file.relative_to(folder): file.read_bytes() for file in files if not file.is_dir()}
    except OSError as error:
        raise DHPError(f"cannot read {error.filename}: {error.strerror}; give a whole copy as --hf-model") from None


def _sampling_note(checkpoint: Path) -> dict[Path, bytes]:
    """How the run sampled its media, where that was not as the starting model's processor does."""
    origin = Origin.load(checkpoint.absolute().parent)
    return {Path(SAMPLING_NOTE): json.dumps(origin.sampling, indent=2).encode()} if origin and origin.sampling else {}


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


def _save(model: "PreTrainedModel", description: ModelDescription, folder: Path) -> None:
    from transformers.utils import logging

    tensors = as_in_source(description, model.state_dict())
    with _writing_weights(folder, _CONFIG), ExitStack() as afterwards:
        if logging.is_progress_bar_enabled():  # a bar would stand before the one line of an error
            logging.disable_progress_bar()
            afterwards.callback(logging.enable_progress_bar)
        model.save_pretrained(folder, state_dict=tensors, save_original_format=tensors is None)


@contextmanager
def _writing_weights(folder: Path, config: str) -> Iterator[None]:
    """For a block that writes safetensors files and this config. They fail as other files do, and get its mode."""
    from safetensors import SafetensorError

    try:
        yield
    except SafetensorError as error:  # it has the system's error number only as text
        if number := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(number[1]), os.strerror(int(number[1]))) from error
        raise
    for weights in folder.glob("*.safetensors"):  # safetensors leaves them to their owner alone
        with suppress(OSError):  # some network and object stores have no modes
            shutil.copymode(folder / config, weights)


def _places(output: Path) -> tuple[Path, Path]:
    """Where a new or empty folder really lies, and the nearest folder to that which exists."""
    target = Path(os.path.realpath(output))
    nearest = next(folder for folder in (target, *target.parents) if os.path.lexists(folder))
    if not nearest.is_dir():
        raise DHPError(f"cannot write {output}: {nearest} is not a folder; choose another path")
    if nearest == target and (found := next(target.iterdir(), None)):
        raise DHPError(f"cannot export to {output}: it is not an empty folder (it holds {found.name}); name a new one")
    return target, nearest


@contextmanager
def _new_folder(output: Path) -> Iterator[Path]:
    """Gives an empty folder whose files appear at `output` if the block succeeds. Otherwise nothing is left.

    A folder that is there already is filled and not replaced: it has a mode and an owner, and may be a mount point.
    """
    try:
        target, nearest = _places(output)
        with tempfile.TemporaryDirectory(dir=nearest, prefix=".export-") as scratch:
            draft = Path(scratch, target.relative_to(nearest))
            draft.mkdir(parents=True, exist_ok=True)
            yield draft
            if nearest == target:
                # The config comes last, as the folder loads only then.
                for entry in sorted(draft.iterdir(), key=lambda entry: entry.name in (_CONFIG, PEFT_CONFIG)):
                    entry.rename(target / entry.name)
            else:
                target.parent.mkdir(parents=True, exist_ok=True)
                draft.rename(target)
    except OSError as error:
        raise write_failure(output, error) from None
