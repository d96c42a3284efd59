"""Layers from a model's config.json or a calibrated profile, for a micro-batch of a given size.

They are priced as stock Megatron runs them: with the logits of every row, and no recompute by plan.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megatron_dhp.config.values import Amount, Count, PathText, Text, Whole, convert, suggest
from megatron_dhp.errors import DHPError
from megatron_dhp.pipeline.problem import MAX_LAYERS, Layer
from megatron_dhp.planner import DEVICES, CostModel, ModelShape, estimate_cost, match_device
from megatron_dhp.planner.cost import token_seconds
from megatron_dhp.planner.memory import nominal_bytes_per_token, state_bytes, tokens_per_patch
from megatron_dhp.planner.models import read_model
from megatron_dhp.planner.profile import Profile
from megatron_dhp.planner.timing import work_seconds

# A profile does not say how deep vision features reach. Qwen3-VL's reach this many decoder layers.
_DEEPSTACK_LAYERS = 3


@dataclass(frozen=True, kw_only=True)
class _ModelEntry:
    """The `layers` of a problem file that names a model."""

    config: PathText | None = None
    device: Text | None = None
    profile: PathText | None = None
    tokens: Count
    patches: Whole = 0
    samples: Count = 1
    experts: Count | None = None
    memory_bytes_per_parameter: Amount | None = None
    micro_batches_in_flight: Amount = 1.0

    def __post_init__(self) -> None:
        if (self.config is None) == (self.profile is None):
            raise DHPError("in layers, give either config, the path of a config.json, or profile")
        if self.profile and self.device:
            raise DHPError(
                f"layers.device is {self.device!r}: a profile names its own device, so set each site's speed"
            )
        if self.config and self.device is None:
            raise DHPError(f"layers lacks device: give one of {', '.join(DEVICES)}")
        if self.device and self.device.lower() not in DEVICES:
            raise DHPError(f"layers.device is {self.device!r}: {suggest(self.device, DEVICES, 'devices')}")


class _PricedModel(NamedTuple):
    shape: ModelShape
    cost: CostModel  # its seconds_per_token has the output layer in it, and its charge for patches is the nominal one
    device: str  # a key of DEVICES
    experts: int | None
    first_stage_layers: int


def read_model_layers(mapping: Mapping[str, object], place: str, folder: Path) -> tuple[list[Layer], int]:
    """One entry for each decoder layer, and how many of them the first stage must hold."""
    entry = convert(_ModelEntry, mapping, "layers", place)
    model = _priced_model(entry, folder)
    shape = model.shape
    if entry.patches and shape.vision is None:
        raise DHPError(f"{place}: layers.patches is {entry.patches}: the model has no vision tower, so drop it")
    if entry.experts and not shape.moe_top_k:
        raise DHPError(f"{place}: layers.experts is {entry.experts}: the model is dense, so drop it")
    if shape.moe_top_k and not model.experts:
        raise DHPError(f"{place}: layers lacks experts, which a profile does not state: give their number")
    if shape.layers > MAX_LAYERS:
        raise DHPError(f"{place}: the model has {shape.layers} layers; give at most {MAX_LAYERS}")
    return _layers(entry, model), min(model.first_stage_layers, shape.layers)


def _priced_model(entry: _ModelEntry, folder: Path) -> _PricedModel:
    path = folder / os.path.expanduser(entry.config or entry.profile or "")
    if entry.device is None:
        profile = Profile.load(path)
        first_stage_layers = _DEEPSTACK_LAYERS if profile.shape.vision else 1
        shape, cost = profile.shape, profile.cost
        cost = replace(
            cost,
            seconds_per_token=cost.seconds_per_token + cost.seconds_per_supervised_token,
            tokens_per_patch=cost.tokens_per_patch if shape.full_logits else tokens_per_patch(shape),
        )
        return _PricedModel(shape, cost, match_device(profile.device)[0], entry.experts, first_stage_layers)
    model, device = read_model(path), entry.device.lower()
    cost = replace(
        estimate_cost(model.shape, device),
        seconds_per_token=token_seconds(model.shape, device, with_output_layer=True),
        seconds_per_supervised_token=0.0,
        tokens_per_patch=tokens_per_patch(model.shape),
    )
    return _PricedModel(model.shape, cost, device, entry.experts or model.experts, max(model.deepstack_layers, 1))


def _layers(entry: _ModelEntry, model: _PricedModel) -> list[Layer]:
    """The decoder's layers. The first also carries the embedding and the vision tower, the last the output layer."""
    shape, cost, in_flight = model.shape, model.cost, entry.micro_batches_in_flight
    tokens, patches = entry.samples * entry.tokens, entry.samples * entry.patches
    headless = replace(shape, vocab=1)
    per_token = [token_seconds(each, model.device, with_output_layer=True) for each in (headless, shape)]
    estimated_head = tokens * cost.seconds_per_token * (1 - per_token[0] / per_token[1])
    head_seconds = tokens * cost.seconds_per_supervised_token or estimated_head
    decoder_seconds = (
        cost.seconds_per_micro_batch
        + entry.samples * cost.seconds_per_sample
        + tokens * (cost.seconds_per_token + entry.tokens * cost.seconds_per_token_squared)
        + entry.samples * float(cost.window_seconds(np.array(entry.tokens)))
        - head_seconds
    )
    token_bytes, decoder_token_bytes = nominal_bytes_per_token(shape), nominal_bytes_per_token(headless)

    def part(seconds: float, weights: float, trainable: bool, activation_bytes: float) -> Layer:
        weight_bytes = state_bytes(1, shape.bytes_per_value, trainable=trainable)
        if trainable and entry.memory_bytes_per_parameter is not None:
            weight_bytes = entry.memory_bytes_per_parameter
        return Layer(
            seconds=seconds,
            output_bytes=float(tokens * shape.hidden * shape.bytes_per_value),
            parameter_bytes=float(weights * shape.bytes_per_value if trainable else 0),
            memory_bytes=weights * float(weight_bytes) + activation_bytes,
        )

    alike = {kind: headless.with_only(kind) for kind in shape.kinds}
    work = {kind: work_seconds(estimate_cost(each, model.device), [[entry.tokens]])[0] for kind, each in alike.items()}
    adapters = part(0.0, shape.lora_weights / shape.layers, True, 0.0)
    decoders = {
        kind: part(
            decoder_seconds / shape.layers * float(work[kind] / shape.mean(work.__getitem__)),
            shape.weights_of(kind, model.experts) / shape.tensor_parallel,
            shape.trainable,
            in_flight * tokens * nominal_bytes_per_token(each) / shape.layers,
        )
        for kind, each in alike.items()
    }
    table = shape.embedding_weights / shape.tensor_parallel
    layers = [_joined(decoders[shape.kind_of(layer)], adapters) for layer in range(shape.layers)]
    layers[0] = _joined(layers[0], part(0.0, table, shape.trainable, 0.0))
    if vision := shape.vision:
        kept = in_flight * patches * cost.tokens_per_patch * token_bytes
        layers[0] = _joined(layers[0], part(patches * cost.seconds_per_patch, vision.weights, vision.trainable, kept))
    # The last stage runs each backward at once, so it holds the logits of one micro-batch at most.
    logits = min(in_flight, 1) * tokens * (token_bytes - decoder_token_bytes)
    layers[-1] = _joined(layers[-1], part(head_seconds, table, shape.trainable, logits))
    return layers


def _joined(layer: Layer, extra: Layer) -> Layer:
    return replace(
        layer,
        seconds=layer.seconds + extra.seconds,
        parameter_bytes=layer.parameter_bytes + extra.parameter_bytes,
        memory_bytes=layer.memory_bytes + extra.memory_bytes,
    )
