"""A model whose passes are planned: the values of any samples, and the gradients of any loss of those."""

import contextlib
import math
import pickle
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Real
from types import SimpleNamespace
from typing import Literal

import torch
from megatron.core import num_microbatches_calculator
from megatron.core.distributed import finalize_model_grads
from torch import Tensor

from megatron_dhp.api.checks import require_fit, require_matching_optimizer
from megatron_dhp.api.passes import EntryLoss, ModelPass, Outputs, entry_loss
from megatron_dhp.api.pooling import Place, PooledEntry, PooledSamples, pack_columns, pool_samples
from megatron_dhp.api.samples import Entry, EntryValues, Loss, Sample, TokenValues, Trained, loaded_sample
from megatron_dhp.batch.steps import Step
from megatron_dhp.data.loaders.adapters import LoadedSample
from megatron_dhp.engine.calibration.restore import clear_gradients
from megatron_dhp.engine.model import HostModel, language_model_of
from megatron_dhp.engine.scoring import scoring_planner
from megatron_dhp.engine.step import Engine
from megatron_dhp.engine.step_log import StepRecord
from megatron_dhp.errors import DHPError, TooLongError
from megatron_dhp.mcore.patching import temporarily
from megatron_dhp.models.gathering import whole_tensors
from megatron_dhp.models.vlm import VisionLanguageModel

_Numbers = tuple[float, dict[str, float]]  # an entry's loss and metrics


class PlannedModel:
    """`Job.plan` makes one. Every rank of the job makes the same calls on it, each with its own samples."""

    def __init__(
        self, name: str, engine: Engine, model: HostModel, outputs: Outputs, position_axes: int, scored: int | None
    ) -> None:
        self.last_pass: dict[str, float] = {}  # its plan and times, by the names of the training log
        self._name, self._engine, self._model, self._outputs, self._axes = name, engine, model, outputs, position_axes
        self._job, self._schedule = engine.communicators, model.schedule()
        self._scoring = scoring_planner(engine, scored)
        self._place = Place(engine.planner.position, language_model_of(model.chunks[-1]).post_process)
        self._first, self._steps = language_model_of(model.chunks[0]), 0

    @torch.inference_mode(False)  # whose tensors have no version, and could be cached for training
    def score(self, entries: Sequence[Entry], *, entropy: bool = False) -> list[EntryValues]:
        """The values of each entry's supervised tokens, without gradients or dropout."""
        pooled = self._pool(entries, f"score(entropy={entropy})", entropy)
        outputs = replace(self._outputs, entropy=entropy)
        return self._named(pooled, outputs, self._score(pooled, outputs)) if pooled.entries else []

    def train(
        self,
        entries: Sequence[Entry],
        loss: Loss,
        *,
        entropy: bool = False,
        divide_by: Literal["tokens", "entries"] | float = "tokens",
    ) -> Trained:
        """Sets the gradients to those of the sum of `loss` over the entries of all ranks, divided by `divide_by`."""
        clear_gradients(self._model.chunks)  # or a refused call would leave those of the one before
        pooled = self._pool(entries, f"train(entropy={entropy}, divide_by={divide_by!r})", entropy)
        tokens = max(1, sum(header.size.supervised_tokens for header in pooled.headers))
        divisor = self._divisor(divide_by, tokens, len(pooled.entries))
        # Megatron divides the gradients by the step's tokens.
        run = ModelPass(pooled, replace(self._outputs, entropy=entropy), loss, loss_scale=tokens / divisor)
        try:
            try:
                step = pooled.plan(self._engine.planner, coupled=True)
            except TooLongError:
                if self._model.config.hidden_dropout:  # two passes would draw other masks
                    raise
                record, values, numbers = self._train_in_two_passes(run, loss)
            else:
                record, values, numbers = self._train_in_one_pass(run, step)
            self._job.together(lambda: _require_finite(pooled, numbers))
        except DHPError:
            clear_gradients(self._model.chunks)
            raise
        total, means = _summed(self._job.gather(list(numbers.values())))
        self._steps += 1
        self._engine.log.write(self._steps, record, loss=total / divisor, grad_norm=None)
        own = [numbers[entry.samples.start] for entry in pooled.own_entries]
        named = self._named(pooled, run.outputs, values)
        return Trained(total / divisor, means, named, [each[0] for each in own], [each[1] for each in own])

    def hf_weights(self) -> Iterator[tuple[str, Tensor]]:
        """For a model from `Job.load`: each whole tensor under transformers' name. Every rank must take them all."""
        models = list(map(language_model_of, self._model.chunks))
        if not isinstance(models[0], VisionLanguageModel):
            raise DHPError(f"{self._name} was not built by Job.load, so its weights' names are unknown to DHP.")
        return whole_tensors(models, self._job.gather, self._job.device)

    def close(self) -> None:
        self._engine.log.close()
        self._engine.patches.undo()

    def _pool(self, entries: Sequence[Entry], call: str, entropy: bool) -> PooledSamples:
        def describe_call() -> str:
            if entropy and self._outputs.value_head:
                raise DHPError(f"{self._name} has a value head, which has no entropy: drop entropy=True.")
            return f"{call} on {self._name}"

        return pool_samples(self._job, self._place, entries, self._load, describe_call)

    def _load(self, sample: Sample, name: str) -> LoadedSample:
        if sample.frames and self._model.shape.vision is None:
            raise DHPError(f"{name} has frames, but {self._name} has no vision tower: drop them, or give its shape.")
        loaded = loaded_sample(sample, name, words=self._outputs.words, position_axes=self._axes)
        if isinstance(self._first, VisionLanguageModel):
            require_fit(sample, name, self._first.description)
        return loaded

    def _divisor(self, divide_by: object, tokens: int, entries: int) -> float:
        """Its faults are the same on all ranks."""
        if not entries:
            raise DHPError("train() got no sample on any rank: give at least one rank one.")
        if not all(hasattr(chunk, "finish_grad_sync") for chunk in self._model.chunks):
            raise DHPError(f"{self._name} cannot train: wrap it in Megatron's DistributedDataParallel.")
        require_matching_optimizer(self._model, self._name)
        divisor = {"tokens": tokens, "entries": entries}.get(divide_by) if isinstance(divide_by, str) else divide_by
        if not isinstance(divisor, Real) or not 0 < float(divisor) < math.inf:
            raise DHPError(f"divide_by is {divide_by!r}: give 'tokens', 'entries' or a number above 0.")
        return float(divisor)

    def _score(self, pooled: PooledSamples, outputs: Outputs) -> dict[int, Tensor]:
        run = ModelPass(pooled, outputs)
        self._run(run, pooled.plan(self._scoring, coupled=False))
        return self._send_values_back(run)

    def _train_in_one_pass(
        self, run: ModelPass, step: Step
    ) -> tuple[StepRecord, dict[int, Tensor], dict[int, _Numbers]]:
        run.columns = run.pooled.send_columns(step, run.pooled.columns)
        record = self._run(run, step)
        numbers = self._job.together(lambda: {first: _numbers(each) for first, each in run.losses.items()})
        return record, self._send_values_back(run), run.pooled.send_back(numbers)

    def _train_in_two_passes(
        self, run: ModelPass, loss: Loss
    ) -> tuple[StepRecord, dict[int, Tensor], dict[int, _Numbers]]:
        """For an entry that no group holds. Its owner finds the loss's slopes, by which each sample trains alone."""
        pooled, numbers = run.pooled, {}
        values = self._score(pooled, run.outputs)

        @torch.enable_grad()
        def find_slopes() -> dict[int, bytes]:
            leaves = {number: each.clone().requires_grad_() for number, each in values.items()}
            for entry, named in zip(pooled.own_entries, self._named(pooled, run.outputs, leaves), strict=True):
                found = entry_loss(loss, named, pooled.headers[entry.samples.start].name)
                (found.loss + sum(leaves[number][:, :0].sum() for number in entry.samples)).backward()
                numbers[entry.samples.start] = _numbers(found)
            return {n: pack_columns({"slopes": leaf.grad}, pooled.headers[n].name) for n, leaf in leaves.items()}

        slopes = self._job.together(find_slopes)
        alone = [PooledEntry(entry.owner, range(n, n + 1), False) for n, entry in enumerate(pooled.entry_of)]
        pooled = replace(pooled, entries=alone)
        step = pooled.plan(self._engine.planner, coupled=False)
        linear = replace(run, pooled=pooled, loss=_along_slopes, columns=pooled.send_columns(step, slopes))
        return self._run(linear, step), values, numbers

    def _run(self, run: ModelPass, step: Step) -> StepRecord:
        trains = run.loss is not None
        with self._scheduling(trains=trains):
            _, record = self._engine.run_planned(
                self._schedule,
                step,
                forward_step_func=run.forward_step,
                model=self._model.chunks,
                seq_length=1,  # stages exchange their shapes
                micro_batch_size=1,
                forward_only=not trains,
            )
        if not trains:
            _gather_parameters_again(self._model)
        self._job.raise_first_failure(run.failure)
        self.last_pass = record.metrics()
        return record

    @contextlib.contextmanager
    def _scheduling(self, *, trains: bool) -> Iterator[None]:
        """Sets what Megatron's own loop would have, where the user's has not."""
        model, config = self._model, self._model.config
        needed = {"finalize_model_grads_func": finalize_model_grads}
        if model.optimizer is not None:
            needed["grad_scale_func"] = model.optimizer.scale_loss
        if model.ddp_config is not None and model.ddp_config.overlap_grad_reduce:
            pauses = [chunk.no_sync for chunk in model.chunks]
            needed["no_sync_func"] = pauses if len(pauses) > 1 else pauses[0]
        with contextlib.ExitStack() as stack:
            stack.enter_context(temporarily(config, **{k: v for k, v in needed.items() if getattr(config, k) is None}))
            stack.enter_context(torch.set_grad_enabled(trains))
            if num_microbatches_calculator._GLOBAL_NUM_MICROBATCHES_CALCULATOR is None:  # routers' logs ask it
                counted = {"_GLOBAL_NUM_MICROBATCHES_CALCULATOR": SimpleNamespace(get=lambda: 1)}
                stack.enter_context(temporarily(num_microbatches_calculator, **counted))
            for chunk in model.chunks:
                stack.callback(partial(chunk.train, chunk.training))
                chunk.train(trains)
            yield

    def _send_values_back(self, run: ModelPass) -> dict[int, Tensor]:
        arrived = run.pooled.send_back({number: each.cpu().contiguous().numpy() for number, each in run.values.items()})
        return {number: torch.tensor(each, device=self._job.device) for number, each in arrived.items()}

    @staticmethod
    def _named(pooled: PooledSamples, outputs: Outputs, values: Mapping[int, Tensor]) -> list[EntryValues]:
        columns = {number: pickle.loads(packed) for number, packed in pooled.columns.items()}
        return [outputs.of_entry(entry, values, columns) for entry in pooled.own_entries]


def _gather_parameters_again(model: HostModel) -> None:
    """Only backward makes Megatron do that, so a step after `score` would reach a rank's own shard alone."""
    if model.ddp_config is not None and model.ddp_config.overlap_param_gather:
        for chunk in model.chunks:
            for group in (*chunk.bucket_groups, *chunk.expert_parallel_bucket_groups):
                if group.param_gather_handle is not None:
                    group.finish_param_sync(skip_next_bucket_dispatch=True)
                group.param_gather_dispatched = False


def _along_slopes(sample: TokenValues) -> Tensor:
    given = [each for each in (sample.log_probs, sample.values, sample.entropy) if each is not None]
    return (torch.stack(given) * sample["slopes"][: len(given)]).sum()


def _numbers(found: EntryLoss) -> _Numbers:
    try:
        return float(found.loss.detach()), {name: float(value) for name, value in found.metrics.items()}
    except (TypeError, ValueError, RuntimeError) as error:
        raise DHPError(f"the loss function's metrics are {found.metrics!r:.200}: give one number for each.") from error


def _require_finite(pooled: PooledSamples, numbers: Mapping[int, _Numbers]) -> None:
    for first, (loss, _) in numbers.items():
        if not math.isfinite(loss):
            header = pooled.headers[first]
            raise DHPError(
                f"the loss is {loss} on {header.name}, which has {header.size.supervised_tokens} supervised tokens: "
                "check that sample and the loss function, or lower the learning rate."
            )


def _summed(of_ranks: Sequence[Sequence[_Numbers]]) -> tuple[float, dict[str, float]]:
    """The sum of all entries' losses, and each metric's mean."""
    entries, reported = [entry for entries in of_ranks for entry in entries], defaultdict(list)
    for _, metrics in entries:
        for name, value in metrics.items():
            reported[name].append(value)
    return sum(loss for loss, _ in entries), {name: sum(values) / len(values) for name, values in reported.items()}
