"""A model's dimensions, from which its time and memory are estimated."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from megatron_dhp.config.values import Count, Switch, Whole, check_fields
from megatron_dhp.errors import DHPError

# The symbols of a layer's parts. Those that Megatron's hybrid patterns have mean the same there.
FULL, WINDOWED, DELTA = "*", "W", "G"
DENSE, EXPERTS = "-", "E"
ABSENT = "."


class LayerKind(NamedTuple):
    """What mixes a layer's tokens, and what follows it. A layer of a `HybridModel` has only one of them."""

    mixer: str
    mlp: str


@dataclass(frozen=True, kw_only=True)
class DeltaShape:
    """The heads of a gated delta net."""

    key_heads: Count
    value_heads: Count
    key_dim: Count
    value_dim: Count

    def __post_init__(self) -> None:
        check_fields(self)

    @property
    def values(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def projected(self) -> int:
        """The channels of its input projection: queries, keys, values, their gate, and two rates a head."""
        return 2 * (self.key_heads * self.key_dim + self.values + self.value_heads)

    def columns(self, *, in_group: bool) -> int:
        """Those of a head's state. In a group, more of them carry how it depends on the state that arrives."""
        return self.value_dim + in_group * self.key_dim

    def working_values(self, *, in_group: bool) -> float:
        """The fp32 values of a row that the rule's torch form holds at once, in backward."""
        columns = self.columns(in_group=in_group)
        return self.value_heads * (self.key_dim * (columns + self.key_dim) / 16 + 8 * self.key_dim + 6 * columns + 400)


@dataclass(frozen=True, kw_only=True)
class LatentShape:
    """The projections of multi-latent attention. Behind them every head has keys and values of `head_dim`."""

    query_rank: Whole  # 0 if queries are projected at once
    kv_rank: Count
    rotary_dim: Whole
    value_dim: Count

    def __post_init__(self) -> None:
        check_fields(self)

    def weights(self, hidden: int, heads: int, head_dim: int) -> int:
        queries = hidden * self.query_rank + (self.query_rank or hidden) * heads * head_dim
        down = hidden * (self.kv_rank + self.rotary_dim)
        up = self.kv_rank * heads * (head_dim - self.rotary_dim + self.value_dim)
        return queries + down + up + heads * self.value_dim * hidden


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
    gated_mlp: Switch = False  # SwiGLU, behind transformers' RMSNorm, which keeps its input in fp32
    windowed_layers: Whole = 0  # those that attend within windows of a frame
    patches_per_window: Whole = 0

    def __post_init__(self) -> None:
        check_fields(self)

    @property
    def weights(self) -> int:
        layer = 4 * self.hidden + (3 if self.gated_mlp else 2) * self.ffn_hidden
        return self.hidden * (self.patch_width + self.layers * layer)

    @property
    def mlp_values(self) -> int:
        """What a layer's MLP keeps of a patch, between its products."""
        return (4 if self.gated_mlp else 2) * self.ffn_hidden

    @property
    def keys_per_patch(self) -> int:
        """The patches that one attends to, summed over the layers."""
        beyond_window = max(self.patches_per_frame - self.patches_per_window, 0)
        return self.layers * self.patches_per_frame - self.windowed_layers * beyond_window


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
    mixers: str = ""  # FULL, WINDOWED, DELTA or ABSENT for each layer; left out, all attend fully
    mlps: str = ""  # DENSE, EXPERTS or ABSENT for each layer; left out, all have experts if the model has any
    window: Whole = 0  # the keys that a query of a WINDOWED layer sees
    delta: DeltaShape | None = None
    latent: LatentShape | None = None
    gated_attention: Switch = False
    shared_ffn_hidden: Whole = 0  # of the experts that every token visits, together
    prediction_layers: Whole = 0  # of multi-token prediction: like the last layer, and each with an output layer

    def __post_init__(self) -> None:
        check_fields(self)
        mixers = FULL + WINDOWED * bool(self.window) + DELTA * bool(self.delta)
        for name, known in (("mixers", mixers + ABSENT), ("mlps", DENSE + EXPERTS * bool(self.moe_top_k) + ABSENT)):
            if (given := getattr(self, name)) and (len(given) != self.layers or set(given) - set(known)):
                raise DHPError(f"{name} is {given!r:.60}; give one of {known!r} for each of the {self.layers} layers")

    def kind_of(self, layer: int) -> LayerKind:
        """Layers count from 0."""
        usual = EXPERTS if self.moe_top_k else DENSE
        return LayerKind(self.mixers[layer] if self.mixers else FULL, self.mlps[layer] if self.mlps else usual)

    @cached_property
    def kinds(self) -> dict[LayerKind, int]:
        """How many layers there are of each kind."""
        if not self.mixers and not self.mlps:
            return {self.kind_of(0): self.layers}
        return dict(Counter(map(self.kind_of, range(self.layers))))

    @property
    def prediction_kind(self) -> LayerKind:
        """A depth of multi-token prediction is taken to repeat the model's last mixer and its last MLP."""
        last = self.kind_of(self.layers - 1)
        return LayerKind(self.mixers.rstrip(ABSENT)[-1:] or last.mixer, self.mlps.rstrip(ABSENT)[-1:] or last.mlp)

    def layers_with(self, *parts: str) -> int:
        """Those that have one of these mixers or MLPs."""
        return sum(count for kind, count in self.kinds.items() if kind.mixer in parts or kind.mlp in parts)

    def mean(self, of_layer: Callable[[LayerKind], float]) -> float:
        return sum(count / self.layers * of_layer(kind) for kind, count in self.kinds.items())

    def with_only(self, kind: LayerKind) -> "ModelShape":
        """The same model, were all its layers of this kind."""
        return replace(self, mixers=kind.mixer * self.layers, mlps=kind.mlp * self.layers)

    @property
    def recomputed_layers(self) -> int:
        """Those that Megatron runs twice in every micro-batch, with their attention and transfers."""
        return max(0, self.layers - self.spared_layers) if self.recompute else 0

    @property
    def active_ffn_hidden(self) -> float:
        """The width that a token meets in the MLP of a mean layer."""
        return self.mean(self.ffn_of)

    def ffn_of(self, kind: LayerKind, experts: int | None = None) -> int:
        """The width of a layer's MLP with this many routed experts, by default those that a token visits."""
        if kind.mlp == EXPERTS:
            return (experts or self.moe_top_k) * (self.moe_ffn_hidden or self.ffn_hidden) + self.shared_ffn_hidden
        return self.ffn_hidden if kind.mlp == DENSE else 0

    def mixer_channels(self, kind: LayerKind) -> int:
        """What the projections into a layer's mixer put out, and what the one after it takes."""
        if kind.mixer == DELTA and self.delta:
            return self.delta.projected + self.delta.values
        heads = (2 + self.gated_attention) * self.heads + 2 * self.kv_heads
        return 0 if kind.mixer == ABSENT else heads * self.head_dim

    def weights_of(self, kind: LayerKind, experts: int | None = None) -> int:
        mixer = self.hidden * self.mixer_channels(kind)
        if self.latent and kind.mixer in (FULL, WINDOWED):
            mixer = self.latent.weights(self.hidden, self.heads, self.head_dim)
        return mixer + self._mlp_weights(self.ffn_of(kind, experts))

    @property
    def layer_weights(self) -> float:
        """The weights that a token meets in a mean layer."""
        return self.mean(self.weights_of)

    def stored_layer_weights(self, experts: int | None) -> float:
        """Those of a mean layer, where a sparse one has this many experts: a device stores also what a token skips."""
        return self.mean(lambda kind: self.weights_of(kind, experts))

    def routed_weights(self, experts: int | None) -> float:
        """The part of those that expert parallelism spreads."""
        width = (experts or 0) * (self.moe_ffn_hidden or self.ffn_hidden)
        return self.layers_with(EXPERTS) / self.layers * self._mlp_weights(width)

    def _mlp_weights(self, width: int) -> int:
        return (3 if self.gated_mlp else 2) * self.hidden * width

    def adapted_channels(self, kind: LayerKind) -> int:
        """The inputs and outputs of a layer's products, but for routed experts: LoRA's weights for a rank of 1."""
        width = self.shared_ffn_hidden if kind.mlp == EXPERTS else self.ffn_of(kind)
        products = {DELTA: 5, ABSENT: 0}.get(kind.mixer, 4)
        mlp = (3 if self.gated_mlp else 2) * (self.hidden + width) if width else 0
        return products * self.hidden + self.mixer_channels(kind) + mlp

    @property
    def embedding_weights(self) -> int:
        """Those of the embedding, and as many again in an output layer that is not tied to it."""
        return self.hidden * self.vocab

    @property
    def kv_heads_per_rank(self) -> int:
        """The KV heads of one TP rank: at least one, as Megatron repeats them where TP outnumbers them."""
        return max(1, self.kv_heads // self.tensor_parallel)
