"""Which solver plans which batch in each step of one run. Taking turns spreads a machine's slow spells over all."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from megatron_dhp.planner import Problem, SizeTable, solve, step_seconds

ONE_RANK = "one_rank"  # the default solver on the pool's first rank, while the others idle
CONTENDERS = (ONE_RANK, "static", "paper", "default")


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
    return [SolverTurn("static", batches - 1, None), SolverTurn(ONE_RANK, batches - 1, None), *counted]


def alone(problem: Problem, batches: Sequence[SizeTable], on_cpu: bool) -> Problem:
    """The problem of the first rank alone; or of the pool, if a sample is too long for one device's memory."""
    needed = max(problem.load([size], 1) for batch in batches for size in batch)
    if needed > problem.max_tokens_per_rank and not on_cpu:
        return problem
    budget = max(needed, problem.max_tokens_per_rank)
    return replace(problem, ranks=1, node_of=(0,), max_tokens_per_rank=budget, fixed_a2a=None)


def best_static(problem: Problem, batches: Sequence[SizeTable]) -> Problem:
    """The problem with the one degree that holds every sample and is predicted to be fastest over all batches."""
    sizes = [size for batch in batches for size in batch]
    fitting = [
        replace(problem, static_degree=degree)
        for degree in problem.degrees()
        if all(problem.load([size], degree) <= problem.max_tokens_per_rank for size in sizes)
    ]
    return min(fitting, key=lambda p: sum(step_seconds(p, b, solve(p, b, "static")) for b in batches), default=problem)
