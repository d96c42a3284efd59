"""The model and the data that the command line names. They are opened before any group exists."""

import argparse
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from megatron.training import arguments, get_args, print_rank_0

from megatron_dhp.config.fine_tuning import FineTuningSettings, fine_tuning_settings
from megatron_dhp.data.processors import Processor, load_processor
from megatron_dhp.data.settings import DataSettings
from megatron_dhp.engine.model import model_shape
from megatron_dhp.finetune.arguments import (
    lora_of,
    open_model,
    set_expert_arguments,
    set_model_arguments,
    set_parallel_arguments,
    tuning_of,
)
from megatron_dhp.finetune.datasets import open_corpora, open_sources, set_evaluation_arguments
from megatron_dhp.finetune.first_rank import rank_zero_first
from megatron_dhp.finetune.learning_rates import mark_parts, own_rates
from megatron_dhp.finetune.objectives import turn_off_dropout
from megatron_dhp.finetune.origin import RunOrigin, refuse_another_model
from megatron_dhp.finetune.reference import Reference
from megatron_dhp.finetune.saved_split import LoadedCheckpoint
from megatron_dhp.finetune.schedule import require_schedule, settle_schedule
from megatron_dhp.finetune.stages import LayerSplit
from megatron_dhp.finetune.streams import WatchedSteps
from megatron_dhp.hosts.handlers import SPLITS
from megatron_dhp.hosts.megatron_lm.run import PlannedDataset
from megatron_dhp.mcore import older_core
from megatron_dhp.models.adapter import LoRA
from megatron_dhp.models.description import ModelDescription
from megatron_dhp.models.export import check_export
from megatron_dhp.models.lora import add_adapters
from megatron_dhp.models.sources import StoredWeights, seeded_weights
from megatron_dhp.models.tower import Tuning
from megatron_dhp.models.vlm import VisionLanguageModel
from megatron_dhp.models.weights import fill_parameters
from megatron_dhp.planner import ModelShape
from megatron_dhp.planner.models import vision_shape


@dataclass(frozen=True, kw_only=True)
class FineTuning:
    settings: FineTuningSettings
    description: ModelDescription
    stored: StoredWeights | None
    loaded: LoadedCheckpoint | None
    planned: bool  # or else the groups are static
    tuning: Tuning
    lora: LoRA | None
    balance_weight: float
    processor: Processor
    shape: ModelShape
    sources: Mapping[str, WatchedSteps]  # by split
    origin: RunOrigin
    layer_split: LayerSplit
    reference: Reference | None  # under DPO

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
        if hasattr(model, "tower"):
            mark_parts(model.tower)
            if self.reference:
                turn_off_dropout(model.tower)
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
    own = fine_tuning_settings(args, has_encoder=description.encoder is not None)
    if own.export_hf and not args.save:  # a model is exported from its checkpoint
        args.save = f"{Path(own.export_hf).expanduser().absolute()}-checkpoints"
    lora = lora_of(args, description, stored)
    tuning, planned = tuning_of(args, description, lora), args.dhp
    balance_weight = set_expert_arguments(args, description)
    longest = set_parallel_arguments(args)
    if args.save and not (args.dhp_step_log or args.skip_train or args.dhp_calibrate_only):
        args.dhp_step_log = str(Path(args.save, "steps.jsonl"))  # where `report` looks
    most_batches, given_interval = args.eval_iters, args.eval_interval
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
        if own.export_hf:  # rank 0 writes it
            turn.agreed("export", partial(check_export, description, Path(own.export_hf).expanduser()))
        corpora = open_corpora(args, processor, settings, longest, shape_for(1), turn.is_first)
        foremost = next(iter(corpora.values()))
        shape = shape_for(foremost.patches_per_frame())
        layer_split.settle(turn, foremost, shape)
    sources, loaded = open_sources(args, corpora, most_batches), LoadedCheckpoint.of_run(args)
    origin = RunOrigin(
        args,
        description,
        sources["train"].fingerprint if "train" in sources else None,
        lora,
        epoch_batch=args.global_batch_size if own.epochs else None,
        own_rates=own_rates(own),
        objective=settings.objective,
        resumed_step=loaded.step if loaded else 0,
    )
    settle_schedule(args, sources, origin.data_step, given_interval)
    return FineTuning(
        settings=own,
        description=description,
        stored=stored,
        loaded=loaded,
        planned=planned,
        tuning=tuning,
        lora=lora,
        balance_weight=balance_weight,
        processor=processor,
        shape=shape,
        sources=sources,
        origin=origin,
        layer_split=layer_split,
        reference=Reference(args, stored, loaded) if settings.objective == "dpo" else None,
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
