"""From conversations to tokens and pixels, as a checkpoint's own transformers processor would have them."""

import importlib.util

from megatron_dhp.data.processors.base import Processor
from megatron_dhp.data.processors.checkpoint import Checkpoint
from megatron_dhp.data.settings import DataSettings
from megatron_dhp.errors import DHPError
from megatron_dhp.families.internvl.processor import InternVLProcessor
from megatron_dhp.families.qwen3_vl.processor import Qwen3VLProcessor
from megatron_dhp.files import FilePath

__all__ = ["Processor", "load_processor", "require_vision_extra"]

_FAMILIES: dict[str, type[Qwen3VLProcessor | InternVLProcessor]] = {
    "qwen3_vl": Qwen3VLProcessor,
    "qwen3_vl_moe": Qwen3VLProcessor,
    "internvl": InternVLProcessor,
}


def require_vision_extra() -> None:
    missing = [name for name in ("transformers", "av", "PIL", "jinja2") if importlib.util.find_spec(name) is None]
    if missing:
        raise DHPError(f"images and videos need {', '.join(missing)}: pip install 'megatron-dhp[vision]'")


def load_processor(model: FilePath, settings: DataSettings | None = None) -> Processor:
    """The processor of a Hugging Face checkpoint, given as a folder or a hub name. No weights are fetched."""
    require_vision_extra()
    checkpoint = Checkpoint(str(model))
    family = checkpoint.config.get("model_type")
    if family == "internvl_chat":
        raise DHPError(f"{model} is InternVL in its original format: use transformers' format, published as NAME-hf")
    if family not in _FAMILIES:
        raise DHPError(f"{model} is a model of type {family!r}: use a Qwen3-VL or InternVL3 checkpoint")
    return _FAMILIES[family](checkpoint, settings or DataSettings())
