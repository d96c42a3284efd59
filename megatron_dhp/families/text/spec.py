"""Llama, Qwen2 and Qwen3, the last also with experts: what the registry knows of them."""

from megatron_dhp.registry import BRIDGE, PRETRAIN_GPT, Family

FAMILY = Family(
    name="text",
    model_types=("llama", "qwen2", "qwen3", "qwen3_moe"),
    decoders=("llama", "qwen2", "qwen3", "qwen3_moe"),
    processor="megatron_dhp.families.text.processor:TextProcessor",
    tiny="megatron_dhp.families.text.tiny:tiny_model",
    other_hosts=(PRETRAIN_GPT, BRIDGE),
)
