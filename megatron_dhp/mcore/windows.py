"""Which layers of a model have a sliding window, and how wide it is."""

from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.utils import is_layer_window_attention

from megatron_dhp.errors import DHPError


def layer_window(config: TransformerConfig, layer_number: int) -> int | None:
    """The keys that a query of this layer, counted from 1, sees, its own included. None for all before it."""
    size, skipped = config.window_size, config.window_attn_skip_freq
    if not size:
        return None
    if skipped == 0 or (isinstance(skipped, list) and len(skipped) < layer_number):
        raise DHPError(
            f"window_attn_skip_freq is {skipped}, which says nothing of layer {layer_number}: give a number from 1, "
            "or a list with a 0 or 1 for every layer."
        )
    if not is_layer_window_attention(size, skipped, layer_number):
        return None
    if isinstance(size, int):
        return size if _is_local_in_gemma(config.interleaved_attn_pattern, layer_number) else None
    return None if size[0] < 0 else size[0] + 1


def _is_local_in_gemma(pattern: tuple[int, int] | list[str], layer_number: int) -> bool:
    """Bridge's Gemma 3 counts the keys themselves, and lists its layers or gives (local, global) counts of them."""
    if isinstance(pattern[0], str):
        return pattern[layer_number - 1] == "sliding_attention"
    return (layer_number - 1) % (pattern[0] + int(pattern[1])) < pattern[0]
