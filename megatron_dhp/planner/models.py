"""The shape and the weights of a model, from any Hugging Face config or a preset."""

from dataclasses import dataclass
from pathlib import Path

from megatron_dhp import registry
from megatron_dhp.errors import DHPError
from megatron_dhp.hf_checkpoint import Checkpoint, ConfigSection, open_checkpoint
from megatron_dhp.planner.shapes import ModelShape, VisionShape
from megatron_dhp.registry import Encoder

TOKENS_PER_FRAME = 256  # of a video whose size is not known
_UNGATED_ACTIVATIONS = ("gelu", "gelu_new", "relu", "relu2")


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
        layers = self.shape.layers * self.shape.stored_layer_weights(self.experts)
        return layers + (1 if self.tied_embeddings else 2) * self.shape.embedding_weights

    @property
    def expert_weights(self) -> int:
        shape = self.shape
        return shape.layers * shape.mlp_weights(self.experts) if self.experts else 0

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
    )


def frame_patches(encoder: Encoder, tokens_per_frame: int = TOKENS_PER_FRAME) -> int:
    """The patches that the encoder attends over at once: a tile, or a span of video frames of this many tokens."""
    return (encoder.tile_tokens or tokens_per_frame * encoder.frames_per_span) * encoder.patches_per_token


def _model(name: str, checkpoint: Checkpoint) -> Model:
    text, encoder = checkpoint.text, registry.encoder_of(checkpoint)
    hidden, heads = (
        text.count("hidden_size", "n_embd", "d_model"),
        text.count("num_attention_heads", "n_head", "n_heads"),
    )
    experts = text.count("num_experts", "num_local_experts", "n_routed_experts", default=0)
    expert_width = text.count("moe_intermediate_size", default=0) if experts else 0
    dimensions = {
        "layers": text.count("num_hidden_layers", "n_layer", "n_layers", "num_layers"),
        "ffn_hidden": text.count(
            "intermediate_size", "ffn_hidden_size", "ffn_dim", "n_inner", default=expert_width or 4 * hidden
        ),
        "kv_heads": text.count("num_key_value_heads", default=heads),
        "head_dim": text.count("head_dim", default=hidden // heads),
        "vocab": text.count("vocab_size"),
        "moe_top_k": text.count("num_experts_per_tok") if experts else 0,
    }
    try:
        shape = ModelShape(
            hidden=hidden,
            heads=heads,
            moe_ffn_hidden=expert_width,
            gated_mlp=text.get("hidden_act", text.get("activation_function")) not in _UNGATED_ACTIVATIONS,
            vision=vision_shape(encoder, frame_patches(encoder)) if encoder else None,
            **dimensions,  # type: ignore[arg-type]
        )
    except DHPError as error:
        raise DHPError(f"{text.source}: {error}") from None
    tied = bool(checkpoint.config.get("tie_word_embeddings") or text.get("tie_word_embeddings"))
    return Model(
        name=name, checkpoint=checkpoint, shape=shape, encoder=encoder, experts=experts or None, tied_embeddings=tied
    )
