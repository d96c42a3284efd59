"""A tiny Qwen3-VL, dense or with experts."""

from dataclasses import replace

from megatron_dhp.models.tiny import (
    CHATML_TOKENIZER,
    CHATML_TOKENS,
    DECODER,
    EXPERTS,
    HIDDEN_SIZE,
    TinyModel,
    chatml_template,
)

_MEDIA_TOKENS = {
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
}
_ROTARY = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
TOWER = {
    "depth": 3,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_heads": 2,
    "out_hidden_size": HIDDEN_SIZE,
    "num_position_embeddings": 64,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
}
_TOWER = {"model_type": "qwen3_vl_vision", **TOWER, "deepstack_visual_indexes": [0, 1]}
_PIXELS = {
    "processor_class": "Qwen3VLProcessor",
    "patch_size": 16,
    "merge_size": 2,
    "temporal_patch_size": 2,
    "image_mean": [0.5, 0.5, 0.5],
    "image_std": [0.5, 0.5, 0.5],
}


def tiny_model(model_type: str) -> TinyModel:
    marks = {kind: f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video")}
    return TinyModel(
        decoder={**DECODER, "model_type": "qwen3_vl_text", "rope_parameters": _ROTARY},
        config={"architectures": ["Qwen3VLForConditionalGeneration"], "vision_config": _TOWER},
        special_tokens=(*CHATML_TOKENS, *_MEDIA_TOKENS.values()),
        token_ids={f"{name}_id": token for name, token in _MEDIA_TOKENS.items()},
        tokenizer_config={**CHATML_TOKENIZER, "extra_special_tokens": _MEDIA_TOKENS},
        chat_template=chatml_template(**marks),
        processor_files={
            "preprocessor_config.json": {
                **_PIXELS,
                "image_processor_type": "Qwen2VLImageProcessor",
                "size": {"shortest_edge": 64 * 64, "longest_edge": 256 * 256},
            },
            "video_preprocessor_config.json": {
                **_PIXELS,
                "video_processor_type": "Qwen3VLVideoProcessor",
                "size": {"shortest_edge": 2 * 64 * 64, "longest_edge": 128 * 128 * 128},
                "cap_pixels_per_frame": False,
                "fps": 2,
                "min_frames": 4,
                "max_frames": 128,
            },
        },
    )


def tiny_sparse_model(model_type: str) -> TinyModel:
    dense, tower = tiny_model("qwen3_vl"), {**_TOWER, "model_type": "qwen3_vl_moe_vision"}
    return replace(
        dense,
        decoder={**dense.decoder, **EXPERTS, "model_type": "qwen3_vl_moe_text"},
        config={"architectures": ["Qwen3VLMoeForConditionalGeneration"], "vision_config": tower},
    )
