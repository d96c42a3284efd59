"""What a process has once, whatever its models: the communicators, and the hooks that put DHP's layers into them."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.optimizer import MegatronOptimizer
from megatron.core.transformer import TransformerConfig
from torch import Tensor
from typing_extensions import Self

from megatron_dhp.api.checks import require_same_options
from megatron_dhp.api.model import PlannedModel
from megatron_dhp.api.passes import Forward, Outputs
from megatron_dhp.api.pretrained import load_chunks
from megatron_dhp.config.dhp import DHPConfig
from megatron_dhp.engine.communicators import Communicators
from megatron_dhp.engine.memory import optimizer_bytes_to_come
from megatron_dhp.engine.model import HostModel, ModelChunk, describe_model, language_model_of
from megatron_dhp.engine.startup import TrainingData, start_engine
from megatron_dhp.errors import DHPError
from megatron_dhp.files import FilePath
from megatron_dhp.mcore.device_batch import require_batch
from megatron_dhp.mcore.patching import Patches
from megatron_dhp.mcore.stock_layers import layer_hooks
from megatron_dhp.models.tower import Tuning
from megatron_dhp.models.vlm import VisionLanguageModel
from megatron_dhp.planner import ModelShape
from megatron_dhp.runtime.device import accelerator, backend_for, leave_job

_HOOKS = layer_hooks()
_SEED = 1234
Value = TypeVar("Value")


class Job:
    """Every rank makes one before it builds a model. It starts torch.distributed and Megatron's groups if need be.

    `sizes` are arguments of Megatron's `initialize_model_parallel`, such as `tensor_model_parallel_size`.
    """

    def __init__(self, *, timeout: timedelta | None = None, **sizes: int) -> None:
        kind, self._owns_groups = accelerator(), not dist.is_initialized()
        if kind == "cpu":
            from megatron_dhp.mcore import cpu

            cpu.enable()
        if self._owns_groups:
            _start_ranks(kind, timeout)
        if not parallel_state.model_parallel_is_initialized():
            _start_megatron(sizes)
        elif sizes:
            raise DHPError(f"Megatron's groups exist already, so {sizes} would be ignored: drop them.")
        pool = parallel_state.get_data_parallel_group(with_context_parallel=True)
        self._communicators = Communicators(pool, cpu=kind == "cpu", timeout=timeout)
        self._communicators.read_ahead()
        self._patches, self._models = Patches("Megatron"), list[PlannedModel]()
        self._described: list[HostModel] = []
        self._patches.apply(_HOOKS)
        self.rank, self.ranks, self.device = dist.get_rank(), dist.get_world_size(), self._communicators.device

    def load(
        self,
        hf_model: FilePath,
        *,
        dtype: torch.dtype | None = None,
        trainable: bool = True,
        freeze_encoder: bool = False,
        distributed_optimizer: bool = False,
        **settings: object,
    ) -> list[ModelChunk]:
        """This rank's chunks of a Hugging Face checkpoint. `settings` are fields of Megatron's `TransformerConfig`."""
        tuning = Tuning(
            freeze_encoder=freeze_encoder or not trainable,
            freeze_projector=not trainable,
            freeze_language=not trainable,
            recompute_encoder=False,
        )
        return load_chunks(self._communicators, hf_model, dtype, tuning, distributed_optimizer, settings)

    def plan(
        self,
        model: ModelChunk | Sequence[ModelChunk],
        optimizer: MegatronOptimizer | None = None,
        config: DHPConfig | None = None,
        *,
        value_head: bool = False,
        words: int | None = None,
        forward: Forward | None = None,
        shape: ModelShape | None = None,
        position_axes: int | None = None,
        tower_is_tensor_parallel: bool = False,
        max_scored_tokens_per_rank: int | None = None,
    ) -> PlannedModel:
        """Prepares a model, which was built after this job, for planned passes. docs/api.md explains the options."""
        job, chunks = self._communicators, list(model) if isinstance(model, list | tuple) else [model]
        shared = dict(vars(config or DHPConfig()))
        shared |= {file: bool(shared[file]) for file in ("step_log", "profile")}  # nodes may keep them elsewhere
        require_same_options(job, **shared, value_head=value_head, words=words, position_axes=position_axes)
        first = job.together(lambda: language_model_of(chunks[0]))
        _require_ordered_messages(first.config)
        is_loaded = isinstance(first, VisionLanguageModel)
        forward = forward or (_forward_loaded if is_loaded else _forward_gpt)
        described = describe_model(chunks, partial(_trial_step, forward, value_head), optimizer)
        shape = shape or described.shape
        shape = replace(shape, vocab=1) if value_head else shape
        described = replace(described, shape=shape, tower_is_tensor_parallel=tower_is_tensor_parallel)
        others = [each for each in self._described if each.chunks[0] is not chunks[0]]
        promised = sum(optimizer_bytes_to_come(each, job.pool.size) for each in others)
        described, self._described = replace(described, promised_bytes=promised), [*others, described]
        data = TrainingData({}, first.max_sequence_length)
        engine = start_engine(replace(config or DHPConfig(), enabled=True), job, described, data)
        outputs = Outputs(
            forward=forward,
            words=words or (first.description.text.vocab_size if is_loaded else first.vocab_size),
            own_head=value_head or engine.shape.full_logits,
            value_head=value_head,
        )
        axes = position_axes or (3 if is_loaded and shape.vision else 1)
        name = f"model {len(self._models) + 1}"
        self._models.append(PlannedModel(name, engine, described, outputs, axes, max_scored_tokens_per_rank))
        return self._models[-1]

    def together(self, attempt: Callable[[], Value]) -> Value:
        """This rank's result; or, if any rank's attempt failed, the same error on all."""
        return self._communicators.together(attempt)

    def close(self) -> None:
        """Takes DHP out of Megatron, and ends the groups that this job started."""
        self._release()
        if self._owns_groups and dist.is_initialized():
            leave_job()
            parallel_state.destroy_model_parallel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *others: object) -> None:
        self._release() if failure else self.close()  # the others may not know of it, and would never meet this rank

    def _release(self) -> None:
        while self._models:
            self._models.pop().close()
        self._described.clear()
        self._patches.undo()
        self._communicators.close()


def _start_ranks(kind: str, timeout: timedelta | None) -> None:
    if kind != "cpu":
        getattr(torch, kind).set_device(int(os.environ.get("LOCAL_RANK", 0)))
    alone: dict[str, Any] = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    dist.init_process_group(backend_for(kind), timeout=timeout, **alone)


def _start_megatron(sizes: Mapping[str, int]) -> None:
    try:
        parallel_state.initialize_model_parallel(**sizes)
    except (AssertionError, RuntimeError, TypeError) as error:
        raise DHPError(f"Megatron cannot form the groups {sizes} on {dist.get_world_size()} ranks: {error}") from error
    tensor_parallel.model_parallel_cuda_manual_seed(_SEED)


def _require_ordered_messages(config: TransformerConfig) -> None:
    """A rule that only Megatron-LM's arguments have."""
    interleaves = (config.virtual_pipeline_model_parallel_size or 1) > 1
    if interleaves and config.pipeline_model_parallel_size == 2 and not config.overlap_p2p_comm:
        raise DHPError(
            "two interleaved pipeline stages would confuse their messages, as the model's config has "
            "overlap_p2p_comm=False: set it to True, and batch_p2p_comm to False."
        )


def _forward_gpt(chunk: ModelChunk, batch: Mapping[str, Any], labels: Tensor | None) -> Tensor:
    others = {name: batch[name] for name in ("packed_seq_params", "loss_mask")}
    return chunk(batch["tokens"], batch["position_ids"], None, labels=labels, **others)


def _forward_loaded(chunk: ModelChunk, batch: Mapping[str, Any], labels: Tensor | None) -> Tensor:
    others = {name: batch[name] for name in ("packed_seq_params", "route", "pixels")}
    always = require_batch().uses_all_parameters
    return chunk(batch["tokens"], batch["position_ids"], labels=labels, always_encode=always, **others)


def _trial_step(
    forward: Forward, value_head: bool, batches: object, chunk: ModelChunk
) -> tuple[Tensor, Callable[..., object] | None]:
    """For calibration, which brings its own loss."""
    batch = require_batch()
    return forward(chunk, batch.by_key, None if value_head else batch.labels), None
