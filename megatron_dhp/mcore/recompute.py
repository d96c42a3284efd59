"""Recomputes as many layers as each micro-batch's plan says.

Such a layer keeps its input and its attention's results, so its second pass runs no attention and sends no keys.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.models.gpt import GPTModel
from torch import Tensor, nn

from megatron_dhp.mcore.attention import PlannedPack
from megatron_dhp.mcore.device_batch import running_batch
from megatron_dhp.mcore.patching import Patches, is_megatrons
from megatron_dhp.runtime.attention import KeptAttention
from megatron_dhp.runtime.delta.exchange import Arrivals

_LayerOutput = tuple[Tensor, Tensor | None]  # hidden states, and the context as it came


def recompute_by_plan(language_models: Sequence[GPTModel], patches: Patches) -> None:
    """Each chunk of the model takes its share of a pack's count, rounded up, from its first layers.

    Backward reaches those last, when the other layers' activations have made room for a second pass.
    """
    for model in language_models:
        layers = model.decoder.layers
        for place, layer in enumerate(layers):
            most_without = place * model.config.num_layers // len(layers)
            patches.set(layer, "forward", partial(_forward, layer, layer.forward, most_without))


def why_not_repeatable(model: GPTModel) -> str | None:
    """What in the model's layers may not bear a first pass without gradients, and a second one."""
    if model.config.enable_autocast:
        return "the model runs under autocast"
    return foreign_code_in_layers(model)


def foreign_code_in_layers(model: GPTModel) -> str | None:
    """A module or a hook inside a layer that neither Megatron nor we wrote."""
    for layer in model.decoder.layers:
        for module in layer.modules():
            if not is_megatrons(module.forward):
                return f"layer {layer.layer_number} has a {type(module).__name__} of the script's own"
            hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
            if module is not layer and not all(map(is_megatrons, hooks)):  # the layer's own run once
                return f"a hook reads the {type(module).__name__} of layer {layer.layer_number}"
    return None


def _forward(
    layer: nn.Module, forward: Callable[..., _LayerOutput], most_without: int, *args: Tensor, **kwargs: Any
) -> _LayerOutput:
    pack = kwargs.get("packed_seq_params")
    if not isinstance(pack, PlannedPack) or pack.recompute <= most_without or not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    hidden, *others = args or [kwargs.pop("hidden_states")]
    if not hidden.requires_grad:
        if not any(parameter.requires_grad for parameter in layer.parameters()):
            return forward(hidden, *others, **kwargs)
        hidden = hidden.detach().requires_grad_()  # or a checkpoint would skip adapters behind frozen embeddings
    kwargs["packed_seq_params"] = replace(pack, kept=KeptAttention(), arrivals=Arrivals())
    batch = running_batch()

    def run(hidden: Tensor) -> Tensor:
        with batch.running() if batch is not None else contextlib.nullcontext():  # the second pass has the same group
            return forward(hidden, *others, **kwargs)[0]

    # Megatron's checkpoint repeats dropout's masks, and its routers count tokens in the second pass alone.
    return tensor_parallel.checkpoint(run, False, hidden), kwargs.get("context")
