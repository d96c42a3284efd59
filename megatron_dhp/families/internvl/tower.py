"""InternVL3's vision tower."""

from collections.abc import Sequence

from torch import Tensor, nn
from transformers.models.internvl.modeling_internvl import InternVLConfig, InternVLModel

from megatron_dhp.batch.packing import Pixels
from megatron_dhp.models.tower import Normalize, VisionTower
from megatron_dhp.registry import Encoder


class InternVLTower(VisionTower):
    pixel_shuffle = InternVLModel.pixel_shuffle

    def __init__(self, config: InternVLConfig, encoder: Encoder, normalize: Normalize) -> None:
        super().__init__(config, encoder, normalize)
        modules = self.vision_modules()
        self.vision_tower, self.multi_modal_projector = modules.vision_tower, modules.multi_modal_projector

    def blocks(self) -> Sequence[nn.Module]:
        return self.vision_tower.encoder.layer

    def projector(self) -> Sequence[nn.Module]:
        return [self.multi_modal_projector]

    def forward(self, pixels: Sequence[Pixels]) -> Tensor:
        patches = self.vision_tower(pixel_values=self.pixel_values(pixels)).last_hidden_state[:, 1:]  # no class token
        side = round(patches.shape[1] ** 0.5)
        merged = self.pixel_shuffle(patches.unflatten(1, (side, side)).contiguous(), self.hf_config.downsample_ratio)
        return self.multi_modal_projector(merged.flatten(0, 2)).unsqueeze(1)
