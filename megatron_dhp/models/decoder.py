"""The layers of every family's language model: Transformer Engine's where asked for, else Megatron's own."""

from functools import cache, partial

from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from torch import nn

from megatron_dhp.mcore.attention import with_dhp_attention
from megatron_dhp.models.description import ModelDescription


def block_spec(
    config: TransformerConfig, description: ModelDescription, vp_stage: int | None
) -> ModuleSpec | TransformerBlockSubmodules:
    if config.transformer_impl == "transformer_engine":
        layer = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(qk_layernorm=config.qk_layernorm)
        return _with_biases_of(description, with_dhp_attention(layer))
    layer = with_dhp_attention(gpt_layer_specs.get_gpt_layer_local_spec(normalization="RMSNorm"))
    parts = _with_biases_of(description, layer).submodules
    parts.input_layernorm = parts.pre_mlp_layernorm = RMSNorm
    if config.qk_layernorm:
        parts.self_attention.submodules.q_layernorm = parts.self_attention.submodules.k_layernorm = RMSNorm
    return TransformerBlockSubmodules([layer] * get_num_layers_to_build(config, vp_stage), RMSNorm)


class RMSNorm(nn.RMSNorm):
    """A norm that allows sequence parallelism, which asks only that gradients be summed over TP. Megatron's refuses."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float = 1e-5, **unused: object) -> None:
        super().__init__(hidden_size, eps, dtype=config.params_dtype)
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]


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
