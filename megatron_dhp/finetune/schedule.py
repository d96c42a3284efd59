"""How long a run is, and when it validates. Megatron counts in steps, which follow from the data's size."""

import argparse
from collections.abc import Mapping

from megatron.training import global_vars

from megatron_dhp.errors import DHPError
from megatron_dhp.finetune.streams import InEpochs, Passes, WatchedSteps


def require_schedule(args: argparse.Namespace) -> None:
    if args.skip_train:
        if args.train_iters is None and args.train_samples is None:
            args.train_iters = 1  # Megatron counts the training's samples even so
        return
    if args.lr is None:
        raise DHPError("--lr is missing: give a learning rate, such as 1e-5.")
    if args.epochs:
        args.train_iters = 1  # for Megatron's checks, until the data are counted
    if args.train_iters is None and args.train_samples is None:
        raise DHPError("the run has no length: give --epochs, --train-iters or --train-samples.")


def settle_schedule(
    args: argparse.Namespace, sources: Mapping[str, WatchedSteps], data_step: int, given_interval: int | None
) -> None:
    """`data_step` steps were taken on other data."""
    if isinstance(validation := sources.get("valid"), Passes):
        args.eval_iters = validation.batches
    if args.skip_train or not isinstance(epochs := sources["train"].corpus, InEpochs):
        return
    args.train_iters = data_step + epochs.steps_of(args.epochs)
    args.eval_interval = given_interval or min(args.eval_interval, epochs.batches)
    # So that a resumed run may be given more epochs.
    args.override_opt_param_scheduler = not args.use_checkpoint_opt_param_scheduler
    if args.lr_warmup_iters >= (args.lr_decay_iters or args.train_iters):
        raise DHPError(
            f"--lr-warmup-iters is {args.lr_warmup_iters}, but --epochs {args.epochs:g} has the learning rate decay "
            f"by step {args.lr_decay_iters or args.train_iters}: lower it, or give --lr-warmup-fraction."
        )


def last_step() -> int:
    """Megatron works it out from --train-samples, and its versions keep it in different places."""
    args = global_vars.get_args()
    if args.train_iters is None and not args.skip_train:
        return global_vars.get_run_config().train.train_iters
    return args.train_iters or 0
