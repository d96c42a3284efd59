"""From conversations to tokens and pixels, as a checkpoint's own transformers processor would have them."""

from megatron_dhp import registry
from megatron_dhp.data.processors.base import Processor
from megatron_dhp.data.processors.vision import VisionProcessor, require_vision_extra
from megatron_dhp.data.settings import DataSettings
from megatron_dhp.files import FilePath
from megatron_dhp.hf_checkpoint import open_checkpoint

__all__ = ["Processor", "VisionProcessor", "load_processor", "require_vision_extra"]


def load_processor(model: FilePath, settings: DataSettings | None = None) -> Processor:
    """The processor of a Hugging Face checkpoint, given as a folder or a hub name. No weights are fetched."""
    checkpoint = open_checkpoint(model)
    return registry.load(registry.family_of(checkpoint).processor)(checkpoint, settings or DataSettings())
