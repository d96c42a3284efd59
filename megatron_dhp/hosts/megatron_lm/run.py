"""A run of Megatron-LM's loop, and what a script may hand to it."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta

from megatron.core import parallel_state
from megatron.core.optimizer import MegatronOptimizer
from megatron.training import get_args

from megatron_dhp.batch.steps import StepSource
from megatron_dhp.config.dhp import DHPConfig
from megatron_dhp.config.unsupported import balance_losses
from megatron_dhp.data.loaders.adapters import Adapter, megatron_samples
from megatron_dhp.engine.communicators import Communicators
from megatron_dhp.engine.model import ForwardStep, HostModel, ModelChunk, describe_model, language_model_of
from megatron_dhp.hosts.megatron_lm.batches import hand_packs_to
from megatron_dhp.hosts.run import Host, TrainingRun
from megatron_dhp.planner import CostModel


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
        for chunk in chunks:
            hand_packs_to(language_model_of(chunk))
        return describe_model(chunks, forward_step, optimizer)


class MegatronLM(Host[MegatronRun]):
    def __init__(self) -> None:
        super().__init__("Megatron-LM")
        self.options = ScriptOptions()
