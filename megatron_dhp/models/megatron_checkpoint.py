"""Reads a run's checkpoint, in one process and running none of its pickles."""

import pickle
import re
import warnings
from functools import cached_property
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

from megatron_dhp.errors import DHPError
from megatron_dhp.files import read_text

_LATEST, _CONTENTS = "latest_checkpointed_iteration.txt", ".metadata"
_ITERATION = re.compile(r"iter_([0-9]+)")
_MODEL_KEY = re.compile(r"(adapters|tower|embedding|decoder|output_layer)\.")
_STACKED_KEY = re.compile(r"decoder\.layers\.(\D.*)")
_IN_SECTIONS = re.compile(r"(.+\.self_attention\.(?:in_proj|conv1d)\.weight)\.query")
_SECTIONS = ("query", "key", "value", "z", "beta", "alpha")  # in which Megatron stores a delta net's products
_TABLE_OF_CONTENTS = {
    "torch.distributed.checkpoint.metadata": (
        *("Metadata", "TensorStorageMetadata", "BytesStorageMetadata", "ChunkStorageMetadata"),
        *("TensorProperties", "MetadataIndex", "_MEM_FORMAT_ENCODING"),
    ),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
    "torch": ("Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))),
}


def find_iteration(folder: Path, iteration: int | None) -> Path:
    """Find one iteration's folder, by default the latest. `folder` is what --save named, or is that one already."""
    try:
        found = [(_ITERATION.fullmatch(path.name), path) for path in (folder, *folder.iterdir())]
        saved = {int(name[1]): path for name, path in found if name and (path / _CONTENTS).is_file()}
        if iteration is None and (folder / _CONTENTS).is_file():
            return folder
        latest = read_text(folder / _LATEST).strip() if (folder / _LATEST).is_file() else ""
        if iteration is None and latest == "release" and (folder / latest / _CONTENTS).is_file():
            return folder / latest
    except OSError as error:
        raise DHPError(f"cannot read {error.filename}: {error.strerror}; name the folder that --save wrote") from None
    if not saved:
        raise DHPError(
            f"{folder} holds no distributed checkpoint: name the folder that --save wrote, in Megatron's default "
            "--ckpt-format torch_dist."
        )
    if iteration in saved:
        return saved[iteration]
    if iteration is None and (path := {str(number): path for number, path in saved.items()}.get(latest)):
        return path
    numbers = [str(number) for number in sorted(saved)]
    choices = ", ".join(numbers if len(numbers) <= 10 else [*numbers[:3], "...", *numbers[-6:]])
    if iteration is None:
        raise DHPError(f"{folder / _LATEST} names no saved iteration: give as --iteration one of {choices}")
    raise DHPError(f"--iteration {iteration} was not saved in {folder}: give one of {choices}")


def read_parameters(folder: Path) -> dict[str, Tensor]:
    """Whole tensors, by the names that a model without TP or PP would have. The optimizer's state is not read."""
    reader = _Reader(folder)
    # Only tensors are asked for, which torch reads with `weights_only`. It would unpickle any other entry.
    stored = {
        key: torch.empty(entry.size, dtype=entry.properties.dtype)
        for key, entry in reader.contents.state_dict_metadata.items()
        if _MODEL_KEY.match(key) and isinstance(entry, TensorStorageMetadata)
    }
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that no process group exists
            dcp.load(stored, storage_reader=reader, no_dist=True)
    except dcp.CheckpointException as error:
        cause = next(iter(error.failures.values()))[0]
        if isinstance(cause, OSError) and cause.filename:
            raise DHPError(
                f"cannot read {cause.filename}: {cause.strerror}; restore it, or use another iteration"
            ) from None
        raise DHPError(
            f"the tensors of {folder} are damaged or cut short: copy it again, or use another iteration"
        ) from error
    parameters: dict[str, Tensor] = {}
    for key, tensor in stored.items():
        key = key.replace(".experts.experts.", ".experts.")  # all of a layer's experts, in one stack
        if stacked := _STACKED_KEY.fullmatch(key):
            parameters |= {f"decoder.layers.{n}.{stacked[1]}": layer for n, layer in enumerate(tensor)}
        else:
            parameters[key] = tensor
    for name in [found[1] for found in map(_IN_SECTIONS.fullmatch, parameters) if found]:
        sections = [f"{name}.{section}" for section in _SECTIONS]
        parameters[name] = torch.cat([parameters.pop(section) for section in sections if section in parameters])
    return parameters


class _Reader(dcp.FileSystemReader):
    def read_metadata(self, *args: object, **kwargs: object) -> dcp.Metadata:
        return self.contents

    @cached_property
    def contents(self) -> dcp.Metadata:
        path = Path(self.path, _CONTENTS)
        try:
            with path.open("rb") as file:
                metadata = _Contents(file).load()
            if not isinstance(metadata, dcp.Metadata):
                raise ValueError("it holds something else")
        except OSError as error:
            raise DHPError(f"cannot read {path}: {error.strerror}; check its permissions") from None
        except Exception as error:
            raise DHPError(f"{path} is not a checkpoint's table of contents ({error}): use another.") from error
        return metadata


class _Contents(pickle.Unpickler):
    """The format is torch's, and a pickle. Only its plain records are built; whatever else it names does nothing."""

    def find_class(self, module: str, name: str) -> object:
        return super().find_class(module, name) if name in _TABLE_OF_CONTENTS.get(module, ()) else _Inert


class _Inert(dict[object, object]):
    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass
