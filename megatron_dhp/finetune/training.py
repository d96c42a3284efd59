"""Hands our model, data and forward step to `megatron.training.pretrain`."""

import argparse
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from megatron.core.enums import ModelType

from megatron_dhp.errors import DHPError
from megatron_dhp.finetune.arguments import add_vlm_arguments
from megatron_dhp.finetune.console import Console
from megatron_dhp.finetune.course import Course
from megatron_dhp.finetune.help import USAGE
from megatron_dhp.finetune.job import open_fine_tuning
from megatron_dhp.finetune.learning_rates import own_rates, with_own_rates
from megatron_dhp.hosts.megatron_lm import hooks
from megatron_dhp.hosts.megatron_lm.run import PlannedDataset
from megatron_dhp.mcore import older_core
from megatron_dhp.mcore.patching import Hook, Patches
from megatron_dhp.runtime.device import leave_job

_TRAINING = "megatron.training.training"


def pretrain(console: Console | None = None) -> None:
    # Megatron makes the parser, checks the arguments and asks for the model in three calls of its own.
    parsers: list[argparse.ArgumentParser] = []
    opened: list[Course] = []

    def add_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        parsers.append(parser)
        parser.usage, parser.error = USAGE, _refuse_flags  # type: ignore[method-assign]
        return add_vlm_arguments(parser)

    def validate_args(original: Callable[..., object], args: argparse.Namespace, *rest: object) -> argparse.Namespace:
        given_interval, args.log_interval = args.log_interval, 1 if args.log_interval is None else args.log_interval
        job = open_fine_tuning(args, parsers[-1], partial(original, args, *rest))
        opened.append(Course(args, job, console or Console(), shows_iterations=given_interval is not None))
        return args

    def provide_datasets(sample_counts: object, vp_stage: int | None = None) -> tuple[PlannedDataset | None, ...]:
        return opened[-1].job.datasets()

    def set_rates(original: Callable[..., Any], config: object) -> object:
        return with_own_rates(own_rates(opened[-1].job.settings), original, config)

    def in_course(method: Callable[..., object]) -> Callable[..., object]:
        return lambda *args, **kwargs: method(opened[-1], *args, **kwargs)

    provide_datasets.is_distributed = True  # type: ignore[attr-defined]
    patches = Patches("Megatron-LM")
    hooks.install()
    patches.apply(
        [
            Hook("megatron.training.arguments:validate_args", validate_args, "reads the checkpoint's config"),
            Hook(f"{_TRAINING}:get_standard_config_overrides", set_rates, "gives the tower its rates", ("config",)),
            Hook(f"{_TRAINING}:load_checkpoint", in_course(Course.load), "keeps them through a resume"),
            Hook(f"{_TRAINING}:train", in_course(Course.train), "says what will be trained", ("model", "optimizer")),
            Hook(f"{_TRAINING}:training_log", in_course(Course.log_step), "shows progress", ("learning_rate",)),
            Hook(f"{_TRAINING}:evaluate_and_print_results", in_course(Course.report_evaluation), "names the split"),
            Hook(f"{_TRAINING}:evaluate", in_course(Course.evaluate), "goes through the whole set", ("eval_iters",)),
            Hook(f"{_TRAINING}:checkpoint_and_decide_exit", in_course(Course.end_step), "saves the best step"),
            Hook("megatron.training.checkpointing:save_checkpoint", in_course(Course.save), "notes how it was made"),
        ]
    )
    try:
        older_core.pretrain(
            add_arguments,
            train_valid_test_dataset_provider=provide_datasets,
            model_provider=lambda **placement: opened[-1].job.build_model(**placement),
            model_type=ModelType.encoder_or_decoder,
            forward_step_func=lambda batches, model: opened[-1].forward_step(batches, model),
        )
    except (AssertionError, ValueError) as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        if torch.distributed.is_initialized() or "/megatron/" not in place.filename:
            raise
        # Many of Megatron's checks of its flags are bare assertions, which only their source explains.
        rule = str(error) or f"it needs `{(place.line or '').removeprefix('assert ')}`"
        raise DHPError(f"Megatron refuses these flags, in {place.name}: {rule}") from error
    finally:
        patches.undo()
    leave_job()
    opened[-1].finish()


def _refuse_flags(message: str) -> NoReturn:
    raise DHPError(f"{message}. --help lists the usual flags, and --help-all every one.")
