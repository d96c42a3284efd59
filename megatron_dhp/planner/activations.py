"""What activations take of a device, from a model's dimensions, and what that comes to in tokens of a rank's budget.

Bytes are those of one device. Each micro-batch in flight on a pipeline stage keeps some until its backward pass, and
the one that runs needs more in passing. Charges hold for any mix of micro-batches that each keep to the budget.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from typing import NamedTuple

from megatron_dhp.planner.memory import FP32_BYTES, LOGIT_COPIES, PIXEL_PARTS, head_chunk_rows
from megatron_dhp.planner.shapes import ABSENT, DELTA, EXPERTS, WINDOWED, LayerKind, ModelShape, VisionShape

_COLUMN_BYTES = 128  # a row's token, label, positions, masks and indices
_MOST_HALO_ROWS = 8192  # a sample that brings more is so long that a pack has few like it


class _Use(NamedTuple):
    """The bytes of one row, patch or key, in one pass through one chunk of the model."""

    kept: float
    passing: float


class _Stage(NamedTuple):
    layers: int  # in its largest chunk
    in_flight: int  # passes through its chunks that await their backward
    first: bool
    last: bool


def even_split(layers: int, stages: int) -> tuple[int, ...]:
    """Later stages take the remainder, as they have fewer micro-batches in flight."""
    return tuple((layers + stage) // stages for stage in range(stages))


@dataclass(frozen=True)
class Activations:
    """A model's activations under Megatron's 1F1B schedule, plain or interleaved."""

    shape: ModelShape
    stage_layers: Sequence[int] = ()  # left out, there is one stage
    virtual_stages: int = 1
    micro_batches_per_wave: int = 1
    sequence_parallel: bool = True

    @cached_property
    def bytes_per_token(self) -> float:
        """For each token of the budget, on the fullest stage, in the group shape that keeps most."""
        return max(map(self.bytes_per_token_on, range(len(self._stages))))

    def bytes_per_token_on(self, stage: int) -> float:
        row = self._row(self._stages[stage])
        return self._stages[stage].in_flight * row.kept + row.passing

    @property
    def reserve_bytes(self) -> float:
        """What no budget changes: the largest weights' gradients as backward forms them, and a chunk of logits."""
        shape = self.shape
        vocab, width = -(-shape.vocab // shape.tensor_parallel), shape.bytes_per_value
        # The output layer's fp32 sum and its cast, or a tied embedding's two gradients and their sum.
        table = (1 if shape.full_logits else 3) * (1 + shape.prediction_layers) * vocab * shape.hidden
        gradients = shape.trainable * width * (table + max(map(shape.weights_of, shape.kinds)) / shape.tensor_parallel)
        chunk = head_chunk_rows(vocab, shape.hidden) * vocab * LOGIT_COPIES * FP32_BYTES
        return gradients + (0 if shape.full_logits else chunk)

    def recomputed_share(self, *, a2a: bool) -> float:
        """The tokens that a row takes with every layer recomputed by plan.

        With fewer it takes at most what lies on the line from there to 1: a chunk rounds its count up, and a second
        pass then finds the room that a layer which kept its activations has left.
        """
        return min(1.0, max(self._charge(stage, self._recomputed_row(stage, a2a=a2a)) for stage in self._stages))

    def tokens_per_patch(self, tokens_per_row: float = 1.0) -> float:
        """The tokens that a patch takes, where the rows that it turns into take at least `tokens_per_row` each."""
        if (vision := self.shape.vision) is None:
            return 0.0
        stage, patch = self._stages[0], self._patch(vision)
        # The encoder runs before the decoder and after it, when those rows' room is free.
        beyond_rows = self._charge(stage, patch) - tokens_per_row / vision.patches_per_token
        return max(patch.kept / self._quota(stage), beyond_rows)

    def tokens_per_key(self) -> float:
        """The tokens of a row of keys that one exchange gathers, with its gradient and the kernel's copies of that."""
        shape = self.shape
        heads_per_key = self._query / self._key
        copies = 3 + max(2, heads_per_key) if shape.bytes_per_value < FP32_BYTES else 2 + 2 * heads_per_key
        key = _Use(0.0, copies * 2 * self._key * shape.bytes_per_value)
        return max(self._charge(stage, key) for stage in self._stages)

    def tokens_per_sample_in_group(self) -> float:
        """The tokens that a sample takes on every rank of a group: delta nets' states, and the keys of a window."""
        shape = self.shape
        halo = min(2 * shape.window, _MOST_HALO_ROWS) * self.tokens_per_key() if shape.layers_with(WINDOWED) else 0.0
        if (delta := shape.delta) is None:
            return halo
        # A rank has two pieces of the sample. No recompute frees their states, as those came from other ranks.
        column = 2 * delta.value_heads * delta.key_dim * FP32_BYTES / shape.tensor_parallel
        passing = 6 * column * delta.columns(in_group=True)

        def states(kind: LayerKind) -> float:
            return (kind.mixer == DELTA) * column * (delta.key_dim + 2 * delta.value_dim)

        uses = ((stage, _Use(self._run_of(stage.layers, states), passing)) for stage in self._stages)
        return halo + max(self._charge(stage, use) for stage, use in uses)

    def _quota(self, stage: _Stage) -> float:
        """What each pass in flight may keep, for a token of the budget."""
        return (self.bytes_per_token - self._row(stage).passing) / stage.in_flight

    def _charge(self, stage: _Stage, use: _Use) -> float:
        """The tokens at which `use` keeps to the quota, and runs in the room that the other passes leave."""
        quota = self._quota(stage)
        return max(use.kept / quota, (use.kept + use.passing) / (quota + self._row(stage).passing))

    @cached_property
    def _stages(self) -> list[_Stage]:
        split, virtual = self.stage_layers or (self.shape.layers,), self.virtual_stages
        stages = []
        for place, layers in enumerate(split):
            later = len(split) - 1 - place
            warm_up = later if virtual == 1 else 2 * later + (virtual - 1) * self.micro_batches_per_wave
            stages.append(_Stage(-(-layers // virtual), warm_up + 1, first=place == 0, last=later == 0))
        return stages

    def _row(self, stage: _Stage) -> _Use:
        """With nothing recomputed by plan. Megatron's own recompute takes as many layers from every chunk."""
        shape = self.shape
        again = stage.layers if shape.recompute else 0
        if shape.spared_layers:
            again = min(again, shape.recomputed_layers // (len(self._stages) * self.virtual_stages))
        kept = (stage.layers - again) * self._mean_layer + again * self._stream * shape.bytes_per_value
        second_pass = self._largest_layer if again == stage.layers else 0
        return _Use(kept + self._unevenness + self._beside_layers(stage), self._backward + second_pass)

    def _recomputed_row(self, stage: _Stage, *, a2a: bool) -> _Use:
        kept = self._run_of(stage.layers, partial(self._recomputed_layer, a2a=a2a)) + self._unevenness
        return _Use(kept + self._beside_layers(stage), self._backward + self._largest_layer)

    def _recomputed_layer(self, kind: LayerKind, *, a2a: bool) -> float:
        """A layer keeps its input and attention's result, and after an all-to-all all that the ring saw."""
        if kind.mixer in (DELTA, ABSENT):
            return self._stream * self.shape.bytes_per_value
        values = self._stream + self._query + (2 * (self._query + self._key) if a2a else 0)
        return values * self.shape.bytes_per_value + self._log_sum_exp

    def _run_of(self, layers: int, of_layer: Callable[[LayerKind], float]) -> float:
        """At most what so many consecutive layers take, wherever they lie."""
        return layers * self.shape.mean(of_layer) + self._excess(of_layer)

    def _excess(self, of_layer: Callable[[LayerKind], float]) -> float:
        """The most by which consecutive layers exceed as many mean ones."""
        shape = self.shape
        if len(shape.kinds) == 1:
            return 0.0
        mean = shape.mean(of_layer)
        above = {kind: of_layer(kind) - mean for kind in shape.kinds}
        steps = (above[shape.kind_of(layer)] for layer in range(shape.layers))
        return max(accumulate(steps, lambda run, step: max(run, 0.0) + step))

    @cached_property
    def _unevenness(self) -> float:
        """The layers that a stage holds, or that a plan leaves unrecomputed, may be the heavier ones."""
        return self._excess(self._layer)

    @cached_property
    def _mean_layer(self) -> float:
        return self.shape.mean(self._layer)

    @cached_property
    def _largest_layer(self) -> float:
        return max(map(self._layer, self.shape.kinds))

    @property
    def _stream(self) -> float:
        """The channels of the residual stream, which only sequence parallelism divides."""
        return self.shape.hidden / (self.shape.tensor_parallel if self.sequence_parallel else 1)

    @property
    def _query(self) -> float:
        return self.shape.heads * self.shape.head_dim / self.shape.tensor_parallel

    @property
    def _key(self) -> int:
        return self.shape.kv_heads_per_rank * self.shape.head_dim

    @property
    def _log_sum_exp(self) -> float:
        return self._query / self.shape.head_dim * FP32_BYTES

    @property
    def _norm(self) -> int:
        """What a norm keeps of a channel, with its output. Unfused, it works on two tensors in fp32."""
        return self.shape.bytes_per_value + (self.shape.bytes_per_value if self.shape.fused_layers else 2 * FP32_BYTES)

    def _layer(self, kind: LayerKind) -> float:
        """What a layer keeps of a row, with the norm before each of its parts."""
        mixer = {ABSENT: 0.0, DELTA: self._delta_net}.get(kind.mixer, self._attention)
        return (2 - kind.count(ABSENT)) * self._stream * self._norm + mixer + self._mlp(kind)

    @property
    def _attention(self) -> float:
        """Queries and keys are taken to have norms. A gate keeps its sigmoid in fp32, and its product."""
        shape, query, key = self.shape, self._query, self._key
        # Unfused, a layer has its own cosines and sines, and its values hold on to their whole projection.
        unfused = 0 if shape.fused_layers else 4 * shape.head_dim + query + key
        gate = shape.gated_attention * query * (FP32_BYTES + 2 * shape.bytes_per_value)
        kept = (query + key) * self._norm + (key + query + unfused) * shape.bytes_per_value + self._log_sum_exp + gate
        if latent := shape.latent:  # the compressed rows, and the output without its padding
            trimmed = shape.heads * latent.value_dim / self._tp * shape.bytes_per_value
            kept += (latent.query_rank + latent.kv_rank) * self._norm + trimmed
        return kept

    @property
    def _delta_net(self) -> float:
        """In a group: its projection, the rule's inputs, tiles and outputs, and a norm that is gated in fp32."""
        if (delta := self.shape.delta) is None:
            return 0.0
        rule = delta.value_heads * (3 * delta.key_dim + delta.columns(in_group=True) + 64)
        gated_norm = delta.values * (self._norm + 2 * FP32_BYTES)
        return ((delta.projected + rule + delta.values) * self.shape.bytes_per_value + gated_norm) / self._tp

    @property
    def _tp(self) -> int:
        return self.shape.tensor_parallel

    def _routed_rows(self, kind: LayerKind) -> float:
        """The channels of a row's copies, one for each expert that it visits."""
        return (self.shape.moe_top_k + bool(self.shape.shared_ffn_hidden)) * self._stream * (kind.mlp == EXPERTS)

    def _mlp(self, kind: LayerKind) -> float:
        """What the MLP keeps. An unfused gate keeps both its factors, and experts keep copies of their rows."""
        shape = self.shape
        widths = (3 if shape.fused_activation else 5) if shape.gated_mlp else 2
        return (widths * (shape.ffn_of(kind) / self._tp) + 2 * self._routed_rows(kind)) * shape.bytes_per_value

    @cached_property
    def _backward(self) -> float:
        return max(map(self._backward_of, self.shape.kinds))

    def _backward_of(self, kind: LayerKind) -> float:
        """The gradients that pass through a layer at once: the MLP's, or the mixer's work once that is gone."""
        shape, width = self.shape, self.shape.bytes_per_value
        mlp = (2 * (shape.ffn_of(kind) / self._tp) + self._routed_rows(kind)) * width
        mixer = self._query * (FP32_BYTES + 6 * width) + 2 * self._key * (FP32_BYTES + 4 * width)  # a ring's
        if kind.mixer == DELTA and shape.delta:  # the torch form, on which any other kernel may fall back
            mixer = shape.delta.working_values(in_group=True) * FP32_BYTES / self._tp
        return max(mlp, mixer - self._mlp(kind)) + 2 * shape.hidden * width

    def _beside_layers(self, stage: _Stage) -> float:
        """What no recompute shrinks: columns, rotary angles, vision features, the last norm and the output layer."""
        shape, width = self.shape, self.shape.bytes_per_value
        kept = _COLUMN_BYTES + shape.head_dim * FP32_BYTES + 2 * self._stream * width
        if shape.vision and stage.first:
            kept += (1 + 2 * shape.vision.deepstack_levels) * self._stream * width
        if stage.last:
            depths = shape.prediction_layers
            kept += (1 + depths) * (self._stream * self._norm + 2 * shape.hidden * width)  # any row may be supervised
            kept += (1 + depths) * shape.full_logits * shape.vocab / shape.tensor_parallel * (width + FP32_BYTES)
            kept += depths * (
                self._layer(shape.prediction_kind) + 2 * self._stream * self._norm + 4 * shape.hidden * width
            )
        return kept

    def _patch(self, vision: VisionShape) -> _Use:
        """TP ranks encode different frames. The projector is taken to be trained, even behind a frozen encoder."""
        shape, width = self.shape, self.shape.bytes_per_value
        layer = (10 * vision.hidden + vision.mlp_values) * width + vision.gated_mlp * 2 * vision.hidden * FP32_BYTES
        outputs = 1 + vision.deepstack_levels
        features = outputs * shape.hidden / vision.patches_per_token * width
        kept = outputs * 4 * vision.hidden * width + vision.tiled * 2 * features
        if vision.trainable:
            kept += vision.patch_width * width + vision.layers * (vision.hidden * width if vision.recompute else layer)
        pixels = vision.patch_width * (1 + width + (FP32_BYTES + 2 * width) / PIXEL_PARTS)
        encoding: float = (1 + vision.recompute) * layer + 4 * vision.hidden * FP32_BYTES
        # An encoder of tiles holds their values to its end, and another only their bytes.
        encoding = encoding + pixels if vision.tiled else max(encoding + vision.patch_width, pixels - kept)
        # Features are placed in whole rows on every TP rank, before those are summed.
        return _Use(kept / shape.tensor_parallel, max(encoding / shape.tensor_parallel, 3 * features))


def activation_bytes_per_token(shape: ModelShape) -> float:
    """What one device needs for a row, over all layers, with sequence parallelism and nothing recomputed by plan.

    It about holds under 1F1B too: the first stage has 1/PP of the layers and PP micro-batches in flight.
    """
    return Activations(shape).bytes_per_token
