"""A model's dimensions, from which its time and memory are estimated."""

from dataclasses import dataclass

from megatron_dhp.config.values import Count, Switch, Whole, check_fields


@dataclass(frozen=True, kw_only=True)
class VisionShape:
    """The dimensions of a vision encoder, and how it is trained."""

    layers: Count
    hidden: Count
    ffn_hidden: Count
    patch_width: Count  # values in a row of encoder input
    patches_per_frame: Count  # typical; the encoder attends within a frame
    trainable: Switch = True
    recompute: Switch = False
    patches_per_token: Count = 4
    tiled: Switch = False  # it takes square tiles, and has a projector as wide as the language model
    deepstack_levels: Whole = 3  # further outputs, which are added after the first decoder layers

    def __post_init__(self) -> None:
        check_fields(self)

    @property
    def weights(self) -> int:
        return self.hidden * (self.patch_width + self.layers * (4 * self.hidden + 2 * self.ffn_hidden))


@dataclass(frozen=True, kw_only=True)
class ModelShape:
    """The dimensions of the whole model, before tensor or pipeline parallelism cuts it."""

    layers: Count
    hidden: Count
    ffn_hidden: Count
    heads: Count
    kv_heads: Count
    head_dim: Count
    vocab: Count
    bytes_per_value: Count = 2
    gated_mlp: Switch = True
    moe_top_k: Whole = 0  # experts that a token visits; 0 for a dense model
    moe_ffn_hidden: Whole = 0  # an expert's width; 0 means ffn_hidden
    tensor_parallel: Count = 1
    recompute: Switch = False  # Megatron's own, of whole layers
    spared_layers: Whole = 0  # that `recompute` leaves out, as Megatron's "block" method does
    full_logits: Switch = False  # Megatron's own output layer, which forms and keeps the logits of every row
    fused_layers: Switch = True  # their norms and rotation, as in Transformer Engine's layers and unlike Megatron's own
    fused_activation: Switch = True
    trainable: Switch = True  # the language model's weights
    lora_weights: Whole = 0  # of all adapters, which learn though the model does not; TP does not cut them
    vision: VisionShape | None = None

    def __post_init__(self) -> None:
        check_fields(self)

    @property
    def recomputed_layers(self) -> int:
        """Those that Megatron runs twice in every micro-batch, with their attention and transfers."""
        return max(0, self.layers - self.spared_layers) if self.recompute else 0

    @property
    def active_ffn_hidden(self) -> int:
        return self.moe_top_k * (self.moe_ffn_hidden or self.ffn_hidden) or self.ffn_hidden

    @property
    def layer_weights(self) -> int:
        """The weights that a token meets in one layer."""
        return self.stored_layer_weights(self.moe_top_k)

    def stored_layer_weights(self, experts: int | None) -> int:
        """The weights of one layer that has this many experts: a device stores also those that a token skips."""
        return self.hidden * 2 * (self.heads + self.kv_heads) * self.head_dim + self.mlp_weights(experts)

    def mlp_weights(self, experts: int | None) -> int:
        """The weights of this many experts of one layer, or of its dense MLP."""
        width = experts * (self.moe_ffn_hidden or self.ffn_hidden) if experts else self.ffn_hidden
        return (3 if self.gated_mlp else 2) * self.hidden * width

    @property
    def embedding_weights(self) -> int:
        """Those of the embedding, and as many again in an output layer that is not tied to it."""
        return self.hidden * self.vocab

    @property
    def kv_heads_per_rank(self) -> int:
        """The KV heads of one TP rank: at least one, as Megatron repeats them where TP outnumbers them."""
        return max(1, self.kv_heads // self.tensor_parallel)
