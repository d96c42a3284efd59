"""The coefficients of time and memory, and their estimate from a model's dimensions and the device table."""

import dataclasses
from dataclasses import dataclass
from typing import Annotated

from typing_extensions import Self

from megatron_dhp.config.values import Amount, Between, Positive, check_fields, convert
from megatron_dhp.errors import DHPError
from megatron_dhp.planner.devices import DEVICES
from megatron_dhp.planner.memory import tokens_per_patch
from megatron_dhp.planner.shapes import ModelShape, VisionShape

_Share = Annotated[float, Between(0, 1)]
_Charge = Annotated[float, Between(0, 1e6)]  # times a count, it stays inside 64-bit integers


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

    def to_json(self) -> dict[str, float | None]:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, document: object) -> Self:
        return convert(cls, document, "cost")


def estimate_cost(shape: ModelShape, device: str) -> CostModel:
    """The costs of a model on a device that nobody measured.

    `device` is a key of DEVICES. A pack's frames are dealt over the TP ranks too.
    """
    if device not in DEVICES:
        raise DHPError(f"the device {device!r} is not in the table; choose from {', '.join(DEVICES)}")
    rates, tp = DEVICES[device], shape.tensor_parallel
    flops = rates.flops / (rates.fp32_slowdown if shape.bytes_per_value >= 4 else 1)
    forwards = 1 + shape.recomputed_layers / shape.layers
    backwards = 2 if shape.trainable else 1  # a frozen weight still passes the gradient on
    matmuls = shape.layers * shape.layer_weights * (forwards + backwards) + shape.hidden * shape.vocab * (1 + backwards)
    # A causal forward is 2 FLOPs for each pair of tokens and channel; a fused backward is 2.5 times that.
    attention = shape.layers * shape.heads * shape.head_dim * (2 * forwards + 5)
    tp_bytes = shape.layers * (forwards + 1) * 4 * (1 - 1 / tp) * shape.hidden * shape.bytes_per_value
    head_bytes = shape.layers * shape.head_dim * shape.bytes_per_value
    kv_heads = shape.kv_heads_per_rank
    vision = shape.vision
    return CostModel(
        seconds_per_micro_batch=(shape.layers + (vision.layers / 2 if vision else 0)) * rates.seconds_per_layer,
        seconds_per_token=2 * matmuls / tp / flops + tp_bytes / rates.bytes_per_second_within_node,
        seconds_per_token_squared=attention / tp / flops,
        seconds_per_patch=_patch_flops(vision) / tp / flops if vision else 0.0,
        seconds_per_hop=shape.layers * (forwards + 2) * rates.seconds_per_message,
        # K and V go round in each forward and in the backward, and so do their gradients.
        ring_bytes_per_token=(forwards + 2) * 2 * kv_heads * head_bytes,
        # Q, K, V and the output, in each forward and in the backward.
        a2a_bytes_per_token=(forwards + 1) * 2 * (shape.heads / tp + kv_heads) * head_bytes,
        bytes_per_second_within_node=rates.bytes_per_second_within_node,
        bytes_per_second_between_nodes=rates.bytes_per_second_between_nodes,
        ring_overlap=0.0 if device == "cpu" else 1.0,  # the core that computes also copies
        patches_per_frame=vision.patches_per_frame * tp if vision else 0.0,  # a frame for each TP rank
        tokens_per_patch=tokens_per_patch(shape),
    )


def _patch_flops(vision: VisionShape) -> float:
    attention = 4 * vision.layers * vision.hidden * vision.patches_per_frame
    if not vision.trainable:
        return 2 * vision.weights + attention
    return 2 * vision.weights * (3 + vision.recompute) + attention * (3.5 + vision.recompute)
