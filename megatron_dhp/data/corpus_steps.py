"""Steps from an indexed corpus. Every rank derives the same plan from the sizes, and reads only what it needs."""

import hashlib
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from megatron_dhp.batch.packing import Pixels, SampleShare, share_of
from megatron_dhp.batch.routing import kind_of
from megatron_dhp.batch.sample import Frame
from megatron_dhp.batch.steps import NamedSize, Step, StepPlanner
from megatron_dhp.data.corpus import BrokenMediaError, Corpus
from megatron_dhp.data.workers import Ahead, shared_bytes
from megatron_dhp.planner import Group, Problem


class CorpusSteps:
    """A `StepSource`. A step depends on its place in the stream alone, so nothing needs saving for a resume."""

    def __init__(self, corpus: Corpus, *, seed: int, workers: int, mask_broken: bool = False) -> None:
        self._corpus, self._seed, self._mask_broken = corpus, seed, mask_broken
        self._workers = max(1, workers)
        self.fingerprint = corpus.fingerprint
        self._ahead: Ahead[tuple[int, int], Step] | None = None

    def largest(self, problem: Problem, degree: int) -> NamedSize:
        sizes = self._corpus.size_table(np.arange(len(self._corpus)))
        index = int(np.argmax(problem.least_loads_alone(sizes, degree)))
        return NamedSize(sizes[index], self._corpus.name(index))

    def open(self, planner: StepPlanner) -> None:
        self._ahead = Ahead(partial(self.make_step, planner), self._workers)

    def step(self, start: int, count: int) -> Step:
        if self._ahead is None:
            raise RuntimeError("open the source before asking it for a step")
        following = [(start + ahead * count, count) for ahead in range(1, self._workers + 1)]
        return self._ahead.get((start, count), following)

    def close(self) -> None:
        if self._ahead is not None:
            self._ahead.close()

    def make_step(self, planner: StepPlanner, place: tuple[int, int]) -> Step:
        """Plans, tokenises and decodes the step at (start, count). It runs in a worker."""
        corpus = self._corpus
        order = corpus.order(*place, self._seed)
        indices: list[int] = order.tolist()
        broken: dict[int, str] = {}

        def share(number: int, group: Group) -> SampleShare:
            return share_of(corpus.sample(indices[number]), group, planner.position.pool_rank)

        def decode(places: Sequence[tuple[int, int]], frames: Sequence[Frame]) -> tuple[Pixels, ...]:
            pixels = _blank_pixels(frames)
            targets = dict(zip(places, (each for run in pixels for each in run.frames.numpy()), strict=True))
            for number, own in itertools.groupby(sorted(places), lambda place: place[0]):
                wanted = {frame: targets[number, frame] for _, frame in own}
                try:
                    corpus.decode(indices[number], wanted)
                except BrokenMediaError as error:
                    if not self._mask_broken:
                        raise
                    broken[number] = str(error)
                    for target in wanted.values():
                        target.fill(0)
            return pixels

        step = planner.pack(planner.plan(corpus.size_table(order), list(map(corpus.name, indices))), share, decode)
        # Ranks that hold other data could still arrive at equal plans.
        digest = hashlib.sha256(f"{step.digest} {self.fingerprint} {indices}".encode()).hexdigest()[:16]
        return replace(step, digest=digest, broken=broken)


def _blank_pixels(frames: Sequence[Frame]) -> tuple[Pixels, ...]:
    """A batch for each run of one kind. They share one block, which reaches the rank whole and without a copy."""
    runs = [(len(list(run)), shape, video) for (shape, video), run in itertools.groupby(frames, kind_of)]
    sizes = [count * math.prod(shape) * 3 for count, shape, _ in runs]
    parts = zip(shared_bytes(sum(sizes)).split(sizes), runs, strict=True)
    return tuple(Pixels(part.view(count, *shape, 3), video) for part, (count, shape, video) in parts)
