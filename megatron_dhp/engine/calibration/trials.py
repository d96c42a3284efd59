"""Which synthetic micro-batches calibration runs. They depend on the problem alone, so all ranks choose alike."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from megatron_dhp.batch.sample import Frame
from megatron_dhp.planner import Group, Plan, Problem, SampleSize, group_seconds, step_seconds


class Shape(NamedTuple):
    """How a group attends."""

    degree: int = 1
    a2a: int = 1
    one_exchange: bool = False


class Mix(NamedTuple):
    """What a pack is made of."""

    samples: int = 1
    vision: float = 0.0  # a share of the tokens
    supervised: float = 1.0  # likewise
    recomputed: float = 0.0  # a share of the layers that a plan may recompute


ONE_RANK, TEXT = Shape(), Mix()
_Packs = tuple[tuple[float, Mix], ...]  # each with its share of the largest load
_ALONE: _Packs = (
    *((0.06, Mix(1, 0.5, 0.5)), (0.12, Mix(4, 0.0, 1.0)), (0.12, Mix(1, 0.9, 0.1, 1.0)), (0.25, Mix(1, 0.0, 0.05))),
    *((0.25, Mix(8, 0.7, 0.3)), (0.4, Mix(2, 0.9, 0.05)), (0.5, Mix(1, 0.3, 0.7, 1.0)), (0.5, Mix(12, 0.0, 0.05))),
    *((0.75, Mix(1, 0.0, 1.0)), (0.75, Mix(1, 0.8, 0.05)), (0.75, Mix(6, 0.0, 0.1, 1.0)), (0.75, Mix(6, 0.0, 1.0))),
    *((1.0, Mix(3, 0.5, 0.05, 0.5)), (1.0, Mix(16, 0.8, 0.2))),
)
_IN_GROUPS: _Packs = ((0.12, Mix(1, 0.6, 0.1)), (0.7, Mix(1, 0.6, 0.1)), (0.9, Mix(6, 0.6, 0.1)))
# Held out of the fit: lengths between the fitted ones, and longer than any of them.
_HELD_OUT_ALONE: _Packs = (
    *((0.18, Mix(2, 0.6, 0.4)), (0.33, Mix(1, 0.7, 0.05)), (0.62, Mix(5, 0.4, 0.6, 0.75))),
    *((0.87, Mix(7, 0.6, 0.2)), (0.95, Mix(1, 0.0, 0.8)), (1.0, Mix(1, 0.6, 0.05, 0.25))),
)
_HELD_OUT_IN_GROUPS: _Packs = ((0.45, Mix(2, 0.5, 0.3, 0.5)), (1.0, Mix(1, 0.7, 0.05)))


@dataclass(frozen=True)
class Trial:
    """One pack, which several groups of one shape run side by side."""

    groups: tuple[Group, ...]
    sizes: tuple[SampleSize, ...]

    def pack_seconds(self, problem: Problem) -> float:
        """Its predicted way through the whole model and back, on whichever stages the work falls."""
        return group_seconds(problem, self.sizes, self.groups[0])

    def predicted_seconds(self, problem: Problem) -> float:
        """As it is timed: alone in the pipeline or, as virtual stages demand, in one wave of its like."""
        if (count := problem.micro_batch_multiple) == 1:
            return self.pack_seconds(problem)
        group, samples = self.groups[0], len(self.sizes)
        packs = (tuple(range(number * samples, (number + 1) * samples)) for number in range(count))
        wave = Plan(tuple((replace(group, samples=pack),) for pack in packs))
        return step_seconds(problem, self.sizes * count, wave) - problem.cost.seconds_per_step


@dataclass(frozen=True)
class TrialDesign:
    """Makes trials for a pool."""

    problem: Problem
    frame: Frame | None  # a typical one; None if the model takes no frames

    def shapes(self) -> list[Shape]:
        """A pair, a node and two nodes, each as a ring and with its largest all-to-all."""
        free, node = replace(self.problem, fixed_a2a=None, max_a2a=None, static_degree=None), self._node_ranks()
        degrees = sorted({min(degree, free.ranks) for degree in (2, node, 2 * node)} - {1})
        largest = {d: max(a2a for a2a in free.a2a_sizes(d) if a2a <= max(node, 2)) for d in degrees}
        return [Shape(degree, a2a) for degree in degrees for a2a in sorted({1, largest[degree]})]

    def trial(self, rows: int, mix: Mix = TEXT, shape: Shape = ONE_RANK) -> Trial:
        """About `rows` tokens on each rank. Samples differ in length, as real ones do."""
        weights = range(mix.samples, 2 * mix.samples)
        lengths = [max(1, rows * weight // sum(weights)) * shape.degree for weight in weights]
        sizes, owed = [], 0.0
        for length in lengths:
            frames = tokens = patches = 0
            if self.frame is not None:
                owed += mix.vision * length / self.frame.tokens
                frames = min(round(owed), length // self.frame.tokens)
                owed -= frames
                tokens, patches = frames * self.frame.tokens, frames * self.frame.patches
            sizes.append(SampleSize(length, tokens, patches, math.ceil(mix.supervised * (length - 1))))
        pack, recompute = tuple(range(mix.samples)), math.ceil(mix.recomputed * self.problem.most_recompute)
        groups = (Group(ranks, pack, shape.a2a, recompute, shape.one_exchange) for ranks in self._tiles(shape.degree))
        return Trial(tuple(groups), tuple(sizes))

    def for_fit(self, load: int) -> list[Trial]:
        return list(self._timed(load, _ALONE, _IN_GROUPS))

    def held_out(self, load: int) -> list[Trial]:
        return list(self._timed(load, _HELD_OUT_ALONE, _HELD_OUT_IN_GROUPS))

    def _timed(self, load: int, alone: _Packs, in_groups: _Packs) -> Iterator[Trial]:
        problem, node = self.problem, self._node_ranks()
        charge = problem.cost.tokens_per_patch * self.frame.patches / self.frame.tokens if self.frame else 0.0
        exchanges = problem.may_exchange(self._tiles(node)[0])
        shapes = self.shapes() + ([Shape(node, one_exchange=True)] if exchanges else [])
        for shape, (share, mix) in (*itertools.product([ONE_RANK], alone), *itertools.product(shapes, in_groups)):
            per_row = problem.tokens_per_row(shape.degree, shape.a2a, one_exchange=shape.one_exchange)
            states = (shape.degree > 1) * mix.samples * problem.cost.tokens_per_sample_in_group
            rows = max(1, int(min(load * share, max(load - states, load / 2)) / (per_row + charge * mix.vision)))
            yield self.trial(rows, mix._replace(samples=min(mix.samples, -(-rows // 4))), shape)

    def _node_ranks(self) -> int:
        return self.problem.node_of.count(min(self.problem.node_of))

    def _tiles(self, degree: int) -> list[tuple[int, ...]]:
        """The pool cut into groups, less those that lie across nodes otherwise than the first."""
        node_of = self.problem.node_of
        by_node = sorted(range(len(node_of)), key=node_of.__getitem__)
        tiles = [tuple(by_node[at : at + degree]) for at in range(0, len(by_node) - degree + 1, degree)]
        seams = [[node_of[a] != node_of[b] for a, b in itertools.pairwise(tile)] for tile in tiles]
        return [tile for tile, own in zip(tiles, seams, strict=True) if own == seams[0]]
