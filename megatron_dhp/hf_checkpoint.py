"""Reads a Hugging Face checkpoint's config and finds its files, with neither torch nor transformers."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_dhp.errors import DHPError
from megatron_dhp.files import FilePath, load_json

# What is fetched at first: the config, the tokenizer, the processor's settings, and the licence that an export carries.
_SMALL_FILES = (
    "*.json",
    "*.jinja",
    "*.txt",
    "*.model",
    "*LICEN[CS]E*",
    "*[Ll]icen[cs]e*",
    "NOTICE*",
    "COPY*",
    "PATENTS*",
    "USE_POLICY*",
)
# Far above any published model. Transformers builds lists and layers from these before it reads a weight.
_LIMITS = {
    **dict.fromkeys(("num_hidden_layers", "depth", "num_attention_heads", "num_key_value_heads", "num_heads"), 1024),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads", "linear_conv_kernel_dim"), 1024),
    **dict.fromkeys(("head_dim", "linear_key_head_dim", "linear_value_head_dim", "patch_size"), 4096),
    **dict.fromkeys(("spatial_merge_size", "temporal_patch_size", "scale_factor"), 64),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "num_experts_per_tok"), 2**16),
    **dict.fromkeys(("image_size", "num_labels"), 2**16),
    **dict.fromkeys(("hidden_size", "out_hidden_size"), 2**17),
    **dict.fromkeys(("intermediate_size", "moe_intermediate_size", "num_position_embeddings"), 2**20),
    "shared_expert_intermediate_size": 2**20,
    "vocab_size": 2**24,
    **dict.fromkeys(("max_position_embeddings", "original_max_position_embeddings"), 2**31),
}
_LARGEST_NUMBER = 2**53  # of any other key
_WHAT_TO_GIVE = "give the folder or hub name of a Hugging Face checkpoint"


class ConfigSection(dict[str, Any]):
    """An object of a checkpoint's JSON files. A key that is null counts as absent, and errors name their place."""

    def __init__(self, values: object, source: str, prefix: str = "") -> None:
        if not isinstance(values, Mapping):
            name = prefix.rstrip(".") or "it"
            raise DHPError(f"{source}: {name} is {values!r:.60}; give an object of keys and values")
        super().__init__({key: value for key, value in values.items() if value is not None})
        self.source, self.prefix = source, prefix

    def section(self, key: str) -> "ConfigSection":
        """The object under this key, empty if there is none."""
        return ConfigSection(self.get(key, {}), self.source, f"{self.prefix}{key}.")

    def count(self, *keys: str, default: int | None = None) -> int:
        """The whole number under the first of these keys that is set. Of a height and a width, the height."""
        for key in keys:
            if value := self.get(key):
                number = value[0] if isinstance(value, list) else value
                if type(number) not in (int, float) or number < 1 or number % 1:
                    raise DHPError(f"{self.source}: {self.prefix}{key} is {value!r:.60}; give a whole number above 0")
                self._require_within_limit(key, number)
                return int(number)
        if default is None:
            names = " or ".join(self.prefix + key for key in keys)
            raise DHPError(
                f"{self.source}: it lacks {names}; give a Hugging Face config.json that states the dimensions"
            )
        return default

    def number(self, key: str, default: float | None = None) -> float | None:
        """The finite number above 0 under this key."""
        value = self.get(key, default)
        if value is not None and (type(value) not in (int, float) or not 0 < value <= _LARGEST_NUMBER):
            raise DHPError(
                f"{self.source}: {self.prefix}{key} is {value!r:.60}; give a number above 0 and at most "
                f"{_LARGEST_NUMBER:.0e}"
            )
        return value

    def require_within_limits(self) -> None:
        """Refuse a dimension that no model has, here or in any object below."""
        for key, value in self.items():
            if isinstance(value, Mapping):
                self.section(key).require_within_limits()
            elif key in _LIMITS:
                for number in value if isinstance(value, list) else [value]:
                    self._require_within_limit(key, number)

    def _require_within_limit(self, key: str, number: object) -> None:
        most = _LIMITS.get(key, _LARGEST_NUMBER)
        if isinstance(number, int | float) and not number <= most:
            raise DHPError(
                f"{self.source}: {self.prefix}{key} is {number!r:.60}, and the limit is {most:,}; correct the file"
            )

    def require(self, key: str, *supported: object) -> None:
        """Refuse any value of this key but these. A key that is absent passes."""
        if key in self and self[key] not in supported:
            raise DHPError(
                f"{self.source} has {self.prefix}{key} = {self[key]!r:.60}, and only "
                f"{' or '.join(map(repr, supported))} can be trained: use another checkpoint"
            )


@dataclass(frozen=True)
class Checkpoint:
    name: str  # as the user gave it
    folder: Path  # holds the small files, and the weights once they are fetched
    config: ConfigSection
    on_hub: bool = False

    @property
    def model_type(self) -> str:
        return str(self.config.get("model_type", ""))

    @property
    def text(self) -> ConfigSection:
        """The language model's part of the config, which for a text-only model is all of it."""
        return self.config.section("text_config") or self.config.section("llm_config") or self.config

    @property
    def vision(self) -> ConfigSection:
        return self.config.section("vision_config")

    def json(self, name: str) -> ConfigSection:
        """Another of the checkpoint's JSON files, empty if there is none of this name."""
        path = self.folder / name
        return ConfigSection(load_json(path) if path.is_file() else {}, str(path))

    def fetch(self, names: Sequence[str]) -> None:
        """Bring these large files into the folder, from the revision that the config came from."""
        if self.on_hub and not all((self.folder / name).is_file() for name in names):
            _download(self.name, names, revision=self.folder.name)


def open_checkpoint(source: FilePath) -> Checkpoint:
    """Open a checkpoint by its folder, its config file or its hub name. No weights are fetched."""
    name, path = str(source), Path(source).expanduser()
    on_hub = not os.path.exists(path)
    if on_hub and (name.startswith(("/", ".", "~")) or name.endswith(".json")):
        raise DHPError(f"{name} is not a folder or a file: {_WHAT_TO_GIVE}")
    if on_hub:
        path = _download(name, _SMALL_FILES)
    file = path / "config.json" if path.is_dir() else path
    if not os.path.exists(file):
        raise DHPError(f"{name} has no config.json that can be read: {_WHAT_TO_GIVE}")
    place = f"the config of {name}" if on_hub else str(file)
    config = ConfigSection(load_json(file), place)
    config.require_within_limits()
    return Checkpoint(name, file.parent, config, on_hub)


def _download(name: str, patterns: Sequence[str], revision: str | None = None) -> Path:
    try:
        from huggingface_hub import snapshot_download

        return Path(snapshot_download(name, revision=revision, allow_patterns=list(patterns)))
    except Exception as error:  # the hub's client and the HTTP library under it each have their own
        reason = str(error).strip().partition("\n")[0]
        raise DHPError(
            f"{name} is not a folder here and the Hugging Face hub did not serve it ({reason}): "
            "check the name, or download the checkpoint and give its folder"
        ) from None
