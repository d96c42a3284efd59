"""All that megatron-core needs before 0.21, down to the 0.17 that MindSpeed runs on. Drop it with those versions."""

import argparse
import copy
import inspect
import sys
from collections.abc import Callable

import torch
import torch.distributed as dist
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from megatron_dhp.mcore.patching import Hook
from megatron_dhp.runtime.device import accelerator

# Where these versions keep what the hosts hook.
TP_BATCH_HELPER = "megatron.training.utils:get_batch_on_this_tp_rank"
PACKED_CP_BATCH_HELPER = "megatron.core.utils:get_thd_batch_on_this_cp_rank"
# Their scripts unpack a batch's values in this order, and remove no other keys.
BATCH_KEYS = (
    *("tokens", "labels", "loss_mask", "attention_mask", "position_ids"),
    *("cu_seqlens", "max_seqlen", "local_cp_size"),
)


def pretrain(add_arguments: Callable[[argparse.ArgumentParser], argparse.ArgumentParser], **providers: object) -> None:
    """Runs Megatron-LM's `pretrain`, which used to parse the arguments itself."""
    from megatron.training import arguments, global_vars, training

    if "cfg_container" not in inspect.signature(training.pretrain).parameters:
        if {"-h", "--help"} & set(sys.argv):  # `pretrain` would answer from a first parse, without the script's flags
            arguments.parse_args(add_arguments)
        training.pretrain(extra_args_provider=add_arguments, **providers)
        return
    from megatron.training.argument_utils import pretrain_cfg_container_from_args

    container = pretrain_cfg_container_from_args(arguments.parse_and_validate_args(add_arguments))
    if hasattr(global_vars, "set_run_config"):
        global_vars.set_run_config(container)
    training.pretrain(container, **providers)


def train_state() -> argparse.Namespace:
    """What has Megatron-LM's `iteration` and `consumed_train_samples`. It used to count in its arguments."""
    from megatron.training import global_vars

    return getattr(global_vars, "get_train_state", global_vars.get_args)()


def count_operations(count: Callable[..., float], args: argparse.Namespace, tokens: float, squares: float) -> float:
    """A step's operations, by a `count` that knows only --seq-length: a x length + b x length squared."""

    def for_one_sample(length: int) -> float:
        arguments = copy.copy(args)
        arguments.seq_length = length
        return count(arguments, 1)

    per_square = for_one_sample(2) / 2 - for_one_sample(1)
    return (for_one_sample(1) - per_square) * tokens + per_square * squares


def level_evaluation_reports(reports: list[dict[str, Tensor]], pool: dist.ProcessGroup) -> None:
    """Gives each report the pool's mean. Under --sft, evaluation averages their means, and a filler's is 0 / 0."""
    for name in [name for name, value in reports[0].items() if value.numel() == 2]:
        total = torch.stack([report[name].view(2) for report in reports]).sum(dim=0)
        dist.all_reduce(total, group=pool)
        for report in reports:
            report[name] = total / (pool.size() * len(reports))


def log_router_loss(name: str, value: Tensor, layer: int, layers: int, summed_over: dist.ProcessGroup) -> None:
    tracker = getattr(moe_utils, "get_moe_metrics_tracker", None)
    record = tracker().record if tracker else moe_utils.save_to_aux_losses_tracker
    record(name, value, layer, layers, reduce_group=summed_over)


def clear_expert_losses() -> None:
    tracker = getattr(moe_utils, "get_moe_metrics_tracker", None)
    (tracker().clear if tracker else moe_utils.clear_aux_losses_tracker)()


def _put_off_device_check(original: Callable[..., object], *args: object, **kwargs: object) -> object:
    return original(*args, **kwargs | ({"allow_no_cuda": True} if accelerator() == "cpu" else {}))


def _count_real_tokens(
    original: Callable[..., None], router: TopKRouter, routing_map: Tensor, padding_mask: Tensor | None = None
) -> None:
    if padding_mask is not None and routing_map.dtype == torch.bool and router.enable_expert_bias:
        routing_map, padding_mask = routing_map & ~padding_mask.reshape(-1, 1), None
    original(router, routing_map, padding_mask=padding_mask)


TRAINING_HOOKS = (
    Hook(
        "megatron.training.training:initialize_megatron",
        _put_off_device_check,
        "it demands CUDA before it has read --dhp-cpu",
        ("allow_no_cuda",),
    ),
)
ROUTER_HOOKS = (
    Hook(
        "megatron.core.transformer.moe.router:TopKRouter._apply_expert_bias",
        _count_real_tokens,
        "it applies the padding mask along the experts",
        ("padding_mask",),
    ),
)
