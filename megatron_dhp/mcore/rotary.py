"""Rotates each row of a planned pack by its own angle.

Megatron finds a packed row's angle from the context-parallel group, and some versions take the static one. Here the
decoder is given an angle for each row, and the pack keeps its `thd` format, by which other layers keep samples apart.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any

import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig, attention
from torch import Tensor, nn

from megatron_dhp.errors import DHPError
from megatron_dhp.mcore.attention import PlannedPack
from megatron_dhp.mcore.layers import blocks_of
from megatron_dhp.mcore.patching import Call, Hook, Patches, is_hooked


class _BoundsWithRowAngles(Tensor):
    """A pack's `cu_seqlens`, of a type that says its angles are by row. Nothing else of a pack reaches the rotation."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]


def rotate_by_row(language_models: Sequence[GPTModel], patches: Patches) -> None:
    """Makes these models take their rotary angles from a planned pack's positions, whatever the group."""
    patches.apply([_HOOK])
    for model in language_models:
        for block in blocks_of(model):
            block.register_forward_pre_hook(_select_angles, with_kwargs=True)
        if isinstance(tables := getattr(model, "rotary_pos_emb", None), nn.Module):
            tables.register_forward_pre_hook(share_tables, with_kwargs=True)


def require_rotation_by_row(layers: ModuleType) -> None:
    """`layers` is the module of Megatron whose attention is about to run."""
    if not is_hooked(layers.apply_rotary_pos_emb, _HOOK):
        raise DHPError(
            "Megatron's apply_rotary_pos_emb was replaced after training began, so rows would get wrong positions: "
            "replace it before the model is built."
        )


def _select_angles(decoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
    pack, table = kwargs.get("packed_seq_params"), kwargs.get("rotary_pos_emb")
    if not isinstance(pack, PlannedPack):
        return None
    require_rotation_by_row(attention)
    angles: Tensor | tuple[Tensor, ...] | None = pack.angles
    if angles is None and table is not None:
        rows = (..., pack.positions, *[slice(None)] * 3)  # of [length, 1, 1, dim], which Gemma 3 stacks two of
        angles = tuple(each[rows] for each in table) if isinstance(table, tuple) else table[rows]
    bounds = pack.cu_seqlens_q_padded.as_subclass(_BoundsWithRowAngles)
    marked = replace(pack, cu_seqlens_q_padded=bounds, cu_seqlens_kv_padded=bounds)  # type: ignore[call-arg]
    return args, {**kwargs, "rotary_pos_emb": angles, "packed_seq_params": marked}


def _rotate(
    original: Callable[..., Tensor],
    t: Tensor,
    freqs: Tensor,
    config: TransformerConfig,
    cu_seqlens: Tensor | None = None,
    *args: object,
    **kwargs: object,
) -> Tensor:
    if not isinstance(cu_seqlens, _BoundsWithRowAngles):
        return original(t, freqs, config, cu_seqlens, *args, **kwargs)
    # To one unpacked sequence Megatron applies an angle for each row, fused where it can, and consults no group.
    return original(t.unsqueeze(1), freqs, config, None, *args, **kwargs).squeeze(1)


def share_tables(tables: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
    """Asks for a few lengths only, and for no group: Megatron caches a table for each that it meets."""
    if not kwargs.get("packed_seq") or not args or torch.is_tensor(args[0]):
        return None
    return (1 << (args[0] - 1).bit_length(), *args[1:]), {k: v for k, v in kwargs.items() if k != "cp_group"}


_HOOK = Hook(
    f"{attention.__name__}:apply_rotary_pos_emb",
    _rotate,
    "it would look for each row's angle",
    ("t", "freqs", "config", "cu_seqlens"),
)
