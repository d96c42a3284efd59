"""A model's dimensions, from which its time and memory are estimated."""

from dataclasses import dataclass

from megatron_dhp.planner.checks import whole_number


@dataclass(frozen=True, kw_only=True)
class VisionShape:
    """The dimensions of a vision encoder, and how it is trained."""

    layers: int
    hidden: int
    ffn_hidden: int
    patch_width: int  # values in a row of encoder input
    patches_per_frame: int  # typical; the encoder attends within a frame
    trainable: bool = True
    recompute: bool = False

    def __post_init__(self) -> None:
        for name in ("layers", "hidden", "ffn_hidden", "patch_width", "patches_per_frame"):
            whole_number(f"the vision encoder's {name}", getattr(self, name))

    @property
    def weights(self) -> int:
        return self.hidden * (self.patch_width + self.layers * (4 * self.hidden + 2 * self.ffn_hidden))


@dataclass(frozen=True, kw_only=True)
class ModelShape:
    """The dimensions of the whole model, before tensor or pipeline parallelism cuts it."""

    layers: int
    hidden: int
    ffn_hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    bytes_per_value: int = 2
    gated_mlp: bool = True
    moe_top_k: int = 0  # experts that a token visits; 0 for a dense model
    moe_ffn_hidden: int = 0  # an expert's width; 0 means ffn_hidden
    tensor_parallel: int = 1
    recompute: bool = False  # of whole layers
    trainable: bool = True  # the language model's weights
    vision: VisionShape | None = None

    def __post_init__(self) -> None:
        for name in ("layers", "hidden", "ffn_hidden", "heads", "kv_heads", "head_dim", "vocab", "tensor_parallel"):
            whole_number(f"the model's {name}", getattr(self, name))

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
        """Megatron repeats a KV head where TP outnumbers them, so a rank has at least one."""
        return max(1, self.kv_heads // self.tensor_parallel)
