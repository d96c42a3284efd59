"""The layers of every family's language model: Transformer Engine's where asked for, else Megatron's own."""

from functools import cache, partial

from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.transformer import ModuleSpec, TransformerConfig, transformer_block
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset
from torch import Tensor, nn
from torch.nn import functional

from megatron_dhp.mcore.attention import with_dhp_attention
from megatron_dhp.mcore.delta_net import delta_net_spec
from megatron_dhp.models.description import ModelDescription


def block_spec(
    config: TransformerConfig, description: ModelDescription, vp_stage: int | None
) -> transformer_block.TransformerBlockSubmodules:
    first = get_transformer_layer_offset(config, vp_stage)
    layers = [
        _layer_spec(config, description, number)
        for number in range(first, first + transformer_block.get_num_layers_to_build(config, vp_stage))
    ]
    is_engine = config.transformer_impl == "transformer_engine"
    return transformer_block.TransformerBlockSubmodules(
        layers, transformer_block.LayerNormImpl if is_engine else _norm_type(config)
    )


def _layer_spec(config: TransformerConfig, description: ModelDescription, number: int) -> ModuleSpec:
    experts = config.num_moe_experts if number in description.sparse_layers else None
    if config.transformer_impl == "transformer_engine":
        layer = with_dhp_attention(
            gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(
                num_experts=experts, moe_grouped_gemm=config.moe_grouped_gemm, qk_layernorm=config.qk_layernorm
            )
        )
    else:
        layer = with_dhp_attention(
            gpt_layer_specs.get_gpt_layer_local_spec(experts, moe_grouped_gemm=False, normalization="RMSNorm")
        )
        parts, norm = layer.submodules, _norm_type(config)
        parts.input_layernorm = parts.pre_mlp_layernorm = norm
        if config.qk_layernorm:
            parts.self_attention.submodules.q_layernorm = parts.self_attention.submodules.k_layernorm = norm
        if experts:  # checkpoints name the norms as Transformer Engine's layers do, so that either kind loads them
            del parts.sharded_state_dict_keys_map["pre_mlp_layernorm."]
    if number in description.delta_layers:
        _put_delta_net(layer)
    return _with_biases_of(description, layer)


def _put_delta_net(layer: ModuleSpec) -> None:
    """In place of attention, on the same kind of products. Its output's norm is the one that is not zero-centred."""
    parts, attention = layer.submodules, layer.submodules.self_attention.submodules
    parts.self_attention = delta_net_spec(
        in_proj=attention.linear_qkv, out_norm=RMSNorm, out_proj=attention.linear_proj
    )
    if "input_layernorm." in parts.sharded_state_dict_keys_map:
        parts.sharded_state_dict_keys_map["input_layernorm."] = "self_attention.in_proj.layer_norm_"


class RMSNorm(nn.RMSNorm):
    """A norm that allows sequence parallelism, which asks only that gradients be summed over TP. Megatron's refuses."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float = 1e-5, **unused: object) -> None:
        super().__init__(hidden_size, eps, dtype=config.params_dtype)
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]


class ZeroCentredRMSNorm(RMSNorm):
    """It scales by 1 + its weight, in fp32, as 16 bits would round a small weight away."""

    def forward(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x.float(), self.normalized_shape, 1 + self.weight.float(), self.eps).to(x.dtype)


def _norm_type(config: TransformerConfig) -> type[RMSNorm]:
    return ZeroCentredRMSNorm if config.layernorm_zero_centered_gamma else RMSNorm


def _with_biases_of(description: ModelDescription, layer: ModuleSpec) -> ModuleSpec:
    """Take away the biases that the checkpoint lacks. Megatron has one switch for those of attention and the MLP."""
    if description.has_output_biases:
        attention, mlp = layer.submodules.self_attention.submodules, layer.submodules.mlp
        mlp = mlp.keywords["submodules"] if isinstance(mlp, partial) else mlp.submodules
        for parts, name, module in (
            (attention, "linear_qkv", "self_attn.q_proj"),
            (attention, "linear_proj", "self_attn.o_proj"),
            (mlp, "linear_fc1", "mlp.up_proj"),
            (mlp, "linear_fc2", "mlp.down_proj"),
        ):
            if not description.layers_have(f"{module}.bias"):
                setattr(parts, name, _without_bias(getattr(parts, name)))
    return layer


@cache
def _without_bias(linear: type[nn.Module]) -> type[nn.Module]:
    class Unbiased(linear):  # type: ignore[misc, valid-type]
        def __init__(self, *args: object, **kwargs: object) -> None:
            super().__init__(*args, **{**kwargs, "bias": False})

    return Unbiased
