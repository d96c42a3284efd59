"""How the times of trials relate to each other, from repeated runs on a machine whose speed varies."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_NEIGHBOURS = (1, 2, 3)  # a run is compared with those this many places before it
_PLAIN_NOISE = 0.02  # smaller misfits are averaged; larger ones count by their sign alone, as in a median


class Run(NamedTuple):
    trial: int
    seconds: np.ndarray  # of each group


class Proportions(NamedTuple):
    times: np.ndarray  # by trial, at an arbitrary scale
    doubt: float  # how far the odd rounds and the even ones disagree on a trial's share, on average


def proportions(rounds: Sequence[Sequence[Run]]) -> Proportions:
    """By whichever method is the more certain. Each round holds every trial, in the order of running."""
    runs, odd, even = ([run for each in some for run in each] for some in (rounds, rounds[::2], rounds[1::2]))
    if not even:
        return Proportions(by_fastest(runs), np.inf)
    results = []
    for method in (by_fastest, by_neighbours):
        gaps = np.log(method(odd) / method(even))
        results.append(Proportions(method(runs), float(np.abs(gaps - np.median(gaps)).mean())))
    return min(results, key=lambda result: result.doubt)


def by_fastest(runs: Sequence[Run]) -> np.ndarray:
    """For brief disturbances, which only ever add time: each group's fastest run.

    Of those the middle one counts, since the fastest group may have had a link to itself.
    """
    repeats = [[run.seconds for run in runs if run.trial == trial] for trial in sorted({run.trial for run in runs})]
    return np.array([statistics.median_low(np.min(own, axis=0).tolist()) for own in repeats])


def by_neighbours(runs: Sequence[Run]) -> np.ndarray:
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
