"""Qwen3-VL's vision tower, and what the other towers of Qwen share with it.

They run transformers' modules one by one. Their whole encoder derives each frame's geometry on the device, reading
sizes back as it goes; here that is done on the host, once for each size.
"""

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel
from transformers.models.qwen3_vl.modeling_qwen3_vl import (
    Qwen3VLConfig,
    Qwen3VLVisionAttention,
    Qwen3VLVisionModel,
    apply_rotary_pos_emb_vision,
)

from megatron_dhp.batch.packing import Pixels
from megatron_dhp.batch.sample import Frame
from megatron_dhp.models.frame_attention import attend_within_frames, frames_of
from megatron_dhp.models.tower import Normalize, VisionTower
from megatron_dhp.registry import Encoder
from megatron_dhp.runtime.device import upload
from megatron_dhp.runtime.kernels.base import Block


class QwenTower(VisionTower):
    """An encoder of frames of any size, whose patches are rotated by their row and column."""

    encoder_type: ClassVar[type[PreTrainedModel]]

    def __init__(self, config: Qwen3VLConfig, encoder: Encoder, normalize: Normalize) -> None:
        super().__init__(config, encoder, normalize)
        vision = self.hf_config.vision_config
        self.visual = self.encoder_type(vision)
        for block in self.visual.blocks:
            block.attn.forward = partial(_attend_within_frames, block.attn)
        width = vision.hidden_size // vision.num_heads // 2  # a patch's row turns half of a head, its column the rest
        base = (getattr(vision, "rope_parameters", None) or {}).get("rope_theta", 10000.0)
        self.frequencies = nn.Buffer(1.0 / base ** (torch.arange(0, width, 2).float() / width), persistent=False)

    @property
    def head_dim(self) -> int:
        return self.hf_config.vision_config.hidden_size // self.hf_config.vision_config.num_heads

    def blocks(self) -> Sequence[nn.Module]:
        return self.visual.blocks

    def smallest_frame(self) -> tuple[int, int, int]:
        side = self.dimensions.patch * self.dimensions.merge
        return 1, side, side

    def typical_frame(self, patches: int) -> Frame:
        merged, side = self.dimensions.patches_per_token, self.smallest_frame()[1]
        down = max(1, math.isqrt(patches // merged))
        across = max(1, round(patches / merged / down))
        shape = (self.dimensions.frames_per_span, down * side, across * side)
        return Frame(0, down * across, down * across * merged, shape, video=True)

    def _embed_patches(self, pixels: Sequence[Pixels]) -> Tensor:
        """Apply the convolution as a matrix product: its kernel covers a whole patch, and Conv3d is far slower."""
        convolution = self.visual.patch_embed.proj
        return functional.linear(self.pixel_values(pixels).flatten(1), convolution.weight.flatten(1), convolution.bias)

    def _grids(self, pixels: Sequence[Pixels]) -> list[tuple[int, int]]:
        """Each frame's height and width in patches."""
        patch = self.dimensions.patch
        return [(some.shape[2] // patch, some.shape[3] // patch) for some, _ in pixels for _ in range(len(some))]

    def _rotation(self, places: Tensor) -> tuple[Tensor, Tensor]:
        angles = (places[:, :, None] * self.frequencies).flatten(1).repeat(1, 2)
        return angles.cos(), angles.sin()


class Qwen3VLTower(QwenTower):
    encoder_type: ClassVar[type[PreTrainedModel]] = Qwen3VLVisionModel
    default_sections: ClassVar[tuple[int, int, int]] = (24, 20, 20)  # pairs that time, height and width turn

    def projector(self) -> Sequence[nn.Module]:
        return [self.visual.merger, *self._deepstack_mergers().values()]

    def forward(self, pixels: Sequence[Pixels]) -> Tensor:
        visual, hidden = self.visual, self._embed_patches(pixels)
        side = math.isqrt(visual.pos_embed.num_embeddings)
        geometries = [_geometry(*grid, self.dimensions.merge, side) for grid in self._grids(pixels)]
        places, corners, weights = (
            upload(np.concatenate(part), hidden.device) for part in zip(*geometries, strict=True)
        )
        hidden = hidden + (visual.pos_embed(corners) * weights[:, :, None]).sum(1).to(hidden.dtype)
        rotation = self._rotation(places)
        frames = frames_of([len(geometry.places) for geometry in geometries], hidden.device)
        mergers = self._deepstack_mergers()
        deepstack = []
        for number, block in enumerate(visual.blocks):
            hidden = block(hidden, cu_seqlens=None, position_embeddings=rotation, frames=frames)
            if number in mergers:
                deepstack.append(mergers[number](hidden))
        return torch.stack([visual.merger(hidden), *deepstack], dim=1)

    def _deepstack_mergers(self) -> dict[int, nn.Module]:
        """By the block whose output each takes."""
        if not self.dimensions.deepstack_levels:
            return {}
        return dict(zip(self.visual.deepstack_visual_indexes, self.visual.deepstack_merger_list, strict=True))

    @classmethod
    def rotary_axes(cls, config: Qwen3VLConfig, pairs: int) -> np.ndarray:
        """Time, height and width take turns, and time has the pairs that are left."""
        axes = np.zeros(pairs, np.int64)
        sections = config.text_config.rope_parameters.get("mrope_section", cls.default_sections)
        for axis in (1, 2):
            axes[axis : 3 * sections[axis] : 3] = axis
        return axes


class _Geometry(NamedTuple):
    """Where a frame's patches lie."""

    places: np.ndarray  # [patches, 2]: row and column
    corners: np.ndarray  # [patches, 4]: the learned position embeddings around each patch
    weights: np.ndarray  # [patches, 4]: theirs in the bilinear mean


@lru_cache(256)
def _geometry(height: int, width: int, merge: int, side: int) -> _Geometry:
    """The learned embeddings are a square of this `side`, which is stretched over the frame from corner to corner."""
    places = patch_places(height, width, merge)
    exact = places * (side - 1) / np.maximum([height - 1, width - 1], 1)
    before, fraction = np.divmod(exact[:, None], 1)
    steps = np.array([(0, 0), (0, 1), (1, 0), (1, 1)])
    corners = np.minimum(before.astype(np.int64) + steps, side - 1) @ (side, 1)
    return _Geometry(places, corners, np.where(steps, fraction, 1 - fraction).prod(2).astype(np.float32))


def patch_places(height: int, width: int, merge: int) -> np.ndarray:
    """[patches, 2]: rows and columns in the encoder's order: token by token, then row by row within a token."""
    cells = np.indices((height, width)).reshape(2, height // merge, merge, width // merge, merge)
    return cells.transpose(1, 3, 2, 4, 0).reshape(-1, 2)


def _attend_within_frames(
    attention: Qwen3VLVisionAttention,
    hidden_states: Tensor,
    *,
    position_embeddings: tuple[Tensor, Tensor],
    frames: Block,
    **unused: object,
) -> Tensor:
    """Attend in one call for all frames. Transformers reads the sizes back and makes a call for each."""
    q, k, v = attention.qkv(hidden_states).unflatten(1, (3, attention.num_heads, -1)).unbind(1)
    q, k = apply_rotary_pos_emb_vision(q, k, *position_embeddings)
    return attention.proj(attend_within_frames(q, k, v, frames, attention.frame_kernel, attention.scaling).flatten(1))
