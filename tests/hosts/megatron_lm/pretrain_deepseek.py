"""The GPT script with DeepSeek-V3's layers: multi-latent attention and multi-token prediction, as its flags ask."""

from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec, get_gpt_mtp_block_spec

from tests.hosts.megatron_lm import pretrain_gpt


def build(config, unused_spec, *sizes, **options):
    layer = get_gpt_layer_local_spec(
        config.num_moe_experts,
        qk_layernorm=config.qk_layernorm,
        multi_latent_attention=config.multi_latent_attention,
        normalization=config.normalization,
    )
    predicting = get_gpt_mtp_block_spec(config, layer, False, options["vp_stage"]) if config.mtp_num_layers else None
    return GPTModel(config, layer, *sizes, mtp_block_spec=predicting, **options)


def model_provider(*args, **kwargs):
    return pretrain_gpt.model_provider(*args, **kwargs, kind=build)


if __name__ == "__main__":
    pretrain_gpt.main(model=model_provider)
