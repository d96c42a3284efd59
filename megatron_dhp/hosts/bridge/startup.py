"""Hooks from Bridge's process groups to its built model, and the end of a run."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from megatron.bridge.models.qwen_vl.modelling_qwen3_vl.attention import Qwen3VLSelfAttention
from megatron.bridge.models.qwen_vl.modelling_qwen3_vl.model import Qwen3VLModel
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer.attention import SelfAttention
from megatron.core.utils import get_model_config, unwrap_model

from megatron_dhp.engine import sizing
from megatron_dhp.engine.session import Session
from megatron_dhp.errors import DHPError
from megatron_dhp.hosts.bridge import qwen3_vl, rules
from megatron_dhp.hosts.bridge.state import running
from megatron_dhp.mcore.attention import DHPAttention, build_with_dhp_attention
from megatron_dhp.mcore.patching import bind
from megatron_dhp.runtime.device import accelerator


def form_pool(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    groups, config = original(*args, **kwargs), bind(original, args, kwargs).arguments["cfg"]
    if (dhp := rules.dhp_config(config)).enabled:
        kind = "cpu" if dhp.cpu else accelerator()
        device = torch.device(kind) if kind == "cpu" else torch.device(kind, getattr(torch, kind).current_device())
        running.end()
        running.session = Session(dhp, groups.dp_cp, device, timedelta(minutes=config.dist.distributed_timeout_minutes))
        running.session.longest_sample, running.groups = config.model.seq_length, groups
    return groups


def add_hierarchy(original: Callable[..., Any], model_config: Any, *args: Any, **kwargs: Any) -> Any:
    """Bridge's decentralized groups refuse hierarchical sizes. These are the groups that Megatron makes of them."""
    if (sizes := model_config.hierarchical_context_parallel_sizes) is None:
        return original(model_config, *args, **kwargs)
    model_config.hierarchical_context_parallel_sizes = None
    try:
        groups = original(model_config, *args, **kwargs)
    finally:
        model_config.hierarchical_context_parallel_sizes = sizes
    members: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(members, tuple(dist.get_process_group_ranks(groups.cp)))
    grids = torch.tensor(sorted(set(members)), device="cpu").unflatten(1, (-1, sizes[0]))  # [group, ring, a2a]
    levels = (grids.flatten(0, 1), grids.transpose(1, 2).flatten(0, 1))
    groups.hcp = [dist.new_subgroups_by_enumeration(level.tolist())[0] for level in levels]
    return groups


def seat_attention(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Only in place of stock causal attention. A tower's stays, and a model's own is refused once it is built."""
    if running.session is None:
        return original(*args, **kwargs)
    return build_with_dhp_attention(original, *args, **kwargs)


def adopt_model(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    model = original(*args, **kwargs)
    if (session := running.session) is None:
        return model
    chunks, config = unwrap_model(model), get_model_config(model[0])
    session.agreement.together(lambda: list(map(_check_model, chunks)))
    if isinstance(chunks[0], Qwen3VLModel):
        vision = qwen3_vl.adopt(chunks, getattr(model[0], "ddp_config", None))
        vocab, trainable = chunks[0].language_model.vocab_size, not getattr(config, "freeze_language_model", False)
        session.shape = sizing.model_shape(config, vocab, trainable=trainable, vision=vision)
    return model


def end_run(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    running.end()  # while the groups still exist, since the read-ahead may be in a collective
    return original(*args, **kwargs)


def end_failed_run(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return original(*args, **kwargs)
    finally:
        running.end()


def _check_model(model: Any) -> None:
    """Many of Bridge's models have a forward of their own, and one that reads positions would go wrong silently."""
    if type(model) not in (GPTModel, Qwen3VLModel):
        raise DHPError(
            f"DHP trains Bridge's GPT models and its Qwen3-VL, and this is a {type(model).__name__}, whose forward "
            "knows nothing of planned groups: set dhp.enabled=false."
        )
    if type(model) is GPTModel and model.position_embedding_type == "mrope":
        raise DHPError("a GPT model with mrope takes its positions by the static group: set dhp.enabled=false.")
    for layer in model.decoder.layers:
        attention = getattr(layer, "self_attention", layer)
        core = getattr(attention, "core_attention", attention)
        if type(attention) not in (SelfAttention, Qwen3VLSelfAttention) or not isinstance(core, DHPAttention):
            raise DHPError(
                f"layer {layer.layer_number} has {type(attention).__name__} over {type(core).__name__}, and DHP "
                "stands in only for Megatron's stock causal attention: set dhp.enabled=false."
            )
