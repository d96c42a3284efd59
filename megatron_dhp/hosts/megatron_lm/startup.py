"""Hooks from the command line to the process groups."""

import argparse
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.training import global_vars

from megatron_dhp.config.dhp import DHPConfig, add_dhp_arguments
from megatron_dhp.config.rules import require_hierarchy, validate
from megatron_dhp.engine.session import Session
from megatron_dhp.errors import DHPError
from megatron_dhp.hosts.megatron_lm.state import begin_session, end_session, plug_ins
from megatron_dhp.runtime.device import accelerator


def add_arguments(original: Callable[..., Any], parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    return add_dhp_arguments(original(parser))


def validate_arguments(original: Callable[..., Any], args: argparse.Namespace, *rest: Any, **kwargs: Any) -> Any:
    config = DHPConfig.from_arguments(args)
    validate(args, config, world_size=args.world_size)
    if config.cpu:
        from megatron_dhp.mcore import cpu

        cpu.enable()
        vars(args).update(cpu.ARGUMENTS)
    if not config.enabled:
        return original(args, *rest, **kwargs)
    _settle_for_plans(args)
    result = original(args, *rest, **kwargs)
    if hasattr(args, "sequence_packing_scheduler"):
        args.sequence_packing_scheduler = None  # --use-varlen-dataset has just chosen one
    _refuse_ignored_mask(args)
    return result


def _settle_for_plans(args: argparse.Namespace) -> None:
    notes = []
    if not args.reset_attention_mask:
        args.create_attention_mask_in_dataloader = False  # it would be the causal one, at --seq-length squared bytes
    if not args.calculate_per_token_loss:
        args.calculate_per_token_loss = True
        notes.append("turning on --calculate-per-token-loss: every token of a step weighs the same")
    if args.num_experts and args.moe_token_dispatcher_type == "allgather":
        args.moe_token_dispatcher_type = "alltoall"
        notes.append("using --moe-token-dispatcher-type alltoall: allgather needs as many tokens on every rank")
    for note in notes if args.rank == 0 else ():
        print(f"[dhp] {note}", flush=True)


def _refuse_ignored_mask(args: argparse.Namespace) -> None:
    """Only Megatron's unfused attention reads the loader's mask. Elsewhere the flag's meaning is in doubt."""
    fused = args.masked_softmax_fusion and (args.fp16 or args.bf16)
    if (
        args.reset_attention_mask
        and args.create_attention_mask_in_dataloader
        and (args.transformer_impl != "local" or fused)
    ):
        raise DHPError(
            "--reset-attention-mask cannot be used with --dhp here: Transformer Engine and the fused softmax ignore "
            "that mask, and DHP would apply it. Drop it to train as before; to keep documents apart, use "
            "--dataloader-inter-document-masking, or --transformer-impl local --no-masked-softmax-fusion."
        )


def initialize(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Up to 0.17 Megatron demands CUDA before it has read --dhp-cpu, so `join_ranks` asks for a device instead."""
    return original(*args, **kwargs | ({"allow_no_cuda": True} if accelerator() == "cpu" else {}))


def join_ranks(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    arguments = global_vars.get_args()
    if accelerator() == "cpu" and arguments.distributed_backend == "nccl":
        raise DHPError("no GPU or NPU was found: add --dhp-cpu to try the script on CPU ranks.")
    if getattr(arguments, "dhp", False) and plug_ins.evaluates_alone and arguments.eval_iters:
        raise DHPError(
            "process_non_loss_data_func has one rank run a step alone, and a planned step needs them all: pass "
            "non_loss_data_func to pretrain() instead, or use --eval-iters 0."
        )
    return original(*args, **kwargs)


def refuse_missing_hierarchy(original: Callable[..., Any], config: Any) -> None:
    if config.context_parallel_size > 1:
        require_hierarchy(config)
    original(config)


def form_pool(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    groups = original(*args, **kwargs)
    arguments = global_vars._GLOBAL_ARGS  # None where only megatron.core is in use
    if arguments is not None and (config := DHPConfig.from_arguments(arguments)).enabled:
        kind = "cpu" if config.cpu else accelerator()
        device = torch.device(kind) if kind == "cpu" else torch.device(kind, getattr(torch, kind).current_device())
        pool = parallel_state.get_data_parallel_group(with_context_parallel=True)
        begin_session(Session(config, pool, device, timedelta(minutes=arguments.distributed_timeout_minutes)))
    return groups


def leave_pool(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    end_session()
    return original(*args, **kwargs)
