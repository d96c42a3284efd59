"""Qwen2.5-VL's vision tower. Most of its layers attend within windows of a frame, so patches lie window by window."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from torch import Tensor, nn
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import (
    Qwen2_5_VisionTransformerPretrainedModel,
    Qwen2_5_VLConfig,
)

from megatron_dhp.batch.packing import Pixels
from megatron_dhp.families.qwen2_5_vl.spec import DEFAULT_SECTIONS
from megatron_dhp.families.qwen3_vl.tower import QwenTower, patch_places
from megatron_dhp.models.frame_attention import frames_of
from megatron_dhp.runtime.device import upload


class Qwen25VLTower(QwenTower):
    encoder_type = Qwen2_5_VisionTransformerPretrainedModel

    def projector(self) -> Sequence[nn.Module]:
        return [self.visual.merger]

    def forward(self, pixels: Sequence[Pixels]) -> Tensor:
        visual, encoder, hidden = self.visual, self.dimensions, self._embed_patches(pixels)
        device, layouts = (
            hidden.device,
            [_windows(*grid, encoder.merge, encoder.window) for grid in self._grids(pixels)],
        )
        tokens = np.array([len(layout.order) for layout in layouts])
        order, places, sizes = (np.concatenate(part) for part in zip(*layouts, strict=True))
        order += (tokens.cumsum() - tokens).repeat(tokens)
        hidden = hidden.unflatten(0, (len(order), -1)).index_select(0, upload(order, device)).flatten(0, 1)
        rotation = self._rotation(upload(places, device))
        frames = frames_of([len(layout.places) for layout in layouts], device)
        windows = frames_of(sizes.tolist(), device)
        for number, block in enumerate(visual.blocks):
            within = frames if number in visual.fullatt_block_indexes else windows
            hidden = block(hidden, cu_seqlens=None, position_embeddings=rotation, frames=within)
        return visual.merger(hidden).index_select(0, upload(order.argsort(), device))[:, None]

    @classmethod
    def rotary_axes(cls, config: Qwen2_5_VLConfig, pairs: int) -> np.ndarray:
        """Time, height and width each turn a section of the pairs."""
        sections = config.text_config.rope_parameters.get("mrope_section", DEFAULT_SECTIONS)
        return (np.arange(len(sections), dtype=np.int64) % 3).repeat(sections)


class _Windows(NamedTuple):
    """A frame laid out window by window. Those at its lower and right edges may be smaller."""

    order: np.ndarray  # [tokens]: which token lies at each place
    places: np.ndarray  # [patches, 2]: row and column, in that order
    sizes: np.ndarray  # [windows]: their patches


@lru_cache(256)
def _windows(height: int, width: int, merge: int, side: int) -> _Windows:
    places = patch_places(height, width, merge).reshape(-1, merge**2, 2)
    window_of_token = places[:, 0] // side @ (-(-width // side), 1)
    order = window_of_token.argsort(kind="stable")
    return _Windows(order, places[order].reshape(-1, 2), np.bincount(window_of_token) * merge**2)
