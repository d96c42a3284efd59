"""A tiny InternVL3."""

from megatron_dhp.models.tiny import CHATML_TOKENIZER, CHATML_TOKENS, DECODER, TinyModel, chatml_template

_TILE, _PATCH = 112, 14
_TILE_TOKENS = (_TILE // _PATCH // 2) ** 2
_MEDIA_TOKENS = {
    "start_image_token": "<img>",
    "end_image_token": "</img>",
    "context_image_token": "<IMG_CONTEXT>",
    "video_token": "<video>",
}
_TOWER = {
    "model_type": "internvl_vision",
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "attention_bias": True,
    "image_size": [_TILE, _TILE],
    "patch_size": [_PATCH, _PATCH],
}
_PIXELS = {
    "processor_class": "InternVLProcessor",
    "size": {"height": _TILE, "width": _TILE},
    "image_mean": [0.485, 0.456, 0.406],
    "image_std": [0.229, 0.224, 0.225],
}


def tiny_model(model_type: str) -> TinyModel:
    return TinyModel(
        decoder={**DECODER, "model_type": "qwen2"},
        config={
            "architectures": ["InternVLForConditionalGeneration"],
            "vision_config": _TOWER,
            "image_seq_length": _TILE_TOKENS,
            "downsample_ratio": 0.5,
        },
        special_tokens=(*CHATML_TOKENS, *_MEDIA_TOKENS.values()),
        token_ids={"image_token_id": "<IMG_CONTEXT>"},
        tokenizer_config={**CHATML_TOKENIZER, "extra_special_tokens": _MEDIA_TOKENS},
        chat_template=chatml_template(image="<IMG_CONTEXT>\n", video="<video>\n"),
        processor_files={
            "processor_config.json": {"processor_class": "InternVLProcessor", "image_seq_length": _TILE_TOKENS},
            "preprocessor_config.json": {**_PIXELS, "image_processor_type": "GotOcr2ImageProcessor", "max_patches": 6},
            "video_preprocessor_config.json": {
                **_PIXELS,
                "video_processor_type": "InternVLVideoProcessor",
                "do_sample_frames": True,
                "fps": 1,
            },
        },
    )
