"""InternVL3's vision tower."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.internvl.modeling_internvl import InternVLModel

from megatron_dhp.batch.packing import Pixels
from megatron_dhp.batch.sample import Frame
from megatron_dhp.errors import DHPError
from megatron_dhp.models.tower import Normalize, Tuning, VisionTower
from megatron_dhp.planner import VisionShape


class InternVLTower(VisionTower):
    pixel_shuffle = InternVLModel.pixel_shuffle

    def __init__(self, config: Any, normalize: Normalize) -> None:
        super().__init__(config, normalize)
        if config.vision_feature_layer != -1 or config.vision_feature_select_strategy != "default":
            raise DHPError(
                f"config.json takes features from layer {config.vision_feature_layer} by the strategy "
                f"{config.vision_feature_select_strategy!r}; only InternVL3's own (-1, 'default') is supported."
            )
        # Transformers initialises the projector only as a part of a whole model; give it one with nothing to say.
        config = copy.deepcopy(config)
        text = config.text_config
        text.num_hidden_layers, text.layer_types, text.vocab_size, text.pad_token_id = 0, [], 1, None
        whole = InternVLModel(config)
        self.vision_tower, self.multi_modal_projector = whole.vision_tower, whole.multi_modal_projector

    @classmethod
    def shape(cls, config: Any, tuning: Tuning, patches_per_frame: int) -> VisionShape:
        vision = config.vision_config
        return VisionShape(
            layers=vision.num_hidden_layers,
            hidden=vision.hidden_size,
            ffn_hidden=vision.intermediate_size,
            patch_width=vision.num_channels * vision.patch_size[0] * vision.patch_size[1],
            patches_per_frame=patches_per_frame,
            trainable=not tuning.freeze_encoder,
            recompute=tuning.recompute_encoder,
        )

    def smallest_frame(self) -> tuple[int, int, int]:
        height, width = self.hf_config.vision_config.image_size
        return 1, height, width

    def typical_frame(self, patches: int) -> Frame:
        shape, patch = self.smallest_frame(), self.hf_config.vision_config.patch_size
        in_tile = (shape[1] // patch[0]) * (shape[2] // patch[1])
        return Frame(0, int(in_tile * self.hf_config.downsample_ratio**2), in_tile, shape)

    def blocks(self) -> Sequence[nn.Module]:
        return self.vision_tower.encoder.layer

    def projector(self) -> Sequence[nn.Module]:
        return [self.multi_modal_projector]

    def forward(self, pixels: Sequence[Pixels]) -> Tensor:
        tiles = torch.cat([self.normalize(frames, self.dtype, video) for frames, video in pixels])
        patches = self.vision_tower(pixel_values=tiles).last_hidden_state[:, 1:]  # without the class token
        side = round(patches.shape[1] ** 0.5)
        merged = self.pixel_shuffle(patches.unflatten(1, (side, side)).contiguous(), self.hf_config.downsample_ratio)
        return self.multi_modal_projector(merged.flatten(0, 2)).unsqueeze(1)
