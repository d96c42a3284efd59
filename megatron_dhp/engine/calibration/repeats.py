"""Repeats trials until their times can be told from the machine's disturbances."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from megatron_dhp.engine.calibration.fit import noise_of, typical_seconds

Trial = TypeVar("Trial")

_ENOUGH_SECONDS = 20.0  # further rounds are run only until then, or for as long as the first ones took
_SETTLED = 0.015  # a doubt this small leaves most of the 5% error that a fit may have to its formula
_NEIGHBOURS = (1, 2, 3)  # a run is compared with those this many places before it
_PLAIN_NOISE = 0.02  # smaller misfits are averaged; larger ones count by their sign alone, as in a median


class TimedTrial(NamedTuple):
    trial: int
    seconds: np.ndarray  # of each group


class Proportions(NamedTuple):
    times: np.ndarray  # by trial, at an arbitrary scale
    doubt: float  # how far the odd rounds and the even ones disagree on a trial's share, on average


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
    """Times `trials`. `run` gives the seconds of each group that runs the trial, alike on all ranks.

    Each round takes another order, so that a slow spell of the machine bends no curve. `largest` is over all ranks:
    machines may round differently, and must still stop together.
    """
    chance, rounds = np.random.default_rng(0), list[list[TimedTrial]]()

    def add_round() -> float:
        rounds.append([TimedTrial(number, run(trials[number])) for number in chance.permutation(len(trials)).tolist()])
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


def proportions(rounds: Sequence[Sequence[TimedTrial]]) -> Proportions:
    """How the trials' times relate, by the more certain of two methods. Each round holds every trial, as run."""
    runs, odd, even = ([run for each in some for run in each] for some in (rounds, rounds[::2], rounds[1::2]))
    if not even:
        return Proportions(by_fastest(runs), np.inf)
    results = []
    for method in (by_fastest, by_neighbours):
        gaps = np.log(method(odd) / method(even))
        results.append(Proportions(method(runs), float(np.abs(gaps - np.median(gaps)).mean())))
    return min(results, key=lambda result: result.doubt)


def by_fastest(runs: Sequence[TimedTrial]) -> np.ndarray:
    """For brief disturbances, which only ever add time: each group's fastest run.

    Of those the middle one counts, since the fastest group may have had a link to itself.
    """
    repeats = [[run.seconds for run in runs if run.trial == trial] for trial in sorted({run.trial for run in runs})]
    return np.array([statistics.median_low(np.min(own, axis=0).tolist()) for own in repeats])


def by_neighbours(runs: Sequence[TimedTrial]) -> np.ndarray:
    """For slow spells that outlast a run: they cancel in its ratio to the runs just before it."""
    trials = np.array([run.trial for run in runs])
    of_trial, logs = np.eye(trials.max() + 1)[trials], np.log([np.median(run.seconds) for run in runs])
    matrix = np.vstack([of_trial[gap:] - of_trial[:-gap] for gap in _NEIGHBOURS])
    wanted = np.concatenate([logs[gap:] - logs[:-gap] for gap in _NEIGHBOURS])
    weights = nearness = np.concatenate([np.full(len(logs[gap:]), 1 / gap) for gap in _NEIGHBOURS])
    for _ in range(20):
        roots = np.sqrt(weights)
        found = np.linalg.lstsq(matrix * roots[:, None], wanted * roots, rcond=None)[0]
        weights = nearness / np.maximum(_PLAIN_NOISE, np.abs(matrix @ found - wanted))
    return np.exp(found)
