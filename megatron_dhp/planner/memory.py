"""A device's memory: what parameters take, and how many tokens fit in the rest.

budget = (a share of (capacity - parameters' state) - a reserve) / the bytes of a token
"""

from typing import NamedTuple

from megatron_dhp.errors import DHPError
from megatron_dhp.planner.shapes import ModelShape

FP32_BYTES = 4
_BUDGET_UNIT = 64
PIXEL_PARTS = 16  # in which a tower turns its frames' bytes into values
_MOST_CHUNK_BYTES, LOGIT_COPIES, _MATRIX_TILE = 2**30, 2, 64
# The shares of free memory that a budget may fill, in a dense model and in one with experts. The rest is for
# fragmentation, for frames and experts that fall unevenly on the ranks and, where nothing was measured, for
# communicators and the error of the estimate.
_ESTIMATED_FILL, _ESTIMATED_FILL_WITH_EXPERTS = 0.7, 0.6
_MEASURED_FILL, _MEASURED_FILL_WITH_EXPERTS = 0.85, 0.7
_NEGLIGIBLE_LOSS = 0.03  # of the room for activations; the unfilled share covers it


class DeviceMemory(NamedTuple):
    """The memory of the device that has least, in bytes."""

    capacity_bytes: float  # all that the process's tensors can take, those that exist included
    free_bytes: float  # what weights, gradients and the optimizer's state leave of it


def adam_bytes(parameters: float, shards: float = 1) -> float:
    """Adam's two moments, which it allocates only at its first step. A distributed optimizer has several `shards`."""
    return 2 * FP32_BYTES * parameters / shards


def state_bytes(parameters: float, bytes_per_value: int, *, trainable: bool = True, shards: float = 1) -> float:
    """All that parameters take: weights, and for trained ones fp32 gradients, master weights and Adam's moments."""
    if not trainable:
        return parameters * bytes_per_value
    master = FP32_BYTES * parameters / shards if bytes_per_value < FP32_BYTES else 0
    return parameters * (bytes_per_value + FP32_BYTES) + master + adam_bytes(parameters, shards)


def adapter_bytes(shape: ModelShape, layers: int, shards: float = 1) -> float:
    """All that LoRA's adapters take in so many layers. Every TP rank has them whole."""
    return state_bytes(shape.lora_weights * layers / shape.layers, shape.bytes_per_value, shards=shards)


def head_chunk_rows(vocab_of_rank: int, hidden: int) -> int:
    """The rows whose logits the output layer holds at once.

    Every chunk passes over the weight's gradient, so a chunk's logits are as large as that gradient, within a limit.
    """
    rows = max(1, min(hidden, _MOST_CHUNK_BYTES // (LOGIT_COPIES * FP32_BYTES * vocab_of_rank)))
    return rows // _MATRIX_TILE * _MATRIX_TILE or rows


def nominal_bytes_per_token(shape: ModelShape) -> float:
    """The usual count of what stock Megatron keeps of a row: fused layers, and the logits.

    Stored data rests on this very figure: the samples that a given budget admits, and the digests in sites' messages.
    """
    layer = (
        4 * shape.hidden + shape.mean(shape.mixer_channels) + (3 if shape.gated_mlp else 2) * shape.active_ffn_hidden
    )
    kept = shape.layers * shape.hidden + layer if shape.recompute else shape.layers * layer
    logits = shape.vocab * (shape.bytes_per_value + FP32_BYTES)  # the loss works on an fp32 copy
    return (kept * shape.bytes_per_value + logits) / shape.tensor_parallel


def tokens_per_patch(shape: ModelShape) -> float:
    """The same count for a patch of encoder input, in such rows."""
    if (vision := shape.vision) is None:
        return 0.0
    kept = layer = 8 * vision.hidden + vision.mlp_values
    if vision.trainable:
        kept = vision.layers * vision.hidden + layer if vision.recompute else vision.layers * layer
    patch_bytes = (vision.patch_width + kept) * shape.bytes_per_value
    return patch_bytes / shape.tensor_parallel / nominal_bytes_per_token(shape)


def whole_budget(tokens: float) -> int:
    """The budget for this many tokens: a round figure below it, or 0."""
    return max(0, int(tokens) // _BUDGET_UNIT * _BUDGET_UNIT)


def estimated_room(free_bytes: float, *, has_experts: bool) -> float:
    """The bytes that a full micro-batch may take, where its peak is estimated."""
    return free_bytes * (_ESTIMATED_FILL_WITH_EXPERTS if has_experts else _ESTIMATED_FILL)


def measured_room(free_bytes: float, *, has_experts: bool) -> float:
    """The bytes that a full micro-batch may take, where its peak is measured."""
    return free_bytes * (_MEASURED_FILL_WITH_EXPERTS if has_experts else _MEASURED_FILL)


def lowered_budget(budget: int, room_bytes: float, lost_bytes: float) -> int:
    """A budget that was measured in `room_bytes`, on a device that now has `lost_bytes` less to give."""
    if lost_bytes <= _NEGLIGIBLE_LOSS * room_bytes:
        return budget
    return whole_budget(budget * (1 - lost_bytes / room_bytes))


def no_room(free_bytes: float) -> DHPError:
    return DHPError(
        f"the model and its optimizer leave {free_bytes / 2**30:.1f} GiB for activations, which holds no micro-batch: "
        "raise TP or PP, distribute the optimizer, recompute, or give a rank's token budget yourself."
    )
