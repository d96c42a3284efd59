"""One pass through the model, as Megatron's schedule sees it: a forward step, and a loss of whole samples."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch.distributed as dist
from torch import Tensor

from megatron_dhp.api.pooling import PooledEntry, PooledSamples
from megatron_dhp.api.samples import EntryValues, Loss, Metrics, TokenValues, columns_on
from megatron_dhp.engine.model import ModelChunk, language_model_of
from megatron_dhp.errors import DHPError, describe_failure
from megatron_dhp.mcore.device_batch import DeviceBatch, require_batch
from megatron_dhp.mcore.token_values import ValueRequest, asking_for, values_of_logits
from megatron_dhp.runtime.device import upload

# From a chunk of the model, Megatron's batch keys, and the labels to pass (None asks for the output layer's result).
Forward: TypeAlias = Callable[[ModelChunk, Mapping[str, Any], Tensor | None], Tensor]


@dataclass(frozen=True, kw_only=True)
class Outputs:
    """How a model is run, and what it gives for each supervised token."""

    forward: Forward
    words: int
    own_head: bool  # its output layer is run as it is
    value_head: bool
    entropy: bool = False

    def named(self, values: Tensor, columns: Mapping[str, Any]) -> TokenValues:
        """`values` are [2, tokens]."""
        if self.value_head:
            return TokenValues(values=values[0], columns=columns)
        return TokenValues(values[0], values[1] if self.entropy else None, columns=columns)

    def of_entry(
        self, entry: PooledEntry, values: Mapping[int, Tensor], columns: Mapping[int, Mapping[str, Any]]
    ) -> EntryValues:
        named = tuple(self.named(values[n], columns_on(columns[n], values[n].device)) for n in entry.samples)
        return named if entry.is_tuple else named[0]


class EntryLoss(NamedTuple):
    loss: Tensor
    metrics: Metrics


def entry_loss(loss: Loss, values: EntryValues, name: str) -> EntryLoss:
    """The user's function on one entry."""
    try:
        result = loss(values)
    except Exception as error:
        raise DHPError(f"the loss function failed on {name}: {describe_failure(error)}") from error
    total, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    if not isinstance(total, Tensor) or total.numel() != 1 or not isinstance(metrics, Mapping):
        found = f"a tensor of the shape {list(total.shape)}" if isinstance(total, Tensor) else f"{result!r:.80}"
        raise DHPError(
            f"the loss function returned {found} for {name}: return a tensor of one number, such as a sum over the "
            "tokens, or that and a dict of numbers."
        )
    detached = {key: value.detach() if isinstance(value, Tensor) else value for key, value in metrics.items()}
    return EntryLoss(total.float().reshape(()), detached)


@dataclass
class ModelPass:
    """Collects what one pass gives on this rank. A failed loss counts as 0, so that no other rank is left waiting."""

    pooled: PooledSamples
    outputs: Outputs
    loss: Loss | None = None
    columns: Mapping[int, Mapping[str, Any]] = field(default_factory=dict)
    loss_scale: float = 1.0
    # Of the samples for which this rank reports, and of their entries by the first sample:
    values: dict[int, Tensor] = field(default_factory=dict)
    losses: dict[int, EntryLoss] = field(default_factory=dict)
    failure: DHPError | None = None

    def forward_step(self, batches: object, chunk: ModelChunk) -> tuple[Tensor, Callable[..., object]]:
        batch, model, outputs = require_batch(), language_model_of(chunk), self.outputs
        supervised = batch.supervised_rows()[0]
        rows = upload(supervised, batch.tokens.device)
        temperatures = batch.by_key["temperature"][0, rows]
        request = ValueRequest(
            rows, batch.labels[0, rows], temperatures, outputs.words, outputs.entropy, batch.uses_all_parameters
        )
        with asking_for(request):
            output = outputs.forward(chunk, batch.by_key, None if outputs.own_head else batch.labels)
        tp = model.pg_collection.tp
        if model.post_process and outputs.value_head:
            output = output.reshape(1, batch.rows)[:, rows].float().expand(2, -1)
        elif model.post_process and outputs.own_head:
            output = values_of_logits(output[0, rows], tp if output.shape[2] < model.vocab_size else None, request)
        return output, partial(self._loss, batch, supervised, tp.rank() == batch.group.rank() == 0)

    def _loss(
        self, batch: DeviceBatch, supervised: np.ndarray, reports: bool, own: Tensor
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """Every member of the group computes the whole loss, and passes back the gradient of its own rows."""
        values, total = self._whole_samples(batch, supervised, own), own[:, :0].sum()
        if reports:
            self.values |= {number: each.detach() for number, each in values.items()}
        for entry in dict.fromkeys(self.pooled.entry_of[number] for number in values):
            if self.loss is None:
                break
            name = self.pooled.headers[entry.samples.start].name
            try:
                found = entry_loss(self.loss, self.outputs.of_entry(entry, values, self.columns), name)
            except DHPError as error:
                self.failure = self.failure or error
                continue
            total = total + found.loss
            if reports:
                self.losses[entry.samples.start] = found._replace(loss=found.loss.detach())
        return total * self.loss_scale, upload(np.array(len(supervised), np.int32), own.device).reshape(()), {}

    def _whole_samples(self, batch: DeviceBatch, supervised: np.ndarray, own: Tensor) -> dict[int, Tensor]:
        """The values [2, supervised tokens] of each sample of the pack."""
        numbers = sorted(batch.on_host.samples)
        counts = [self.pooled.headers[number].size.supervised_tokens for number in numbers]
        if not numbers:
            return {}
        starts = (np.cumsum(counts) - counts)[np.searchsorted(numbers, batch.sample_of_row[supervised])]
        slots = upload(starts + batch.on_host.columns["slot"][supervised], own.device)
        whole = own.new_zeros(2, sum(counts))
        if batch.group.size() > 1 and whole.numel():
            dist.all_reduce(whole.index_copy_(1, slots, own.detach()), group=batch.group)
        return dict(zip(numbers, whole.index_copy(1, slots, own).split(counts, dim=1), strict=True))
