"""A run of Megatron-LM's loop, and what a script may hand to it."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Protocol, runtime_checkable

import torch
from megatron.core import parallel_state
from megatron.core.optimizer import MegatronOptimizer
from megatron.core.utils import get_model_config
from megatron.training import get_args

from megatron_dhp.batch.sample import Frame
from megatron_dhp.batch.steps import StepSource
from megatron_dhp.config.dhp import DHPConfig
from megatron_dhp.config.unsupported import balance_losses
from megatron_dhp.data.loaders.adapters import Adapter, megatron_samples
from megatron_dhp.engine.communicators import Communicators
from megatron_dhp.engine.model import ExampleFrame, ForwardStep, HostModel, ModelChunk, language_model_of, model_shape
from megatron_dhp.hosts.megatron_lm.batches import hand_packs_to
from megatron_dhp.hosts.run import Host, TrainingRun
from megatron_dhp.planner import CostModel, ModelShape


@dataclass(frozen=True)
class ScriptOptions:
    """What the script gave to `install()`."""

    adapter: Adapter = megatron_samples
    cost: Callable[[CostModel], CostModel] | None = None


@dataclass(frozen=True)
class PlannedDataset:
    """What a dataset provider returns, on every rank, for a split that supplies its own steps."""

    split: str  # "train", "valid" or "test"
    source: StepSource
    start: int = 0  # the samples that the host had counted when the source's stream began


@runtime_checkable
class ShapedModel(Protocol):
    """A language model that is more than its `TransformerConfig` says, as one with a tower or frozen parts is."""

    planning_shape: ModelShape


@runtime_checkable
class Tower(Protocol):
    def typical_frame(self, patches: int) -> Frame: ...


class MegatronRun(TrainingRun):
    def __init__(self, config: DHPConfig, options: ScriptOptions) -> None:
        args, pool = get_args(), parallel_state.get_data_parallel_group(with_context_parallel=True)
        communicators = Communicators(pool, cpu=config.cpu, timeout=timedelta(minutes=args.distributed_timeout_minutes))
        longest_sample = None if balance_losses(args) else getattr(args, "max_seq_length_per_sample", None)
        super().__init__(config, communicators, longest_sample or args.seq_length, args.save, options.cost)
        self.adapter = options.adapter

    def prepare_model(
        self, chunks: list[ModelChunk], forward_step: ForwardStep, optimizer: MegatronOptimizer | None
    ) -> HostModel:
        language_models = list(map(language_model_of, chunks))
        for language_model in language_models:
            hand_packs_to(language_model)
        first = language_models[0]
        shape = (
            first.planning_shape
            if isinstance(first, ShapedModel)
            else model_shape(get_model_config(chunks[0]), first.vocab_size)
        )
        example = partial(_example_frame, chunks[0], shape)
        return HostModel(
            chunks=chunks, forward_step=forward_step, optimizer=optimizer, shape=shape, example_frame=example
        )


class MegatronLM(Host[MegatronRun]):
    def __init__(self) -> None:
        super().__init__("Megatron-LM")
        self.options = ScriptOptions()


def _example_frame(chunk: ModelChunk, shape: ModelShape) -> ExampleFrame | None:
    tower = next((module for module in chunk.modules() if isinstance(module, Tower)), None)
    if tower is None or shape.vision is None:
        return None
    frame, chance = tower.typical_frame(shape.vision.patches_per_frame), torch.Generator().manual_seed(0)
    return ExampleFrame(frame, torch.randint(256, (*frame.shape, 3), generator=chance, dtype=torch.uint8))
