"""Lets a script's own `get_batch` and forward step carry a planned micro-batch.

Megatron's batch helpers broadcast fixed shapes over TP and cut them for the static group. A planned micro-batch is
already on every rank, and already cut, so inside a planned forward step they hand it over as it is.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from megatron.core.models.gpt import GPTModel
from megatron.training import get_args
from torch import Tensor

from megatron_dhp.errors import DHPError
from megatron_dhp.mcore import older_core
from megatron_dhp.mcore.attention import PlannedPack
from megatron_dhp.mcore.device_batch import DeviceBatch, running_batch
from megatron_dhp.mcore.patching import Call

Batch = TypeVar("Batch")


class _ScriptBatch(dict[str, Tensor | None]):
    """Answers None for any key that DHP does not fill, since scripts look up other keys in each version."""

    def __missing__(self, key: str) -> None:
        return None


def share_over_tp(
    planned: DeviceBatch, original: Callable[..., object], *args: object, **kwargs: object
) -> _ScriptBatch:
    batch = _ScriptBatch.fromkeys(older_core.BATCH_KEYS) | {
        "tokens": planned.tokens,
        "labels": planned.labels,
        "loss_mask": planned.loss_mask,
        "position_ids": planned.position_ids,
    }
    if kwargs.get("has_cu_seqlens", get_args().sft):
        batch["cu_seqlens"] = planned.pack.cu_seqlens_q_padded[None]
        batch["max_seqlen"] = torch.tensor([planned.pack.max_seqlen_q], dtype=torch.int32)
    return _ScriptBatch(batch)


def leave_as_cut(
    planned: DeviceBatch, original: Callable[..., object], batch: Batch, *args: object, **kwargs: object
) -> Batch:
    return batch


def leave_pack_as_cut(
    planned: DeviceBatch, original: Callable[..., object], batch: Batch, *args: object, **kwargs: object
) -> tuple[Batch, PlannedPack]:
    return batch, planned.pack


def hand_packs_to(model: GPTModel) -> None:
    """Gives the language model each micro-batch's pack, whatever the script's forward step passes."""
    if getattr(model, "position_embedding_type", None) == "mrope":
        raise DHPError(
            "GPTModel's own mrope cuts its angles for the static group, so it cannot be used with --dhp: train "
            "Qwen3-VL with `-m megatron_dhp.pretrain_vlm` or through Megatron-Bridge, or use rope."
        )
    names = list(inspect.signature(model.forward).parameters)
    model.register_forward_pre_hook(partial(_hand_over_pack, names), with_kwargs=True)


def _hand_over_pack(names: list[str], model: GPTModel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
    if (planned := running_batch()) is None:
        return None
    given, rows = dict(zip(names, args, strict=False)) | kwargs, [1, planned.rows]
    for name in ("input_ids", "labels"):
        if torch.is_tensor(value := given.get(name)) and list(value.shape) != rows:
            raise DHPError(
                f"the forward step gave the model {name} of the shape {list(value.shape)}, but this rank's share of "
                f"the micro-batch is {rows}. The batch is already cut for context parallelism: pass it on as "
                "it is, or cut it only with Megatron's own get_batch_on_this_cp_rank."
            )
    passed = given.get("packed_seq_params")
    if isinstance(passed, PlannedPack) and passed.pack is planned.pack.pack:  # it may have angles of the model's own
        return None
    if "packed_seq_params" in names[: len(args)]:
        place = names.index("packed_seq_params")
        return (*args[:place], planned.pack, *args[place + 1 :]), kwargs
    return args, {**kwargs, "packed_seq_params": planned.pack}
