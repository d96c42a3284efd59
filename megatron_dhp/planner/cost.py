"""The coefficients of time and memory, and their estimate from a model's dimensions and the device table."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from typing_extensions import Self

from megatron_dhp.config.values import Amount, Between, Positive, Whole, check_fields, convert
from megatron_dhp.errors import DHPError
from megatron_dhp.planner.activations import Activations
from megatron_dhp.planner.devices import DEVICES, Device
from megatron_dhp.planner.memory import FP32_BYTES
from megatron_dhp.planner.shapes import DELTA, FULL, WINDOWED, ModelShape, VisionShape

_Share = Annotated[float, Between(0, 1)]
_Charge = Annotated[float, Between(0, 1e6)]  # times a count, it stays inside 64-bit integers

# Work beside the matrix products, as passes over a tensor in memory. A ring step and an all-to-all are counted in
# attention's output, and reproduce the H100's measured times; the others are counted in the operations of a real layer.
_RING_STEP_PASSES, _A2A_PASSES = 52, 107
_EXCHANGE_IN_RING_STEPS = 2.5  # two merges, the copies of the gathered keys, and their gradients' way back
_NORM_PASSES, _ROTATION_PASSES, _ACTIVATION_PASSES, _LOSS_PASSES = 60, 30, 15, 36
_ADAPTER_PASSES = 6  # over the input and the output of an adapted product
_FUSED_RULE_PASSES, _TORCH_RULE_PASSES = 0.5, 3  # over what the delta rule's torch form holds, in one pass of four


@dataclass(frozen=True, kw_only=True)
class CostModel:
    """What work costs: forward plus backward through the whole model, for one rank of the pool (a TP group).

    `timing.shape_parts` is the formula. It is linear in every `seconds_per_*` field but for the ring's overlap.
    """

    seconds_per_micro_batch: Amount
    seconds_per_token: Amount
    seconds_per_token_squared: Amount  # causal attention, times a sample's padded length squared
    seconds_per_hop: Amount  # latency of one ring step, or of the all-to-all, summed over layers and passes
    ring_bytes_per_token: Amount  # for each ring step, and each token that a rank holds
    a2a_bytes_per_token: Amount
    bytes_per_second_within_node: Positive
    bytes_per_second_between_nodes: Positive
    seconds_per_vision_token: Amount = 0.0  # on top of seconds_per_token; for sizes that come without patches
    seconds_per_patch: Amount = 0.0
    seconds_per_sample: Amount = 0.0  # paid in full by every rank of the sample's group
    seconds_per_step: Amount = 0.0  # no plan changes it: gradient reduction, for one
    ring_overlap: _Share = 1.0  # the share of attention's time that can hide a ring transfer
    patches_per_frame: Amount = 0.0  # a typical frame, which one rank encodes whole; 0 shares patches evenly
    tokens_per_patch: _Charge = 0.0  # the memory of a patch of encoder input, in language tokens
    seconds_per_supervised_token: Amount = 0.0  # the output layer, on the last stage
    encoder_backward_share: _Share = 0.0  # of the encoder's time, which is the first stage's; 0 if it is frozen
    ring_seconds_per_token: Amount = 0.0  # beside the kernel, in each ring step; never hidden
    a2a_seconds_per_token: Amount = 0.0  # beside the kernel and the transfer
    exchange_seconds_per_token: Amount = 0.0  # beside the kernel, once, where a ring runs as one exchange
    # The memory of a gathered row of keys, of which a rank holds ring x rows. None: no plan uses the one exchange.
    exchange_tokens_per_key: _Charge | None = None
    recompute_seconds_per_token: Amount = 0.0  # if every layer is recomputed
    recomputed_memory_share: _Share = 1.0  # what a row then still keeps
    recomputed_memory_share_with_a2a: _Share | None = None  # in a group that exchanges heads; None: the same
    window_tokens: Whole = 0  # the keys that a query sees in a layer with a window
    seconds_per_windowed_square: Amount = 0.0  # those layers, times length^2 less the square of what the window lacks
    halo_bytes_per_token: Amount = 0.0  # their keys, of which a ring's member receives two windows a sample
    state_bytes_per_sample: Amount = 0.0  # that delta nets send from every rank of a group of two or more
    seconds_per_token_in_group: Amount = 0.0  # what they compute more in such a group
    tokens_per_sample_in_group: Annotated[int, Between(0, 2**20)] = 0  # the memory of both, on every rank of it

    def __post_init__(self) -> None:
        check_fields(self)
        if 0 < self.patches_per_frame < 1:
            raise DHPError(f"patches_per_frame is {self.patches_per_frame}: give 1 or more, or 0 for no frames")
        if (with_a2a := self.recomputed_memory_share_with_a2a) is not None and with_a2a < self.recomputed_memory_share:
            raise DHPError(
                f"recomputed_memory_share_with_a2a is {with_a2a}, but such a group keeps no less than another: "
                f"give recomputed_memory_share ({self.recomputed_memory_share}) or more"
            )

    def recomputed_share(self, a2a: int) -> float:
        """What a row keeps with every layer recomputed, in a group of this a2a size."""
        with_a2a = self.recomputed_memory_share_with_a2a
        return self.recomputed_memory_share if a2a == 1 or with_a2a is None else with_a2a

    def with_amounts(self, amounts: Mapping[str, Any]) -> Self:
        """With other values in the fields of these names."""
        return dataclasses.replace(self, **amounts)

    def window_seconds(self, tokens: np.ndarray) -> np.ndarray:
        """The attention of all layers with a window, for samples of these lengths."""
        seen = np.minimum(tokens, self.window_tokens).astype(float)
        return seen * (2.0 * tokens - seen) * self.seconds_per_windowed_square

    def to_json(self) -> dict[str, float | None]:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, document: object) -> Self:
        return convert(cls, document, "cost")


def estimate_cost(shape: ModelShape, device: str) -> CostModel:
    """The costs of a model on a device that nobody measured. `device` is a key of DEVICES.

    A pack's frames are dealt over the TP ranks too. The charges for memory are those of a job without a pipeline.
    """
    if device not in DEVICES:
        raise DHPError(f"the device {device!r} is not in the table; choose from {', '.join(DEVICES)}")
    rates, tp, vision = DEVICES[device], shape.tensor_parallel, shape.vision
    flops, forwards, backwards = _flops(shape, rates), *_passes(shape)
    # A causal forward is 2 FLOPs for each pair of tokens and channel; a fused backward is 2.5 times that.
    depths, last = shape.prediction_layers, shape.prediction_kind.mixer
    full, windowed = (shape.layers_with(mixer) + depths * (last == mixer) for mixer in (FULL, WINDOWED))
    attention, windows = (count * shape.heads * shape.head_dim * (2 * forwards + 5) for count in (full, windowed))
    head_bytes = shape.head_dim * shape.bytes_per_value
    kv_heads = shape.kv_heads_per_rank
    value_seconds = shape.bytes_per_value / tp / rates.bytes_per_second_in_memory
    output_seconds = (full + windowed) * shape.heads * shape.head_dim * value_seconds
    ring_step = _RING_STEP_PASSES * (full * shape.heads * shape.head_dim * value_seconds) * (forwards + 2) / 3
    unfused = 0.0 if shape.fused_layers else value_seconds  # the table's FLOP rates allow for fused layers
    rule, rule_in_group = (_rule_seconds(shape, rates, in_group=in_group) for in_group in (False, True))
    layers_forward = unfused * _layer_passes(shape) / 3 + _adapter_seconds(shape, rates) + rule
    cost = CostModel(
        seconds_per_micro_batch=(shape.layers + (vision.layers / 2 if vision else 0)) * rates.seconds_per_layer,
        seconds_per_token=token_seconds(shape, device) + (forwards + 2) * layers_forward + rule,
        seconds_per_token_squared=attention / tp / flops,
        seconds_per_supervised_token=(1 + depths)
        * (2 * shape.embedding_weights * (1 + backwards) / tp / flops + unfused * _LOSS_PASSES * shape.vocab),
        recompute_seconds_per_token=_layer_seconds(shape, rates, shape.layers * shape.layer_weights, 1)
        + layers_forward,
        seconds_per_patch=_patch_flops(vision) / tp / flops + unfused * _patch_passes(vision) if vision else 0.0,
        encoder_backward_share=_backward_share(vision) if vision else 0.0,
        seconds_per_hop=(full + windowed) * (forwards + 2) * rates.seconds_per_message,
        ring_seconds_per_token=ring_step,
        exchange_seconds_per_token=_EXCHANGE_IN_RING_STEPS * ring_step,
        a2a_seconds_per_token=_A2A_PASSES * output_seconds * (forwards + 1) / 2,
        # K and V go round in each forward and in the backward, and so do their gradients.
        ring_bytes_per_token=(forwards + 2) * 2 * kv_heads * (full * head_bytes),
        # Q, K, V and the output, in each forward and in the backward.
        a2a_bytes_per_token=(forwards + 1) * 2 * (shape.heads / tp + kv_heads) * ((full + windowed) * head_bytes),
        window_tokens=shape.window,
        seconds_per_windowed_square=windows / tp / flops,
        halo_bytes_per_token=(forwards + 2) * 2 * kv_heads * windowed * head_bytes,
        state_bytes_per_sample=_state_bytes(shape, forwards),
        seconds_per_token_in_group=(forwards + 3) * (rule_in_group - rule),  # backward begins by repeating forward
        bytes_per_second_within_node=rates.bytes_per_second_within_node,
        bytes_per_second_between_nodes=rates.bytes_per_second_between_nodes,
        ring_overlap=0.0 if device == "cpu" else 1.0,  # the core that computes also copies
        patches_per_frame=vision.patches_per_frame * tp if vision else 0.0,  # a frame for each TP rank
    )
    return with_charges(cost, Activations(shape), may_recompute=not shape.recompute)


def with_charges(cost: CostModel, activations: Activations, *, may_recompute: bool) -> CostModel:
    """`cost` with the estimate of what patches, keys, states and recomputed rows take of the token budget."""
    share, with_a2a = (activations.recomputed_share(a2a=a2a) if may_recompute else 1.0 for a2a in (False, True))
    return dataclasses.replace(
        cost,
        tokens_per_patch=activations.tokens_per_patch(share),
        exchange_tokens_per_key=activations.tokens_per_key(),
        tokens_per_sample_in_group=math.ceil(activations.tokens_per_sample_in_group()),
        recomputed_memory_share=share,
        recomputed_memory_share_with_a2a=with_a2a,
    )


def token_seconds(shape: ModelShape, device: str, *, with_output_layer: bool = False) -> float:
    """A row's matrix products and their traffic between TP ranks, forward and backward."""
    forwards, backwards = _passes(shape)
    weights = shape.layers * shape.layer_weights * (forwards + backwards)
    weights += (
        shape.prediction_layers * (shape.weights_of(shape.prediction_kind) + 2 * shape.hidden**2) * (1 + backwards)
    )
    weights += with_output_layer * shape.embedding_weights * (1 + backwards)
    return _layer_seconds(shape, DEVICES[device], weights, forwards + 1)


def _passes(shape: ModelShape) -> tuple[float, int]:
    """A layer's products with a weight, forward and backward. A frozen weight still passes the gradient on."""
    return 1 + shape.recomputed_layers / shape.layers, 2 if shape.trainable else 1


def _flops(shape: ModelShape, rates: Device) -> float:
    return rates.flops / (rates.fp32_slowdown if shape.bytes_per_value >= 4 else 1)


def _layer_seconds(shape: ModelShape, rates: Device, weights: float, passes: float) -> float:
    """For a row that meets so many weights, in so many passes through the layers."""
    tp = shape.tensor_parallel
    tp_bytes = shape.layers * passes * 4 * (1 - 1 / tp) * shape.hidden * shape.bytes_per_value
    return 2 * weights / tp / _flops(shape, rates) + tp_bytes / rates.bytes_per_second_within_node


def _rule_seconds(shape: ModelShape, rates: Device, *, in_group: bool) -> float:
    """The recurrence of all delta nets for a row, forward. Fused layers are taken to have a fused kernel for it."""
    if (delta := shape.delta) is None:
        return 0.0
    columns, passes = delta.columns(in_group=in_group), _FUSED_RULE_PASSES if shape.fused_layers else _TORCH_RULE_PASSES
    flops = delta.value_heads * (6 * delta.key_dim * columns + 128 * (3 * delta.key_dim + 2 * columns))
    moved = passes * delta.working_values(in_group=in_group) * FP32_BYTES
    seconds = flops / _flops(shape, rates) + moved / rates.bytes_per_second_in_memory
    return shape.layers_with(DELTA) * seconds / shape.tensor_parallel


def _state_bytes(shape: ModelShape, forwards: float) -> float:
    """What a rank sends for a sample: its two pieces' summaries and states, and the states' gradients both ways."""
    if (delta := shape.delta) is None:
        return 0.0
    columns = forwards * (delta.key_dim + 2 * delta.value_dim) + 2 * delta.value_dim
    values = shape.layers_with(DELTA) * 2 * delta.value_heads * delta.key_dim * columns
    return values * FP32_BYTES / shape.tensor_parallel


def _adapter_seconds(shape: ModelShape, rates: Device) -> float:
    """LoRA's thin products for a row, forward. Every product but the routed experts' is taken to have them."""
    if not shape.lora_weights:
        return 0.0
    moved = _ADAPTER_PASSES / 3 * shape.layers * shape.mean(shape.adapted_channels) * shape.bytes_per_value
    seconds = 2 * shape.lora_weights / _flops(shape, rates) + moved / rates.bytes_per_second_in_memory
    return seconds / shape.tensor_parallel


def _layer_passes(shape: ModelShape) -> float:
    """The values that unfused layers read and write for a row, forward and backward."""
    rotated = (shape.heads + shape.kv_heads) * shape.head_dim * (shape.layers_with(FULL, WINDOWED) / shape.layers)
    norms = _NORM_PASSES * (2 * shape.hidden + rotated)
    return shape.layers * (norms + _ROTATION_PASSES * rotated + _ACTIVATION_PASSES * shape.active_ffn_hidden)


def _patch_passes(vision: VisionShape) -> float:
    """The same for a patch. Transformers' encoders have fused norms and activations, but rotate in fp32."""
    whole = vision.layers * (2 * _ROTATION_PASSES * 2 * vision.hidden + _ACTIVATION_PASSES / 3 * vision.ffn_hidden)
    return whole * ((3 + vision.recompute) if vision.trainable else 1) / 3


def _backward_share(vision: VisionShape) -> float:
    return 1 - _patch_flops(dataclasses.replace(vision, trainable=False)) / _patch_flops(vision)


def _patch_flops(vision: VisionShape) -> float:
    attention = 4 * vision.hidden * vision.keys_per_patch
    if not vision.trainable:
        return 2 * vision.weights + attention
    return 2 * vision.weights * (3 + vision.recompute) + attention * (3.5 + vision.recompute)
