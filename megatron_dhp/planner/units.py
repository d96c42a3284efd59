"""Plans steps in which some samples go to a group together: because a loss couples them, or to share a prefix.

A solver places each such unit as if it were one sample. Families that would unbalance the step are split first.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import TypeAlias

import numpy as np

from megatron_dhp.errors import TooLongError
from megatron_dhp.planner.plan import Group, Plan, Prefix, pack_of
from megatron_dhp.planner.prefixes import Marks, PrefixTree
from megatron_dhp.planner.problem import Problem
from megatron_dhp.planner.sizes import SizeTable, UnitSize
from megatron_dhp.planner.solvers import check_fit, placeable, solve
from megatron_dhp.planner.timing import bound_seconds, step_seconds, work_seconds

_Bundle: TypeAlias = tuple[int, ...]  # coupled samples, or a single one
# Each is tried: the share by which halving a large family may raise its work.
_TOLERANCES = (0.0, 0.04, 0.2, 0.5, math.inf)
_CLEAR_GAIN = 0.98  # a split also repeats decoding, which has no price
_PASSES_FOR_A_STAGE = 4  # micro-batches, for each stage of a pipeline, that keep its bubble small


@dataclass(frozen=True, eq=False)
class _Unit:
    bundles: tuple[_Bundle, ...]  # relatives are neighbours
    prefixes: tuple[Prefix, ...]
    size: UnitSize


def solve_in_units(
    problem: Problem,
    sizes: SizeTable,
    solver: str,
    names: Sequence[str],
    coupled: Sequence[bool] = (),
    marks: Mapping[int, Marks] | None = None,
    *,
    forgives_padding: bool = False,
) -> Plan:
    """As `solve`. `coupled` says of each sample whether it must lie in the group of the one before.

    Samples with `marks` share their prefixes where that is predicted to be faster. With `forgives_padding`, coupled
    samples that the pool holds as one sample are placed even if their padding then exceeds the budget.
    """
    if not marks and not any(coupled):
        return solve(problem, sizes, solver, names)
    check_fit(problem, sizes, solver, names)
    best, least, too_long = None, math.inf, []
    for units in _Units(problem, sizes, solver, coupled, marks or {}).candidates():
        table = SizeTable.of([unit.size for unit in units])
        if forgives_padding:
            table.pieces[~placeable(problem, table, solver)] = 1
        if not (fitting := placeable(problem, table, solver)).all():
            too_long.append(units[int(fitting.argmin())])
        elif best is None or bound_seconds(problem, table) < least:
            plan = _plan_of_samples(solve(problem, table, solver), units)
            if (seconds := step_seconds(problem, sizes, plan)) < least or best is None:
                best, least = plan, seconds * _CLEAR_GAIN
    if best is None:
        raise _too_long(problem, too_long[0], solver, names)
    return best


class _Units:
    """The ways to cut one step into units."""

    def __init__(
        self, problem: Problem, sizes: SizeTable, solver: str, coupled: Sequence[bool], marks: Mapping[int, Marks]
    ) -> None:
        self._problem, self._rows, self._solver = problem, list(sizes), solver
        self._tree = PrefixTree(marks, sizes.tokens.tolist())
        begins = [number for number in range(1, len(sizes)) if not (number < len(coupled) and coupled[number])]
        self._bundles = [tuple(bundle.tolist()) for bundle in np.split(np.arange(len(sizes)), begins)]
        self._halves = cache(self._halve)
        self._work = cache(lambda unit: float(work_seconds(problem.cost, SizeTable.of([unit.size]))[0]))

    def candidates(self) -> Iterator[list[_Unit]]:
        """From the fewest units that fit, by ever smaller families, to no sharing at all."""
        place = self._tree.place
        whole = self._related(sorted(self._bundles, key=lambda bundle: min(place.get(n, len(place)) for n in bundle)))
        turns = 1 if self._problem.pipeline_stages == 1 else _PASSES_FOR_A_STAGE * self._problem.pipeline_stages
        work = work_seconds(self._problem.cost, SizeTable.of([unit.size for unit in whole])).sum()
        even_share, before = work / (self._problem.ranks * turns), None
        for tolerance in _TOLERANCES:
            units = sorted(self._split(whole, tolerance, even_share), key=lambda unit: min(unit.bundles))
            if units != before:
                yield (before := units)
        if any(unit.prefixes for unit in units):
            yield [self._unit([bundle], []) for bundle in self._bundles]

    def _split(self, units: Sequence[_Unit], tolerance: float, even_share: float) -> Iterator[_Unit]:
        for unit in units:
            if len(unit.bundles) > 1 and self._should_split(unit, tolerance, even_share):
                yield from self._split(self._halves(unit), tolerance, even_share)
            else:
                yield unit

    def _should_split(self, unit: _Unit, tolerance: float, even_share: float) -> bool:
        problem = self._problem
        widest = problem.static_degree if self._solver == "static" and problem.static_degree else problem.degrees()[-1]
        if problem.least_load([unit.size], widest) > problem.max_tokens_per_rank:
            return self._solver == "static" or not problem.fits(unit.size)
        if not tolerance:
            return False
        large = problem.load([unit.size], 1) > problem.max_tokens_per_rank or self._work(unit) > even_share
        return large and sum(map(self._work, self._halves(unit))) <= (1 + tolerance) * self._work(unit)

    def _halve(self, unit: _Unit) -> list[_Unit]:
        middle = len(unit.bundles) // 2
        return self._related(unit.bundles[:middle]) + self._related(unit.bundles[middle:])

    def _related(self, bundles: Sequence[_Bundle]) -> list[_Unit]:
        """The units that these bundles form, where each prefix joins those of its samples."""
        prefixes = self._tree.prefixes([sample for bundle in bundles for sample in bundle])
        bundle_of = {sample: number for number, bundle in enumerate(bundles) for sample in bundle}
        unit_of = np.arange(len(bundles))
        for prefix in prefixes:
            joined = unit_of[[bundle_of[sample] for sample in prefix.samples]]
            if joined.min() < joined.max():
                unit_of[np.isin(unit_of, joined)] = joined.min()
        parts: dict[int, tuple[list[_Bundle], list[Prefix]]] = {}
        for bundle, unit in zip(bundles, unit_of.tolist(), strict=True):
            parts.setdefault(unit, ([], []))[0].append(bundle)
        for prefix in prefixes:
            parts[int(unit_of[bundle_of[prefix.samples[0]]])][1].append(prefix)
        return [self._unit(*part) for part in parts.values()]

    def _unit(self, bundles: Sequence[_Bundle], prefixes: Sequence[Prefix]) -> _Unit:
        pack = pack_of(self._rows, [sample for bundle in bundles for sample in bundle], prefixes)
        counts = [sum(column) for column in zip(*pack, strict=True)]
        density = sum(size.tokens**2 * size.density for size in pack) / counts[0] ** 2
        return _Unit(tuple(bundles), tuple(prefixes), UnitSize.summed(counts, sum(s.pieces for s in pack), density))


def _plan_of_samples(plan: Plan, units: Sequence[_Unit]) -> Plan:
    def of_samples(group: Group) -> Group:
        own = [units[number] for number in group.samples]
        samples = tuple(sample for unit in own for bundle in sorted(unit.bundles) for sample in bundle)
        return replace(group, samples=samples, prefixes=tuple(prefix for unit in own for prefix in unit.prefixes))

    return Plan(tuple(tuple(map(of_samples, groups)) for groups in plan.micro_batches))


def _too_long(problem: Problem, unit: _Unit, solver: str, names: Sequence[str]) -> TooLongError:
    first, *others = unit.bundles[0]
    degree = problem.static_degree if solver == "static" and problem.static_degree else problem.degrees()[-1]
    return TooLongError(
        f"{names[first]} and the {len(others)} sample(s) that one loss joins to it have {unit.size.tokens} tokens: too "
        f"long for a group of {degree} ranks at {problem.max_tokens_per_rank} tokens a rank. Raise "
        f"--dhp-max-tokens-per-rank to {problem.least_load([unit.size], degree)}, use more ranks, or shorten them"
    )
