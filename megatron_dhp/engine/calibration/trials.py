"""Which synthetic micro-batches calibration runs. They depend on the problem alone, so all ranks choose alike."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from megatron_dhp.batch.sample import Frame
from megatron_dhp.planner import Group, Problem, SampleSize, group_seconds

# Each is (share of the largest load, samples, share of the tokens that are vision).
_ALONE = (
    *((0.06, 1, 0.5), (0.12, 4, 0.0), (0.12, 1, 0.9), (0.25, 1, 0.0), (0.25, 8, 0.7), (0.4, 2, 0.9)),
    *((0.5, 1, 0.3), (0.5, 12, 0.0), (0.75, 1, 0.0), (0.75, 1, 0.8), (1.0, 3, 0.5), (1.0, 16, 0.8)),
)
_IN_GROUPS = ((0.12, 1, 0.6), (0.7, 1, 0.6), (0.9, 6, 0.6))
# Held out of the fit: lengths between the fitted ones, and longer than any of them.
_HELD_OUT_ALONE = ((0.18, 2, 0.6), (0.33, 1, 0.7), (0.62, 5, 0.4), (0.87, 7, 0.6), (0.95, 1, 0.0), (1.0, 1, 0.6))
_HELD_OUT_IN_GROUPS = ((0.45, 2, 0.5), (1.0, 1, 0.7))


@dataclass(frozen=True)
class Trial:
    """One pack, which several groups of one shape run side by side."""

    groups: tuple[Group, ...]
    sizes: tuple[SampleSize, ...]

    def predicted_seconds(self, problem: Problem) -> float:
        return group_seconds(problem, self.sizes, self.groups[0])


@dataclass(frozen=True)
class TrialDesign:
    """Makes trials for a pool."""

    problem: Problem
    frame: Frame | None  # a typical one; None if the model takes no frames

    def shapes(self) -> list[tuple[int, int]]:
        """The (degree, a2a) of a pair, a node and two nodes, each as a ring and with its largest all-to-all."""
        free = replace(self.problem, fixed_a2a=None, max_a2a=None, static_degree=None)
        node = Counter(free.node_of)[min(free.node_of)]
        degrees = sorted({min(degree, free.ranks) for degree in (2, node, 2 * node)} - {1})
        largest = {d: max(a2a for a2a in free.a2a_sizes(d) if a2a <= max(node, 2)) for d in degrees}
        return [(degree, a2a) for degree in degrees for a2a in sorted({1, largest[degree]})]

    def trial(self, rows: int, samples: int = 1, vision: float = 0.0, shape: tuple[int, int] = (1, 1)) -> Trial:
        """About `rows` tokens on each rank. Samples differ in length, as real ones do."""
        degree, a2a = shape
        weights = range(samples, 2 * samples)
        lengths = [max(1, rows * weight // sum(weights)) * degree for weight in weights]
        sizes, owed = [], 0.0
        for length in lengths:
            frames = tokens = patches = 0
            if self.frame is not None:
                owed += vision * length / self.frame.tokens
                frames = min(round(owed), length // self.frame.tokens)
                owed -= frames
                tokens, patches = frames * self.frame.tokens, frames * self.frame.patches
            sizes.append(SampleSize(length, tokens, patches))
        pack = tuple(range(samples))
        return Trial(tuple(Group(ranks, pack, a2a) for ranks in self._tiles(degree)), tuple(sizes))

    def for_fit(self, load: int) -> list[Trial]:
        return list(self._timed(load, _ALONE, _IN_GROUPS))

    def held_out(self, load: int) -> list[Trial]:
        return list(self._timed(load, _HELD_OUT_ALONE, _HELD_OUT_IN_GROUPS))

    def _timed(self, load: int, *mixes: tuple[tuple[float, int, float], ...]) -> Iterator[Trial]:
        alone, in_groups = mixes
        charge = self.problem.cost.tokens_per_patch * self.frame.patches / self.frame.tokens if self.frame else 0.0
        for shape, (share, samples, vision) in (
            *itertools.product([(1, 1)], alone),
            *itertools.product(self.shapes(), in_groups),
        ):
            rows = max(1, int(load * share / (1 + charge * vision)))
            yield self.trial(rows, min(samples, -(-rows // 4)), vision, shape)

    def _tiles(self, degree: int) -> list[tuple[int, ...]]:
        """The pool cut into groups, less those that lie across nodes otherwise than the first."""
        node_of = self.problem.node_of
        by_node = sorted(range(len(node_of)), key=node_of.__getitem__)
        tiles = [tuple(by_node[at : at + degree]) for at in range(0, len(by_node) - degree + 1, degree)]
        seams = [[node_of[a] != node_of[b] for a, b in itertools.pairwise(tile)] for tile in tiles]
        return [tile for tile, own in zip(tiles, seams, strict=True) if own == seams[0]]
