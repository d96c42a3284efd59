"""A Hugging Face checkpoint's model, in the terms that Megatron and our model need.

Which tensors it has, and their shapes, are read from transformers' own model, built without memory. So a family states
neither, and a tensor that our decoder would leave out is noticed.
"""

from __future__ import annotations

import copy
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from megatron_dhp import registry
from megatron_dhp.errors import DHPError
from megatron_dhp.files import FilePath
from megatron_dhp.hf_checkpoint import Checkpoint, ConfigSection, open_checkpoint
from megatron_dhp.models.tower import VisionTower

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

HEAD = "lm_head.weight"
_EMBEDDING = "embed_tokens.weight"


@dataclass(frozen=True)
class ModelDescription:
    checkpoint: Checkpoint
    family: registry.Family
    config: PreTrainedConfig

    @classmethod
    def load(cls, source: FilePath) -> ModelDescription:
        try:
            from transformers import AutoConfig
        except ImportError as error:
            raise DHPError("Hugging Face checkpoints need transformers: install megatron-dhp[text].") from error
        checkpoint = open_checkpoint(source)
        family = registry.family_of(checkpoint)
        try:
            place = checkpoint.folder if checkpoint.on_hub else Path(source).expanduser()
            config = AutoConfig.from_pretrained(place, trust_remote_code=False)
        except Exception as error:  # its checks of a config raise classes of several libraries
            raise DHPError(
                f"transformers cannot read {checkpoint.config.source} ({error!s:.300}): correct it, or upgrade "
                "transformers."
            ) from error
        if getattr(text := config.get_text_config(), "layer_types", ()) is None:  # on which Qwen3-VL's layers fail
            text.layer_types = ["full_attention"] * text.num_hidden_layers
        # What the file leaves to transformers' defaults, such as a sliding window, must pass as well.
        in_full = json.loads(config.to_json_string(use_diff=False))
        source = f"{checkpoint.config.source}, with transformers' defaults,"
        registry.family_of(replace(checkpoint, config=ConfigSection(in_full, source)))
        return cls(checkpoint, family, config)

    @property
    def text(self) -> PreTrainedConfig:
        return self.config.get_text_config()

    @property
    def head_dim(self) -> int:
        return getattr(self.text, "head_dim", None) or self.text.hidden_size // self.text.num_attention_heads

    @property
    def rotary_width(self) -> int:
        """The first channels of a head, which positions turn."""
        return int(self.head_dim * self.text.rope_parameters.get("partial_rotary_factor", 1))

    @property
    def tied(self) -> bool:
        return bool(self.config.tie_word_embeddings)

    @cached_property
    def encoder(self) -> registry.Encoder | None:
        return self.family.encoder(self.checkpoint) if self.family.encoder else None

    @property
    def tower(self) -> type[VisionTower] | None:
        return registry.load(self.family.tower) if self.family.tower else None

    @property
    def longest_sample(self) -> int | None:
        """The limit that dynamic rotary scaling sets: past it, positions would depend on a sample's length."""
        return self.text.max_position_embeddings if self.text.rope_parameters["rope_type"] == "dynamic" else None

    def with_tied_embeddings(self, tied: bool) -> ModelDescription:
        config = copy.deepcopy(self.config)
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = tied
        return replace(self, config=config)

    def empty_model(self) -> PreTrainedModel:
        """Transformers' model, on the meta device."""
        from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

        auto_model = AutoModelForImageTextToText if self.family.tower else AutoModelForCausalLM
        try:
            with torch.device("meta"):
                return auto_model.from_config(copy.deepcopy(self.config))
        except (ArithmeticError, AssertionError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise DHPError(
                f"transformers cannot build the model of {self.checkpoint.config.source} ({type(error).__name__}: "
                f"{error!s:.300}): correct it, or upgrade transformers."
            ) from error

    @cached_property
    def _shared_empty_model(self) -> PreTrainedModel:
        return self.empty_model()

    @cached_property
    def shapes(self) -> Mapping[str, tuple[int, ...]]:
        """The shape of each of transformers' tensors, by its plain name."""
        return {
            self.plain_name(key): tuple(tensor.shape) for key, tensor in self._shared_empty_model.state_dict().items()
        }

    def plain_name(self, key: str) -> str:
        """A tensor's name in transformers' model, less the leading "model.", however a file spells it."""
        key = key.removeprefix("model.")
        for stored, plain in self.family.stored_prefixes.items():
            if key.startswith(stored):
                return plain + key.removeprefix(stored)
        return key

    @cached_property
    def embedding(self) -> str:
        """The plain name of the word embeddings."""
        for name in self.shapes:
            if name.endswith(_EMBEDDING):
                return name
        raise DHPError(f"{self.checkpoint.name} has no tensor {_EMBEDDING}: its family needs a decoder like Llama's.")

    @property
    def decoder_prefix(self) -> str:
        return self.embedding.removesuffix(_EMBEDDING)

    @cached_property
    def padding_token(self) -> int | None:
        return self._shared_empty_model.get_input_embeddings().padding_idx

    def layers_have(self, tensor: str) -> bool:
        return bool(self._layers_with(tensor))

    @cached_property
    def sparse_layers(self) -> list[int]:
        """The layers, from 0, that have experts."""
        return self._layers_with("mlp.gate.weight")

    @cached_property
    def delta_layers(self) -> list[int]:
        """The layers, from 0, that have a gated delta net in place of attention."""
        return self._layers_with("linear_attn.A_log")

    def _layers_with(self, tensor: str) -> list[int]:
        layers = range(self.text.num_hidden_layers)
        return [layer for layer in layers if f"{self.decoder_prefix}layers.{layer}.{tensor}" in self.shapes]

    @property
    def has_output_biases(self) -> bool:
        return self.layers_have("self_attn.o_proj.bias") or self.layers_have("mlp.down_proj.bias")

    def rotary_frequencies(self) -> tuple[Tensor, float]:
        """The angle a position of each pair of channels, and the factor by which rotation lengthens them."""
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        rotary, width = self.text.rope_parameters, self.rotary_width
        if rotary["rope_type"] != "default":
            return ROPE_INIT_FUNCTIONS[rotary["rope_type"]](self.text)
        return 1.0 / rotary["rope_theta"] ** (torch.arange(0, width, 2, dtype=torch.float32) / width), 1.0

    def rotary_axes(self) -> np.ndarray:
        """Which axis of the positions turns each pair of channels."""
        return (self.tower or VisionTower).rotary_axes(self.config, self.rotary_width // 2)

    def megatron_arguments(self) -> dict[str, object]:
        text = self.text
        return {
            "num_layers": text.num_hidden_layers,
            "hidden_size": text.hidden_size,
            "ffn_hidden_size": getattr(text, "intermediate_size", None) or text.moe_intermediate_size,
            "num_attention_heads": text.num_attention_heads,
            "group_query_attention": True,
            "num_query_groups": text.num_key_value_heads,
            "kv_channels": self.head_dim,
            "vocab_size": text.vocab_size,
            "normalization": "RMSNorm",
            "layernorm_epsilon": text.rms_norm_eps,
            "swiglu": True,
            "add_bias_linear": self.has_output_biases,
            "add_qkv_bias": self.has_output_biases or self.layers_have("self_attn.q_proj.bias"),
            "qk_layernorm": self.layers_have("self_attn.q_norm.weight"),
            "position_embedding_type": "rope",
            "rotary_base": int(text.rope_parameters["rope_theta"]),
            "rotary_percent": self.rotary_width / self.head_dim,
            "rotary_interleaved": False,
            "untie_embeddings_and_output_weights": not self.tied,
            **(self._expert_arguments() if self.sparse_layers else {"num_experts": None}),
            **(self._gated_arguments() if self.family.gated else {}),
        }

    def _expert_arguments(self) -> dict[str, object]:
        text, shared = self.text, self.layers_have("mlp.shared_expert_gate.weight")
        router = next(module for name, module in self._shared_empty_model.named_modules() if name.endswith("mlp.gate"))
        return {
            "num_experts": text.num_experts,
            "moe_router_topk": text.num_experts_per_tok,
            "moe_ffn_hidden_size": text.moe_intermediate_size,
            "moe_layer_freq": self._pattern(self.sparse_layers),
            # Some of transformers' routers make the chosen probabilities sum to 1 whatever the config says.
            "moe_router_pre_softmax": not getattr(router, "norm_topk_prob", True),
            "moe_shared_expert_intermediate_size": text.shared_expert_intermediate_size if shared else None,
            "moe_shared_expert_gate": shared,
        }

    def _gated_arguments(self) -> dict[str, object]:
        sizes = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
        return {
            "layernorm_zero_centered_gamma": True,
            "attention_output_gate": True,
            "linear_attention_freq": self._pattern(self.delta_layers),
            **{f"linear_{size}": getattr(self.text, f"linear_{size}") for size in sizes},
        }

    def _pattern(self, layers: list[int]) -> list[int]:
        return [int(layer in layers) for layer in range(self.text.num_hidden_layers)]
