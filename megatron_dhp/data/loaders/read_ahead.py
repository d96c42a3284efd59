"""Steps from any loader: it is read a step ahead, sizes are gathered, and samples are sent to their ranks."""

import copy
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any, TypedDict

from megatron_dhp.batch.packing import RankPosition
from megatron_dhp.batch.steps import Step, StepPlanner
from megatron_dhp.data.loaders.adapters import Adapter, LoadedSample, megatron_samples
from megatron_dhp.data.loaders.delivery import SampleHeader, check_columns, deliver
from megatron_dhp.data.loaders.thread import ReadAheadThread
from megatron_dhp.errors import DHPError, describe_failure
from megatron_dhp.planner import Problem

STATE_VERSION = 1


class LoaderState(TypedDict):
    """What checkpoints hold of one reader."""

    dhp_loader_state: int  # the format's version
    readers: int
    skip: int
    loader: object


class LoaderSteps:
    """A `StepSource`. Every rank of the job has one for a split, and `readers` of them have a loader.

    A reader is one rank of each data-parallel replica. The others pass None, even where the host built them a
    copy of the loader. Places in the stream are counted as the host counts samples: the loaders stand at `start`,
    and one item from each of them takes `samples_per_item` places, whatever the adapter finds in it.

    Asking for the last step again replays it. Asking for a later place skips: the items between are dropped.
    With `checkpointed`, the loader's `save_state()` is called before each step is read, for `save_state` below.
    """

    def __init__(
        self,
        loader: Any,
        thread: ReadAheadThread,
        *,
        readers: int,
        start: int,
        samples_per_item: int,
        adapter: Adapter = megatron_samples,
        checkpointed: bool = False,
        name: str = "train",
    ) -> None:
        self.loader, self._thread, self._adapter, self._name = loader, thread, adapter, name
        self._readers, self._stride, self._checkpointed = readers, samples_per_item, checkpointed
        self._save_loader: Callable[[], object] = getattr(loader, "save_state", dict)
        self._planner: StepPlanner | None = None
        self._steps: dict[tuple[int, int], Future[Step]] = {}
        self._served = start  # the place after the last step that was asked for
        # The rest belongs to the thread.
        self._iterator: Iterator[object] = iter(())
        self._place = start  # of the loader's next item
        self._items: dict[int, list[LoadedSample]] = {}
        self._states: dict[int, object] = {}
        self._failure: str | None = None

    def largest(self, problem: Problem, degree: int) -> None:
        return None

    def open(self, planner: StepPlanner) -> None:
        self._planner = planner
        if self.loader is not None:
            self._iterator = self.loader if hasattr(self.loader, "__next__") else iter(self.loader)

    def step(self, start: int, count: int) -> Step:
        if self._planner is None:
            raise RuntimeError("open the source before asking it for a step")
        if count % self._stride:
            raise DHPError(
                f"a {self._name} step takes {count} samples, but the loaders give {self._stride} at a time: make "
                "the global batch size a multiple of that."
            )
        # A wrong guess at the next step costs only time. So does its failure, as at the end of the data.
        self._steps = {
            place: self._steps.get(place) or self._thread.submit(partial(self._prepare, self._planner, *place, start))
            for place in ((start, count), (start + count, count))
        }
        self._served = start + count
        return self._steps[start, count].result()

    def close(self) -> None:
        self._steps = {}

    def save_state(self, place: int | None = None) -> LoaderState:
        """A reader's state at `place`, by default after the last step. It does not communicate.

        "loader" is the loader's own state from before the read-ahead, which a resumed run so reads again. "skip"
        counts the items from there to `place`: none, unless the batch has just shrunk or a step was skipped.
        """
        return self._thread.submit(partial(self._state_at, self._served if place is None else place)).result()

    def state_before_read_ahead(self) -> object:
        """Stands in for the loader's `save_state` in a script that calls it, where it would be a step too far."""
        state = self.save_state()
        if state["skip"]:
            raise DHPError(
                f"the script saves its {self._name} loader at a place where no state was kept, just after a skipped "
                "step or a change of the batch size: leave the saving to --dataloader-save."
            )
        return state["loader"]

    def restore_state(self, state: object) -> None:
        """Before the first step. Takes what `save_state` gave, or the loader's own state from a run without DHP."""
        if isinstance(state, Mapping) and "dhp_loader_state" in state:
            self.resume(state)
            state = state["loader"]
        if self.loader is not None:
            self.loader.restore_state(state)

    def resume(self, state: Mapping[str, Any]) -> None:
        """`restore_state` for a host that has already given the loader its own state."""
        if (version := state["dhp_loader_state"]) > STATE_VERSION:
            raise DHPError(f"the loader's state has the version {version}: upgrade megatron-dhp.")
        check_readers(state["readers"], self._readers)
        self._place = self._served - state["skip"] * self._stride

    def _state_at(self, place: int) -> LoaderState:
        if self.loader is not None and self._place <= place:
            self._states[self._place] = copy.deepcopy(self._save_loader())
        if self.loader is not None and not any(saved <= place for saved in self._states):
            raise RuntimeError(f"no state was kept for the place {place}: make the source with checkpointed=True")
        saved = max((saved for saved in self._states if saved <= place), default=place)
        skip = (place - saved) // self._stride
        own = self._states.get(saved)
        return LoaderState(dhp_loader_state=STATE_VERSION, readers=self._readers, skip=skip, loader=own)

    def _prepare(self, planner: StepPlanner, start: int, count: int, running: int) -> Step:
        """Reads, plans and delivers a step. Every rank reaches both collectives or neither, whatever fails."""
        places = range(start, start + count, self._stride)
        if self.loader is not None and self._failure is None:
            try:
                self._read(places, running)
            except Exception as error:
                self._failure = describe_failure(error)
        headers, held, positions = self._gather(planner.position, places)
        return deliver(planner, self._thread, headers, held, positions)

    def _read(self, places: range, running: int) -> None:
        """Reads the items at `places`. The state for the step at `running` is kept, as that may yet be saved."""
        self._items = {place: item for place, item in self._items.items() if place >= places.start}
        oldest = max((place for place in self._states if place <= running), default=running)
        self._states = {place: state for place, state in self._states.items() if place >= oldest}
        if places.start < self._place and places.start not in self._items:
            raise DHPError(f"the {self._name} loader is past sample {places.start}, and cannot go back to it.")
        while self._place < places.stop:
            if self._checkpointed and self._place == places.start:
                self._states[self._place] = copy.deepcopy(self._save_loader())
            try:
                item = next(self._iterator)
            except StopIteration:
                raise DHPError(
                    f"the {self._name} loader ran out after {self._place} samples: give it more data, let it "
                    "repeat, or run fewer steps."
                ) from None
            if self._place >= places.start:
                self._items[self._place] = list(self._adapter(item))
                if not all(isinstance(sample, LoadedSample) for sample in self._items[self._place]):
                    del self._items[self._place]
                    raise DHPError("the adapter yields something else than megatron_dhp.LoadedSample: wrap it in one.")
            self._place += self._stride

    def _gather(
        self, position: RankPosition, places: range
    ) -> tuple[list[SampleHeader], dict[int, LoadedSample], list[RankPosition]]:
        """The step's samples in the order of a single loader, those of them that are here, and all ranks' positions."""
        rank = self._thread.rank
        news: list[list[SampleHeader]] | str | None = None  # for each place, or what went wrong
        if self.loader is not None and any(place not in self._items for place in places):
            news = self._failure or f"sample {places.start} lies inside an item of the {self._name} loader."
        elif self.loader is not None:
            where = f"of the {self._name} item that rank {rank} read at sample"
            news = [
                [
                    SampleHeader.of(sample, f"sequence {n} {where} {place}")
                    for n, sample in enumerate(self._items[place])
                ]
                for place in places
            ]
        gathered = self._thread.gather((position, news))
        readers: dict[int, list[list[SampleHeader]]] = {}
        for reader, (_, told) in enumerate(gathered):
            if isinstance(told, str):
                raise DHPError(f"loading on rank {reader}: {told}")
            if told is not None:
                readers[reader] = told
        if len(readers) != self._readers:
            raise DHPError(
                f"{len(readers)} of the {self._readers} data-parallel ranks have a {self._name} loader: build one on "
                "tensor-parallel rank 0 of each one's first pipeline stage."
            )
        headers: list[SampleHeader] = []
        held: dict[int, LoadedSample] = {}
        for number, place in enumerate(places):
            for reader, told in readers.items():
                if reader == rank:
                    held.update(enumerate(self._items[place], len(headers)))
                headers += told[number]
        check_columns(headers)
        return headers, held, [position for position, _ in gathered]


def check_readers(saved: int, now: int) -> None:
    if saved != now:
        raise DHPError(
            f"the checkpoint holds the loader's state for each of {saved} data-parallel ranks, and this run has "
            f"{now}, so samples would be repeated or lost. Resume with {saved} data-parallel ranks; further ranks can "
            "join through the context-parallel size."
        )
