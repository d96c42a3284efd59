"""Where initial weights come from: a Hugging Face checkpoint's safetensors files, or a seed."""

import hashlib
import zlib
from pathlib import Path

import torch
from torch import Tensor

from megatron_dhp.errors import DHPError
from megatron_dhp.hf_checkpoint import Checkpoint
from megatron_dhp.models.description import HEAD, ModelDescription

_ROWS_AT_ONCE = 4096
_STRETCHES, _STRETCH = 16, 4096  # what a fingerprint reads of a larger tensor, so that it takes seconds
_FULL_TYPES = ("F16", "BF16", "F32", "F64")


def weight_files(checkpoint: Checkpoint) -> list[Path]:
    """Find or download the weights. Only safetensors are taken, which hold no code."""
    index = checkpoint.json("model.safetensors.index.json").section("weight_map")
    names = sorted({str(name) for name in index.values()}) or ["model.safetensors"]
    checkpoint.fetch(names)
    for name in names:
        if not (checkpoint.folder / name).is_file():
            raise DHPError(
                f"--hf-model {checkpoint.name} lacks the weights file {name}: download it, convert the weights to "
                "safetensors, or add --random-init to train from scratch."
            )
    return [checkpoint.folder / name for name in names]


class StoredWeights:
    """Reads a checkpoint's tensors by their plain names. The files are mapped, so a rank reads only those it needs."""

    def __init__(self, description: ModelDescription) -> None:
        from safetensors import SafetensorError, safe_open

        self._source, self._embedding, self._tied = description.checkpoint.name, description.embedding, description.tied
        self._places = {}
        for path in weight_files(description.checkpoint):
            try:
                file = safe_open(path, framework="pt")
            except SafetensorError as error:
                raise DHPError(f"{path} is not a whole safetensors file ({error}): download it again.") from error
            self._places.update({description.plain_name(key): (file, key) for key in file.keys()})  # noqa: SIM118
        for name, shape in description.shapes.items():  # all of them now, so that every pipeline stage refuses alike
            self._require(name, shape)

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
        file, key = self._places[self._require(name, shape)]
        return file.get_tensor(key) if expert is None else file.get_slice(key)[expert]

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
    name: str, shape: tuple[int, ...], expert: int | None = None, *, seed: int, deviation: float
) -> Tensor:
    """Draw a random tensor. Each has a seed of its own, so the model is the same under every parallel layout."""
    if expert is not None:
        name, shape = f"{name} {expert}", shape[1:]
    if len(shape) == 1:
        return torch.zeros(shape) if name.endswith("bias") else torch.ones(shape)
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    return torch.randn(shape, generator=generator) * deviation
