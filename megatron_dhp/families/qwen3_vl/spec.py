"""Qwen3-VL, dense: what the registry knows of it."""

from megatron_dhp.errors import DHPError
from megatron_dhp.hf_checkpoint import Checkpoint
from megatron_dhp.registry import BRIDGE, Encoder, Family, Preset


def _encoder(checkpoint: Checkpoint) -> Encoder:
    vision = checkpoint.vision  # the defaults are transformers'
    layers, levels = vision.count("depth", default=27), vision.get("deepstack_visual_indexes")
    if levels is not None and not (isinstance(levels, list) and all(level in range(layers) for level in levels)):
        raise DHPError(
            f"{vision.source}: {vision.prefix}deepstack_visual_indexes is {levels!r:.60}; give a list of layers "
            f"from 0 to {layers - 1}"
        )
    return Encoder(
        layers=layers,
        hidden=vision.count("hidden_size", default=1152),
        ffn_hidden=vision.count("intermediate_size", default=4304),
        patch=vision.count("patch_size", default=16),
        merge=vision.count("spatial_merge_size", default=2),
        frames_per_span=vision.count("temporal_patch_size", default=2),
        deepstack_levels=3 if levels is None else len(levels),
    )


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
    refusals={"qwen3_vl_moe": "use a dense Qwen3-VL"},
)
