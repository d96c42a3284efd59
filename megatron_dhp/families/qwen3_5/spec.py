"""Qwen3.5: what the registry knows of it. Its images and video are Qwen3-VL's, without deepstack features."""

from dataclasses import replace

from megatron_dhp.families.qwen3_vl.spec import plain_encoder
from megatron_dhp.registry import BRIDGE, PRETRAIN_GPT, Family, Preset

_DECODERS = ("qwen3_5_text", "qwen3_5_moe_text")
_TOWERS = {
    "small": {"depth": 12, "hidden_size": 768, "intermediate_size": 3072},
    "medium": {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096},
    "large": {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304},
}
# Layers, hidden size, attention heads, KV heads, the delta net's value heads, the tower; and the MLP's width, or the
# count of experts, how many a token visits, and their width.
_PUBLISHED = {
    "0.8B": (24, 1024, 8, 2, 16, "small", 3584),
    "2B": (24, 2048, 8, 2, 16, "medium", 6144),
    "4B": (32, 2560, 16, 4, 32, "medium", 9216),
    "9B": (32, 4096, 16, 4, 32, "large", 12288),
    "27B": (64, 5120, 24, 4, 48, "large", 17408),
    "35B-A3B": (40, 2048, 16, 2, 32, "large", (256, 8, 512)),
    "122B-A10B": (48, 3072, 32, 2, 64, "large", (256, 8, 1024)),
    "397B-A17B": (60, 4096, 32, 2, 64, "large", (512, 10, 1024)),
}


def _preset(size: str) -> Preset:
    layers, hidden, heads, kv_heads, value_heads, tower, mlp = _PUBLISHED[size]
    text = {
        **{"num_hidden_layers": layers, "hidden_size": hidden, "vocab_size": 248320},
        **{"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": 256},
        **{"linear_num_key_heads": 16, "linear_num_value_heads": value_heads, "linear_conv_kernel_dim": 4},
        **{"linear_key_head_dim": 128, "linear_value_head_dim": 128},
        "layer_types": [*["linear_attention"] * 3, "full_attention"] * (layers // 4),
    }
    if isinstance(mlp, tuple):
        model_type, (experts, top_k, width) = "qwen3_5_moe", mlp
        text |= {"num_experts": experts, "num_experts_per_tok": top_k}
        text |= {"moe_intermediate_size": width, "shared_expert_intermediate_size": width}
    else:
        model_type, text["intermediate_size"] = "qwen3_5", mlp
    config = {
        "model_type": model_type,
        "tie_word_embeddings": tower != "large",
        "text_config": {**text, "model_type": f"{model_type}_text"},
        "vision_config": _TOWERS[tower],
    }
    return Preset(f"Qwen/Qwen3.5-{size}", config)


TEXT_FAMILY = Family(
    name="qwen3_5_text",
    model_types=_DECODERS,
    decoders=_DECODERS,
    gated=True,
    processor="megatron_dhp.families.text.processor:TextProcessor",
    tiny="megatron_dhp.families.qwen3_5.tiny:tiny_text_model",
    stored_prefixes={"language_model.": ""},  # as in the checkpoint that it was taken from
    untrained_prefixes=("mtp.",),
    other_hosts=(PRETRAIN_GPT, BRIDGE),
)
FAMILY = replace(
    TEXT_FAMILY,
    name="qwen3_5",
    model_types=("qwen3_5", "qwen3_5_moe"),
    processor="megatron_dhp.families.qwen3_vl.processor:Qwen3VLProcessor",
    tower="megatron_dhp.families.qwen3_5.tower:Qwen35Tower",
    encoder=plain_encoder,
    tiny="megatron_dhp.families.qwen3_5.tiny:tiny_model",
    stored_prefixes={},
    other_hosts=(BRIDGE,),
    presets={f"qwen3.5-{size.lower()}": _preset(size) for size in _PUBLISHED},
)
