"""SmolVLM (`idefics3`) and SmolVLM2 (`smolvlm`): what the registry knows of them."""

from megatron_dhp.hf_checkpoint import Checkpoint
from megatron_dhp.registry import Encoder, Family


def _encoder(checkpoint: Checkpoint) -> Encoder:
    vision = checkpoint.vision  # the defaults are transformers'
    return Encoder(
        layers=vision.count("num_hidden_layers", default=12),
        hidden=vision.count("hidden_size", default=1152),
        ffn_hidden=vision.count("intermediate_size", default=3072),
        patch=vision.count("patch_size", default=32),
        merge=checkpoint.config.count("scale_factor", default=2),
        tile=vision.count("image_size", default=224),
    )


FAMILY = Family(
    name="smolvlm",
    model_types=("idefics3", "smolvlm"),
    decoders=("llama",),
    processor="megatron_dhp.families.smolvlm.processor:SmolVLMProcessor",
    tower="megatron_dhp.families.smolvlm.tower:SmolVLMTower",
    encoder=_encoder,
    tiny="megatron_dhp.families.smolvlm.tiny:tiny_model",
)
