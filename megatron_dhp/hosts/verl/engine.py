"""verl's Megatron engine with planned passes. Loading, optimizers, offloading and checkpoints stay verl's."""

import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from tensordict import TensorDict
from torch import Tensor
from verl.utils.tensordict_utils import get_non_tensor_data
from verl.workers.engine import EngineRegistry
from verl.workers.engine.megatron import MegatronEngine

from megatron_dhp.api import Job, PlannedModel, Sample, TokenValues
from megatron_dhp.engine.console import say
from megatron_dhp.engine.model import ModelChunk
from megatron_dhp.errors import DHPError
from megatron_dhp.hosts.verl import config, losses, models
from megatron_dhp.hosts.verl.batches import Batch, jagged


@functools.cache
def _process_job() -> Job:
    """The roles that share a process share Megatron's groups, and so DHP's."""
    models.prepare_bridge()
    return Job()


@EngineRegistry.register(model_type="language_model", backend=config.STRATEGY)
@EngineRegistry.register(model_type="value_model", backend=config.STRATEGY)
class DHPEngine(MegatronEngine):
    """An actor, a reference or a critic."""

    def initialize(self) -> None:
        config.check_roles_settings(self.engine_config, self.model_config)
        self._job, self._holds_gradients = _process_job(), False
        self._planned: PlannedModel | None = None
        super().initialize()
        self._job.together(lambda: list(map(models.check_model, self.module)))

    def _build_tf_config(self) -> None:
        super()._build_tf_config()
        provider = self.provider
        provider.calculate_per_token_loss = True
        provider.seq_length += -provider.seq_length % (2 * provider.context_parallel_size)  # no pack has this length
        config.check_transformer(provider, self.engine_config.dhp_config(), self._job.ranks)

    def _build_megatron_module(self) -> list[ModelChunk]:
        with models.reachable_value_head(self.provider, self.bridge) if self.is_value_model else nullcontext():
            return super()._build_megatron_module()

    def optimizer_zero_grad(self) -> None:
        self._holds_gradients = False
        super().optimizer_zero_grad()

    @config.in_verls_words()
    def forward_backward_batch(
        self, data: TensorDict, loss_function: losses.VerlLoss | None, forward_only: bool = False
    ) -> dict[str, Any]:
        batch, samples = self._job.together(lambda: self._read(data))
        planned = self._planned = self._planned or self._plan(data)
        entropy = not self.is_value_model and bool(get_non_tensor_data(data, "calculate_entropy", False))
        outputs = ["values"] if self.is_value_model else ["log_probs", *["entropy"] * entropy]
        if loss_function is None:
            rows = _rows(batch, outputs, planned.score(samples, entropy=entropy))
            return _result(rows, {"loss": [1.0], "metrics": {}})  # as the stock engine has it
        losses.add_global_counts(batch)
        waves = self.tf_config.microbatch_group_size_per_vp_stage if len(self.module) > 1 else 1
        report = partial(losses.report, loss_function, batch, losses.verls_micro_batches(batch, waves))
        train = partial(self._train, planned, entropy=entropy, divide_by=self.get_data_parallel_size())
        if forward_only:
            rows = _rows(batch, outputs, planned.score(samples, entropy=entropy))
        elif losses.adds_up_by_sample(loss_function, data):
            loss = partial(losses.sample_loss, loss_function, data, outputs)
            rows = _rows(batch, outputs, train(losses.with_loss_columns(batch, samples), loss))
        else:
            self._job.together(self._require_no_dropout)
            _announce_two_passes()
            rows = _rows(batch, outputs, planned.score(samples, entropy=entropy))
            leaves = {name: [row.clone().requires_grad_() for row in each] for name, each in rows.items()}
            reported = self._job.together(lambda: report(leaves) if leaves else {})
            train(self._job.together(lambda: losses.with_slopes(batch, samples, leaves)), losses.along_slopes)
            return _result(rows, reported)
        return _result(rows, self._job.together(lambda: report(rows) if rows else {}))

    def _read(self, data: TensorDict) -> tuple[Batch, list[Sample]]:
        config.check_requests(data)
        batch = Batch(data, self._job.device)
        return batch, batch.samples(partial(models.add_media, self.module[0]), tempered=not self.is_value_model)

    @torch.enable_grad()
    def _plan(self, data: TensorDict) -> PlannedModel:
        """At the first pass, since some trainers bring the token budget in the batch."""
        settings, dhp = self.engine_config, self.engine_config.dhp_config()
        in_batch = get_non_tensor_data(data, "max_token_len_per_gpu", None)
        if not (budget := dhp.max_tokens_per_rank or settings.max_token_len_per_gpu or in_batch):
            raise DHPError("nothing says how many tokens fit a GPU: give megatron.dhp.max_tokens_per_rank.")
        scored = settings.infer_max_token_len_per_gpu if settings.use_dynamic_bsz else None
        return self._job.plan(
            self.module,
            self.optimizer,
            replace(dhp, max_tokens_per_rank=budget),
            value_head=self.is_value_model,
            max_scored_tokens_per_rank=budget if dhp.max_tokens_per_rank else max(budget, scored or 0),
            **models.plan_options(self.module[0]),
        )

    def _train(
        self, planned: PlannedModel, samples: list[Sample], loss: Callable[[TokenValues], Tensor], **options: Any
    ) -> Sequence[object]:
        if self._holds_gradients:
            raise DHPError(
                "a second backward pass would replace the gradients of the first, as DHP's engine does not add them "
                "up: pass all samples of a step in one batch, or call optimizer_zero_grad."
            )
        values = planned.train(samples, loss, **options).values
        self._holds_gradients = True
        return values

    def _require_no_dropout(self) -> None:
        layers = (layer for chunk in self.module for layer in chunk.modules() if isinstance(layer, torch.nn.Dropout))
        if rate := self.tf_config.hidden_dropout or max((layer.p for layer in layers), default=0):
            raise DHPError(
                f"this loss needs two passes, in which the dropout of {rate} would draw other masks: set "
                "hidden_dropout and model.lora.dropout to 0."
            )


@functools.cache
def _announce_two_passes() -> None:
    say("this loss is not known to add up by sample, so a pass without gradients precedes each training pass")


def _rows(batch: Batch, outputs: Sequence[str], values: Sequence[object]) -> losses.Rows:
    own = cast(Sequence[TokenValues], values)
    return {name: batch.gather([getattr(each, name) for each in own]) for name in outputs if batch.is_last_stage}


def _result(rows: losses.Rows, reported: dict[str, Any]) -> dict[str, Any]:
    """Earlier stages return nothing."""
    return {**reported, "model_output": {name: jagged(each) for name, each in rows.items()}} if rows else {}
