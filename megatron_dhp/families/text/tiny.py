"""A tiny Llama, with Llama 3's chat format and rotary scaling, a tiny Qwen2, and Qwen3 with YaRN or experts."""

from megatron_dhp.models.tiny import DECODER, EXPERTS, TinyModel

_SCALED = {"rope_theta": 10000.0, "factor": 8.0, "original_max_position_embeddings": 64}
_LLAMA_TEMPLATE = """\
{{- bos_token -}}
{%- for turn in messages -%}
    {{- "<|start_header_id|>" ~ turn.role ~ "<|end_header_id|>\\n\\n" ~ turn.content | trim ~ "<|eot_id|>" -}}
{%- endfor -%}
{{- "<|start_header_id|>assistant<|end_header_id|>\\n\\n" if add_generation_prompt else "" -}}
"""


def tiny_model(model_type: str) -> TinyModel:
    if model_type == "qwen3_moe":
        decoder = {**DECODER, **EXPERTS, "norm_topk_prob": True}
        return TinyModel(decoder=decoder, config={"architectures": ["Qwen3MoeForCausalLM"]})
    config = {"architectures": [f"{model_type.capitalize()}ForCausalLM"]}
    if model_type == "qwen2":
        return TinyModel(decoder=DECODER, config=config)
    if model_type == "qwen3":
        yarn = {**_SCALED, "rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 2048}
        return TinyModel(decoder={**DECODER, "rope_parameters": yarn}, config=config)
    rotary = {**_SCALED, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    return TinyModel(
        decoder={**DECODER, "rope_parameters": rotary},
        config=config,
        special_tokens=("<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
        decoder_token_ids={"bos_token_id": "<|begin_of_text|>", "pad_token_id": "<|eot_id|>"},
        tokenizer_config={
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": "<|begin_of_text|>",
            "eos_token": "<|eot_id|>",
            "pad_token": "<|eot_id|>",
        },
        chat_template=_LLAMA_TEMPLATE,
    )
