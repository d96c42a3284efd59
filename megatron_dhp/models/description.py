"""A Hugging Face checkpoint's config, in the terms that Megatron and our model need."""

import copy
import importlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from megatron_dhp.errors import DHPError
from megatron_dhp.models.tower import VisionTower

_TOWERS = {"qwen3_vl": ("qwen3_vl", "Qwen3VLTower"), "internvl": ("internvl", "InternVLTower")}
_LANGUAGE_MODELS = {  # what sets each apart: (norms on queries and keys, biases on Q, K and V)
    "qwen3_vl_text": (True, False),
    "qwen3": (True, False),
    "qwen2": (False, True),
}


@dataclass(frozen=True)
class ModelDescription:
    source: str  # a folder or a hub name
    config: Any

    @classmethod
    def load(cls, source: str) -> "ModelDescription":
        try:
            from transformers import AutoConfig
        except ImportError as error:
            raise DHPError("vision-language models need transformers: install megatron-dhp[vision].") from error
        if Path(source).is_dir() and not Path(source, "config.json").is_file():
            raise DHPError(f"--hf-model {source} has no config.json: name the folder of a Hugging Face checkpoint.")
        try:
            description = cls(source, AutoConfig.from_pretrained(source, trust_remote_code=False))
        except (OSError, ValueError) as error:
            raise DHPError(
                f"--hf-model {source} cannot be read ({error}). Name a folder or a hub model in transformers' own "
                "format; for InternVL3, those whose names end in -hf."
            ) from error
        description._check()
        return description

    @property
    def text(self) -> Any:
        return self.config.text_config

    @property
    def head_dim(self) -> int:
        return getattr(self.text, "head_dim", None) or self.text.hidden_size // self.text.num_attention_heads

    @property
    def tied(self) -> bool:
        return bool(self.config.tie_word_embeddings)

    @property
    def tower(self) -> type[VisionTower]:
        module, name = _TOWERS[self.config.model_type]
        return getattr(importlib.import_module(f"megatron_dhp.families.{module}.tower"), name)

    @property
    def longest_sample(self) -> int | None:
        """Past its trained length, dynamic scaling would make positions depend on a sample's length."""
        return self.text.max_position_embeddings if self.text.rope_parameters["rope_type"] == "dynamic" else None

    def with_tied_embeddings(self, tied: bool) -> "ModelDescription":
        config = copy.deepcopy(self.config)
        config.tie_word_embeddings = config.text_config.tie_word_embeddings = tied
        return ModelDescription(self.source, config)

    def rotary_axes(self) -> np.ndarray:
        """Which axis of the positions (time, height, width) turns each pair of channels."""
        axes = np.zeros(self.head_dim // 2, dtype=np.int64)
        if self.config.model_type == "qwen3_vl":
            sections = self.text.rope_parameters.get("mrope_section", (24, 20, 20))
            for axis in (1, 2):
                axes[axis : 3 * sections[axis] : 3] = axis
        return axes

    def megatron_arguments(self) -> dict[str, Any]:
        text = self.text
        qk_norm, qkv_bias = _LANGUAGE_MODELS[text.model_type]
        return {
            "num_layers": text.num_hidden_layers,
            "hidden_size": text.hidden_size,
            "ffn_hidden_size": text.intermediate_size,
            "num_attention_heads": text.num_attention_heads,
            "group_query_attention": True,
            "num_query_groups": text.num_key_value_heads,
            "kv_channels": self.head_dim,
            "vocab_size": text.vocab_size,
            "normalization": "RMSNorm",
            "layernorm_epsilon": text.rms_norm_eps,
            "swiglu": True,
            "add_bias_linear": False,
            "add_qkv_bias": qkv_bias,
            "qk_layernorm": qk_norm,
            "position_embedding_type": "rope",
            "rotary_base": int(text.rope_parameters["rope_theta"]),
            "rotary_percent": 1.0,
            "rotary_interleaved": False,
            "untie_embeddings_and_output_weights": not self.tied,
            "num_experts": None,
        }

    def _check(self) -> None:
        self._require("model_type", self.config.model_type, tuple(_TOWERS))
        self._require("text_config.model_type", self.text.model_type, tuple(_LANGUAGE_MODELS))
        self._require("text_config.hidden_act", self.text.hidden_act, ("silu",))
        self._require("text_config.rope_type", self.text.rope_parameters["rope_type"], ("default", "dynamic"))
        for switch in ("attention_bias", "use_sliding_window"):
            self._require(f"text_config.{switch}", getattr(self.text, switch, False), (False,))
        self._require("text_config.attention_dropout", self.text.attention_dropout, (0,))

    def _require(self, key: str, value: object, supported: tuple[object, ...]) -> None:
        if value not in supported:
            raise DHPError(
                f"the config of {self.source} has {key} = {value!r}, and only {' or '.join(map(repr, supported))} is "
                "supported: use a dense Qwen3-VL or an InternVL3 checkpoint in transformers' own format."
            )
