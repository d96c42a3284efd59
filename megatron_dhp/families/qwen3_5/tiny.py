"""A tiny Qwen3.5, dense or with experts, with or without its tower."""

from dataclasses import replace

from megatron_dhp.families.qwen3_vl import tiny as qwen3_vl
from megatron_dhp.models.tiny import DECODER, EXPERTS, TinyModel

_ROTARY = {"rope_type": "default", "rope_theta": 10000.0, "partial_rotary_factor": 0.25}
_DECODER = {
    **DECODER,
    "head_dim": 32,
    "rope_parameters": {**_ROTARY, "mrope_section": [2, 1, 1], "mrope_interleaved": True},
    "layer_types": ["linear_attention", "linear_attention", "linear_attention", "full_attention"],
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_conv_kernel_dim": 4,
}
_SPARSE_DECODER = {
    **{key: value for key, value in _DECODER.items() if key != "intermediate_size"},
    **EXPERTS,
    "shared_expert_intermediate_size": 40,
}


def tiny_text_model(model_type: str) -> TinyModel:
    sparse = "moe" in model_type
    return TinyModel(
        decoder={**(_SPARSE_DECODER if sparse else _DECODER), "model_type": model_type},
        config={"architectures": [f"Qwen3_5{'Moe' * sparse}ForCausalLM"]},
        # With transformers' initial rates a state is forgotten within a token, and a test could not see it.
        weight_ranges={"A_log": (-5.0, 0.0)},
    )


def tiny_model(model_type: str) -> TinyModel:
    text = tiny_text_model(f"{model_type}_text")
    return replace(
        qwen3_vl.tiny_model("qwen3_vl"),
        decoder=text.decoder,
        config={
            "architectures": [f"Qwen3_5{'Moe' * ('moe' in model_type)}ForConditionalGeneration"],
            "vision_config": {**qwen3_vl.TOWER, "model_type": f"{model_type}_vision"},
        },
        weight_ranges=text.weight_ranges,
    )
