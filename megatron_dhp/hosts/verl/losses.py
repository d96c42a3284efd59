"""verl's losses, which are functions of its own micro-batches, on the values of a planned pass."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from tensordict import NonTensorData, TensorDict
from torch import Tensor
from verl.trainer.ppo import core_algos
from verl.utils import tensordict_utils
from verl.workers.engine.utils import postprocess_batch_func, prepare_micro_batches
from verl.workers.utils.losses import ppo_loss, sft_loss, value_loss

from megatron_dhp.api import Sample, TokenValues
from megatron_dhp.errors import DHPError
from megatron_dhp.hosts.verl.batches import Batch, jagged, predicting

VerlLoss: TypeAlias = Callable[..., tuple[Tensor, dict[str, Any]]]
Rows: TypeAlias = Mapping[str, Sequence[Tensor]]  # by verl's name of an output, a row for each sample
_ADDITIVE_POLICY_LOSSES = ("vanilla", "dppo_tv", "dppo_kl", "gspo", "sapo", "gpg", "dro", "cispo")


class MicroBatch(NamedTuple):
    numbers: Sequence[int]
    data: TensorDict


def add_global_counts(batch: Batch) -> None:
    """What verl's losses divide and multiply by."""
    mask, replicas = batch.data["loss_mask"], parallel_state.get_data_parallel_group()
    tokens = (mask.values() if mask.is_nested else mask).sum().to(batch.device)
    dist.all_reduce(tokens, group=replicas)
    sizes = {"dp_size": replicas.size(), "sp_size": parallel_state.get_context_parallel_world_size()}
    tensordict_utils.assign_non_tensor(batch.data, batch_num_tokens=tokens.item(), **sizes)


def verls_micro_batches(batch: Batch, multiple: int) -> list[MicroBatch]:
    """Those that the stock engine would run. Here only the loss sees them, so no sample is too long for one."""
    data = batch.data.copy()
    needed = math.ceil(max(map(len, batch.tokens)) / data["sp_size"])
    given = tensordict_utils.get_non_tensor_data(data, "max_token_len_per_gpu", None)
    tensordict_utils.assign_non_tensor(data, max_token_len_per_gpu=max(given or 0, needed))
    replicas = parallel_state.get_data_parallel_group()
    parts, numbers = prepare_micro_batches(data, replicas, None if len(data) % multiple else multiple)
    numbers = numbers or torch.arange(len(data)).view(len(parts), -1).tolist()
    parts = [tensordict_utils.assign_non_tensor(part, num_micro_batch=len(parts)) for part in parts]
    return list(map(MicroBatch, numbers, parts))


def adds_up_by_sample(loss: VerlLoss, data: TensorDict) -> bool:
    """Whether the loss of a micro-batch is known to be the sum of its samples' losses, each taken alone."""
    if not isinstance(loss, partial) or loss.func not in (ppo_loss, value_loss, sft_loss):
        return False
    if loss.func is sft_loss:
        return True
    if (config := loss.keywords.get("config")) is None:
        return False
    if loss.func is ppo_loss:
        mode = config.policy_loss.get("loss_mode", "vanilla")
        if mode not in _ADDITIVE_POLICY_LOSSES or core_algos.get_policy_loss_fn(mode).__module__ != core_algos.__name__:
            return False
    by_longest = config.loss_agg_mode == "seq-mean-token-sum-norm" and config.loss_scale_factor is None
    counts_samples = data["global_batch_size"] is None and config.loss_agg_mode.startswith("seq-mean")
    return not counts_samples and not (by_longest and data["response_mask"].is_nested)


def with_loss_columns(batch: Batch, samples: Sequence[Sample]) -> list[Sample]:
    """Each of this rank's samples with its row of the batch, for `sample_loss`."""
    fields = {
        name: value.unbind()
        for name, value in batch.data.items()
        if isinstance(value, Tensor) and value.dim() <= 2 and name not in ("input_ids", "position_ids")
    }
    return [
        sample.with_columns(**{name: rows[n] for name, rows in fields.items()}, dhp_supervised=batch.supervised[n])
        for n, sample in zip(batch.own, samples, strict=True)
    ]


def sample_loss(loss: VerlLoss, data: TensorDict, outputs: Sequence[str], sample: TokenValues) -> Tensor:
    """On any rank's sample, as a micro-batch of one. This rank's `data` has the counts and the form of all."""
    columns = dict(sample.columns)
    wanted = predicting(columns.pop("dhp_supervised"))
    fields = {name: jagged([row]) if data[name].is_nested else row[None] for name, row in columns.items()}
    shared = {name: value.data for name, value in data.items() if isinstance(value, NonTensorData)}
    zeros = torch.zeros(len(wanted), dtype=torch.float32, device=wanted.device)
    output = {name: jagged([zeros.masked_scatter(wanted, getattr(sample, name))]) for name in outputs}
    return loss(model_output=output, data=tensordict_utils.get_tensordict(fields, shared), dp_group=None)[0]


def report(loss: VerlLoss, batch: Batch, parts: Sequence[MicroBatch], rows: Rows) -> dict[str, Any]:
    """The stock engine's losses and metrics. If the rows ask for gradients, they get them."""
    found, replicas = [], parallel_state.get_data_parallel_group()
    for numbers, data in parts:
        output = {name: jagged([each[n] for n in numbers]) for name, each in rows.items()}
        total, metrics = loss(model_output=output, data=data.to(batch.device), dp_group=replicas)
        if total.requires_grad:
            total.backward()
        found.append({"loss": total.item(), "metrics": metrics})
    return postprocess_batch_func(found, None, batch.data)


def with_slopes(batch: Batch, samples: Sequence[Sample], leaves: Rows) -> list[Sample]:
    """Each of this rank's samples with the gradients that `report` left on its rows, for `along_slopes`."""
    sloped = []
    for n, sample in zip(batch.own, samples, strict=True):
        wanted = predicting(batch.supervised[n])
        slopes = {name: grad for name, rows in leaves.items() if (grad := rows[n].grad) is not None}
        if stray := [name for name, grad in slopes.items() if grad[~wanted].any()]:
            raise DHPError(
                f"the loss function reads {stray[0]} of {sample.name} outside its response, and DHP computes none "
                "there: mask them, or put those tokens into the response."
            )
        sloped.append(sample.with_columns(**{name: grad[wanted] for name, grad in slopes.items()}))
    return sloped


def along_slopes(sample: TokenValues) -> Tensor:
    return sum(((getattr(sample, name) * slopes).sum() for name, slopes in sample.columns.items()), torch.zeros(()))
