"""The cost model and the token budget of a run, from the model's dimensions and the device."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from megatron.core.utils import get_model_config

from megatron_dhp.errors import DHPError
from megatron_dhp.planner import ModelShape, Problem, VisionShape, activation_bytes_per_token

_MEMORY_MARGIN = 0.6  # of what is free; the rest is for fragmentation, communicators and error in the estimate
_ADAM_BYTES = 8  # for each parameter, allocated only at the first optimizer step


def model_shape(config: Any, vocab: int, *, trainable: bool = True, vision: VisionShape | None = None) -> ModelShape:
    """`config` has the names of Megatron's `TransformerConfig`."""
    experts = getattr(config, "num_moe_experts", None)
    return ModelShape(
        layers=config.num_layers,
        hidden=config.hidden_size,
        ffn_hidden=config.ffn_hidden_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_query_groups,
        head_dim=config.kv_channels,
        vocab=vocab,
        bytes_per_value=config.params_dtype.itemsize,
        gated_mlp=config.gated_linear_unit,
        moe_top_k=config.moe_router_topk if experts else 0,
        moe_ffn_hidden=(config.moe_ffn_hidden_size or 0) if experts else 0,
        tensor_parallel=config.tensor_model_parallel_size,
        recompute=config.recompute_granularity == "full",
        trainable=trainable,
        vision=vision,
    )


def device_name(device: torch.device) -> str:
    return "cpu" if device.type == "cpu" else getattr(torch, device.type).get_device_name(device)


def memory_backend(device: torch.device) -> Any:
    """`torch.cuda` or its like; None where memory sets no limit."""
    return None if device.type == "cpu" else getattr(torch, device.type)


def capacity_bytes(backend: Any, device: torch.device) -> int:
    """All that this process's tensors can take, those that exist included."""
    return backend.mem_get_info(device)[0] + backend.memory_reserved(device)


def optimizer_bytes(model: Sequence[Any], pool_size: int, optimizer: Any = None) -> float:
    """What Adam's state has yet to take on this rank's device. After a resume it exists already."""
    device = next(model[0].parameters()).device
    inner = [getattr(each, "optimizer", None) for each in getattr(optimizer, "chained_optimizers", [optimizer])]
    moments = [
        state[name]
        for each in inner
        for state in getattr(each, "state", {}).values()
        for name in ("exp_avg", "exp_avg_sq")
        if name in state
    ]
    return max(0, _adam_bytes(model, pool_size) - sum(m.nbytes for m in moments if m.device == device))


def _adam_bytes(model: Sequence[Any], pool_size: int) -> float:
    parameters = [p for chunk in model for p in chunk.parameters() if p.requires_grad]
    ddp = getattr(model[0], "ddp_config", None)
    if not getattr(ddp, "use_distributed_optimizer", False):
        return _ADAM_BYTES * sum(p.numel() for p in parameters)
    shards = pool_size / getattr(ddp, "num_distributed_optimizer_instances", 1)
    expert_shards = max(1, shards / get_model_config(model[0]).expert_model_parallel_size)
    return _ADAM_BYTES * sum(
        p.numel() / (shards if getattr(p, "allreduce", True) else expert_shards) for p in parameters
    )


def budget_from_memory(
    shape: ModelShape, model: Sequence[Any], device: torch.device, pool_size: int, optimizer: Any = None
) -> int:
    backend, to_come = memory_backend(device), optimizer_bytes(model, pool_size, optimizer)
    free = capacity_bytes(backend, device) - backend.memory_allocated(device) - to_come
    budget = int(free * _MEMORY_MARGIN / activation_bytes_per_token(shape)) // 64 * 64
    if budget <= 0:
        raise no_room(free)
    return budget


def no_room(free: float) -> DHPError:
    return DHPError(
        f"the model and its optimizer leave {free / 2**30:.1f} GiB for activations, which holds no micro-batch: "
        "raise TP or PP, add --use-distributed-optimizer or recompute, or give --dhp-max-tokens-per-rank."
    )


def degree_of_longest(problem: Problem) -> int:
    """Where memory sets no limit, as on a CPU, the longest sample spreads over three quarters of the pool."""
    allowed = problem.degrees()
    return next((degree for degree in allowed if degree >= math.ceil(0.75 * problem.ranks)), allowed[-1])
