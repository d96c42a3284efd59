"""Steps from an indexed corpus. Every rank derives the same plan from the sizes, and reads only what it needs."""

import hashlib
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np

from megatron_dhp.batch.marks import marks_of
from megatron_dhp.batch.packing import Pixels, SampleShare, columns_of, share_of
from megatron_dhp.batch.routing import kind_of
from megatron_dhp.batch.sample import Frame, Sample
from megatron_dhp.batch.steps import NamedSize, Step, StepPlanner
from megatron_dhp.data.corpus import BrokenMediaError, Corpus
from megatron_dhp.data.workers import Ahead, shared_bytes
from megatron_dhp.planner import Group, Problem
from megatron_dhp.planner.prefixes import Marks


class CorpusSteps:
    """A `StepSource`. A step depends on its place in the stream alone, so nothing needs saving for a resume."""

    def __init__(self, corpus: Corpus, *, seed: int, workers: int, mask_broken: bool = False) -> None:
        self._corpus, self._seed, self._mask_broken = corpus, seed, mask_broken
        self._workers = max(1, workers)
        self.fingerprint = corpus.fingerprint
        self._ahead: Ahead[tuple[int, int], Step] | None = None

    def largest(self, problem: Problem, degree: int) -> NamedSize:
        sizes = self._corpus.size_table(np.arange(len(self._corpus)))
        if self._corpus.pairs:  # the index does not tell how much of its prompt a pair shares
            pairs = sizes.in_pairs()
            pair = int(np.argmax(problem.least_loads_alone(pairs, degree)))
            return NamedSize(pairs[pair], f"the pair {self._corpus.name(2 * pair)}")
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
        sample = cache(corpus.sample)
        marks = corpus_marks(corpus, indices, sample) if planner.shares_prefixes else None
        names, coupled = list(map(corpus.name, indices)), [False, True] * (len(indices) // 2) if corpus.pairs else []
        step = planner.plan(corpus.size_table(order), names, coupled=coupled, marks=marks)
        led = {prefix.samples[0]: prefix for group in step.plan.groups() for prefix in group.prefixes}

        def share(number: int, group: Group) -> SampleShare:
            return share_of(sample(indices[number]), group, planner.position.pool_rank, number)

        def decode(places: Sequence[tuple[int, int]], frames: Sequence[Frame]) -> tuple[Pixels, ...]:
            pixels = _blank_pixels(frames)
            targets = (each for run in pixels for each in run.frames.numpy())
            by_readers: dict[tuple[int, ...], dict[int, np.ndarray]] = defaultdict(dict)
            for (number, place), frame, target in zip(places, frames, targets, strict=True):
                shared = number in led and frame.start < led[number].tokens
                by_readers[led[number].samples if shared else (number,)][place] = target
            for readers, wanted in sorted(by_readers.items()):
                try:
                    corpus.decode(indices[readers[0]], dict(sorted(wanted.items())))
                except BrokenMediaError as error:
                    if not self._mask_broken:
                        raise
                    broken.update(dict.fromkeys(readers, str(error)))
                    for target in wanted.values():
                        target.fill(0)
            return pixels

        step = planner.pack(step, share, decode)
        # Ranks that hold other data could still arrive at equal plans.
        digest = hashlib.sha256(f"{step.digest} {self.fingerprint} {indices}".encode()).hexdigest()[:16]
        return replace(step, digest=digest, broken=broken)


def corpus_marks(corpus: Corpus, indices: Sequence[int], sample: Callable[[int], Sample]) -> dict[int, Marks]:
    """By place in the step, the marks of the samples that may begin like another. Only those are tokenised."""
    keys: list[int] = corpus.opening_keys(indices).tolist()
    counts = Counter(keys)
    numbers: dict[Hashable, int] = {}

    @cache
    def marks(index: int) -> Marks:
        own = sample(index)
        media = [numbers.setdefault(key, len(numbers)) for key in corpus.media_keys(index)] if own.frames else []
        return marks_of(columns_of(own), own.frames, lambda frame: b"%d" % media[frame])

    return {place: marks(indices[place]) for place, key in enumerate(keys) if key and counts[key] > 1}


def _blank_pixels(frames: Sequence[Frame]) -> tuple[Pixels, ...]:
    """A batch for each run of one kind. They share one block, which reaches the rank whole and without a copy."""
    runs = [(len(list(run)), shape, video) for (shape, video), run in itertools.groupby(frames, kind_of)]
    sizes = [count * math.prod(shape) * 3 for count, shape, _ in runs]
    parts = zip(shared_bytes(sum(sizes)).split(sizes), runs, strict=True)
    return tuple(Pixels(part.view(count, *shape, 3), video) for part, (count, shape, video) in parts)
