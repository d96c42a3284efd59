"""Which solver plans which batch in each step of one run. Taking turns spreads a machine's slow spells over all."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from megatron_dhp.planner import ModelShape, Problem, SizeTable, solve, step_seconds
from megatron_dhp.tools.jobs import Job, Setup, in_same_memory, recompute_counts
from megatron_dhp.tools.peers import largest_samples, run_static

ONE_RANK = "one_rank"  # the default solver on the pool's first rank, while the others idle
MEGATRON = "megatron"  # the static solver, in layers that do all of Megatron's work
CONTENDERS = (ONE_RANK, "static", "paper", "default", MEGATRON)


class SolverTurn(NamedTuple):
    """One step of the bench."""

    solver: str
    batch: int
    round: int | None  # None for the steps that warm up


def turns(batches: int, rounds: int) -> list[SolverTurn]:
    """The order of the steps. A solver runs all batches in a row, so that work done ahead is mostly charged to it.

    The step before one rank's turn is slowed, as a single worker then decodes a whole batch. So one rank opens each
    round, and the others take turns to close it.
    """
    others = CONTENDERS[1:]
    counted = [
        SolverTurn(solver, batch, number)
        for number in range(rounds)
        for solver in (ONE_RANK, *others[number % len(others) :], *others[: number % len(others)])
        for batch in range(batches)
    ]
    return [*(SolverTurn(solver, batches - 1, None) for solver in (MEGATRON, "static", ONE_RANK)), *counted]


def alone(problem: Problem, batches: Sequence[SizeTable], on_cpu: bool) -> Problem:
    """The problem of the first rank alone; or of the pool, if a sample is too long for one device's memory."""
    sizes, budget = SizeTable.joined(batches), problem.max_tokens_per_rank
    if on_cpu:
        budget = max(budget, int(problem.loads_alone(sizes, 1).max()))
    elif problem.least_loads_alone(sizes, 1).max() > budget:
        return problem
    return replace(problem, ranks=1, node_of=(0,), max_tokens_per_rank=budget, fixed_a2a=None)


def best_static(problem: Problem, batches: Sequence[SizeTable]) -> Problem:
    """The problem with the one degree that holds every sample and is predicted to be fastest over all batches."""
    sizes = [size for batch in batches for size in batch]
    fitting = [
        replace(problem, static_degree=degree)
        for degree in problem.degrees()
        if all(problem.least_load([size], degree) <= problem.max_tokens_per_rank for size in sizes)
    ]
    return min(fitting, key=lambda p: sum(step_seconds(p, b, solve(p, b, "static")) for b in batches), default=problem)


def best_megatron(problem: Problem, shape: ModelShape, batches: Sequence[SizeTable]) -> Job | None:
    """Megatron's job in the memory that `problem` takes; None if none holds every sample.

    Its recompute, degree and a2a size are those predicted to be fastest. A job that sets its own recompute keeps it.
    """
    own = Setup.of(shape)
    counts = [own.recomputed_layers] if shape.recompute else recompute_counts(shape.layers, problem.chunks)
    setups = [own._replace(recomputed_layers=count, full_logits=True) for count in counts]
    jobs = list(in_same_memory(problem, shape, setups))
    if (best := run_static(jobs, batches, largest_samples(SizeTable.joined(batches)))) is None:
        return None
    degree, a2a = (int(best.setting[key] or 1) for key in ("degree", "a2a"))
    return replace(best.job, problem=replace(best.job.problem, static_degree=degree, fixed_a2a=a2a))
