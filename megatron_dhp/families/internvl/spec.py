"""InternVL3, in transformers' own format: what the registry knows of it."""

from megatron_dhp.errors import DHPError
from megatron_dhp.hf_checkpoint import Checkpoint
from megatron_dhp.registry import Encoder, Family, Preset


def _encoder(checkpoint: Checkpoint) -> Encoder:
    config, vision = checkpoint.config, checkpoint.vision  # the defaults are transformers'
    config.require("vision_feature_layer", -1)
    config.require("vision_feature_select_strategy", "default")
    shrink = config.get("downsample_ratio", 0.5)
    if not isinstance(shrink, int | float) or not 1 / 64 <= shrink <= 1:
        raise DHPError(f"{config.source}: downsample_ratio is {shrink!r:.60}; give a fraction such as 0.5")
    return Encoder(
        layers=vision.count("num_hidden_layers", default=24),
        hidden=vision.count("hidden_size", default=1024),
        ffn_hidden=vision.count("intermediate_size", default=4096),
        patch=vision.count("patch_size", default=14),
        merge=round(1 / shrink),
        tile=vision.count("image_size", default=448),
    )


def _preset(size: str, *, hidden: int, ffn: int, heads: int, kv_heads: int) -> Preset:
    text = {"num_hidden_layers": 28, "hidden_size": hidden, "intermediate_size": ffn, "vocab_size": 151674}
    text |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return Preset(f"OpenGVLab/InternVL3-{size}-hf", {"model_type": "internvl", "text_config": text})


FAMILY = Family(
    name="internvl",
    model_types=("internvl",),
    decoders=("qwen2", "qwen3"),
    processor="megatron_dhp.families.internvl.processor:InternVLProcessor",
    tower="megatron_dhp.families.internvl.tower:InternVLTower",
    encoder=_encoder,
    tiny="megatron_dhp.families.internvl.tiny:tiny_model",
    stored_prefixes={"language_model.model.": "language_model.", "language_model.lm_head.": "lm_head."},
    presets={
        "internvl3-2b": _preset("2B", hidden=1536, ffn=8960, heads=12, kv_heads=2),
        "internvl3-8b": _preset("8B", hidden=3584, ffn=18944, heads=28, kv_heads=4),
    },
    refusals={"internvl_chat": "it is InternVL in its original format; use transformers' format, published as NAME-hf"},
)
