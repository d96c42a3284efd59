"""Hands our model, data and forward step to `megatron.training.pretrain`."""

import argparse
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from megatron.core.enums import ModelType
from megatron.core.rerun_state_machine import get_rerun_state_machine
from megatron.training import arguments, get_args, print_rank_0
from torch import Tensor

from megatron_dhp.data.processors import load_processor
from megatron_dhp.data.settings import DataSettings
from megatron_dhp.engine.model import model_shape
from megatron_dhp.errors import DHPError
from megatron_dhp.finetune.arguments import (
    add_vlm_arguments,
    open_model,
    require_schedule,
    set_model_arguments,
    set_parallel_arguments,
    tuning_of,
)
from megatron_dhp.finetune.datasets import open_datasets, set_evaluation_arguments
from megatron_dhp.hosts.megatron_lm import hooks
from megatron_dhp.mcore import older_core
from megatron_dhp.mcore.device_batch import require_batch
from megatron_dhp.mcore.patching import Hook, Patches
from megatron_dhp.models.description import ModelDescription
from megatron_dhp.models.megatron_checkpoint import Origin
from megatron_dhp.models.sources import seeded_weights
from megatron_dhp.models.vlm import VisionLanguageModel
from megatron_dhp.models.weights import fill_parameters
from megatron_dhp.planner.models import vision_shape


class Job:
    """What is settled from the command line, before any group exists, and needed later."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        self.parser = parser
        return add_vlm_arguments(parser)

    def prepare(self, validate_args: Callable[..., Any], args: argparse.Namespace, *rest: Any, **kwargs: Any) -> Any:
        self.description, self.stored = open_model(args)
        set_model_arguments(args, self.parser, self.description)
        self.tuning = tuning_of(args, self.description)
        planned = args.dhp
        longest = set_parallel_arguments(args)
        set_evaluation_arguments(args)
        require_schedule(args)
        _refuse_another_model(args, self.description)
        result = validate_args(args, *rest, **kwargs)
        if not planned:
            print_rank_0(f"> without --dhp: static groups of {args.context_parallel_size} ranks, on DHP's attention")
        settings = DataSettings.from_arguments(args)
        self.processor = load_processor(args.hf_model, settings)
        self.datasets, self.shape = open_datasets(args, self.processor, settings, longest, partial(self._shape, args))
        return result

    def _shape(self, args: argparse.Namespace, patches_per_frame: int) -> Any:
        encoder, tuning, vision = self.description.encoder, self.tuning, None
        if encoder:
            vision = vision_shape(
                encoder, patches_per_frame, trainable=not tuning.freeze_encoder, recompute=tuning.recompute_encoder
            )
        config = argparse.Namespace(**vars(args), gated_linear_unit=True)
        return model_shape(config, args.padded_vocab_size, trainable=not self.tuning.freeze_language, vision=vision)

    def build_model(self, config: Any = None, **placement: Any) -> VisionLanguageModel:
        args = get_args()
        config = config or arguments.core_transformer_config_from_args(args)
        config.perform_initialization = False  # every parameter is set below
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(args.seed)  # transformers initialises the tower, alike on all ranks
            model = VisionLanguageModel(
                config,
                self.description,
                self.processor.normalize,
                padded_vocab_size=args.padded_vocab_size,
                tuning=self.tuning,
                planning_shape=self.shape,
                **placement,
            )
        seeded = partial(seeded_weights, seed=args.seed, deviation=args.init_method_std)
        fill_parameters(model, self.stored or seeded, with_tower=self.stored is not None)
        return model

    def provide_datasets(self, sample_counts: Any, vp_stage: int | None = None) -> tuple[Any, ...]:
        if get_args().rank == 0 and not vp_stage:  # only now, as the checkpoint has loaded
            _note_origin(get_args(), self.description, self.datasets.get("train"))
        return tuple(self.datasets.get(split) for split in ("train", "valid", "test"))


def _refuse_another_model(args: argparse.Namespace, description: ModelDescription) -> None:
    earlier = Origin.load(Path(args.load)) if args.load else None
    for name, value in description.megatron_arguments().items():
        if earlier and earlier.dimensions.get(name, value) != value:
            raise DHPError(
                f"--load {args.load} started from {earlier.hf_model}, with {name} {earlier.dimensions[name]}, but "
                f"{args.hf_model} gives {value}: name that model, with the flags of that run."
            )


def _note_origin(args: argparse.Namespace, description: ModelDescription, train: Any) -> None:
    model = str(Path(args.hf_model).resolve()) if Path(args.hf_model).is_dir() else args.hf_model
    origin = Origin(model, train and train.source.fingerprint, description.megatron_arguments())
    earlier = Origin.load(Path(args.load)) if args.load and not args.finetune else None
    if earlier and origin.data and earlier.data != origin.data:
        print(f"[dhp] warning: {args.load} was trained on other data or sampling settings; its order will not continue")
    if args.save:
        origin.save(Path(args.save))


def forward_step(batches: object, model: VisionLanguageModel) -> tuple[Tensor, Callable[..., object]]:
    batch = require_batch()
    output = model(
        batch.tokens,
        batch.position_ids,
        packed_seq_params=batch.pack,
        labels=batch.labels,
        route=batch.route,
        pixels=batch.pixels,
        always_encode=batch.uses_all_parameters,
    )
    return output, partial(_loss, batch.loss_mask)


def _loss(mask: Tensor, losses: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    total, count = (losses.float() * mask).sum(), mask.sum()
    if get_args().check_for_nan_in_loss_and_grad:
        get_rerun_state_machine().validate_result(
            result=total,
            rejection_func=lambda loss: ~torch.isfinite(loss),
            message="found NaN or Inf in the local loss",
            tolerance=0.0,
            fatal=True,
        )
    return total, count.int(), {"lm loss": torch.stack([total.detach(), count])}


def pretrain() -> None:
    job, patches = Job(), Patches("Megatron-LM")
    hooks.install()
    patches.apply([Hook("megatron.training.arguments:validate_args", job.prepare, "reads the checkpoint's config")])
    provider = partial(job.provide_datasets)
    provider.is_distributed = True  # type: ignore[attr-defined]
    try:
        older_core.pretrain(
            job.add_arguments,
            train_valid_test_dataset_provider=provider,
            model_provider=job.build_model,
            model_type=ModelType.encoder_or_decoder,
            forward_step_func=forward_step,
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
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
