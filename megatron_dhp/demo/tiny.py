"""Writes a tiny Hugging Face checkpoint of either family, with no download."""

import json
import os
from pathlib import Path
from typing import Any

from megatron_dhp.demo.clips import WORDS
from megatron_dhp.errors import DHPError
from megatron_dhp.files import atomic_write

VOCABULARY_SIZE = 512  # with room to spare, and divisible by any tensor-parallel size that the heads allow

_TURN_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
_MEDIA_TOKENS = {
    "qwen3_vl": {
        "vision_start_token": "<|vision_start|>",
        "vision_end_token": "<|vision_end|>",
        "image_token": "<|image_pad|>",
        "video_token": "<|video_pad|>",
    },
    "internvl": {
        "start_image_token": "<img>",
        "end_image_token": "</img>",
        "context_image_token": "<IMG_CONTEXT>",
        "video_token": "<video>",
    },
}
_MARKS = {
    "qwen3_vl": {kind: f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video")},
    "internvl": {"image": "<IMG_CONTEXT>\n", "video": "<video>\n"},
}
_TEMPLATE = """\
{%- set marks = MARKS -%}
{%- for turn in messages -%}
    {{- "<|im_start|>" ~ turn.role ~ "\\n" -}}
    {%- for part in ([{"type": "text", "text": turn.content}] if turn.content is string else turn.content) -%}
        {{- part.text if part.type == "text" else marks[part.type] -}}
    {%- endfor -%}
    {{- "<|im_end|>\\n" -}}
{%- endfor -%}
{{- "<|im_start|>assistant\\n" if add_generation_prompt else "" -}}
"""
_LANGUAGE_MODEL = {
    "vocab_size": VOCABULARY_SIZE,
    "num_hidden_layers": 4,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 16,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 32768,
}


def write_tiny_model(
    folder: str | os.PathLike[str],
    family: str = "qwen3_vl",
    *,
    weights: bool = False,
    seed: int = 0,
    tied_embeddings: bool = False,
) -> Path:
    """Config, tokenizer, chat template and processor settings; with `weights`, random weights too."""
    if family not in _MEDIA_TOKENS:
        raise DHPError(f"there is no tiny model of the family {family!r}: use {' or '.join(_MEDIA_TOKENS)}")
    folder = Path(folder)
    tokenizer = _tokenizer([*_TURN_TOKENS, *_MEDIA_TOKENS[family].values()])
    ids = {f"{name}_id": tokenizer.token_to_id(token) for name, token in _MEDIA_TOKENS[family].items()}
    language = {
        **_LANGUAGE_MODEL,
        "eos_token_id": tokenizer.token_to_id("<|im_end|>"),
        "tie_word_embeddings": tied_embeddings,
    }
    documents = (_qwen3_vl if family == "qwen3_vl" else _internvl)(language, ids)
    documents["config.json"].update(model_type=family, dtype="float32", tie_word_embeddings=tied_embeddings)
    documents["tokenizer_config.json"] = {
        "tokenizer_class": "Qwen2Tokenizer",
        "eos_token": "<|im_end|>",
        "pad_token": "<|endoftext|>",
        "unk_token": None,
        "extra_special_tokens": _MEDIA_TOKENS[family],
        "model_max_length": language["max_position_embeddings"],
    }
    texts = {name: json.dumps(document, indent=2) + "\n" for name, document in documents.items()}
    texts["tokenizer.json"] = tokenizer.to_str()
    texts["chat_template.jinja"] = _TEMPLATE.replace("MARKS", json.dumps(_MARKS[family]))
    for name, text in texts.items():
        with atomic_write(folder / name) as file:
            file.write(text)
    if weights:
        _write_weights(folder, seed)
    return folder


def _qwen3_vl(language: dict[str, Any], ids: dict[str, int]) -> dict[str, dict[str, Any]]:
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
    tower = {
        "model_type": "qwen3_vl_vision",
        "depth": 3,
        "deepstack_visual_indexes": [0, 1],
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_heads": 2,
        "out_hidden_size": language["hidden_size"],
        "num_position_embeddings": 64,
        "patch_size": 16,
        "spatial_merge_size": 2,
        "temporal_patch_size": 2,
    }
    pixels = {
        "processor_class": "Qwen3VLProcessor",
        "patch_size": 16,
        "merge_size": 2,
        "temporal_patch_size": 2,
        "image_mean": [0.5, 0.5, 0.5],
        "image_std": [0.5, 0.5, 0.5],
    }
    return {
        "config.json": {
            "architectures": ["Qwen3VLForConditionalGeneration"],
            "text_config": {**language, "model_type": "qwen3_vl_text", "rope_parameters": rope},
            "vision_config": tower,
            **ids,
        },
        "preprocessor_config.json": {
            **pixels,
            "image_processor_type": "Qwen2VLImageProcessor",
            "size": {"shortest_edge": 64 * 64, "longest_edge": 256 * 256},
        },
        "video_preprocessor_config.json": {
            **pixels,
            "video_processor_type": "Qwen3VLVideoProcessor",
            "size": {"shortest_edge": 2 * 64 * 64, "longest_edge": 128 * 128 * 128},
            "cap_pixels_per_frame": False,
            "fps": 2,
            "min_frames": 4,
            "max_frames": 128,
        },
    }


def _internvl(language: dict[str, Any], ids: dict[str, int]) -> dict[str, dict[str, Any]]:
    tile, patch = 112, 14
    tokens = (tile // patch // 2) ** 2
    rope = {"rope_type": "default", "rope_theta": 10000.0}
    tower = {
        "model_type": "internvl_vision",
        "num_hidden_layers": 2,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_attention_heads": 2,
        "attention_bias": True,
        "image_size": [tile, tile],
        "patch_size": [patch, patch],
    }
    pixels = {
        "processor_class": "InternVLProcessor",
        "size": {"height": tile, "width": tile},
        "image_mean": [0.485, 0.456, 0.406],
        "image_std": [0.229, 0.224, 0.225],
    }
    return {
        "config.json": {
            "architectures": ["InternVLForConditionalGeneration"],
            "text_config": {**language, "model_type": "qwen2", "rope_parameters": rope},
            "vision_config": tower,
            "image_token_id": ids["context_image_token_id"],
            "image_seq_length": tokens,
            "downsample_ratio": 0.5,
        },
        "processor_config.json": {"processor_class": "InternVLProcessor", "image_seq_length": tokens},
        "preprocessor_config.json": {**pixels, "image_processor_type": "GotOcr2ImageProcessor", "max_patches": 6},
        "video_preprocessor_config.json": {
            **pixels,
            "video_processor_type": "InternVLVideoProcessor",
            "do_sample_frames": True,
            "fps": 1,
        },
    }


def _tokenizer(special: list[str]) -> Any:
    """Every byte is a token, and so are the words of the demo's captions."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    vocabulary = {symbol: number for number, symbol in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    merges = []
    # Words after a space come first, or the merges of a bare word would take them apart.
    for word in [*(f"Ġ{word}" for word in (*WORDS, "seconds")), "user", "assistant", "Frame", "ĊĊ"]:
        for length in range(2, len(word) + 1):
            if word[:length] not in vocabulary:
                vocabulary[word[:length]] = len(vocabulary)
                merges.append((word[: length - 1], word[length - 1]))
    tokenizer = Tokenizer(models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    return tokenizer


def _write_weights(folder: Path, seed: int) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(seed)
        model = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(folder))
        with torch.no_grad():
            for parameter in model.parameters():
                # Biases and norms start out all alike, which would hide a mix-up of them from a test.
                if parameter.min() == parameter.max():
                    parameter.add_(0.02 * torch.randn_like(parameter))
    model.save_pretrained(folder)
