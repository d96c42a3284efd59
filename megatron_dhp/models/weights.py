"""How Megatron's parameters are made of transformers' tensors, in both directions."""

import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from megatron_dhp.errors import DHPError
from megatron_dhp.models.description import HEAD, ModelDescription

if TYPE_CHECKING:
    from megatron_dhp.models.vlm import VisionLanguageModel

_TOWER = "tower."
_PRODUCTS = {
    "self_attention.linear_qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "self_attention.linear_proj": ("self_attn.o_proj",),
    "mlp.linear_fc1": ("mlp.gate_proj", "mlp.up_proj"),
    "mlp.linear_fc2": ("mlp.down_proj",),
}
_IN_LAYER = {
    "input_layernorm.weight": ("input_layernorm.weight",),
    "pre_mlp_layernorm.weight": ("post_attention_layernorm.weight",),
    # Transformer Engine's layers, and checkpoints of either kind, keep those two norms inside the next product.
    "self_attention.linear_qkv.layer_norm_weight": ("input_layernorm.weight",),
    "mlp.linear_fc1.layer_norm_weight": ("post_attention_layernorm.weight",),
    "self_attention.q_layernorm.weight": ("self_attn.q_norm.weight",),
    "self_attention.k_layernorm.weight": ("self_attn.k_norm.weight",),
    **{
        f"{product}.{kind}": tuple(f"{part}.{kind}" for part in parts)
        for product, parts in _PRODUCTS.items()
        for kind in ("weight", "bias")
    },
}
_LAYER = re.compile(r"decoder\.layers\.(\d+)\.(.+)")
Read = Callable[[str, tuple[int, ...]], Tensor]  # the tensor of this plain name, which must have this shape


def require_known_tensors(description: ModelDescription) -> None:
    """Refuse a language model that has tensors which our decoder would leave out, or lacks some that it needs."""
    prefix = description.decoder_prefix
    known = {"embed_tokens.weight", "norm.weight", HEAD, *(part for parts in _IN_LAYER.values() for part in parts)}
    found = {re.sub(r"^layers\.\d+\.", "", n.removeprefix(prefix)) for n in description.shapes if n.startswith(prefix)}
    optional = {name for name in known if name.endswith(("bias", "q_norm.weight", "k_norm.weight", HEAD))}
    if unlike := sorted((found - known) | (known - optional - found)):
        raise DHPError(
            f"the language model of {description.checkpoint.name} differs from Llama's and Qwen's in the tensors "
            f"{', '.join(unlike)}, so the family {description.family.name} cannot train it: use another checkpoint."
        )


def sources(name: str, description: ModelDescription) -> tuple[str, ...]:
    """Transformers' names for a parameter's parts. Layers are numbered over the whole model."""
    if name.startswith(_TOWER):
        return (name.removeprefix(_TOWER),)
    outside_layers = {
        "embedding.word_embeddings.weight": description.embedding,
        "decoder.final_layernorm.weight": f"{description.decoder_prefix}norm.weight",
        "output_layer.weight": description.embedding if description.tied else HEAD,
    }
    if name in outside_layers:
        return (outside_layers[name],)
    layer = _LAYER.fullmatch(name)
    if layer is None or layer[2] not in _IN_LAYER:
        raise DHPError(
            f"the parameter {name} has no counterpart in {description.checkpoint.name}: drop the flag that adds it."
        )
    return tuple(f"{description.decoder_prefix}layers.{layer[1]}.{part}" for part in _IN_LAYER[layer[2]])


def named_parameters(model: "VisionLanguageModel") -> Iterator[tuple[str, Tensor]]:
    """One pipeline stage's parameters, with its layers numbered over the whole model."""
    for name, parameter in model.named_parameters():
        if layer := _LAYER.fullmatch(name):
            name = f"decoder.layers.{model.decoder.layers[int(layer[1])].layer_number - 1}.{layer[2]}"
        yield name, parameter


def fill_parameters(model: "VisionLanguageModel", read: Read, *, with_tower: bool = True) -> None:
    """Set this rank's shard of every parameter. No more than one whole tensor is in memory at a time."""
    description, tp = model.description, model.pg_collection.tp
    for name, parameter in named_parameters(model):
        if name.startswith(_TOWER) and not with_tower:
            continue
        names = sources(name, description)
        parts = [read(source, description.shapes[source]) for source in names]
        if len(parts) == 3:  # Megatron keeps each KV head beside its query heads
            groups = description.text.num_key_value_heads
            parts = [torch.cat([part.unflatten(0, (groups, -1)) for part in parts], dim=1).flatten(0, 1)]
        with torch.no_grad():
            if names[0] in (description.embedding, HEAD):
                words = parts[0][tp.rank() * len(parameter) :][: len(parameter)]
                parameter.zero_()[: len(words)] = words
            elif len(parts) == 2:  # each TP rank has its share of the gate, then its share of the other half
                parameter.copy_(torch.cat([part.chunk(tp.size())[tp.rank()] for part in parts]))
            else:
                cut = [axis for axis, size in enumerate(parts[0].shape) if size != parameter.shape[axis]]
                parameter.copy_(parts[0].chunk(tp.size(), cut[0])[tp.rank()] if cut else parts[0])


def split_parameter(name: str, whole: Tensor, description: ModelDescription) -> dict[str, Tensor]:
    """Transformers' tensors from a parameter as a distributed checkpoint holds it, uncut by TP."""
    names = sources(name, description)
    if names[0] in (description.embedding, HEAD):
        return {names[0]: whole[: description.text.vocab_size]}
    if len(names) == 3:
        groups, width = description.text.num_key_value_heads, description.head_dim
        grouped = whole.unflatten(0, (groups, -1))
        parts = [part.flatten(0, 1) for part in grouped.split([grouped.shape[1] - 2 * width, width, width], dim=1)]
        return dict(zip(names, parts, strict=True))
    return dict(zip(names, whole.chunk(2) if len(names) == 2 else [whole], strict=True))
