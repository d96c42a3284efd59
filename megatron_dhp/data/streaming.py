"""Steps from an indexed corpus. Every rank derives the same plan from the sizes, and reads only what it needs."""

import hashlib
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from megatron_dhp.batch.packing import MicroBatch, Pixels, columns_of, pack
from megatron_dhp.batch.routing import kind_of, route_frames
from megatron_dhp.batch.sample import Frame
from megatron_dhp.batch.steps import Step, StepPlanner
from megatron_dhp.data.corpus import BrokenMediaError, Corpus
from megatron_dhp.data.workers import Ahead, shared_bytes
from megatron_dhp.planner import Group, Problem
from megatron_dhp.planner.memory import sample_loads


class CorpusSteps:
    """A `StepSource`. A step depends on its place in the stream alone, so nothing needs saving for a resume."""

    def __init__(self, corpus: Corpus, *, seed: int, workers: int, mask_broken: bool = False) -> None:
        self._corpus, self._seed, self._mask_broken = corpus, seed, mask_broken
        self._workers = max(1, workers)
        self.fingerprint = corpus.fingerprint
        self._ahead: Ahead[tuple[int, int], Step] | None = None

    def largest(self, problem: Problem, degree: int) -> tuple[np.ndarray, str]:
        sizes = self._corpus.sizes(np.arange(len(self._corpus)))
        charge, multiple = problem.cost.tokens_per_patch, problem.pack_multiple
        index = int(np.argmax(sample_loads(sizes, degree, tokens_per_patch=charge, pack_multiple=multiple)))
        return sizes[index].copy(), self._corpus.name(index)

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
        indices = self._corpus.order(*place, self._seed)
        broken: dict[int, str] = {}

        def load(group: Group) -> MicroBatch:
            samples = [self._corpus.sample(int(indices[number])) for number in group.samples]
            batch = pack(group, planner.rank, [columns_of(s) for s in samples], planner.problem.pack_multiple)
            route = planner.first_stage and route_frames(samples, batch.layout, planner.tp_rank, planner.tp_size)
            if not route:
                return batch
            pixels = _blank_pixels([samples[member].frames[frame] for member, frame in route.encoded])
            targets = dict(zip(route.encoded, (each for run in pixels for each in run.frames.numpy()), strict=True))
            for member, places in itertools.groupby(sorted(route.encoded), lambda place: place[0]):
                number = group.samples[member]
                own = {frame: targets[member, frame] for _, frame in places}
                try:
                    self._corpus.decode(int(indices[number]), own)
                except BrokenMediaError as error:
                    if not self._mask_broken:
                        raise
                    broken[number] = str(error)
                    for target in own.values():
                        target.fill(0)
            return replace(batch, route=route, pixels=pixels)

        names = [self._corpus.name(int(index)) for index in indices]
        step = planner.make_step(self._corpus.sizes(indices), names, load)
        # Ranks that hold other data could still arrive at equal plans.
        digest = hashlib.sha256(f"{step.digest} {self.fingerprint} {indices.tolist()}".encode()).hexdigest()[:16]
        return replace(step, digest=digest, broken=broken)


def _blank_pixels(frames: Sequence[Frame]) -> tuple[Pixels, ...]:
    """A batch for each run of one kind. They share one block, which reaches the rank whole and without a copy."""
    if not frames:
        return ()
    runs = [(len(list(run)), shape, video) for (shape, video), run in itertools.groupby(frames, kind_of)]
    sizes = [count * math.prod(shape) * 3 for count, shape, _ in runs]
    parts = zip(shared_bytes(sum(sizes)).split(sizes), runs, strict=True)
    return tuple(Pixels(part.view(count, *shape, 3), video) for part, (count, shape, video) in parts)
