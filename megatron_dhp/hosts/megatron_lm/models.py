"""Hooks in the building of a script's model."""

from collections.abc import Callable
from typing import Any

from megatron_dhp.errors import DHPError
from megatron_dhp.hosts.megatron_lm.state import current_session
from megatron_dhp.mcore.attention import build_with_dhp_attention

LLAVA_REFUSAL = (
    "Megatron's LLaVAModel has static context parallelism built in, so it cannot be used with --dhp. Train Qwen3-VL "
    "or InternVL3 instead: `-m megatron_dhp.pretrain_vlm --dhp --hf-model NAME_OR_DIR --data-path MANIFEST`."
)


def build_attention(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if current_session() is None:
        return original(*args, **kwargs)
    return build_with_dhp_attention(original, *args, **kwargs)


def refuse_llava(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if current_session() is not None:
        raise DHPError(LLAVA_REFUSAL)
    return original(*args, **kwargs)
