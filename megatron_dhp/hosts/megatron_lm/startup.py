"""Handlers from the command line to the built model."""

import argparse
from collections.abc import Callable
from typing import NoReturn, TypeVar

from megatron.core.transformer import TransformerConfig
from megatron.training import global_vars
from megatron.training.checkpointing import checkpoint_exists

from megatron_dhp.config.checkpoints import CheckpointFolders, misplaced_checkpoints
from megatron_dhp.config.dhp import DHPConfig, add_dhp_arguments
from megatron_dhp.config.refusals import Spelling
from megatron_dhp.config.rules import require_hierarchy, validate
from megatron_dhp.errors import DHPError
from megatron_dhp.hosts.megatron_lm.run import MegatronLM, MegatronRun
from megatron_dhp.runtime.device import accelerator

Result = TypeVar("Result")
LLAVA_REFUSAL = (
    "Megatron's LLaVAModel has static context parallelism built in, so it cannot be used with --dhp. Train a "
    "Hugging Face checkpoint instead: `-m megatron_dhp.pretrain_vlm --dhp --hf-model NAME_OR_DIR --data-path MANIFEST`."
)


def add_arguments(
    original: Callable[..., argparse.ArgumentParser], parser: argparse.ArgumentParser
) -> argparse.ArgumentParser:
    return add_dhp_arguments(original(parser))


def validate_arguments(
    original: Callable[..., Result], args: argparse.Namespace, *rest: object, **kwargs: object
) -> Result:
    config = DHPConfig.from_arguments(args)
    validate(args, config, world_size=args.world_size)
    if config.cpu:
        from megatron_dhp.mcore import cpu

        cpu.enable()
        vars(args).update(cpu.ARGUMENTS)
    if not config.enabled:
        return original(args, *rest, **kwargs)
    _check_checkpoint_folders(args, config)
    _set_what_plans_need(args)
    result = original(args, *rest, **kwargs)
    if hasattr(args, "sequence_packing_scheduler"):
        args.sequence_packing_scheduler = None  # --use-varlen-dataset has just chosen one
    _refuse_ignored_mask(args)
    return result


def _check_checkpoint_folders(args: argparse.Namespace, config: DHPConfig) -> None:
    folders = CheckpointFolders(
        save=args.save,
        load=args.load,
        pretrained_checkpoint=args.pretrained_checkpoint,
        finetune=args.finetune,
        saves=not (args.skip_train or config.calibrate_only),
    )
    Spelling.of_arguments(args).refuse(misplaced_checkpoints(folders, checkpoint_exists))
    if args.load and args.rank == 0 and not checkpoint_exists(args.load):
        print(f"[dhp] {args.load} holds no checkpoint yet: this is the job's first run", flush=True)


def _set_what_plans_need(args: argparse.Namespace) -> None:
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
    """Refuses --reset-attention-mask where Megatron ignores it, which is outside its unfused attention."""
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


def require_device(original: Callable[..., Result], *args: object, **kwargs: object) -> Result:
    if accelerator() == "cpu" and global_vars.get_args().distributed_backend == "nccl":
        raise DHPError("no GPU or NPU was found: add --dhp-cpu to try the script on CPU ranks.")
    return original(*args, **kwargs)


def refuse_missing_hierarchy(original: Callable[..., None], config: TransformerConfig) -> None:
    if config.context_parallel_size > 1:
        require_hierarchy(config)
    original(config)


def refuse_llava(run: MegatronRun, original: Callable[..., None], *args: object, **kwargs: object) -> NoReturn:
    raise DHPError(LLAVA_REFUSAL)


def begin_run(host: MegatronLM, original: Callable[..., Result], *args: object, **kwargs: object) -> Result:
    groups = original(*args, **kwargs)
    arguments = global_vars._GLOBAL_ARGS  # None where only megatron.core is in use
    if arguments is not None and (config := DHPConfig.from_arguments(arguments)).enabled:
        host.begin(MegatronRun(config, host.options))
    return groups


def end_run(host: MegatronLM, original: Callable[..., Result], *args: object, **kwargs: object) -> Result:
    host.end()
    return original(*args, **kwargs)
