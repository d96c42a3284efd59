"""Where initial weights come from: a Hugging Face checkpoint's safetensors files, or a seed."""

import zlib
from pathlib import Path

import torch
from torch import Tensor

from megatron_dhp.errors import DHPError
from megatron_dhp.files import load_json
from megatron_dhp.models.weights import EMBEDDING, HEAD

_ROWS_COMPARED = 4096
_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"


def plain_name(key: str) -> str:
    """One name for a tensor that checkpoints spell with or without "model.", before or after "language_model."."""
    key = key.removeprefix("model.").replace("language_model.model.", "language_model.", 1)
    return key.replace("language_model.lm_head.", "lm_head.", 1)


def checkpoint_folder(source: str, patterns: list[str]) -> Path:
    """A folder as it is. Of a hub name, the files that match are downloaded into the hub's cache."""
    if Path(source).is_dir():
        return Path(source)
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(source, allow_patterns=patterns))
    except Exception as error:
        raise DHPError(f"--hf-model {source} cannot be downloaded ({error}): name a local folder.") from error


def weight_files(source: str) -> list[Path]:
    """Only safetensors, which hold no code."""
    folder = checkpoint_folder(source, ["*.safetensors", _INDEX])
    names = sorted(set(load_json(folder / _INDEX)["weight_map"].values())) if (folder / _INDEX).exists() else [_SINGLE]
    for name in names:
        if not (folder / name).is_file():
            raise DHPError(
                f"--hf-model {source} lacks the weights file {name}: download it, convert the weights to "
                "safetensors, or add --random-init to train from scratch."
            )
    return [folder / name for name in names]


class StoredWeights:
    """Maps the files, so a rank reads only the tensors that it is asked for."""

    def __init__(self, source: str, *, tied: bool) -> None:
        from safetensors import SafetensorError, safe_open

        self._source, self._tied = source, tied
        self._places = {}
        for path in weight_files(source):
            try:
                file = safe_open(path, framework="pt")
            except SafetensorError as error:
                raise DHPError(f"{path} is not a whole safetensors file ({error}): download it again.") from error
            self._places.update({plain_name(key): (file, key) for key in file.keys()})  # noqa: SIM118

    def has_own_head(self) -> bool:
        """Whether the output matrix is unlike the embedding. Transformers then unties them, whatever the config."""
        if HEAD not in self._places or EMBEDDING not in self._places:
            return False
        head, embedding = (file.get_slice(key) for file, key in (self._places[HEAD], self._places[EMBEDDING]))
        return not torch.equal(head[:_ROWS_COMPARED], embedding[:_ROWS_COMPARED])

    def __call__(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name == HEAD and name not in self._places and self._tied:
            name = EMBEDDING  # the user unties them, and both start alike
        if name not in self._places:
            raise DHPError(f"{self._source} has no tensor {name}, which its config calls for: check the download.")
        file, key = self._places[name]
        tensor = file.get_tensor(key)
        if tuple(tensor.shape) != shape:
            raise DHPError(
                f"{key} in {self._source} has the shape {tuple(tensor.shape)}, but its config calls for {shape}: "
                "use the config.json that belongs to these weights."
            )
        return tensor


def seeded_weights(name: str, shape: tuple[int, ...], *, seed: int, deviation: float) -> Tensor:
    """Each tensor has a seed of its own, so the model is the same under every parallel layout."""
    if len(shape) == 1:
        return torch.zeros(shape) if name.endswith("bias") else torch.ones(shape)
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    return torch.randn(shape, generator=generator) * deviation
