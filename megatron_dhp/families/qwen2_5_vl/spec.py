"""Qwen2.5-VL: what the registry knows of it."""

from megatron_dhp.errors import DHPError
from megatron_dhp.hf_checkpoint import Checkpoint, ConfigSection
from megatron_dhp.registry import Encoder, Family, Preset

# Here and below, the defaults are transformers'.
DEFAULT_SECTIONS = (16, 24, 24)  # pairs of channels that time, height and width turn
_DEFAULT_FULL_LAYERS = (7, 15, 23, 31)


def tokens_per_second(checkpoint: Checkpoint) -> int:
    """How far the position in time moves for each second of video."""
    return checkpoint.vision.count("tokens_per_second", default=4)


def _encoder(checkpoint: Checkpoint) -> Encoder:
    vision = checkpoint.vision
    _require_whole_sections(checkpoint.text)
    vision.number("tokens_per_second")
    tokens_per_second(checkpoint)
    layers, patch = vision.count("depth", default=32), vision.count("patch_size", default=14)
    merge = vision.count("spatial_merge_size", default=2)
    if (window := vision.number("window_size", 112) or 0) < patch * merge:
        raise DHPError(f"{vision.source}: {vision.prefix}window_size is {window}; give {patch * merge} pixels or more")
    full = _whole_numbers(vision, "fullatt_block_indexes", _DEFAULT_FULL_LAYERS)
    return Encoder(
        layers=layers,
        hidden=vision.count("hidden_size", default=3584),
        ffn_hidden=vision.count("intermediate_size", default=3420),
        patch=patch,
        merge=merge,
        frames_per_span=vision.count("temporal_patch_size", default=2),
        gated_mlp=True,
        windowed_layers=len(set(range(layers)) - set(full)),
        window=int(window) // (patch * merge) * merge,
    )


def _require_whole_sections(text: ConfigSection) -> None:
    width = text.count("hidden_size", default=8192) // text.count("num_attention_heads", default=64)
    text.require("head_dim", width)  # its attention has no other
    rotary = text.section("rope_scaling") or text.section("rope_parameters")
    if 2 * sum(sections := _whole_numbers(rotary, "mrope_section", DEFAULT_SECTIONS)) != width:
        raise DHPError(
            f"{rotary.source}: {rotary.prefix}mrope_section is {sections!r:.60}; give numbers that add up to "
            f"{width / 2:g}, half of a head"
        )


def _whole_numbers(section: ConfigSection, key: str, default: tuple[int, ...]) -> list[int]:
    numbers = section.get(key, list(default))
    if not isinstance(numbers, list) or any(type(number) is not int or number < 0 for number in numbers):
        raise DHPError(f"{section.source}: {section.prefix}{key} is {numbers!r:.60}; give a list of whole numbers")
    return numbers


def _preset(size: str, *, layers: int, hidden: int, ffn: int, heads: int, groups: int, encoder_ffn: int) -> Preset:
    smallest = size == "3B"
    config = {
        "model_type": "qwen2_5_vl",
        **{"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": ffn},
        **{"num_attention_heads": heads, "num_key_value_heads": groups},
        **{"vocab_size": 151936 if smallest else 152064, "tie_word_embeddings": smallest},
        "vision_config": {"hidden_size": 1280, "intermediate_size": encoder_ffn, "tokens_per_second": 2},
    }
    return Preset(f"Qwen/Qwen2.5-VL-{size}-Instruct", config)


FAMILY = Family(
    name="qwen2_5_vl",
    model_types=("qwen2_5_vl",),
    decoders=("qwen2_5_vl_text", "qwen2_5_vl"),  # published configs are flat
    # "mrope" is an old name of the default. Dynamic scaling would depend on a video's duration, which no length bounds.
    rotary_types=("default", "mrope", "linear", "llama3", "yarn"),
    processor="megatron_dhp.families.qwen2_5_vl.processor:Qwen25VLProcessor",
    tower="megatron_dhp.families.qwen2_5_vl.tower:Qwen25VLTower",
    encoder=_encoder,
    tiny="megatron_dhp.families.qwen2_5_vl.tiny:tiny_model",
    stored_prefixes={part: f"language_model.{part}" for part in ("embed_tokens.", "layers.", "norm.")},
    presets={
        "qwen2.5-vl-3b": _preset("3B", layers=36, hidden=2048, ffn=11008, heads=16, groups=2, encoder_ffn=3420),
        "qwen2.5-vl-7b": _preset("7B", layers=28, hidden=3584, ffn=18944, heads=28, groups=4, encoder_ffn=3420),
        "qwen2.5-vl-32b": _preset("32B", layers=64, hidden=5120, ffn=27648, heads=40, groups=8, encoder_ffn=3456),
        "qwen2.5-vl-72b": _preset("72B", layers=80, hidden=8192, ffn=29568, heads=64, groups=8, encoder_ffn=3456),
    },
)
