"""One call's samples: what every rank learns of them, their way to the ranks that run them, and the way back."""

import itertools
import pickle
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from megatron_dhp.api.samples import Entry, Sample, columns_on
from megatron_dhp.batch.packing import RankPosition
from megatron_dhp.batch.steps import Step, StepPlanner
from megatron_dhp.data.loaders.adapters import LoadedSample
from megatron_dhp.data.loaders.delivery import SampleHeader, deliver
from megatron_dhp.engine.communicators import Communicators
from megatron_dhp.errors import DHPError, describe_failure

Value = TypeVar("Value")


class Place(NamedTuple):
    """Where a rank stands in the model."""

    position: RankPosition
    last_stage: bool


class PooledEntry(NamedTuple):
    owner: int  # the rank that brought it
    samples: range
    is_tuple: bool


class _Brought(NamedTuple):
    """What one rank tells the others."""

    call: str
    place: Place
    headers: list[SampleHeader]
    lengths: list[int | None]  # of each entry; None for a lone sample


@dataclass(frozen=True)
class PooledSamples:
    """The entries and samples of all ranks, numbered in the order of ranks. Every rank makes the same calls on it."""

    job: Communicators
    places: list[Place]
    entries: list[PooledEntry]
    headers: list[SampleHeader]
    held: dict[int, LoadedSample]
    columns: dict[int, bytes]  # of the held samples, ready to send

    @property
    def own_entries(self) -> list[PooledEntry]:
        return [entry for entry in self.entries if entry.owner == dist.get_rank()]

    @cached_property
    def entry_of(self) -> list[PooledEntry]:
        return [entry for entry in self.entries for _ in entry.samples]

    def plan(self, planner: StepPlanner, *, coupled: bool) -> Step:
        """This rank's part of the step. If `coupled`, each entry lies in one group."""
        joined = [number > entry.samples.start for number, entry in enumerate(self.entry_of)] if coupled else []
        thread, positions = self.job.read_ahead(), [place.position for place in self.places]
        return thread.submit(lambda: deliver(planner, thread, self.headers, self.held, positions, joined)).result()

    def send_columns(self, step: Step, columns: Mapping[int, bytes]) -> dict[int, dict[str, Any]]:
        """The columns of the samples whose loss this rank computes, from those of each rank's own samples."""
        ranks_at, messages = defaultdict(list), defaultdict[int, dict[int, bytes]](dict)
        for rank, place in enumerate(self.places):
            if place.last_stage:
                ranks_at[place.position.pool_rank].append(rank)
        for group in step.plan.groups():
            for number, member in itertools.product(columns.keys() & group.samples, group.ranks):
                for rank in ranks_at[member]:
                    messages[rank][number] = columns[number]
        arrived = self._exchange(messages)
        return self.job.together(lambda: {number: pickle.loads(packed) for number, packed in arrived.items()})

    def send_back(self, results: Mapping[int, Value]) -> dict[int, Value]:
        """Sends each result, by the number of its sample, to the rank that brought that."""
        messages = defaultdict[int, dict[int, Value]](dict)
        for number, result in results.items():
            messages[self.entry_of[number].owner][number] = result
        return self._exchange(messages)

    def _exchange(self, messages: Mapping[int, dict[int, Value]]) -> dict[int, Value]:
        thread = self.job.read_ahead()
        arrived = thread.submit(lambda: thread.exchange(messages)).result()
        return {number: value for message in arrived.values() for number, value in message.items()}


def pool_samples(
    job: Communicators,
    place: Place,
    entries: Sequence[Entry],
    load: Callable[[Sample, str], LoadedSample],
    describe_call: Callable[[], str],
) -> PooledSamples:
    """Checks this rank's entries and its call, which must be the others' too. A fault is raised on all ranks."""
    rank, samples, columns = dist.get_rank(), list[LoadedSample](), list[bytes]()

    def check() -> _Brought:
        call, lengths = describe_call(), list[int | None]()
        if not isinstance(entries, Sequence):
            raise DHPError(f"the samples are a {type(entries).__name__}: give a list, which may be empty.")
        for number, entry in enumerate(entries):
            is_tuple, where = isinstance(entry, list | tuple), f"entry {number} of rank {rank}"
            members: Sequence[object] = entry if isinstance(entry, list | tuple) else [entry]
            if not members or not all(isinstance(member, Sample) for member in members):
                raise DHPError(f"{where} is {entry!r:.80}: give a Sample, or a tuple of one or more.")
            lengths.append(len(members) if is_tuple else None)
            for order, sample in enumerate(member for member in members if isinstance(member, Sample)):
                name = sample.name or (f"sample {order} in {where}" if is_tuple else where)
                samples.append(load(sample, name))
                columns.append(pack_columns(sample.columns, name))
        return _Brought(call, place, [SampleHeader.of(sample, sample.name) for sample in samples], lengths)

    brought = job.gather(job.together(check))
    if (other := next((n for n, each in enumerate(brought) if each.call != brought[0].call), None)) is not None:
        raise DHPError(
            f"rank 0 called {brought[0].call}, and rank {other} {brought[other].call}: make the same calls in the "
            "same order on every rank, with an empty list where there is no sample."
        )
    pooled, count = [], 0
    for owner, told in enumerate(brought):
        for length in told.lengths:
            pooled.append(PooledEntry(owner, range(count, count := count + (length or 1)), length is not None))
    first, headers = sum(len(told.headers) for told in brought[:rank]), [h for told in brought for h in told.headers]
    places = [told.place for told in brought]
    return PooledSamples(job, places, pooled, headers, dict(enumerate(samples, first)), dict(enumerate(columns, first)))


def pack_columns(columns: Mapping[str, Any], name: str) -> bytes:
    try:
        return pickle.dumps(columns_on(columns, torch.device("cpu")))
    except Exception as error:
        raise DHPError(
            f"the columns of {name} cannot be sent to another rank ({describe_failure(error)}): give a dict of "
            "tensors, arrays and plain values."
        ) from error
