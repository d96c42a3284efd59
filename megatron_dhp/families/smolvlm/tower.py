"""SmolVLM's vision tower: a SigLIP encoder of whole square tiles, and a pixel shuffle into one matrix."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from megatron_dhp.batch.packing import Pixels
from megatron_dhp.models.tower import Normalize, VisionTower
from megatron_dhp.registry import Encoder


class SmolVLMTower(VisionTower):
    def __init__(self, config: PreTrainedConfig, encoder: Encoder, normalize: Normalize) -> None:
        super().__init__(config, encoder, normalize)
        modules = self.vision_modules()
        self.vision_model, self.connector = modules.vision_model, modules.connector

    def blocks(self) -> Sequence[nn.Module]:
        return self.vision_model.encoder.layers

    def projector(self) -> Sequence[nn.Module]:
        return [self.connector]

    def forward(self, pixels: Sequence[Pixels]) -> Tensor:
        # Part by part, since the whole encoder would read its mask back from the device to learn that it is full.
        tiles, vision = self.pixel_values(pixels), self.vision_model
        side = self.dimensions.tile // self.dimensions.patch
        every_patch = torch.ones(len(tiles), side, side, dtype=torch.bool, device=tiles.device)
        patches = vision.encoder(vision.embeddings(tiles, every_patch)).last_hidden_state
        return self.connector(vision.post_layernorm(patches)).flatten(0, 1).unsqueeze(1)
