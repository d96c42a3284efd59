"""The default solver and its rivals on the same steps, each rival at the setting that suits these steps best."""

import dataclasses
import math
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Protocol, TypeAlias

import numpy as np

from megatron_dhp.errors import DHPError
from megatron_dhp.planner import Group, Plan, Problem, bound_seconds, check_fit, check_plan, solve, step_seconds
from megatron_dhp.planner.load import patch_charges
from megatron_dhp.planner.paper import Split, solve_paper
from megatron_dhp.planner.sizes import SizeTable
from megatron_dhp.planner.timing import idle_share, overhead_share

Planner: TypeAlias = Callable[[SizeTable], Plan]
Setting: TypeAlias = Mapping[str, float | None]

_PAPER_SPLITS = (*(Split(extra=extra) for extra in (0, 1, 3)), *(Split(fill=fill) for fill in (1.0, 0.9, 0.75)))


class _Scheduler(Protocol):
    def get_groups_and_subsamples(self, lengths: list[tuple[int, int]], /) -> list[list[list[int]]]: ...


@dataclass(frozen=True)
class Contender:
    """A planner at its best setting, with its plans and its means over the steps."""

    setting: Setting
    plans: list[Plan]
    step_seconds: float  # simulated
    idle_share: float
    overhead_share: float
    solve_ms: float  # measured, in CPU time

    def layout(self) -> str:
        """Its static layout in words; empty if it has none."""
        degree, a2a = self.setting.get("degree"), self.setting.get("a2a")
        if not degree or not a2a:
            return ""
        if a2a == 1:
            return "no CP" if degree == 1 else f"CP {degree}, ring"
        return f"CP {degree}, a2a" if a2a == degree else f"CP {degree}, a2a {a2a} x ring {degree // a2a}"


def run_default(problem: Problem, steps: Sequence[SizeTable]) -> Contender:
    """The default solver, which has no setting."""
    solve(problem, steps[0][:1])  # loads the search, outside the timing
    return _required(_tuned(problem, steps, [({}, partial(solve, problem))]))


def run_static(problem: Problem, steps: Sequence[SizeTable], must_fit: SizeTable | None = None) -> Contender:
    """Our static solver, with one degree and a2a size for the run. They must hold all of `must_fit` too."""
    layouts = [
        ({"degree": degree, "a2a": a2a}, dataclasses.replace(problem, static_degree=degree, fixed_a2a=a2a))
        for degree, a2a in _static_layouts(problem, must_fit)
    ]
    return _required(_tuned(problem, steps, [(s, partial(solve, fixed, solver="static")) for s, fixed in layouts]))


def run_paper(problem: Problem, steps: Sequence[SizeTable]) -> Contender:
    """The paper's method, at its best token budget and split."""

    def plan(reduced: Problem, split: Split, sizes: SizeTable) -> Plan:
        check_fit(reduced, sizes)
        return solve_paper(reduced, sizes, [split])

    candidates = [
        ({"budget": reduced.max_tokens_per_rank, **split._asdict()}, partial(plan, reduced, split))
        for reduced in _budgets(problem)
        for split in _PAPER_SPLITS
    ]
    return _required(_tuned(problem, steps, candidates))


def megatron_schedulers() -> ModuleType | None:
    """Megatron's module of schedulers; None if it cannot be imported or is too old to have dynamic CP."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            from megatron.core.datasets import data_schedule
    except (ImportError, OSError, RuntimeError):
        return None
    return data_schedule if hasattr(data_schedule, "DefaultDynamicCPScheduler") else None


def run_megatron_static(
    problem: Problem, steps: Sequence[SizeTable], must_fit: SizeTable | None = None, *, ring_only: bool = False
) -> Contender | None:
    """Megatron's packing at its best static layout and token budget; None without its schedulers."""
    if (module := megatron_schedulers()) is None:
        return None

    def plan(budget: int, degree: int, a2a: int, sizes: SizeTable) -> Plan:
        scheduler = module.DpBalancedScheduler(
            budget, degree, problem.ranks // degree, _wave(problem), pad_sequences=True
        )
        return _megatron_plan(problem, scheduler, sizes, a2a)

    candidates = [
        ({"degree": degree, "a2a": a2a, "budget": budget}, partial(plan, budget, degree, a2a))
        for budget in (reduced.max_tokens_per_rank for reduced in _budgets(problem))
        for degree, a2a in _static_layouts(problem, must_fit)
        if a2a == 1 or not ring_only
    ]
    return _tuned(problem, steps, candidates)


def run_megatron_dynamic(problem: Problem, steps: Sequence[SizeTable], *, tune: bool = True) -> Contender | None:
    """Megatron's dynamic CP at its best token budget and smallest group; None without its schedulers."""
    if (module := megatron_schedulers()) is None:
        return None

    def plan(budget: int, smallest: int, sizes: SizeTable) -> Plan:
        scheduler = module.DefaultDynamicCPScheduler(
            budget, problem.ranks, 1, _wave(problem), pad_sequences=True, min_cp_size=smallest
        )
        return _megatron_plan(problem, scheduler, sizes, 1)

    candidates = [
        ({"min_degree": smallest, "budget": budget}, partial(plan, budget, smallest))
        for budget in (reduced.max_tokens_per_rank for reduced in _budgets(problem))
        for smallest in (1, 2, 4, 8)
    ]
    return _tuned(problem, steps, candidates if tune else candidates[:1])


def _wave(problem: Problem) -> int | None:
    return problem.micro_batch_multiple if problem.micro_batch_multiple > 1 else None


def _megatron_plan(problem: Problem, scheduler: _Scheduler, sizes: SizeTable, a2a: int) -> Plan:
    # Its schedulers know lengths alone, so the patches' memory goes in as tokens.
    lengths = sizes.tokens + patch_charges(sizes, problem.cost.tokens_per_patch)
    try:
        schedule = scheduler.get_groups_and_subsamples(list(enumerate(lengths.tolist())))
    except (AssertionError, RuntimeError) as error:
        raise DHPError(f"Megatron's scheduler refuses this step: {error}") from error
    batches = []
    for samples_by_rank in schedule:
        members: dict[tuple[int, ...], list[int]] = {}
        for rank, samples in enumerate(samples_by_rank):
            if samples:
                members.setdefault(tuple(samples), []).append(rank)
        batches.append(tuple(Group(tuple(ranks), samples, a2a) for samples, ranks in members.items()))
    return Plan(tuple(batches))


def _budgets(problem: Problem) -> list[Problem]:
    """The problem at its own budget and at smaller ones, with which packing by memory often balances better."""
    budgets = (problem.max_tokens_per_rank * quarters // 4 for quarters in (4, 3, 2))
    return [dataclasses.replace(problem, max_tokens_per_rank=b) for b in budgets if b >= problem.pack_multiple]


def _static_layouts(problem: Problem, must_fit: SizeTable | None) -> list[tuple[int, int]]:
    degrees = problem.degrees()
    layouts = []
    for degree in (degree for degree in degrees if problem.ranks % degree == 0 or degree == degrees[-1]):
        try:
            if must_fit is not None:
                check_fit(dataclasses.replace(problem, static_degree=degree), must_fit, "static")
        except DHPError:
            continue
        layouts += [(degree, a2a) for a2a in problem.a2a_sizes(degree)]
    return layouts


def _tuned(
    problem: Problem, steps: Sequence[SizeTable], candidates: Iterable[tuple[Setting, Planner]]
) -> Contender | None:
    """The fastest candidate that holds every step. One is dropped as soon as it can no longer win."""
    bounds = [bound_seconds(problem, sizes) for sizes in steps]
    best, best_seconds = None, math.inf
    for setting, planner in candidates:
        plans, seconds, solving = [], [], 0.0
        for sizes in steps:
            try:
                began = time.thread_time()
                plan = planner(sizes)
                solving += time.thread_time() - began
                check_plan(problem, sizes, plan)
            except ValueError:  # DHPError is one, and Megatron raises them for sizes that it does not support
                break
            plans.append(plan)
            seconds.append(step_seconds(problem, sizes, plan))
            if sum(seconds) + sum(bounds[len(seconds) :]) >= best_seconds:
                break
        else:
            best, best_seconds = (setting, plans, seconds, solving), sum(seconds)
    if best is None:
        return None
    setting, plans, seconds, solving = best
    idle, overhead = (
        float(np.dot([share(problem, *pair) for pair in zip(steps, plans, strict=True)], seconds)) / (best_seconds or 1)
        for share in (idle_share, overhead_share)
    )
    return Contender(setting, plans, best_seconds / len(steps), idle, overhead, 1e3 * solving / len(steps))


def _required(result: Contender | None) -> Contender:
    if result is None:
        raise DHPError("no setting holds these samples; raise the token budget of a rank")
    return result
