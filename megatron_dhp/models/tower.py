"""What the vision towers of all families have in common."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from typing_extensions import Self

from megatron_dhp.batch.packing import Pixels
from megatron_dhp.batch.sample import Frame
from megatron_dhp.planner import VisionShape

Normalize = Callable[[Tensor, torch.dtype, bool], Tensor]


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """Which parts learn, and whether the encoder keeps its activations."""

    freeze_encoder: bool = False
    freeze_projector: bool = False
    freeze_language: bool = False
    recompute_encoder: bool = False


class VisionTower(nn.Module):
    """Transformers' encoder and projector. Their parameters keep transformers' names, less the leading "model."."""

    def __init__(self, config: Any, normalize: Normalize) -> None:
        super().__init__()
        self.hf_config, self.normalize = config, normalize

    @classmethod
    def deepstack_levels(cls, config: Any) -> int:
        """Further feature sets, added after the first decoder layers."""
        return 0

    @classmethod
    def shape(cls, config: Any, tuning: Tuning, patches_per_frame: int) -> VisionShape:
        raise NotImplementedError

    def smallest_frame(self) -> tuple[int, int, int]:
        raise NotImplementedError

    def typical_frame(self, patches: int) -> Frame:
        """A frame of about that many patches, for calibration."""
        raise NotImplementedError

    def blocks(self) -> Sequence[nn.Module]:
        raise NotImplementedError

    def projector(self) -> Sequence[nn.Module]:
        raise NotImplementedError

    def forward(self, pixels: Sequence[Pixels]) -> Tensor:
        """The features [tokens, 1 + deepstack levels, hidden] of these frames, in their order."""
        raise NotImplementedError

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    @property
    def trainable(self) -> bool:
        return any(parameter.requires_grad for parameter in self.parameters())

    def tune(self, tuning: Tuning) -> None:
        self.requires_grad_(not tuning.freeze_encoder)
        for module in self.projector():
            module.requires_grad_(not tuning.freeze_projector)
        if tuning.recompute_encoder and not tuning.freeze_encoder:
            for block in self.blocks():
                block.forward = _recomputed(block.forward)  # type: ignore[method-assign]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Megatron casts a whole model to 16 bits, which would round the rotary frequencies; buffers only move."""
        buffers = [(module, name, b) for module in self.modules() for name, b in module.named_buffers(recurse=False)]
        super()._apply(fn, recurse)
        for module, name, before in buffers:
            setattr(module, name, before.to(getattr(module, name).device))
        return self


def _recomputed(forward: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: checkpoint(forward, *args, use_reentrant=False, **kwargs)
