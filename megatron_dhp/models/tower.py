"""What the vision towers of all families have in common."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from typing_extensions import Self

from megatron_dhp.batch.packing import Pixels
from megatron_dhp.batch.sample import Frame
from megatron_dhp.errors import DHPError
from megatron_dhp.models.frame_attention import frame_kernel, use_kernel
from megatron_dhp.planner.memory import PIXEL_PARTS
from megatron_dhp.registry import Encoder
from megatron_dhp.runtime.kernels.base import BlockKernel

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

Normalize = Callable[[Tensor, torch.dtype, bool], Tensor]


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """Which parts learn, and whether the encoder keeps its activations."""

    freeze_encoder: bool = False
    freeze_projector: bool = False
    freeze_language: bool = False
    recompute_encoder: bool = False


class VisionTower(nn.Module):
    """Transformers' encoder and projector. Their parameters keep transformers' names, less the leading "model.".

    A family's tower defines `blocks`, `projector` and `forward`. The defaults of the rest suit an encoder of square
    tiles before a language model with one axis of positions.
    """

    def __init__(self, config: "PreTrainedConfig", encoder: Encoder, normalize: Normalize) -> None:
        super().__init__()
        self.hf_config, self.dimensions, self.normalize = copy.deepcopy(config), encoder, normalize
        self._kernel: BlockKernel | None = None

    def blocks(self) -> Sequence[nn.Module]:
        """The encoder's layers, which --recompute-encoder recomputes."""
        raise NotImplementedError

    def projector(self) -> Sequence[nn.Module]:
        """The modules that --freeze-projector freezes. --freeze-encoder freezes all others."""
        raise NotImplementedError

    def unused(self) -> Sequence[nn.Module]:
        """The modules that `forward` leaves out. They are kept for `export`, and never trained."""
        return ()

    def forward(self, pixels: Sequence[Pixels]) -> Tensor:
        """The features [tokens, 1 + deepstack levels, hidden] of these frames, in their order."""
        raise NotImplementedError

    @classmethod
    def rotary_axes(cls, config: "PreTrainedConfig", pairs: int) -> np.ndarray:
        """Which axis of a sample's positions turns each of the language model's pairs of channels."""
        return np.zeros(pairs, dtype=np.int64)

    def smallest_frame(self) -> tuple[int, int, int]:
        """Its pictures, height and width."""
        return 1, self.dimensions.tile, self.dimensions.tile

    def typical_frame(self, patches: int) -> Frame:
        """A frame of about that many patches, for calibration."""
        shape, patch = self.smallest_frame(), self.dimensions.patch
        in_tile = (shape[1] // patch) * (shape[2] // patch)
        return Frame(0, in_tile // self.dimensions.patches_per_token, in_tile, shape)

    def encode(self, pixels: Sequence[Pixels], decoder_kernel: BlockKernel) -> Tensor:
        """Run the tower on the decoder's attention kernel if that suits frames, else on the fastest that does."""
        workload = replace(decoder_kernel.workload, dtype=self.dtype, head_dim=self.head_dim)
        if (kernel := frame_kernel(workload, decoder_kernel.name)) is not self._kernel:
            use_kernel(self, kernel)
            self._kernel = kernel
        return self(pixels)

    def pixel_values(self, pixels: Sequence[Pixels]) -> Tensor:
        """The frames as the encoder takes them, one after another. Only a part of them is in fp32 at a time."""
        area, values, filled = sum(_area(frames) for frames, _ in pixels), torch.empty(0), 0
        for frames, video in pixels:
            for some in frames.split(max(1, area // PIXEL_PARTS // _area(frames[:1]))):
                part = self.normalize(some, self.dtype, video)
                if not filled:  # patches and tiles alike are as many as their frames are large
                    values = part.new_empty(len(part) * area // _area(some), *part.shape[1:])
                values[filled : filled + len(part)] = part
                filled += len(part)
        if filled != len(values):
            raise DHPError(f"{type(self).__name__}'s input does not follow its frames' area: define its pixel_values")
        return values

    def vision_modules(self) -> "PreTrainedModel":
        """Transformers' model with an empty language model, since it initialises a projector only as part of one."""
        from transformers import MODEL_MAPPING

        config = copy.deepcopy(self.hf_config)
        text = config.text_config
        text.num_hidden_layers, text.layer_types, text.vocab_size, text.pad_token_id = 0, [], 1, None
        return MODEL_MAPPING[type(config)](config)

    @property
    def head_dim(self) -> int:
        return self.hf_config.vision_config.hidden_size // self.hf_config.vision_config.num_attention_heads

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
        for module in self.unused():
            module.requires_grad_(False)
        if tuning.recompute_encoder and not tuning.freeze_encoder:
            for block in self.blocks():
                block.forward = _recomputed(block.forward)  # type: ignore[method-assign]

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        """All of them, always. Under overlapped gathering, Megatron waits only for those that a called module names.

        A tower that used a part's weights without calling the part would otherwise train on those of the step before.
        """
        return super().parameters()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Move buffers but never cast them: Megatron's cast of a model to 16 bits would round rotary frequencies."""
        buffers = [(module, name, b) for module in self.modules() for name, b in module.named_buffers(recurse=False)]
        super()._apply(fn, recurse)
        for module, name, before in buffers:
            setattr(module, name, before.to(getattr(module, name).device))
        return self


def _area(frames: Tensor) -> int:
    count, _, height, width, _ = frames.shape
    return count * height * width


def _recomputed(forward: Callable[..., object]) -> Callable[..., object]:
    return lambda *args, **kwargs: checkpoint(forward, *args, use_reentrant=False, **kwargs)
