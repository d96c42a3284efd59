"""A data-parallel rank's batch, as samples for a plan and as verl's rows of per-token results."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from tensordict import TensorDict
from torch import Tensor
from verl.utils import tensordict_utils

from megatron_dhp.api import Sample
from megatron_dhp.errors import DHPError

AddMedia = Callable[[Sample, Mapping[str, Any]], Sample]
_LEAST_TEMPERATURE = 1e-8  # verl's, for greedy rollouts


def jagged(rows: Sequence[Tensor]) -> Tensor:
    return torch.nested.as_nested_tensor(list(rows), layout=torch.jagged)


class Batch:
    """Every TP, CP and PP rank of a replica has the same. Those of the last stage take turns to hand samples in."""

    def __init__(self, data: TensorDict, device: torch.device) -> None:
        if not data["input_ids"].is_nested:
            raise DHPError(
                "the batch's input_ids are padded, and the engine takes nested ones: use pad_mode no_padding."
            )
        self.data, self.device = data, device
        self.tokens = data["input_ids"].unbind()
        self.supervised = _supervised(data, [len(tokens) for tokens in self.tokens])
        self.is_last_stage = parallel_state.is_pipeline_last_stage(ignore_virtual=True)
        self._peers = peers = parallel_state.get_tensor_and_context_parallel_group()
        self.own = range(peers.rank(), len(self.tokens), peers.size()) if self.is_last_stage else range(0)

    def samples(self, add_media: AddMedia, *, tempered: bool) -> list[Sample]:
        """Those that this rank hands in."""
        given = torch.as_tensor(self.data["temperature"] if tempered else 1.0, dtype=torch.float64)
        temperatures = given.clamp(min=_LEAST_TEMPERATURE).flatten().expand(len(self.tokens)).tolist()
        media, replica = self.data.get("multi_modal_inputs", None), parallel_state.get_data_parallel_rank()
        samples = []
        for n in self.own:
            sample = Sample(self.tokens[n], self.supervised[n], name=f"sample {n} of data-parallel rank {replica}")
            inputs = None if media is None else tensordict_utils.unwrap_non_tensor_data(media[n])
            samples.append(add_media(replace(sample, temperature=temperatures[n]), inputs or {}))
        return samples

    def gather(self, own: Sequence[Tensor]) -> list[Tensor]:
        """A row for each sample, on all ranks of the last stage, from the supervised values of each one's own."""
        lengths = [len(tokens) for tokens in self.tokens]
        whole = torch.zeros(sum(lengths), dtype=torch.float32, device=self.device)
        rows = whole.split(lengths)
        for n, values in zip(self.own, own, strict=True):
            rows[n][predicting(self.supervised[n])] = values
        dist.all_reduce(whole, group=self._peers)
        return list(rows)


def predicting(supervised: Tensor) -> Tensor:
    """Where verl keeps the values of these tokens: each at the one before."""
    return supervised.roll(-1)


def _supervised(data: TensorDict, lengths: Sequence[int]) -> list[Tensor]:
    """The whole response, with what a tool wrote into it; or, where there is none, the tokens of the loss mask."""
    responses = data["responses" if "responses" in data else "loss_mask"]
    if not responses.is_nested:
        counts = data["attention_mask"][:, -responses.shape[1] :].sum(dim=1).tolist()
    else:
        counts = responses.offsets().diff().tolist()
        if "responses" not in data and counts == lengths:
            return [mask.bool().cpu() for mask in responses.unbind()]
    return [torch.arange(length) >= length - count for length, count in zip(lengths, counts, strict=True)]
