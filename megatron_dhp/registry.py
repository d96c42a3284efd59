"""The model families, and which of them a checkpoint belongs to. It imports neither torch nor transformers.

Training, `index`, `check`, `simulate` and `export` all ask here, so they accept and refuse the same checkpoints.
"""

import math
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import entry_points
from typing import Any, NamedTuple

from megatron_dhp.errors import DHPError
from megatron_dhp.hf_checkpoint import Checkpoint, ConfigSection

ENTRY_POINT_GROUP = "megatron_dhp.families"
PRETRAIN_VLM, PRETRAIN_GPT, BRIDGE = "pretrain_vlm.py", "Megatron-LM's pretrain_gpt.py", "Megatron-Bridge"

_BUILT_IN = (
    "megatron_dhp.families.qwen3_vl.spec:FAMILY",
    "megatron_dhp.families.qwen3_vl.spec:MOE_FAMILY",
    "megatron_dhp.families.qwen3_5.spec:FAMILY",
    "megatron_dhp.families.qwen3_5.spec:TEXT_FAMILY",
    "megatron_dhp.families.qwen2_5_vl.spec:FAMILY",
    "megatron_dhp.families.internvl.spec:FAMILY",
    "megatron_dhp.families.smolvlm.spec:FAMILY",
    "megatron_dhp.families.text.spec:FAMILY",
)
_ROTARY_TYPES = ("default", "dynamic", "linear", "llama3", "yarn")
_DIMENSIONS = (
    *("num_hidden_layers", "depth", "hidden_size", "intermediate_size", "vocab_size", "max_position_embeddings"),
    *("num_attention_heads", "num_key_value_heads", "num_heads", "head_dim"),
    *("num_experts", "num_local_experts", "num_experts_per_tok", "decoder_sparse_step"),
    *("moe_intermediate_size", "shared_expert_intermediate_size", "full_attention_interval"),
    *("linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim"),
    "linear_conv_kernel_dim",
)


@dataclass(frozen=True, kw_only=True)
class Encoder:
    """The dimensions of a vision encoder, and how it turns pixels into tokens."""

    layers: int
    hidden: int
    ffn_hidden: int
    patch: int  # pixels along a patch's side
    merge: int = 1  # patches along the side of what becomes one token
    frames_per_span: int = 1  # video frames that are encoded together, into the tokens of one
    tile: int = 0  # pixels along a tile's side, where the encoder takes tiles of one size only
    deepstack_levels: int = 0  # further feature sets, added after the first decoder layers
    gated_mlp: bool = False
    windowed_layers: int = 0  # those that attend within windows of a frame
    window: int = 0  # patches along a window's side

    @property
    def patch_width(self) -> int:
        """Values in a row of the encoder's input."""
        return 3 * self.frames_per_span * self.patch**2

    @property
    def patches_per_token(self) -> int:
        return self.merge**2

    @property
    def pixels_per_token(self) -> int:
        return (self.patch * self.merge) ** 2

    @property
    def tile_tokens(self) -> int:
        return math.ceil(self.tile // self.patch / self.merge) ** 2


class Preset(NamedTuple):
    """The dimensions of a published checkpoint, so that `simulate` can price it with no download."""

    hub_name: str
    config: Mapping[str, object]


@dataclass(frozen=True, kw_only=True)
class Family:
    """All that is particular to one kind of model. Parts that need torch are dotted paths, `package.module:Name`."""

    name: str
    model_types: tuple[str, ...]  # the values of `model_type` in its config.json
    decoders: tuple[str, ...]  # those of its language model, whose layers must compute what Llama's or Qwen's do
    gated: bool = False  # those are Qwen3.5's: gated delta nets and attention, zero-centred norms, partial rotary
    rotary_types: tuple[str, ...] = _ROTARY_TYPES  # the values of `rope_type` that it takes
    processor: str  # a subclass of data.processors.Processor
    tower: str | None = None  # a subclass of models.tower.VisionTower
    encoder: Callable[[Checkpoint], Encoder] | None = None  # reads the tower's dimensions, and may refuse them
    tiny: str | None = None  # a function from a model type to a models.tiny.TinyModel
    stored_prefixes: Mapping[str, str] = field(default_factory=dict)  # tensors' names: in files, and in the model
    untrained_prefixes: tuple[str, ...] = ()  # of tensors that transformers passes over, and `export` copies
    extra_files: tuple[str, ...] = ()  # names that `export` copies besides the usual ones of tokenizers and processors
    presets: Mapping[str, Preset] = field(default_factory=dict)
    other_hosts: tuple[str, ...] = ()  # those that train it with a model of their own
    refusals: Mapping[str, str] = field(default_factory=dict)  # advice for related model types that it does not take

    def __post_init__(self) -> None:
        if (self.tower is None) != (self.encoder is None):
            raise DHPError(f"the family {self.name} has only one of `tower` and `encoder`: give both, or neither")


def load(path: str) -> Any:
    """Import what a dotted path names."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise DHPError(f"cannot import {path} ({error}): install what it needs, or correct its family") from error


@cache
def families() -> Mapping[str, Family]:
    """The built-in families and those of installed packages, by model type."""
    found: dict[str, Family] = {}
    for path in (*_BUILT_IN, *(point.value for point in entry_points(group=ENTRY_POINT_GROUP))):
        family = load(path)
        if not isinstance(family, Family):
            raise DHPError(
                f"the entry point {path} is of type {type(family).__name__}: name a megatron_dhp.registry.Family"
            )
        for model_type in family.model_types:
            if found.setdefault(model_type, family) is not family:
                raise DHPError(
                    f"the families {found[model_type].name} and {family.name} ({path}) both claim the model type "
                    f"{model_type!r}: uninstall one"
                )
    return found


def presets() -> dict[str, Preset]:
    return {name: preset for family in families().values() for name, preset in family.presets.items()}


def family_of(checkpoint: Checkpoint) -> Family:
    """The family that trains this checkpoint. If none does, the error says why."""
    family = families().get(checkpoint.model_type)
    if family is None:
        advice = {kind: text for one in families().values() for kind, text in one.refusals.items()}
        remedy = f"use one of type {', '.join(families())}, or install a package that registers its family"
        raise DHPError(
            f"{checkpoint.name} is a model of type {checkpoint.model_type!r}, which no family trains: "
            f"{advice.get(checkpoint.model_type, remedy)}"
        )
    text = checkpoint.text
    text.require("model_type", *family.decoders)
    if family.gated:
        _require_gated_layers(text)
    else:
        _require_plain_attention(text)
    text.require("hidden_act", "silu")
    text.require("attention_dropout", 0)
    rotary = text.section("rope_scaling") or text.section("rope_parameters")
    for key in ("rope_type", "type"):
        rotary.require(key, *family.rotary_types)
    for section in (text, rotary):
        if not family.gated:
            section.require("partial_rotary_factor", 1)
        section.number("rope_theta")
    for key in ("factor", "low_freq_factor", "high_freq_factor", "attention_factor", "beta_fast", "beta_slow"):
        rotary.number(key)
    text.number("rms_norm_eps")
    _require_dimensions(checkpoint)
    _require_plain_experts(text)
    for section in (checkpoint.config, text):
        section.require("is_causal", True)
        if section.get("quantization_config"):  # its tensors may have the right shapes, and mean nothing unscaled
            raise DHPError(
                f"{checkpoint.name} is quantized ({section.prefix}quantization_config), and only full weights can be "
                "trained: use the checkpoint that it was made from"
            )
    if family.encoder:
        family.encoder(checkpoint)
    return family


def encoder_of(checkpoint: Checkpoint) -> Encoder | None:
    """The vision encoder of any checkpoint. Without a family, it is read from the keys that most configs use."""
    family, vision = families().get(checkpoint.model_type), checkpoint.vision
    if family and family.encoder:
        return family.encoder(checkpoint)
    if not vision:
        return None
    shrink = checkpoint.config.get("downsample_ratio")
    merge = round(1 / shrink) if isinstance(shrink, float) and 1 / 64 <= shrink <= 1 else 1
    levels = vision.get("deepstack_visual_indexes")
    hidden = vision.count("embed_dim", "hidden_size")  # where there are both, the second is the output's width
    return Encoder(
        layers=vision.count("depth", "num_hidden_layers"),
        hidden=hidden,
        ffn_hidden=vision.count("intermediate_size", default=4 * hidden),
        patch=vision.count("patch_size"),
        merge=vision.count("spatial_merge_size", default=merge),
        frames_per_span=vision.count("temporal_patch_size", default=1),
        tile=vision.count("image_size", default=0),
        deepstack_levels=len(levels) if isinstance(levels, list) else 0,
    )


_HOSTS_OF_WINDOWED = {"gpt_oss": (PRETRAIN_GPT, BRIDGE), "gemma3_text": (BRIDGE,)}


def hosts_of(checkpoint: Checkpoint) -> tuple[str, ...]:
    """The hosts under which DHP can train this checkpoint. If there is none, the error says why."""
    try:
        return (PRETRAIN_VLM, *family_of(checkpoint).other_hosts)
    except DHPError:
        if checkpoint.model_type in _HOSTS_OF_WINDOWED and not checkpoint.text.get("use_bidirectional_attention"):
            return _HOSTS_OF_WINDOWED[checkpoint.model_type]
        if checkpoint.model_type in ("deepseek_v2", "deepseek_v3"):  # without that rank Bridge has a class of its own
            return (PRETRAIN_GPT, BRIDGE) if checkpoint.text.get("q_lora_rank") else (PRETRAIN_GPT,)
        _require_plain_attention(checkpoint.text)
        if checkpoint.text is not checkpoint.config or checkpoint.vision or checkpoint.config.get("is_encoder_decoder"):
            raise
        if "ForMaskedLM" in str(checkpoint.config.get("architectures")):  # an encoder, whose attention is not causal
            raise
    return PRETRAIN_GPT, BRIDGE  # they build a plain decoder, dense or with experts, from their own settings


def _require_dimensions(checkpoint: Checkpoint) -> None:
    """Refuse stated dimensions from which no model can be built. Transformers has defaults for the rest."""
    for section in (checkpoint.text, checkpoint.vision):
        for key in _DIMENSIONS:
            if key in section and (type(section[key]) is not int or section[key] < 1):
                raise DHPError(
                    f"{section.source}: {section.prefix}{key} is {section[key]!r:.60}; give a whole number above 0"
                )
    text, vision = checkpoint.text, checkpoint.vision
    for section, whole, part in (
        (text, "num_attention_heads", "num_key_value_heads"),
        (text, "linear_num_value_heads", "linear_num_key_heads"),
        (vision, "hidden_size", "num_attention_heads"),
        (vision, "hidden_size", "num_heads"),
    ):
        if section.get(whole, 0) % section.get(part, 1):
            raise DHPError(
                f"{section.source}: {section.prefix}{part} is {section[part]}, which does not divide {whole} "
                f"{section[whole]}; correct the file"
            )


def _require_plain_experts(text: ConfigSection) -> None:
    """Refuse experts that Megatron's cannot stand in for."""
    if not (experts := text.count("num_experts", "num_local_experts", default=0)):
        return
    text.require("attention_bias", False)  # Megatron's switch for it would give the routers one too
    fewest = 1 if text.get("model_type") == "qwen3_moe" and not text.get("norm_topk_prob") else 2
    if not fewest <= (chosen := text.get("num_experts_per_tok", fewest)) <= experts:
        raise DHPError(
            f"{text.source}: {text.prefix}num_experts_per_tok is {chosen}, and this router can be trained with "
            f"{fewest} to {experts}; correct the file"
        )
    if text.get("router_aux_loss_coef") != 0:
        text.number("router_aux_loss_coef")


def _require_gated_layers(text: ConfigSection) -> None:
    text.require("attention_bias", False)
    kinds, known = text.get("layer_types", []), ("linear_attention", "full_attention")
    if not isinstance(kinds, list) or any(kind not in known for kind in kinds):
        raise DHPError(f"{text.source}: {text.prefix}layer_types is {kinds!r:.60}; list only {' and '.join(known)}")
    for section in (text, text.section("rope_scaling"), text.section("rope_parameters")):
        share = section.number("partial_rotary_factor")
        width = int(text.count("head_dim", default=256) * (share or 1))
        if share and (share > 1 or width < 2 or width % 2):
            raise DHPError(
                f"{text.source}: {section.prefix}partial_rotary_factor is {share}; give a share of head_dim that is "
                "a whole number of pairs"
            )


def _require_plain_attention(text: ConfigSection) -> None:
    """Refuse layers that a plain decoder would train as full causal attention."""
    kinds = text.get("layer_types")
    obstacles = {
        "kv_lora_rank": "multi-latent attention",
        "linear_num_key_heads": "linear attention",
        "hybrid_override_pattern": "state-space layers",
        "mamba_d_state": "state-space layers",
        "state_size": "state-space layers",
        "attn_logit_softcapping": "capped attention logits",
    }
    if isinstance(kinds, list) and any(kind != "full_attention" for kind in kinds):
        obstacles["layer_types"] = "layers other than full attention"
    # Qwen's configs state a window that is off unless a switch turns it on.
    if text.get("use_sliding_window", not str(text.get("model_type")).startswith("qwen")) and kinds is None:
        obstacles["sliding_window"] = obstacles["use_sliding_window"] = "a sliding window"
    for key, obstacle in obstacles.items():
        if text.get(key):
            raise DHPError(
                f"{text.source} calls for {obstacle} ({text.prefix}{key}), which DHP does not build from "
                "this checkpoint: use another one"
            )
