"""Qwen3-VL, dense and with experts: what the registry knows of it."""

from dataclasses import replace

from megatron_dhp.errors import DHPError
from megatron_dhp.hf_checkpoint import Checkpoint
from megatron_dhp.registry import BRIDGE, Encoder, Family, Preset


def plain_encoder(checkpoint: Checkpoint) -> Encoder:
    """The encoder without its deepstack features."""
    vision = checkpoint.vision  # the defaults are transformers'
    return Encoder(
        layers=vision.count("depth", default=27),
        hidden=vision.count("hidden_size", default=1152),
        ffn_hidden=vision.count("intermediate_size", default=4304),
        patch=vision.count("patch_size", default=16),
        merge=vision.count("spatial_merge_size", default=2),
        frames_per_span=vision.count("temporal_patch_size", default=2),
    )


def _encoder(checkpoint: Checkpoint) -> Encoder:
    vision, encoder = checkpoint.vision, plain_encoder(checkpoint)
    layers, levels = encoder.layers, vision.get("deepstack_visual_indexes")
    if levels is not None and not (isinstance(levels, list) and all(level in range(layers) for level in levels)):
        raise DHPError(
            f"{vision.source}: {vision.prefix}deepstack_visual_indexes is {levels!r:.60}; give a list of layers "
            f"from 0 to {layers - 1}"
        )
    return replace(encoder, deepstack_levels=3 if levels is None else len(levels))


def _preset(size: str, *, layers: int, hidden: int, ffn: int, heads: int, small: bool) -> Preset:
    """The small models tie their embeddings, and have a smaller encoder than the default."""
    text = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": ffn, "vocab_size": 151936}
    config = {
        "model_type": "qwen3_vl",
        "tie_word_embeddings": small,
        "text_config": {**text, "num_attention_heads": heads, "num_key_value_heads": 8, "head_dim": 128},
        "vision_config": {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096} if small else {"depth": 27},
    }
    return Preset(f"Qwen/Qwen3-VL-{size}-Instruct", config)


def _sparse_preset(size: str, *, layers: int, hidden: int, heads: int, width: int) -> Preset:
    text = {
        **{"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": 3 * hidden, "vocab_size": 151936},
        **{"num_attention_heads": heads, "num_key_value_heads": 4, "head_dim": 128},
        **{"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": width},
    }
    config = {"model_type": "qwen3_vl_moe", "text_config": text, "vision_config": {"depth": 27}}
    return Preset(f"Qwen/Qwen3-VL-{size}-Instruct", config)


FAMILY = Family(
    name="qwen3_vl",
    model_types=("qwen3_vl",),
    decoders=("qwen3_vl_text",),
    processor="megatron_dhp.families.qwen3_vl.processor:Qwen3VLProcessor",
    tower="megatron_dhp.families.qwen3_vl.tower:Qwen3VLTower",
    encoder=_encoder,
    tiny="megatron_dhp.families.qwen3_vl.tiny:tiny_model",
    presets={
        "qwen3-vl-2b": _preset("2B", layers=28, hidden=2048, ffn=6144, heads=16, small=True),
        "qwen3-vl-4b": _preset("4B", layers=36, hidden=2560, ffn=9728, heads=32, small=True),
        "qwen3-vl-8b": _preset("8B", layers=36, hidden=4096, ffn=12288, heads=32, small=False),
    },
    other_hosts=(BRIDGE,),
)
MOE_FAMILY = replace(
    FAMILY,
    name="qwen3_vl_moe",
    model_types=("qwen3_vl_moe",),
    decoders=("qwen3_vl_moe_text",),
    tiny="megatron_dhp.families.qwen3_vl.tiny:tiny_sparse_model",
    presets={
        "qwen3-vl-30b-a3b": _sparse_preset("30B-A3B", layers=48, hidden=2048, heads=32, width=768),
        "qwen3-vl-235b-a22b": _sparse_preset("235B-A22B", layers=94, hidden=4096, heads=64, width=1536),
    },
    other_hosts=(),
)
