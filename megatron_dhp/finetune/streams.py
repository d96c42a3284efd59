"""Which rows a step gets: in epochs that end with a short batch, or from a fixed list. A row is a sample or a pair."""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from megatron_dhp.batch.steps import Step, StepPlanner
from megatron_dhp.data.corpus import Corpus
from megatron_dhp.data.corpus_steps import CorpusSteps
from megatron_dhp.data.order import stream_order


def shuffled_rows(rows: int, start: int, count: int, seed: int) -> np.ndarray:
    """These places of a stream in which every `rows` places hold each row once."""
    return stream_order([rows], [1.0], start, count, seed)


class _InBatches(Corpus):
    """Megatron counts every batch as whole. So a pass over `length` rows takes up a whole number of batches."""

    def __init__(self, corpus: Corpus, length: int, batch: int) -> None:
        vars(self).update(vars(corpus))
        self.length, self.batch, self.batches = length, batch, -(-length // batch)

    def _stretch(self, start: int, count: int) -> tuple[int, int, int]:
        """The number of the pass, the place in it, and how many rows it has left of `count`."""
        number, place = divmod(int(start), self.batches * self.batch)
        return number, place, min(int(count), self.length - place)


class InEpochs(_InBatches):
    """Each row once an epoch. Where a blend's weights say otherwise, an epoch is as many draws as there are rows."""

    def __init__(self, corpus: Corpus, batch: int, whole: Corpus) -> None:
        """`corpus` is a part of `whole`, or all of it. A part keeps the whole's weights, but its sizes are rounded."""
        super().__init__(corpus, corpus.rows, batch)
        weight_of_row = np.divide(whole._weights, whole._lengths)
        self.is_weighted = not np.allclose(weight_of_row / weight_of_row[0], 1, rtol=1e-9, atol=0)

    def steps_of(self, epochs: float) -> int:
        return math.ceil(Fraction(str(epochs)) * self.batches)  # as floats, 0.07 x 100 would be 8 steps

    def order(self, start: int, count: int, seed: int) -> np.ndarray:
        epoch, place, count = self._stretch(start, count)
        if self.is_weighted:
            return super().order(epoch * self.length + place, count, seed)
        return self._sides_of_rows(shuffled_rows(self.length, epoch * self.length + place, count, int(seed)))


class _Listed(_InBatches):
    def __init__(self, corpus: Corpus, listed: np.ndarray, batch: int) -> None:
        super().__init__(corpus, len(listed), batch)
        self._listed = listed

    def order(self, start: int, count: int, seed: int) -> np.ndarray:
        _, place, count = self._stretch(start, count)
        return self._sides_of_rows(self._listed[place : place + count])


class WatchedSteps(CorpusSteps):
    """Tells `watcher` the numbers in the corpus of each step's samples, before the step runs."""

    def __init__(self, corpus: Corpus, **options: Any) -> None:
        super().__init__(corpus, **options)
        self.corpus = corpus
        self.watcher: Callable[[np.ndarray], None] | None = None

    def step(self, start: int, count: int) -> Step:
        if self.watcher is not None:
            self.watcher(self.corpus.order(start, count, self._seed))
        return super().step(start, count)


class Passes(WatchedSteps):
    """Goes through the same rows again and again, a batch a step, wherever the host takes itself to be."""

    def __init__(self, corpus: Corpus, rows: np.ndarray, batch: int, **options: Any) -> None:
        listed = _Listed(corpus, rows, batch)
        super().__init__(listed, **options)
        self.rows, self.batches, self._batch, self._next = rows, listed.batches, batch, 0

    def plan_with(self, planner: StepPlanner) -> None:
        """In place of the training's planner, with which the engine opens all its sources."""
        self.close()
        self.open(planner)

    def rewind(self) -> None:
        self._next += -self._next % self.batches  # forward, to the steps that the workers have made ahead

    def step(self, start: int, count: int) -> Step:
        self._next += 1
        return super().step((self._next - 1) * self._batch, self._batch)
