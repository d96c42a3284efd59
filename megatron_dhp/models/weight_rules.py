"""The table that says of which of transformers' tensors each parameter of a Megatron layer is made."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

import torch
from torch import Tensor

from megatron_dhp.models.description import ModelDescription


class Cut(Enum):
    """What the tensor-parallel ranks share out."""

    NOTHING = auto()
    ROWS = auto()  # a product's outputs
    COLUMNS = auto()  # a product's inputs
    WORDS = auto()  # rows, after padding


# Takes the numbers of each part's rows, counted through all parts, and gives those of the parameter's sections.
# A TP rank holds its share of the first section, then its share of the second, and so on.
Arrangement = Callable[[Sequence[Tensor], ModelDescription], Sequence[Tensor]]


def _part_by_part(parts: Sequence[Tensor], description: ModelDescription) -> Sequence[Tensor]:
    return parts


def _gate_then_up(parts: Sequence[Tensor], description: ModelDescription) -> Sequence[Tensor]:
    return parts[0].chunk(2)


def _by_kv_head(parts: Sequence[Tensor], description: ModelDescription) -> Sequence[Tensor]:
    """Each KV head follows its query heads and their gates. Transformers has a gate, if any, after each head."""
    (q, k, v), text = parts, description.text
    queries_and_gates = q.view(text.num_attention_heads, -1, description.head_dim).unbind(1)
    return [torch.cat([rows.reshape(text.num_key_value_heads, -1) for rows in (*queries_and_gates, k, v)], 1).flatten()]


def _q_k_v_then_parts(parts: Sequence[Tensor], description: ModelDescription) -> Sequence[Tensor]:
    keys = description.text.linear_num_key_heads * description.text.linear_key_head_dim
    return [*parts[0].tensor_split([keys, 2 * keys]), *parts[1:]]


@dataclass(frozen=True)
class Rule:
    parts: tuple[str, ...]  # transformers' tensors, by their names within the layer
    cut: Cut = Cut.NOTHING
    arrangement: Arrangement = _part_by_part

    def for_bias(self) -> "Rule":
        parts = tuple(part.replace(".weight", ".bias") for part in self.parts)
        return replace(self, parts=parts, cut=Cut.ROWS if self.cut is Cut.ROWS else Cut.NOTHING)


def _weights(*modules: str) -> tuple[str, ...]:
    return tuple(f"{module}.weight" for module in modules)


_BEFORE_MIXER, _BEFORE_MLP = Rule(_weights("input_layernorm")), Rule(_weights("post_attention_layernorm"))
_NORMS = {
    "input_layernorm.weight": _BEFORE_MIXER,
    "pre_mlp_layernorm.weight": _BEFORE_MLP,
    # Transformer Engine's layers, and checkpoints of either kind, keep those two norms inside the next product.
    "self_attention.linear_qkv.layer_norm_weight": _BEFORE_MIXER,
    "self_attention.in_proj.layer_norm_weight": _BEFORE_MIXER,
    "mlp.linear_fc1.layer_norm_weight": _BEFORE_MLP,
    "self_attention.q_layernorm.weight": Rule(_weights("self_attn.q_norm")),
    "self_attention.k_layernorm.weight": Rule(_weights("self_attn.k_norm")),
}
_ATTENTION = {
    "self_attention.linear_qkv.weight": Rule(
        _weights("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), Cut.ROWS, _by_kv_head
    ),
    "self_attention.linear_proj.weight": Rule(_weights("self_attn.o_proj"), Cut.COLUMNS),
}
_DELTA_NET = {
    "self_attention.in_proj.weight": Rule(
        _weights(*(f"linear_attn.in_proj_{part}" for part in ("qkv", "z", "b", "a"))), Cut.ROWS, _q_k_v_then_parts
    ),
    "self_attention.conv1d.weight": Rule(_weights("linear_attn.conv1d"), Cut.ROWS, _q_k_v_then_parts),
    "self_attention.A_log": Rule(("linear_attn.A_log",), Cut.ROWS),
    "self_attention.dt_bias": Rule(("linear_attn.dt_bias",), Cut.ROWS),
    "self_attention.out_norm.weight": Rule(_weights("linear_attn.norm")),
    "self_attention.out_proj.weight": Rule(_weights("linear_attn.out_proj"), Cut.COLUMNS),
}
_MLP = {
    "mlp.linear_fc1.weight": Rule(_weights("mlp.gate_proj", "mlp.up_proj"), Cut.ROWS),
    "mlp.linear_fc2.weight": Rule(_weights("mlp.down_proj"), Cut.COLUMNS),
}
_EXPERTS = {  # transformers stacks a layer's experts in one tensor, and these rules are for one expert's slice
    "mlp.router.weight": Rule(_weights("mlp.gate")),
    "mlp.experts.linear_fc1.weight": Rule(("mlp.experts.gate_up_proj",), Cut.ROWS, _gate_then_up),
    "mlp.experts.linear_fc2.weight": Rule(("mlp.experts.down_proj",), Cut.COLUMNS),
}
_SHARED_EXPERT = {
    "mlp.shared_experts.linear_fc1.weight": Rule(
        _weights("mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"), Cut.ROWS
    ),
    "mlp.shared_experts.linear_fc2.weight": Rule(_weights("mlp.shared_expert.down_proj"), Cut.COLUMNS),
    "mlp.shared_experts.gate_weight": Rule(_weights("mlp.shared_expert_gate")),
}
_BIASES = {name.replace(".weight", ".bias"): rule.for_bias() for name, rule in (_ATTENTION | _MLP).items()}

RULES: Mapping[str, Rule] = _NORMS | _ATTENTION | _DELTA_NET | _MLP | _EXPERTS | _SHARED_EXPERT | _BIASES


def needed_tensors(*, delta_net: bool, experts: bool) -> set[str]:
    """Transformers' tensors without which a layer of this kind cannot be filled."""
    mixer, mlp = _DELTA_NET if delta_net else _ATTENTION, _EXPERTS if experts else _MLP
    return {part for rule in (_BEFORE_MIXER, _BEFORE_MLP, *mixer.values(), *mlp.values()) for part in rule.parts}
