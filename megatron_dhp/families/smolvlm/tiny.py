"""A tiny SmolVLM, and a tiny SmolVLM2, which also takes video."""

from megatron_dhp.models.tiny import CHATML_TOKENS, DECODER, Document, TinyModel

_TILE, _PATCH, _MERGE = 64, 8, 2
_NAMED_TOKENS = {
    "fake_image_token": "<fake_token_around_image>",
    "global_image_token": "<global-img>",
    "image_token": "<image>",
    "end_of_utterance_token": "<end_of_utterance>",
}
_TILE_TOKENS = tuple(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7))
_TOWER = {
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "image_size": _TILE,
    "patch_size": _PATCH,
}
# Like the published templates, it has no mark for a video: transformers' processor brings a template of its own.
_TEMPLATE = """\
{{- "<|im_start|>" -}}
{%- for turn in messages -%}
    {%- set parts = [{"type": "text", "text": turn.content}] if turn.content is string else turn.content -%}
    {{- turn.role | capitalize ~ (":" if parts[0].type == "image" else ": ") -}}
    {%- for part in parts -%}
        {{- {"text": part.text, "image": "<image>"}.get(part.type, "") -}}
    {%- endfor -%}
    {{- "<end_of_utterance>\\n" -}}
{%- endfor -%}
{{- "Assistant:" if add_generation_prompt else "" -}}
"""


def tiny_model(model_type: str) -> TinyModel:
    name = "SmolVLM" if model_type == "smolvlm" else "Idefics3"
    processor = {"processor_class": f"{name}Processor"}
    pixels: Document = {
        **processor,
        "image_processor_type": f"{name}ImageProcessor",
        "do_image_splitting": True,
        "size": {"longest_edge": 2 * _TILE},
        "max_image_size": {"longest_edge": _TILE},
        "resample": 1,  # Lanczos
        "image_mean": [0.5, 0.5, 0.5],
        "image_std": [0.5, 0.5, 0.5],
    }
    if model_type == "smolvlm":
        pixels = {**pixels, "video_sampling": {"fps": 1, "max_frames": 64, "video_size": {"longest_edge": _TILE}}}
    return TinyModel(
        decoder={**DECODER, "model_type": "llama"},
        config={"architectures": [f"{name}ForConditionalGeneration"], "vision_config": _TOWER, "scale_factor": _MERGE},
        special_tokens=(*CHATML_TOKENS, *_NAMED_TOKENS.values(), *_TILE_TOKENS),
        decoder_token_ids={"pad_token_id": "<|im_end|>"},
        token_ids={"image_token_id": "<image>", "pad_token_id": "<|im_end|>"},
        tokenizer_config={
            "tokenizer_class": "GPT2Tokenizer",
            "bos_token": "<|im_start|>",
            "eos_token": "<end_of_utterance>",
            "pad_token": "<|im_end|>",
            "unk_token": "<|endoftext|>",
            "extra_special_tokens": _NAMED_TOKENS,
        },
        chat_template=_TEMPLATE,
        processor_files={
            "processor_config.json": {**processor, "image_seq_len": (_TILE // _PATCH // _MERGE) ** 2},
            "preprocessor_config.json": pixels,
        },
    )
