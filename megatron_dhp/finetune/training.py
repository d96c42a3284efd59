"""Hands our model, data and forward step to `megatron.training.pretrain`."""

import argparse
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from megatron.core.enums import ModelType
from megatron.core.rerun_state_machine import get_rerun_state_machine
from megatron.core.transformer import TransformerConfig
from megatron.training import arguments, get_args, print_rank_0
from torch import Tensor

from megatron_dhp.data.corpus_steps import CorpusSteps
from megatron_dhp.data.processors import Processor, load_processor
from megatron_dhp.data.settings import DataSettings
from megatron_dhp.engine.model import ModelChunk, language_model_of, model_shape
from megatron_dhp.errors import DHPError
from megatron_dhp.finetune.arguments import (
    add_vlm_arguments,
    lora_of,
    open_model,
    require_schedule,
    set_expert_arguments,
    set_model_arguments,
    set_parallel_arguments,
    tuning_of,
)
from megatron_dhp.finetune.datasets import open_corpora, set_evaluation_arguments
from megatron_dhp.finetune.first_rank import rank_zero_first
from megatron_dhp.finetune.origin import RunOrigin, refuse_another_model
from megatron_dhp.finetune.stages import LayerSplit
from megatron_dhp.hosts.handlers import SPLITS
from megatron_dhp.hosts.megatron_lm import hooks
from megatron_dhp.hosts.megatron_lm.run import PlannedDataset
from megatron_dhp.mcore import older_core
from megatron_dhp.mcore.device_batch import require_batch
from megatron_dhp.mcore.patching import Hook, Patches
from megatron_dhp.models.adapter import LoRA
from megatron_dhp.models.description import ModelDescription
from megatron_dhp.models.lora import add_adapters
from megatron_dhp.models.sources import StoredWeights, seeded_weights
from megatron_dhp.models.tower import Tuning
from megatron_dhp.models.vlm import VisionLanguageModel
from megatron_dhp.models.weights import fill_parameters
from megatron_dhp.planner import ModelShape
from megatron_dhp.planner.models import vision_shape
from megatron_dhp.runtime.device import leave_job


@dataclass(frozen=True, kw_only=True)
class FineTuning:
    """The model and the data that the command line names. They are opened before any group exists."""

    description: ModelDescription
    stored: StoredWeights | None
    tuning: Tuning
    lora: LoRA | None
    balance_weight: float
    processor: Processor
    shape: ModelShape
    sources: Mapping[str, CorpusSteps]  # by split
    origin: RunOrigin
    layer_split: LayerSplit

    def build_model(self, config: TransformerConfig | None = None, **placement: Any) -> VisionLanguageModel:
        args = get_args()
        config = config or arguments.core_transformer_config_from_args(args)
        self.layer_split.check(config)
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
                balance_weight=self.balance_weight,
                **placement,
            )
        seeded = partial(
            seeded_weights, seed=args.seed, deviation=args.init_method_std, zero_centred=self.description.family.gated
        )
        fill_parameters(model, self.stored or seeded, with_tower=self.stored is not None)
        if self.lora:
            add_adapters(model, self.lora, args.seed)
        return model

    def save_checkpoint(self, original: Callable[..., object], iteration: int, *args: object, **kwargs: object) -> None:
        """Megatron's own, with our notes on the run's model, data and layer split."""
        self.origin.save()
        note_split = partial(self.layer_split.save, iteration, bool(kwargs.get("release")))
        is_by_rank = get_args().ckpt_format == "torch"
        if is_by_rank:  # these must never be without the note; the others' folder must be empty until they are saved
            note_split()
        original(iteration, *args, **kwargs)
        if not is_by_rank and not kwargs.get("non_persistent_ckpt"):
            note_split()

    def datasets(self) -> tuple[PlannedDataset | None, ...]:
        """Megatron asks for them once it has loaded the checkpoint."""
        start = self.origin.begin(older_core.train_state().consumed_train_samples)
        return tuple(
            PlannedDataset(split, self.sources[split], start if split == "train" else 0)
            if split in self.sources
            else None
            for split in SPLITS
        )


def open_fine_tuning(
    args: argparse.Namespace, parser: argparse.ArgumentParser, validate_args: Callable[[], object]
) -> FineTuning:
    """Completes Megatron's arguments from the checkpoint, has Megatron check them, and indexes the data."""
    description, stored = open_model(args)
    set_model_arguments(args, parser, description)
    lora = lora_of(args, description, stored)
    tuning, planned = tuning_of(args, description, lora), args.dhp
    balance_weight = set_expert_arguments(args, description)
    longest = set_parallel_arguments(args)
    set_evaluation_arguments(args)
    require_schedule(args)
    refuse_another_model(args, description, lora)
    layer_split = LayerSplit(args)
    validate_args()
    if not planned:
        print_rank_0(f"> without --dhp: static groups of {args.context_parallel_size} ranks, on DHP's attention")
    if lora:
        print_rank_0(f"> LoRA: {lora.summary(description)}")
    settings = DataSettings.from_arguments(args)
    processor = load_processor(args.hf_model, settings)
    shape_for = partial(_shape, args, description, tuning, lora)
    with rank_zero_first() as turn:
        corpora = open_corpora(args, processor, settings, longest, shape_for(1), turn.is_first)
        foremost = next(iter(corpora.values()))
        shape = shape_for(foremost.patches_per_frame())
        layer_split.settle(turn, foremost, shape)
    steps = partial(CorpusSteps, seed=args.seed, workers=args.num_workers, mask_broken=settings.broken_media == "mask")
    sources = {split: steps(corpus) for split, corpus in corpora.items()}
    origin = RunOrigin(args, description, sources["train"].fingerprint if "train" in sources else None, lora)
    return FineTuning(
        description=description,
        stored=stored,
        tuning=tuning,
        lora=lora,
        balance_weight=balance_weight,
        processor=processor,
        shape=shape,
        sources=sources,
        origin=origin,
        layer_split=layer_split,
    )


def _shape(
    args: argparse.Namespace, description: ModelDescription, tuning: Tuning, lora: LoRA | None, frame_patches: int
) -> ModelShape:
    vision = None
    if description.encoder:
        trainable, recompute = not tuning.freeze_encoder, tuning.recompute_encoder
        vision = vision_shape(description.encoder, frame_patches, trainable=trainable, recompute=recompute)
    config = argparse.Namespace(**vars(args), gated_linear_unit=True, num_moe_experts=args.num_experts)
    shape = model_shape(config, args.padded_vocab_size, trainable=not tuning.freeze_language, vision=vision)
    lora_weights = lora.weights(description) if lora else 0
    return replace(shape, fused_layers=args.transformer_impl == "transformer_engine", lora_weights=lora_weights)


def forward_step(batches: object, model: ModelChunk) -> tuple[Tensor, Callable[..., object]]:
    batch, unwrapped = require_batch(), language_model_of(model)
    balance = unwrapped.balance_loss(batch.pack)
    output = model(
        batch.tokens,
        batch.position_ids,
        packed_seq_params=batch.pack,
        labels=batch.labels,
        route=batch.route,
        pixels=batch.pixels,
        always_encode=batch.uses_all_parameters,
        balance=balance,
    )
    settle = partial(balance.settle, batch.loss_mask, batch.group, unwrapped.pg_collection.tp) if balance else None
    return output, partial(_loss, batch.loss_mask, settle)


def _loss(
    mask: Tensor, settle_balance: Callable[[], Tensor] | None, losses: Tensor
) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    total, count = losses.float().masked_fill(mask == 0, 0).sum(), mask.sum()
    if get_args().check_for_nan_in_loss_and_grad:
        get_rerun_state_machine().validate_result(
            result=total,
            rejection_func=lambda loss: ~torch.isfinite(loss),
            message="found NaN or Inf in the local loss",
            tolerance=0.0,
            fatal=True,
        )
    sums = {"lm loss": total.detach(), **({"load_balancing_loss": settle_balance()} if settle_balance else {})}
    return total, count.int(), {name: torch.stack([value, count]) for name, value in sums.items()}


def pretrain() -> None:
    # Megatron makes the parser, checks the arguments and asks for the model in three calls of its own.
    parsers: list[argparse.ArgumentParser] = []
    opened: list[FineTuning] = []

    def add_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        parsers.append(parser)
        return add_vlm_arguments(parser)

    def validate_args(original: Callable[..., object], args: argparse.Namespace, *rest: object) -> argparse.Namespace:
        opened.append(open_fine_tuning(args, parsers[-1], partial(original, args, *rest)))
        return args

    def provide_datasets(sample_counts: object, vp_stage: int | None = None) -> tuple[PlannedDataset | None, ...]:
        return opened[-1].datasets()

    def save_checkpoint(original: Callable[..., object], *args: Any, **kwargs: Any) -> None:
        opened[-1].save_checkpoint(original, *args, **kwargs)

    provide_datasets.is_distributed = True  # type: ignore[attr-defined]
    patches = Patches("Megatron-LM")
    hooks.install()
    patches.apply(
        [
            Hook("megatron.training.arguments:validate_args", validate_args, "reads the checkpoint's config"),
            Hook("megatron.training.checkpointing:save_checkpoint", save_checkpoint, "notes how it was made"),
        ]
    )
    try:
        older_core.pretrain(
            add_arguments,
            train_valid_test_dataset_provider=provide_datasets,
            model_provider=lambda **placement: opened[-1].build_model(**placement),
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
    leave_job()
