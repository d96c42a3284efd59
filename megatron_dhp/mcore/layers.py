"""Where a language model keeps its transformer layers."""

from typing import Any

from torch import nn


def blocks_of(model: Any) -> list[Any]:
    """Its decoder, and the body of each multi-token prediction layer. The model hands each a pack and its angles."""
    return [model.decoder, *(layer.mtp_model_layer for layer in getattr(getattr(model, "mtp", None), "layers", ()))]


def layers_of(block: nn.Module) -> list[Any]:
    """A block is a stack of layers, or a single one."""
    return list(getattr(block, "layers", [block]))
