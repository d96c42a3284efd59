"""The default solver and its rivals on the same steps, each in the job and at the setting that suit these steps best.

A setting must also hold `must_fit`, the largest samples that the run may meet.
"""

import warnings
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Protocol

import numpy as np

from megatron_dhp.errors import DHPError
from megatron_dhp.planner import Group, Plan, Problem, SampleSize, check_fit, group_seconds, solve
from megatron_dhp.planner.load import patch_charges, round_up
from megatron_dhp.planner.paper import Split, solve_paper
from megatron_dhp.planner.sizes import SizeTable
from megatron_dhp.planner.timing import work_seconds
from megatron_dhp.tools.jobs import Job, Setup
from megatron_dhp.tools.tuning import Candidate, Contender, fastest

_PAPER_SPLITS = (*(Split(extra=extra) for extra in (0, 1, 3)), *(Split(fill=fill) for fill in (1.0, 0.9, 0.75)))
_BUDGET_SHARES = (1, 3 / 4, 1 / 2, 1 / 4, 1 / 8)  # packing by memory often balances better in a smaller budget
_BUDGET_UNIT = 64


class _Scheduler(Protocol):
    def get_groups_and_subsamples(self, lengths: list[tuple[int, int]], /) -> list[list[list[int]]]: ...


def largest_samples(sizes: SizeTable) -> SizeTable:
    """Those that no other exceeds in both tokens and patches. What holds them holds all."""
    order = np.lexsort((sizes.patches, sizes.tokens))[::-1]
    most_patches = np.maximum.accumulate(sizes.patches[order])
    return sizes[order[np.diff(most_patches, prepend=-1) > 0]]


def run_default(jobs: Sequence[Job], steps: Sequence[SizeTable], must_fit: SizeTable) -> Contender | None:
    """The default solver, which has no setting of its own."""
    candidates = [
        Candidate(job=job, setting={}, plan=partial(solve, job.problem), family=job)
        for job in jobs
        if job.problem.holds(must_fit).all()
    ]
    if candidates:
        candidates[0].plan(steps[0][:1])  # loads the search, outside the timing
    return fastest(candidates, steps)


def run_static(jobs: Sequence[Job], steps: Sequence[SizeTable], must_fit: SizeTable) -> Contender | None:
    """Our static solver, with one degree and a2a size for the run."""

    def plan(problem: Problem, degree: int, a2a: int, sizes: SizeTable) -> Plan:
        return solve(replace(problem, static_degree=degree, fixed_a2a=a2a), sizes, "static")

    candidates = [
        Candidate(
            job=job,
            setting={"degree": degree, "a2a": a2a},
            plan=partial(plan, job.problem, degree, a2a),
            family=(job.setup.tensor_parallel, degree),
            place=(a2a, *place),
        )
        for degree in _static_degrees(jobs)
        for job, place in _jobs_that_hold(jobs, must_fit, degree)
        for a2a in reversed(job.problem.a2a_sizes(degree))
    ]
    return fastest(candidates, steps)


def run_paper(jobs: Sequence[Job], steps: Sequence[SizeTable], must_fit: SizeTable) -> Contender | None:
    """The paper's method, at its best token budget and split."""

    def plan(problem: Problem, budget: int, split: Split, sizes: SizeTable) -> Plan:
        check_fit(reduced := replace(problem, max_tokens_per_rank=budget), sizes)
        return solve_paper(reduced, sizes, [split])

    candidates = [
        Candidate(
            job=job,
            setting={"budget": budget, **split._asdict()},
            plan=partial(plan, job.problem, budget, split),
            family=job.setup.tensor_parallel,
            place=(*place, number, split),
            bound=partial(_least_seconds, job.problem, budget, 1, 1),
        )
        for job, place in _jobs_that_hold(jobs, must_fit)
        for number, budget in enumerate(_budgets(job.problem, must_fit, job.problem.ranks))
        for split in _PAPER_SPLITS
    ]
    return fastest(candidates, steps)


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
    jobs: Sequence[Job], steps: Sequence[SizeTable], must_fit: SizeTable, *, ring_only: bool = False
) -> Contender | None:
    """Megatron's packing at its best static layout and token budget; None without its schedulers."""
    if (module := megatron_schedulers()) is None:
        return None

    def plan(problem: Problem, budget: int, degree: int, a2a: int, sizes: SizeTable) -> Plan:
        scheduler = module.DpBalancedScheduler(
            budget, degree, problem.ranks // degree, _wave(problem), pad_sequences=True
        )
        return _megatron_plan(problem, scheduler, sizes, a2a)

    candidates = [
        Candidate(
            job=job,
            setting={"degree": degree, "a2a": a2a, "budget": budget},
            plan=partial(plan, job.problem, budget, degree, a2a),
            family=(job.setup.tensor_parallel, degree),
            place=(number, a2a, *place),
            bound=partial(_least_seconds, job.problem, budget, degree, a2a),
        )
        for degree in _static_degrees(jobs)
        for job, place in _jobs_that_hold(jobs, must_fit, degree)
        for number, budget in enumerate(_budgets(job.problem, must_fit, degree))
        for a2a in ([1] if ring_only else reversed(job.problem.a2a_sizes(degree)))
    ]
    return fastest(candidates, steps, finalists=6)  # packing in order of arrival varies much from step to step


def run_megatron_dynamic(jobs: Sequence[Job], steps: Sequence[SizeTable], must_fit: SizeTable) -> Contender | None:
    """Megatron's dynamic CP at its best token budget and smallest group; None without its schedulers."""
    if (module := megatron_schedulers()) is None:
        return None

    def plan(job: Job, budget: int, smallest: int, sizes: SizeTable) -> Plan:
        problem = job.problem
        scheduler = module.DefaultDynamicCPScheduler(
            budget, problem.ranks, 1, _wave(problem), pad_sequences=True, min_cp_size=smallest
        )
        planned = _megatron_plan(problem, scheduler, sizes, 1)
        if not all(job.allows(group.degree) for group in planned.groups()):
            raise DHPError(f"Megatron's scheduler makes a group whose size does not divide {job.split_heads} heads")
        return planned

    candidates = [
        Candidate(
            job=job,
            setting={"min_degree": smallest, "budget": budget},
            plan=partial(plan, job, budget, smallest),
            family=job.setup.tensor_parallel,
            place=(*place, number, smallest),
            bound=partial(_least_seconds, job.problem, budget, smallest, 1),
        )
        for job, place in _jobs_that_hold(jobs, must_fit)
        for number, budget in enumerate(_budgets(job.problem, must_fit, job.problem.ranks))
        for smallest in (1, 2, 4, 8)
        if smallest <= job.problem.ranks
    ]
    return fastest(candidates, steps)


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


def _least_seconds(problem: Problem, budget: int, smallest: int, a2a: int, sizes: SizeTable) -> float:
    """A bound for packing by memory: full packs in perfect balance, each sample on the fewest ranks that hold it."""
    loads = sizes.tokens + patch_charges(sizes, problem.cost.tokens_per_patch)
    degrees = np.clip(-(-loads // budget), smallest, problem.ranks)
    seconds = float(work_seconds(problem.cost, sizes).sum())
    for degree in np.unique(degrees).tolist():
        group, tokens = Group(tuple(range(degree)), (0,), a2a), sizes.tokens[degrees == degree].astype(float)
        # Samples of this length have as much attention for each token, behind which their traffic can hide.
        typical = SampleSize(round_up(int(tokens @ tokens / tokens.sum()), 2 * degree * problem.pack_multiple))
        of_pack, of_typical = (degree * group_seconds(problem, [size], group) for size in (SampleSize(1), typical))
        traffic = of_typical - of_pack - float(work_seconds(problem.cost, np.array([typical]))[0])
        packs = loads[degrees == degree].sum() / budget / degree
        seconds += packs * of_pack + max(0.0, traffic) * tokens.sum() / typical.tokens
    return seconds / problem.ranks / problem.pipeline_stages


def _budgets(problem: Problem, must_fit: SizeTable, degree: int) -> list[int]:
    """The problem's own budget, and smaller ones down to the least at which `degree` ranks hold every sample."""
    most, least = problem.max_tokens_per_rank, int(problem.loads_alone(must_fit, degree).max()) + 2  # for padding
    budgets = {min(most, round_up(max(int(most * share), least), _BUDGET_UNIT)) for share in _BUDGET_SHARES}
    return sorted(budgets, reverse=True)


def _static_degrees(jobs: Sequence[Job]) -> list[int]:
    pools = {job.problem.ranks: job.problem for job in jobs}
    return sorted({degree for pool in pools.values() for degree in pool.degrees() if _is_static(pool, degree)})


def _is_static(problem: Problem, degree: int) -> bool:
    widest = problem.ranks - problem.ranks % (problem.fixed_a2a or 1)
    return (problem.ranks % degree == 0 or degree == widest) and bool(problem.a2a_sizes(degree))


def _jobs_that_hold(
    jobs: Sequence[Job], must_fit: SizeTable, degree: int | None = None
) -> Iterator[tuple[Job, tuple[Hashable, ...]]]:
    """The jobs worth trying on groups of up to `degree` ranks or the pool, each with its place in a search.

    Of those that differ in recomputed layers alone, these are the least that holds the samples and the quarters above.
    """
    ladders: dict[Setup, list[Job]] = {}
    for job in sorted(jobs, key=lambda job: job.setup):
        if degree is None or (_is_static(job.problem, degree) and job.allows(degree)):
            ladders.setdefault(job.setup._replace(recomputed_layers=0), []).append(job)
    for setup, ladder in ladders.items():
        quarters, rung = {ladder[(len(ladder) - 1) * quarter // 4] for quarter in (1, 2, 3, 4)}, 0
        for job in ladder:
            if (not rung or job in quarters) and _holds(job.problem, must_fit, degree):
                yield job, (setup.recomputes_encoder, rung, setup.even_stages)
                rung += 1


def _holds(problem: Problem, sizes: SizeTable, degree: int | None) -> bool:
    if degree is None:
        return bool(problem.holds(sizes).all())
    try:
        check_fit(replace(problem, static_degree=degree), sizes, "static")
    except DHPError:
        return False
    return True
