"""What is kept between a host's hooks: it makes its groups, loaders and model in calls that share no argument."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, Generic, TypeVar

from megatron.core.optimizer import MegatronOptimizer

from megatron_dhp.batch.steps import StepSource
from megatron_dhp.config.dhp import DHPConfig
from megatron_dhp.engine.communicators import Communicators
from megatron_dhp.engine.model import ForwardStep, HostModel, ModelChunk
from megatron_dhp.engine.startup import TrainingData, start_engine
from megatron_dhp.engine.step import Engine
from megatron_dhp.engine.step_log import StepRecord
from megatron_dhp.mcore.device_batch import DeviceBatch, running_batch
from megatron_dhp.mcore.patching import Patches
from megatron_dhp.planner import CostModel


class TrainingRun(ABC):
    """DHP's part in one run of a host's loop. It collects each split's source, and builds the engine on first use."""

    def __init__(
        self,
        config: DHPConfig,
        communicators: Communicators,
        longest_sample: int | None,
        save_folder: str | None,
        adjust_cost: Callable[[CostModel], CostModel] | None = None,
    ) -> None:
        self.config, self.communicators, self.save_folder = config, communicators, save_folder
        self.has_stepped = False
        self.sources: dict[str, StepSource] = {}
        self.engine: Engine | None = None
        self.last_step: StepRecord | None = None  # the training step that the host has yet to log
        self._longest_sample, self._adjust_cost = longest_sample, adjust_cost

    @abstractmethod
    def prepare_model(
        self, chunks: list[ModelChunk], forward_step: ForwardStep, optimizer: MegatronOptimizer | None
    ) -> HostModel:
        """Does what this host's models need for planned micro-batches, and describes the model. No communication."""

    def engine_for(
        self,
        model: ModelChunk | Sequence[ModelChunk],
        forward_step: ForwardStep,
        optimizer: MegatronOptimizer | None = None,
    ) -> Engine:
        if self.engine is None:
            chunks = model if isinstance(model, list) else [model]
            described = self.communicators.together(lambda: self.prepare_model(chunks, forward_step, optimizer))
            data = TrainingData(dict(self.sources), self._longest_sample)
            self.engine = start_engine(self.config, self.communicators, described, data, self._adjust_cost)
        return self.engine

    def close(self) -> None:
        """Ends the workers and the read-ahead, which must happen while the groups exist. It is safe to repeat."""
        for source in self.sources.values():
            source.close()
        self.communicators.close()
        if self.engine is not None:
            self.engine.log.close()
            self.engine.patches.undo()


Run = TypeVar("Run", bound=TrainingRun)


class Host(Generic[Run]):
    """A host's patches, and its run: None without DHP, before the groups exist and after they are gone."""

    def __init__(self, name: str) -> None:
        self.patches = Patches(name)
        self.run: Run | None = None

    def begin(self, run: Run) -> None:
        self.end()
        self.run = run

    def end(self) -> None:
        run, self.run = self.run, None
        if run is not None:
            run.close()

    def during_run(self, handler: "Callable[Concatenate[Run, ...], Any]") -> Callable[..., Any]:
        """A hook's wrapper that calls `handler(run, original, ...)`, or only the original if there is no run."""

        @functools.wraps(handler)
        def wrapper(original: Callable[..., Any], *args: object, **kwargs: object) -> Any:
            return original(*args, **kwargs) if self.run is None else handler(self.run, original, *args, **kwargs)

        return wrapper

    def in_forward_step(self, handler: "Callable[Concatenate[DeviceBatch, ...], Any]") -> Callable[..., Any]:
        """Likewise for `handler(batch, original, ...)`, while a planned micro-batch is in its forward step."""

        @functools.wraps(handler)
        def wrapper(original: Callable[..., Any], *args: object, **kwargs: object) -> Any:
            batch = running_batch() if self.run is not None else None
            return original(*args, **kwargs) if batch is None else handler(batch, original, *args, **kwargs)

        return wrapper
