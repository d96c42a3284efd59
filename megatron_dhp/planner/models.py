"""A model's dimensions, from a preset or a Hugging Face config.json, without transformers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_dhp.errors import DHPError
from megatron_dhp.files import load_json
from megatron_dhp.planner.checks import whole_number
from megatron_dhp.planner.shapes import ModelShape, VisionShape

TOKENS_PER_FRAME = 256  # of a video whose size is not known


@dataclass(frozen=True, kw_only=True)
class Encoding:
    """How pixels become tokens."""

    patches_per_token: int = 4
    pixels_per_token: int = 1024
    frames_per_span: int = 2  # video frames that are encoded together, into the tokens of one
    tile_tokens: int = 0  # where the encoder takes tiles of one size only


@dataclass(frozen=True, kw_only=True)
class Model:
    name: str
    shape: ModelShape
    parameters: float
    checkpoint: str  # the folder or hub name that has its processor
    encoding: Encoding = Encoding()
    experts: int | None = None
    deepstack_layers: int = 0


_TEXT_KEYS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")


def _qwen3_vl(text: tuple[int, ...], vision: tuple[int, int, int], *, tied: bool) -> dict[str, Any]:
    return {
        "tie_word_embeddings": tied,
        "text_config": {**dict(zip(_TEXT_KEYS, text, strict=True)), "head_dim": 128, "vocab_size": 151936},
        "vision_config": {
            **dict(zip(("depth", "hidden_size", "intermediate_size"), vision, strict=True)),
            **{"patch_size": 16, "temporal_patch_size": 2, "spatial_merge_size": 2},
        },
    }


def _internvl3(text: tuple[int, ...]) -> dict[str, Any]:
    return {
        "downsample_ratio": 0.5,
        "text_config": {**dict(zip(_TEXT_KEYS, text, strict=True)), "vocab_size": 151674},
        "vision_config": {
            **{"num_hidden_layers": 24, "hidden_size": 1024, "intermediate_size": 4096},
            **{"patch_size": 14, "image_size": 448},
        },
    }


PRESETS = {
    "qwen3-vl-2b": ("Qwen/Qwen3-VL-2B-Instruct", _qwen3_vl((28, 2048, 6144, 16, 8), (24, 1024, 4096), tied=True)),
    "qwen3-vl-4b": ("Qwen/Qwen3-VL-4B-Instruct", _qwen3_vl((36, 2560, 9728, 32, 8), (24, 1024, 4096), tied=True)),
    "qwen3-vl-8b": ("Qwen/Qwen3-VL-8B-Instruct", _qwen3_vl((36, 4096, 12288, 32, 8), (27, 1152, 4304), tied=False)),
    "internvl3-2b": ("OpenGVLab/InternVL3-2B-hf", _internvl3((28, 1536, 8960, 12, 2))),
    "internvl3-8b": ("OpenGVLab/InternVL3-8B-hf", _internvl3((28, 3584, 18944, 28, 4))),
}


def load_model(source: str) -> Model:
    """`source` is a config.json, a folder that has one, or a preset's name or hub name in any case."""
    path = Path(source).expanduser()
    if not path.exists():
        for name, (checkpoint, config) in PRESETS.items():
            if source.lower().replace("_", "-") in (name, checkpoint.lower()):
                return _model(name, checkpoint, config)
        raise DHPError(
            f"--model {source} is neither a file nor a preset; give a config.json or one of {', '.join(PRESETS)}"
        )
    return read_model(path)


def read_model(path: Path) -> Model:
    """`path` is a config.json, or a folder that has one."""
    name = str(path)
    path = path / "config.json" if path.is_dir() else path
    config = load_json(path)
    try:
        return _model(name, str(path.parent), config)
    except DHPError as error:
        raise DHPError(f"{path}: {error}") from None


def _model(name: str, checkpoint: str, config: Any) -> Model:
    if not isinstance(config, Mapping):
        raise DHPError("it is not an object of keys and values; give a Hugging Face config.json")
    text = _section(config, "text_config") or _section(config, "llm_config") or config
    hidden, heads = _count(text, "hidden_size"), _count(text, "num_attention_heads")
    experts = _count(text, "num_experts", "num_local_experts", "n_routed_experts", default=0)
    vision, encoding = _vision(config)
    shape = ModelShape(
        layers=_count(text, "num_hidden_layers"),
        hidden=hidden,
        ffn_hidden=_count(text, "intermediate_size"),
        heads=heads,
        kv_heads=_count(text, "num_key_value_heads", default=heads),
        head_dim=_count(text, "head_dim", default=hidden // heads),
        vocab=_count(text, "vocab_size"),
        gated_mlp=text.get("hidden_act", "silu") not in ("gelu", "gelu_new", "relu", "relu2"),
        moe_top_k=_count(text, "num_experts_per_tok") if experts else 0,
        moe_ffn_hidden=_count(text, "moe_intermediate_size", default=0) if experts else 0,
        vision=vision,
    )
    unvisited = 3 * hidden * (shape.moe_ffn_hidden or shape.ffn_hidden) * (experts - shape.moe_top_k)
    tied = config.get("tie_word_embeddings") or text.get("tie_word_embeddings")
    parameters = shape.layers * (shape.layer_weights + unvisited) + (1 if tied else 2) * hidden * shape.vocab
    if vision:
        parameters += vision.layers * vision.hidden * (4 * vision.hidden + 2 * vision.ffn_hidden)
    deepstack = _section(config, "vision_config").get("deepstack_visual_indexes")
    return Model(
        name=name,
        shape=shape,
        parameters=parameters,
        checkpoint=checkpoint,
        encoding=encoding,
        experts=experts or None,
        deepstack_layers=len(deepstack) if isinstance(deepstack, list) else 0,
    )


def _vision(config: Mapping[str, Any]) -> tuple[VisionShape | None, Encoding]:
    if not (vision := _section(config, "vision_config")):
        return None, Encoding()
    patch, frames = _count(vision, "patch_size"), _count(vision, "temporal_patch_size", default=1)
    shrink = config.get("downsample_ratio")
    merge = round(1 / shrink) if isinstance(shrink, float) and 0 < shrink <= 1 else 1
    merge = _count(vision, "spatial_merge_size", default=merge)
    encoding = Encoding(
        patches_per_token=merge**2,
        pixels_per_token=(patch * merge) ** 2,
        frames_per_span=frames,
        tile_tokens=math.ceil(_count(vision, "image_size", default=0) / (patch * merge)) ** 2,
    )
    shape = VisionShape(
        layers=_count(vision, "depth", "num_hidden_layers"),
        hidden=_count(vision, "hidden_size"),
        ffn_hidden=_count(vision, "intermediate_size"),
        patch_width=3 * frames * patch**2,
        patches_per_frame=(encoding.tile_tokens or TOKENS_PER_FRAME * frames) * merge**2,
    )
    return shape, encoding


def _section(config: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    if not isinstance(section := config.get(key) or {}, Mapping):
        raise DHPError(f"{key} is {section!r}; give an object of keys and values")
    return section


def _count(section: Mapping[str, Any], *keys: str, default: int | None = None) -> int:
    """The first of these keys that is set. A height and width give their first."""
    for key in keys:
        if value := section.get(key):
            return whole_number(key, value[0] if isinstance(value, list) else value)
    if default is None:
        raise DHPError(f"it lacks {' or '.join(keys)}; give a Hugging Face config.json that states the dimensions")
    return default
