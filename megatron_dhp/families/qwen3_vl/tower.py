"""Qwen3-VL's vision tower."""

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLVisionModel, apply_rotary_pos_emb_vision
from transformers.vision_utils import get_vision_interpolation_indices_and_weights, get_vision_position_ids

from megatron_dhp.batch.packing import Pixels
from megatron_dhp.batch.sample import Frame
from megatron_dhp.models.tower import Normalize, Tuning, VisionTower
from megatron_dhp.planner import VisionShape
from megatron_dhp.runtime.device import upload


class Qwen3VLTower(VisionTower):
    def __init__(self, config: Any, normalize: Normalize) -> None:
        super().__init__(config, normalize)
        self.visual = Qwen3VLVisionModel(config.vision_config)
        embedding = self.visual.patch_embed.proj
        embedding.forward = partial(_embed_patches, embedding)
        for block in self.visual.blocks:
            block.attn.forward = partial(_attend_within_frames, block.attn)

    @classmethod
    def deepstack_levels(cls, config: Any) -> int:
        return len(config.vision_config.deepstack_visual_indexes)

    @classmethod
    def shape(cls, config: Any, tuning: Tuning, patches_per_frame: int) -> VisionShape:
        vision = config.vision_config
        return VisionShape(
            layers=vision.depth,
            hidden=vision.hidden_size,
            ffn_hidden=vision.intermediate_size,
            patch_width=vision.in_channels * vision.temporal_patch_size * vision.patch_size**2,
            patches_per_frame=patches_per_frame,
            trainable=not tuning.freeze_encoder,
            recompute=tuning.recompute_encoder,
        )

    def smallest_frame(self) -> tuple[int, int, int]:
        side = self.visual.patch_size * self.visual.spatial_merge_size
        return 1, side, side

    def typical_frame(self, patches: int) -> Frame:
        merged, side = self.visual.spatial_merge_size**2, self.smallest_frame()[1]
        down = max(1, math.isqrt(patches // merged))
        across = max(1, round(patches / merged / down))
        shape = (self.hf_config.vision_config.temporal_patch_size, down * side, across * side)
        return Frame(0, down * across, down * across * merged, shape, video=True)

    def blocks(self) -> Sequence[nn.Module]:
        return self.visual.blocks

    def projector(self) -> Sequence[nn.Module]:
        return [self.visual.merger, self.visual.deepstack_merger_list]

    def forward(self, pixels: Sequence[Pixels]) -> Tensor:
        patch = self.visual.patch_size
        grids = [(len(frames), frames.shape[2] // patch, frames.shape[3] // patch) for frames, _ in pixels]
        rows = torch.cat([self.normalize(frames, self.dtype, video) for frames, video in pixels])
        # To the encoder, frames of one shape are one clip: it has no position in time.
        runs = [(count, height * width) for count, height, width in grids]
        grid = np.array(grids)
        output = self.visual(rows, upload(grid, rows.device), frame_runs=runs, **self._geometry(grid, rows.device))
        return torch.stack([output.pooler_output, *output.deepstack_features], dim=1)

    def _geometry(self, grid: np.ndarray, device: torch.device) -> dict[str, Any]:
        """What transformers would derive from the grid on the device, reading sizes back as it goes."""
        visual, patches = self.visual, grid[:, 1] * grid[:, 2]
        how = visual.num_grid_per_side, visual.interpolation_mode, visual.interpolation_align_corners
        frames = [_frame_geometry(height, width, visual.spatial_merge_size, *how) for _, height, width in grid.tolist()]
        arrays = {
            name: np.concatenate([np.tile(frame[name], (n, 1)) for frame, n in zip(frames, grid[:, 0], strict=True)])
            for name in frames[0]
        }
        arrays["cu_seqlens"] = np.cumsum([0, *patches.repeat(grid[:, 0])], dtype=np.int32)
        return {"max_seqlen": int(patches.max()), **{name: upload(array, device) for name, array in arrays.items()}}


@lru_cache(256)
def _frame_geometry(height: int, width: int, merge: int, side: int, mode: str, corners: bool) -> dict[str, np.ndarray]:
    grid = torch.tensor([[1, height, width]], device="cpu")
    indices, weights = get_vision_interpolation_indices_and_weights(grid, side, mode, corners, merge)
    positions = get_vision_position_ids(grid, merge)
    return {"interp_indices": indices.numpy(), "interp_weights": weights.numpy(), "position_ids": positions.numpy()}


def _embed_patches(convolution: nn.Conv3d, patches: Tensor) -> Tensor:
    """The kernel covers a whole patch, so this is a matrix product, which is far faster than torch's Conv3d."""
    return functional.linear(patches.flatten(1), convolution.weight.flatten(1), convolution.bias)


def _attend_within_frames(
    attention: Any,
    hidden_states: Tensor,
    *,
    position_embeddings: tuple[Tensor, Tensor],
    frame_runs: Sequence[tuple[int, int]],
    **unused: Any,
) -> Tensor:
    """One call for all frames of a size, where transformers reads the sizes back and makes a call for each frame."""
    q, k, v = attention.qkv(hidden_states).unflatten(1, (3, attention.num_heads, -1)).unbind(1)
    q, k = apply_rotary_pos_emb_vision(q, k, *position_embeddings)
    rows = [count * patches for count, patches in frame_runs]
    outputs = []
    for run, *parts in zip(frame_runs, q.split(rows), k.split(rows), v.split(rows), strict=True):
        heads = [part.unflatten(0, run).transpose(1, 2) for part in parts]
        output = functional.scaled_dot_product_attention(heads[0], heads[1], heads[2], scale=attention.scaling)
        outputs.append(output.transpose(1, 2).flatten(2).flatten(0, 1))
    return attention.proj(torch.cat(outputs) if len(outputs) > 1 else outputs[0])
