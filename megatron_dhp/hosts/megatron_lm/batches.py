"""Hooks that let a script's own `get_batch` and forward step carry a planned micro-batch.

Megatron's batch helpers broadcast fixed shapes over TP and cut them for the static group. A planned micro-batch is
already on every rank, and already cut, so inside a planned forward step they hand it over as it is.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from megatron.training import get_args

from megatron_dhp.engine.session import Session
from megatron_dhp.errors import DHPError
from megatron_dhp.hosts.megatron_lm.state import current_session


class _Batch(dict[str, Any]):
    """Scripts look up keys that differ between versions; those that DHP does not fill are None."""

    def __missing__(self, key: str) -> None:
        return None


def share_over_tp(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if (planned := _planned()) is None:
        return original(*args, **kwargs)
    params = planned["packed_seq_params"]
    packed = kwargs.get("has_cu_seqlens", get_args().sft)
    # Up to 0.17, scripts unpack the values in this order, and remove no keys but these.
    return _Batch(
        tokens=planned["tokens"],
        labels=planned["labels"],
        loss_mask=planned["loss_mask"],
        attention_mask=None,
        position_ids=planned["position_ids"],
        cu_seqlens=params.cu_seqlens_q_padded[None] if packed else None,
        max_seqlen=torch.tensor([params.max_seqlen_q], dtype=torch.int32) if packed else None,
        local_cp_size=None,
    )


def leave_as_cut(original: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
    return original(batch, *args, **kwargs) if _planned() is None else batch


def leave_pack_as_cut(original: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
    planned = _planned()
    return original(batch, *args, **kwargs) if planned is None else (batch, planned["packed_seq_params"])


def adopt_script_model(session: Session, model: Any) -> None:
    """Give the language model each micro-batch's pack, whatever the script's forward step passes."""
    if getattr(model, "position_embedding_type", None) == "mrope":
        raise DHPError(
            "GPTModel's own mrope cuts its angles for the static group, so it cannot be used with --dhp: train "
            "Qwen3-VL with `-m megatron_dhp.pretrain_vlm` or through Megatron-Bridge, or use rope."
        )
    names = list(inspect.signature(model.forward).parameters)
    model.register_forward_pre_hook(partial(_hand_over_pack, session, names), with_kwargs=True)


def _hand_over_pack(
    session: Session, names: list[str], model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if session.batch is None:
        return None
    given = dict(zip(names, args, strict=False)) | kwargs
    params, rows = session.batch["packed_seq_params"], session.batch["tokens"].shape
    for name in ("input_ids", "labels"):
        if torch.is_tensor(value := given.get(name)) and value.shape != rows:
            raise DHPError(
                f"the forward step gave the model {name} of the shape {list(value.shape)}, but this rank's share of "
                f"the micro-batch is {list(rows)}. The batch is already cut for context parallelism: pass it on as "
                "it is, or cut it only with Megatron's own get_batch_on_this_cp_rank."
            )
    passed = given.get("packed_seq_params")
    if getattr(passed, "pack", None) is params.pack:  # a model may have added rotary angles of its own
        return None
    if "packed_seq_params" in names[: len(args)]:
        place = names.index("packed_seq_params")
        return (*args[:place], params, *args[place + 1 :]), kwargs
    return args, {**kwargs, "packed_seq_params": params}


def _planned() -> dict[str, Any] | None:
    session = current_session()
    return None if session is None else session.batch
