"""The GPT script with Qwen3.5's layers: a `HybridModel` for a layer pattern, or else a `GPTModel`."""

from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.experimental_attention_variant_module_specs import get_linear_attention_pattern
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.training import get_args

from tests.delta_nets import local_hybrid_stack, local_layer
from tests.hosts.megatron_lm import pretrain_gpt


def build(config, unused_spec, *sizes, **options):
    if not (pattern := get_args().hybrid_layer_pattern):
        layers = [local_layer(linear=linear) for linear in get_linear_attention_pattern(config)]
        return GPTModel(
            config, TransformerBlockSubmodules(layers, layers[0].submodules.input_layernorm), *sizes, **options
        )
    from megatron.core.models.hybrid.hybrid_layer_specs import hybrid_stack_spec
    from megatron.core.models.hybrid.hybrid_model import HybridModel

    return HybridModel(config, local_hybrid_stack(hybrid_stack_spec), *sizes, hybrid_layer_pattern=pattern, **options)


def model_provider(*args, **kwargs):
    return pretrain_gpt.model_provider(*args, **kwargs, kind=build)


if __name__ == "__main__":
    pretrain_gpt.main(model=model_provider)
