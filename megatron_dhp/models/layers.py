"""The layer spec of our language models: Transformer Engine's layers where asked for, else Megatron's own."""

from typing import Any

from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from torch import nn

from megatron_dhp.mcore.attention import with_dhp_attention


def block_spec(config: Any, vp_stage: int | None) -> Any:
    if config.transformer_impl == "transformer_engine":
        return with_dhp_attention(
            gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(qk_layernorm=config.qk_layernorm)
        )
    layer = with_dhp_attention(gpt_layer_specs.get_gpt_layer_local_spec(normalization="RMSNorm"))
    parts = layer.submodules
    parts.input_layernorm = parts.pre_mlp_layernorm = RMSNorm
    if config.qk_layernorm:
        parts.self_attention.submodules.q_layernorm = parts.self_attention.submodules.k_layernorm = RMSNorm
    return TransformerBlockSubmodules([layer] * get_num_layers_to_build(config, vp_stage), RMSNorm)


class RMSNorm(nn.RMSNorm):
    """Megatron's torch norm refuses sequence parallelism, which asks only that gradients be summed over TP."""

    def __init__(self, config: Any, hidden_size: int, eps: float = 1e-5, **unused: Any) -> None:
        super().__init__(hidden_size, eps, dtype=config.params_dtype)
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]
