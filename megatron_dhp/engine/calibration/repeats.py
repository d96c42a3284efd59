"""Repeats trials until their times can be told from the machine's disturbances."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from megatron_dhp.engine.calibration.fit import noise_of, typical_seconds
from megatron_dhp.engine.calibration.proportions import Run, by_fastest, proportions

Trial = TypeVar("Trial")

_ENOUGH_SECONDS = 20.0  # further rounds are run only until then, or for as long as the first ones took
_SETTLED = 0.015  # a doubt this small leaves most of the 5% error that a fit may have to its formula


@dataclass(frozen=True, kw_only=True)
class Timings:
    undisturbed: np.ndarray  # seconds, by trial, in its fastest runs
    typical: np.ndarray  # until the slowest group of a typical run has finished
    noise: float | None
    rounds: int

    @property
    def slowdown(self) -> float:
        return float(self.typical.sum() / self.undisturbed.sum())


def time_in_rounds(
    run: Callable[[Trial], np.ndarray],
    trials: Sequence[Trial],
    fewest: int,
    most: int,
    largest: Callable[[float], float] = float,
) -> Timings:
    """`run` gives the seconds of each group that runs the trial, alike on all ranks.

    Each round takes another order, so that a slow spell of the machine bends no curve. `largest` is over all ranks:
    machines may round differently, and must still stop together.
    """
    chance, rounds = np.random.default_rng(0), list[list[Run]]()

    def add_round() -> float:
        rounds.append([Run(number, run(trials[number])) for number in chance.permutation(len(trials)).tolist()])
        return sum(float(each.seconds.max()) for each in rounds[-1])

    spent = sum(add_round() for _ in range(fewest))
    allowed = max(_ENOUGH_SECONDS, 2 * spent)
    while len(rounds) < most:
        midway_through_next = spent + spent / len(rounds) / 2
        if midway_through_next >= allowed or largest(proportions(rounds).doubt) <= _SETTLED:
            break
        spent += add_round()
    in_order = [sorted(each, key=lambda one: one.trial) for each in rounds]
    slowest = np.array([[one.seconds.max() for one in each] for each in in_order])
    return Timings(
        undisturbed=by_fastest([one for each in rounds for one in each]),
        typical=typical_seconds(slowest, proportions(rounds).times),
        noise=noise_of(slowest),
        rounds=len(rounds),
    )
