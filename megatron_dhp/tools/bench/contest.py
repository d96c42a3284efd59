"""Which solver plans which batch in each step of one run. Taking turns spreads a machine's slow spells over all."""

from typing import NamedTuple

ONE_RANK = "one_rank"  # the default solver on the pool's first rank, while the others idle
CONTENDERS = (ONE_RANK, "static", "paper", "default")


class Turn(NamedTuple):
    solver: str
    batch: int
    round: int | None  # None for the steps that warm up


def turns(batches: int, rounds: int) -> list[Turn]:
    """A solver runs all batches in a row, so that the work done ahead for a step is mostly charged to its solver.

    The step before one rank's turn is slowed, as a single worker then decodes a whole batch. So one rank opens each
    round, and the others take turns to close it.
    """
    others = CONTENDERS[1:]
    counted = [
        Turn(solver, batch, number)
        for number in range(rounds)
        for solver in (ONE_RANK, *others[number % len(others) :], *others[: number % len(others)])
        for batch in range(batches)
    ]
    return [Turn("static", batches - 1, None), Turn(ONE_RANK, batches - 1, None), *counted]
