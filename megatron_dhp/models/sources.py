"""Where initial weights come from: a Hugging Face checkpoint's safetensors files, or a seed."""

import hashlib
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_dhp.errors import DHPError
from megatron_dhp.hf_checkpoint import Checkpoint
from megatron_dhp.models.description import HEAD, ModelDescription
from megatron_dhp.models.expert_files import ExpertLayout, is_stack, names_apart

_Places = dict[str, tuple[Any, str]]  # by a tensor's plain name: its open file, and its key there
_ROWS_AT_ONCE = 4096
_STRETCHES, _STRETCH = 16, 4096  # what a fingerprint reads of a larger tensor, so that it takes seconds
_FULL_TYPES = ("F16", "BF16", "F32", "F64")


def weight_files(checkpoint: Checkpoint) -> list[Path]:
    """Find or download the weights. Only safetensors are taken, which hold no code."""
    names = _file_names(checkpoint)
    checkpoint.fetch(names)
    for name in names:
        if not (checkpoint.folder / name).is_file():
            raise DHPError(
                f"--hf-model {checkpoint.name} lacks the weights file {name}: download it, convert the weights to "
                "safetensors, or add --random-init to train from scratch."
            )
    return [checkpoint.folder / name for name in names]


def _file_names(checkpoint: Checkpoint, holding: tuple[str, ...] = ("",)) -> list[str]:
    """Those that may hold tensors whose names have one of these parts."""
    index = checkpoint.json("model.safetensors.index.json").section("weight_map")
    names = {str(name) for key, name in index.items() if any(part in key for part in holding)}
    return sorted(names) if index else ["model.safetensors"]


def _open_tensors(paths: Iterable[Path], description: ModelDescription) -> _Places:
    from safetensors import SafetensorError, safe_open

    places: _Places = {}
    for path in paths:
        try:
            file = safe_open(path, framework="pt")
        except SafetensorError as error:
            raise DHPError(f"{path} is not a whole safetensors file ({error}): download it again.") from error
        places |= {description.plain_name(key): (file, key) for key in file.keys()}  # noqa: SIM118
    return places


def _expert_layout(places: _Places, description: ModelDescription) -> ExpertLayout:
    stacks = {name: tuple(file.get_slice(key).get_shape()) for name, (file, key) in places.items() if is_stack(name)}
    return ExpertLayout.of(stacks, description.shapes)


def as_in_source(description: ModelDescription, tensors: Mapping[str, Tensor]) -> dict[str, Tensor] | None:
    """A model's tensors with their experts laid out as in its checkpoint's files, and with those files' untrained ones.

    Servers read each model type in its published layout. None if the files have neither, or are not there.
    """
    checkpoint, untrained = description.checkpoint, description.family.untrained_prefixes
    wanted = (*untrained, *(f"layers.{layer}.mlp.experts." for layer in description.sparse_layers[:1]))
    names = _file_names(checkpoint, wanted) if wanted else []
    checkpoint.fetch(names)
    places = _open_tensors(filter(Path.is_file, (checkpoint.folder / name for name in names)), description)
    if not places:
        return None
    layout = _expert_layout(places, description)
    copied = {key: file.get_tensor(key) for name, (file, key) in places.items() if name.startswith(untrained)}
    return {key: part for name, tensor in tensors.items() for key, part in layout.stored(name, tensor).items()} | copied


class StoredWeights:
    """Reads a checkpoint's tensors by their plain names. The files are mapped, so a rank reads only those it needs."""

    def __init__(self, description: ModelDescription) -> None:
        self._source, self._embedding, self._tied = description.checkpoint.name, description.embedding, description.tied
        self._places = _open_tensors(weight_files(description.checkpoint), description)
        self._layout = _expert_layout(self._places, description)
        for name, shape in description.shapes.items():  # all of them now, so that every pipeline stage refuses alike
            for stored in (self._layout.stored_shapes(name, shape) if is_stack(name) else {name: shape}).items():
                self._require(*stored)

    def has_own_head(self) -> bool:
        """Whether the output matrix is unlike the embedding. Transformers then unties them, whatever the config."""
        if HEAD not in self._places or self._embedding not in self._places:
            return False
        head, embedding = (file.get_slice(key) for file, key in (self._places[HEAD], self._places[self._embedding]))
        blocks = (slice(row, row + _ROWS_AT_ONCE) for row in range(0, head.get_shape()[0], _ROWS_AT_ONCE))
        return not all(torch.equal(head[rows], embedding[rows]) for rows in blocks)

    def fingerprint(self) -> str:
        """Of evenly spaced values of every tensor. It does not depend on where the files lie, or how many they are."""
        digest = hashlib.sha256()
        for name, (file, key) in sorted(self._places.items()):
            values = file.get_tensor(key).flatten()
            digest.update(name.encode())
            for piece in values.chunk(_STRETCHES):
                digest.update(piece[:_STRETCH].float().numpy().tobytes())
        return digest.hexdigest()[:32]

    def __call__(self, name: str, shape: tuple[int, ...], expert: int | None = None) -> Tensor:
        if not is_stack(name):
            file, key = self._places[self._require(name, shape)]
            return file.get_tensor(key)
        if expert is None:
            return torch.stack([self(name, shape, each) for each in range(shape[0])])
        if self._layout is ExpertLayout.APART:
            return torch.cat(
                [file.get_tensor(key) for file, key in map(self._places.__getitem__, names_apart(name, expert))]
            )
        file, key = self._places[name]
        matrix = file.get_slice(key)[expert]
        return matrix.T if self._layout is ExpertLayout.TRANSPOSED else matrix

    def _require(self, name: str, shape: tuple[int, ...]) -> str:
        """The plain name under which the files hold this tensor."""
        if self._tied and name not in self._places:  # files keep either one of a tied pair
            name = {HEAD: self._embedding, self._embedding: HEAD}.get(name, name)
        if name not in self._places:
            raise DHPError(f"{self._source} has no tensor {name}, which its config calls for: check the download.")
        file, key = self._places[name]
        stored = file.get_slice(key)
        if tuple(stored.get_shape()) != shape:
            raise DHPError(
                f"{key} in {self._source} has the shape {tuple(stored.get_shape())}, but its config calls for {shape}: "
                "use the config.json that belongs to these weights."
            )
        if stored.get_dtype() not in _FULL_TYPES:
            raise DHPError(
                f"{key} in {self._source} is quantized to {stored.get_dtype()}, and only full weights can be trained: "
                "use the checkpoint that it was made from."
            )
        return name


def seeded_weights(
    name: str,
    shape: tuple[int, ...],
    expert: int | None = None,
    *,
    seed: int,
    deviation: float,
    zero_centred: bool = False,
) -> Tensor:
    """Draw a random tensor. Each has a seed of its own, so the model is the same under every parallel layout."""
    if expert is not None:
        name, shape = f"{name} {expert}", shape[1:]
    if len(shape) == 1:
        is_offset = name.endswith("bias") or (zero_centred and ".linear_attn." not in name)
        return torch.zeros(shape) if is_offset else torch.ones(shape)
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    return torch.randn(shape, generator=generator) * deviation
