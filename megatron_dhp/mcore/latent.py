"""Multi-latent attention on planned packs. Each such layer makes its own rotary angles, which here are by row."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from megatron.core import tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig, multi_latent_attention
from megatron.core.transformer.multi_latent_attention import MultiLatentAttention
from torch import Tensor, nn

from megatron_dhp.errors import DHPError
from megatron_dhp.mcore.attention import PlannedPack
from megatron_dhp.mcore.installed import require_core
from megatron_dhp.mcore.patching import Patches, bind
from megatron_dhp.mcore.rotary import require_rotation_by_row, share_tables

_Projections = tuple[Tensor, ...]  # queries, keys and values first


def key_width(config: TransformerConfig) -> int:
    """The size of a head of queries and keys, for which a kernel is chosen. Values may be narrower."""
    return config.qk_head_dim + config.qk_pos_emb_head_dim if config.multi_latent_attention else config.kv_channels


def is_stock_latent_attention(module: object) -> bool:
    return isinstance(module, MultiLatentAttention) and type(module).__module__ == multi_latent_attention.__name__


def prepare_latent_attention(language_models: Sequence[GPTModel], patches: Patches) -> None:
    """Leaves other layers alone."""
    modules = (module for model in language_models for module in model.modules())
    for layer in (module for module in modules if isinstance(module, MultiLatentAttention)):
        require_core((0, 21), "multi-latent attention")
        if not is_stock_latent_attention(layer):
            raise DHPError(
                f"layer {layer.layer_number} has {type(layer).__name__}, which may take its positions from the static "
                "group: build it from Megatron's own MLASelfAttention."
            )
        patches.set(layer.config, "apply_rope_fusion", False)  # that kernel finds a row's position by itself
        layer.rotary_pos_emb.register_forward_pre_hook(share_tables, with_kwargs=True)
        patches.set(layer, "get_query_key_value_tensors", partial(_project, layer, layer.get_query_key_value_tensors))


def _project(
    layer: MultiLatentAttention, original: Callable[..., _Projections], *args: object, **kwargs: object
) -> _Projections:
    pack = bind(original, args, kwargs).arguments["packed_seq_params"]
    if not isinstance(pack, PlannedPack):
        return original(*args, **kwargs)
    require_rotation_by_row(multi_latent_attention)

    def by_row(tables: nn.Module, inputs: object, made: Tensor | tuple[Tensor, float]) -> Tensor | tuple[Tensor, float]:
        return (made[0][pack.positions], made[1]) if isinstance(made, tuple) else made[pack.positions]  # YaRN scales

    config, widths = layer.config, []
    projection = getattr(layer, "linear_qkv_down_proj", None) or layer.linear_kv_down_proj
    whole = config.kv_lora_rank + config.qk_pos_emb_head_dim
    whole += config.q_lora_rank if hasattr(layer, "linear_qkv_down_proj") else 0
    with (
        layer.rotary_pos_emb.register_forward_hook(by_row),
        projection.register_forward_hook(lambda module, inputs, made: widths.append(made[0].shape[-1])),
    ):
        query, key, *others = original(*args, **kwargs)
    # Megatron sums this gradient itself only under sequence parallelism, with a down projection that TP does not cut.
    if layer.tp_group.size() > 1 and not (config.sequence_parallel and widths == [whole]):
        key = _summing_rotary_gradient(layer, key)
    return query, key, *others


def _summing_rotary_gradient(layer: MultiLatentAttention, key: Tensor) -> Tensor:
    """All heads share the keys' rotary part, so its gradient is a sum over TP."""
    own, shared = key.split([layer.config.qk_head_dim, layer.config.qk_pos_emb_head_dim], dim=-1)
    summed = tensor_parallel.copy_to_tensor_model_parallel_region(shared[..., :1, :], layer.tp_group)
    return torch.cat([own, summed.expand_as(shared)], dim=-1)
