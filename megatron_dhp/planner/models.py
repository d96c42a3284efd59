"""The shape and the weights of a model, from any Hugging Face config or a preset."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_dhp import registry
from megatron_dhp.errors import DHPError
from megatron_dhp.hf_checkpoint import Checkpoint, ConfigSection, open_checkpoint
from megatron_dhp.planner.shapes import (
    DELTA,
    DENSE,
    EXPERTS,
    FULL,
    WINDOWED,
    DeltaShape,
    LatentShape,
    ModelShape,
    VisionShape,
)
from megatron_dhp.registry import Encoder

TOKENS_PER_FRAME = 256  # of a video whose size is not known
_UNGATED_ACTIVATIONS = ("gelu", "gelu_new", "relu", "relu2")
_MIXERS = {"linear_attention": DELTA, "sliding_attention": WINDOWED}
# Every so many layers attend fully in these models, where a config has no layer_types.
_FULL_ATTENTION_INTERVALS = {"gemma2": 2, "gpt_oss": 2, "gemma3_text": 6}


@dataclass(frozen=True, kw_only=True)
class Model:
    """What can be known of a model without building it."""

    name: str
    checkpoint: Checkpoint  # a preset's has only a config, and its hub name
    shape: ModelShape
    encoder: Encoder | None
    experts: int | None
    tied_embeddings: bool

    @property
    def deepstack_layers(self) -> int:
        """The decoder layers after which vision features are added."""
        return self.encoder.deepstack_levels if self.encoder else 0

    @property
    def decoder_weights(self) -> int:
        """Those of the language model, with its embedding, its output layer and all experts."""
        layers = round(self.shape.layers * self.shape.stored_layer_weights(self.experts))
        return layers + (1 if self.tied_embeddings else 2) * self.shape.embedding_weights

    @property
    def expert_weights(self) -> int:
        return round(self.shape.layers * self.shape.routed_weights(self.experts))

    @property
    def parameters(self) -> int:
        return self.decoder_weights + (self.shape.vision.weights if self.shape.vision else 0)


def load_model(source: str) -> Model:
    """The model of a config.json, of a folder that has one, or of a preset's name or hub name in any case."""
    path = Path(source).expanduser()
    if path.exists():
        return read_model(path)
    for name, preset in registry.presets().items():
        if source.lower().replace("_", "-") in (name, preset.hub_name.lower()):
            return _model(name, Checkpoint(preset.hub_name, Path(), ConfigSection(preset.config, name), on_hub=True))
    raise DHPError(
        f"--model {source} is neither a file nor a preset; give a config.json or one of {', '.join(registry.presets())}"
    )


def read_model(path: Path) -> Model:
    """The model of a config.json, or of a folder that has one."""
    if not path.exists():  # or it would be taken for a name on the hub
        raise DHPError(f"cannot read {path}: there is no such file or folder; check the path")
    return _model(str(path), open_checkpoint(path))


def vision_shape(
    encoder: Encoder, patches_per_frame: int, *, trainable: bool = True, recompute: bool = False
) -> VisionShape:
    """An encoder's shape, for data whose typical frame has this many patches."""
    return VisionShape(
        layers=encoder.layers,
        hidden=encoder.hidden,
        ffn_hidden=encoder.ffn_hidden,
        patch_width=encoder.patch_width,
        patches_per_frame=patches_per_frame,
        trainable=trainable,
        recompute=recompute,
        patches_per_token=encoder.patches_per_token,
        tiled=bool(encoder.tile),
        deepstack_levels=encoder.deepstack_levels,
        gated_mlp=encoder.gated_mlp,
        windowed_layers=encoder.windowed_layers,
        patches_per_window=encoder.window**2,
    )


def frame_patches(encoder: Encoder, tokens_per_frame: int = TOKENS_PER_FRAME) -> int:
    """The patches that the encoder attends over at once: a tile, or a span of video frames of this many tokens."""
    return (encoder.tile_tokens or tokens_per_frame * encoder.frames_per_span) * encoder.patches_per_token


def _mixers(text: ConfigSection, model_type: str, layers: int) -> dict[str, Any]:
    """The fields of a shape that say what mixes each layer's tokens."""
    delta = None
    if (gated := model_type.startswith(("qwen3_5", "qwen3_next"))) or "linear_num_key_heads" in text:
        delta = DeltaShape(  # the defaults are transformers'
            key_heads=text.count("linear_num_key_heads", default=16),
            value_heads=text.count("linear_num_value_heads", default=32),
            key_dim=text.count("linear_key_head_dim", default=128),
            value_dim=text.count("linear_value_head_dim", default=128),
        )
    slides = text.get("use_sliding_window", not model_type.startswith("qwen"))
    window = text.count("sliding_window", default=0) if slides else 0
    if kinds := text.get("layer_types"):
        if not isinstance(kinds, list) or len(kinds) != layers:
            raise DHPError(f"{text.source}: {text.prefix}layer_types is {kinds!r:.60}; list the {layers} layers' types")
        mixers = "".join(_MIXERS.get(str(kind), FULL) for kind in kinds)
    else:
        usual = 4 if delta else _FULL_ATTENTION_INTERVALS.get(model_type, layers + 1)
        interval = text.count("full_attention_interval", "sliding_window_pattern", default=usual)
        other, first = (DELTA, 0) if delta else (WINDOWED, text.count("max_window_layers", default=0))
        mixers = "".join(other if n > first and n % interval else FULL for n in range(1, layers + 1))
    mixers = mixers.replace(WINDOWED, WINDOWED if window else FULL).replace(DELTA, DELTA if delta else FULL)
    return {
        "mixers": mixers if mixers.strip(FULL) else "",
        "window": window if WINDOWED in mixers else 0,
        "delta": delta if DELTA in mixers else None,
        "gated_attention": gated,
    }


def _latent(text: ConfigSection, heads: int) -> dict[str, Any]:
    latent = LatentShape(
        query_rank=text.count("q_lora_rank", default=0),
        kv_rank=text.count("kv_lora_rank"),
        rotary_dim=text.count("qk_rope_head_dim", default=64),
        value_dim=text.count("v_head_dim", default=128),
    )
    head_dim = text.count("qk_nope_head_dim", default=128) + latent.rotary_dim
    return {"latent": latent, "kv_heads": heads, "head_dim": head_dim}


def _mlps(text: ConfigSection, layers: int, expert_width: int) -> dict[str, Any]:
    """Those that say which layers of a mixture have experts, and which experts are shared."""
    step, first = text.count("decoder_sparse_step", default=1), text.count("first_k_dense_replace", default=0)
    if not isinstance(dense := text.get("mlp_only_layers", []), list):
        raise DHPError(f"{text.source}: {text.prefix}mlp_only_layers is {dense!r:.60}; give a list of layers")
    mlps = "".join(DENSE if n < first or n in dense or (n + 1) % step else EXPERTS for n in range(layers))
    shared = text.count("n_shared_experts", default=0) * expert_width
    return {
        "mlps": mlps if DENSE in mlps else "",
        "shared_ffn_hidden": text.count("shared_expert_intermediate_size", default=shared),
    }


def _model(name: str, checkpoint: Checkpoint) -> Model:
    text, encoder = checkpoint.text, registry.encoder_of(checkpoint)
    hidden, heads = (
        text.count("hidden_size", "n_embd", "d_model"),
        text.count("num_attention_heads", "n_head", "n_heads"),
    )
    experts = text.count("num_experts", "num_local_experts", "n_routed_experts", default=0)
    expert_width = text.count("moe_intermediate_size", default=0) if experts else 0
    dimensions: dict[str, Any] = {
        "layers": text.count("num_hidden_layers", "n_layer", "n_layers", "num_layers"),
        "ffn_hidden": text.count(
            "intermediate_size", "ffn_hidden_size", "ffn_dim", "n_inner", default=expert_width or 4 * hidden
        ),
        "kv_heads": text.count("num_key_value_heads", default=heads),
        "head_dim": text.count("head_dim", default=hidden // heads),
        "vocab": text.count("vocab_size"),
        "moe_top_k": text.count("num_experts_per_tok") if experts else 0,
    }
    parts = _mixers(text, str(text.get("model_type", checkpoint.model_type)), dimensions["layers"])
    parts |= _mlps(text, dimensions["layers"], expert_width) if experts else {}
    parts |= _latent(text, heads) if "kv_lora_rank" in text else {}
    try:
        shape = ModelShape(
            hidden=hidden,
            heads=heads,
            moe_ffn_hidden=expert_width,
            gated_mlp=text.get("hidden_act", text.get("activation_function")) not in _UNGATED_ACTIVATIONS,
            vision=vision_shape(encoder, frame_patches(encoder)) if encoder else None,
            **dimensions | parts,
        )
    except DHPError as error:
        raise DHPError(f"{text.source}: {error}") from None
    tied = bool(checkpoint.config.get("tie_word_embeddings") or text.get("tie_word_embeddings"))
    return Model(
        name=name, checkpoint=checkpoint, shape=shape, encoder=encoder, experts=experts or None, tied_embeddings=tied
    )
