"""The settings of a run of pretrain_vlm.py that Megatron lacks, and the rules on them that need no model."""

import argparse
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from megatron_dhp.config.flags import FlagSettings, Help
from megatron_dhp.config.refusals import Refusal, Spelling
from megatron_dhp.config.values import Between, Count, PathText, Positive

DEFAULT_BETA = 0.1
_Epochs = Annotated[float, Between(1e-9, 1e6)]
_OTHER_LENGTHS = ("train_iters", "train_samples")
_IN_SAMPLES = ("lr_decay_samples", "lr_warmup_samples", "lr_wsd_decay_samples")
CHANGING_BATCH = ("step_batch_size_schedule", "rampup_batch_size", "decrease_batch_size_if_needed")
_OUTPUTS = ("save", "dhp_step_log", "dhp_profile", "tensorboard_dir", "wandb_save_dir", "index_cache")


@dataclass(frozen=True, kw_only=True)
class FineTuningSettings(FlagSettings):
    """Each field is a flag."""

    epochs: Annotated[_Epochs | None, Help("passes over the training data, such as 3 or 0.5", "N")] = None
    encoder_lr: Annotated[Positive | None, Help("the vision encoder's learning rate (default: --lr)", "LR")] = None
    projector_lr: Annotated[Positive | None, Help("the projector's learning rate (default: --lr)", "LR")] = None
    keep_checkpoints: Annotated[
        Count | None, Help("keep only the latest N checkpoints, and the best by validation loss", "N")
    ] = None
    export_hf: Annotated[PathText | None, Help("end by writing the model for transformers here", "DIR")] = None
    dpo_beta: Annotated[
        Positive | None, Help(f"how firmly DPO holds the model to its start (default: {DEFAULT_BETA})", "BETA")
    ] = None


def add_fine_tuning_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    FineTuningSettings.add_flags(parser.add_argument_group("the run, in pretrain_vlm.py"))
    return parser


def fine_tuning_settings(args: argparse.Namespace, *, has_encoder: bool) -> FineTuningSettings:
    """The settings that these arguments give, if the other arguments allow them."""
    settings, given = FineTuningSettings.from_arguments(args), _Given(vars(args))
    Spelling.of_arguments(args).refuse(
        [*_of_epochs(given), *_of_rates(given, has_encoder), *_of_results(given), *_of_preference(given)]
    )
    return settings


class _Given(dict[str, object]):
    """Versions of Megatron, and `check`, lack some of the flags."""

    def __missing__(self, name: str) -> None:
        return None


def _of_epochs(given: _Given) -> Iterator[Refusal]:
    if not given["epochs"]:
        return
    for names, reason, remedy in (
        (_OTHER_LENGTHS, "but {epochs} also sets the run's length", "drop one of them"),
        (
            _IN_SAMPLES,
            "but {epochs} counts in steps",
            "give {lr_warmup_fraction}, {lr_warmup_iters} or {lr_decay_iters}",
        ),
        (CHANGING_BATCH, "but {epochs} needs batches of one size", "drop one of them"),
    ):
        yield from (Refusal(name, given[name], reason, remedy) for name in names if given[name])


def _of_rates(given: _Given, has_encoder: bool) -> Iterator[Refusal]:
    for part in ("encoder", "projector"):
        if not (rate := given[setting := f"{part}_lr"]):
            continue
        if not has_encoder:
            yield Refusal(setting, rate, "but {hf_model} is a text model")
        elif given[f"freeze_{part}"]:
            yield Refusal(setting, rate, f"but {{freeze_{part}}} is on", "drop one of them")
        elif given["lora_rank"] and not given[f"lora_train_{part}"]:
            yield Refusal(setting, rate, f"but LoRA freezes the {part}", f"add {{lora_train_{part}}}, or drop it")


def _of_results(given: _Given) -> Iterator[Refusal]:
    if keep := given["keep_checkpoints"]:
        if not (given["save"] or given["export_hf"]):
            yield Refusal("keep_checkpoints", keep, "but nothing is saved", "give {save} a folder")
        if given["save_retain_interval"]:
            yield Refusal("keep_checkpoints", keep, "but {save_retain_interval} deletes some too", "drop one of them")
    if not (folder := given["export_hf"]):
        return
    if given["skip_train"]:
        yield Refusal("export_hf", folder, "but {skip_train} is on", "run `megatron-dhp export` on the checkpoint")
    if given["ckpt_format"] not in (None, "torch_dist"):
        yield Refusal("ckpt_format", given["ckpt_format"], "which {export_hf} cannot read")
    if given["lora_rank"] and given["random_init"]:
        yield Refusal("random_init", True, "but {export_hf} needs the weights under the adapters", "drop one of them")
    for name in _OUTPUTS:
        if given[name] and _whole(given[name]).is_relative_to(_whole(folder)):
            yield Refusal(name, given[name], "but {export_hf} must stay empty until the end", "name a place outside it")


def _whole(path: object) -> Path:
    return Path(os.path.realpath(os.path.expanduser(str(path))))


def _of_preference(given: _Given) -> Iterator[Refusal]:
    if given["objective"] != "dpo":
        if given["dpo_beta"]:
            yield Refusal(
                "dpo_beta", given["dpo_beta"], "but {objective} is not dpo", "add {objective} dpo, or drop it"
            )
        return
    reason = "but DPO would take its noise for a difference from the reference"
    if given["hidden_dropout"]:
        yield Refusal("hidden_dropout", given["hidden_dropout"], reason, "give 0")
    if given["moe_input_jitter_eps"]:
        yield Refusal("moe_input_jitter_eps", given["moe_input_jitter_eps"], reason, "drop it")
    for name in ("moe_aux_loss_coeff", "moe_z_loss_coeff"):
        weights = given[name]
        if any(weights) if isinstance(weights, list) else weights:
            yield Refusal(name, weights, "but that loss counts by tokens, and DPO's by pairs", "give 0")
