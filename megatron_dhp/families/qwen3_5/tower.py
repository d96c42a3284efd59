"""Qwen3.5's vision tower: Qwen3-VL's, without deepstack features."""

from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5VisionModel

from megatron_dhp.families.qwen3_vl.tower import Qwen3VLTower


class Qwen35Tower(Qwen3VLTower):
    encoder_type = Qwen3_5VisionModel
    default_sections = (11, 11, 10)
