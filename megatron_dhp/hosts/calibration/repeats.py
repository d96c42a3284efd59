"""Repeats trials until their times can be told from the machine's disturbances, which only ever add time."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from megatron_dhp.hosts.calibration.fit import noise_of, typical_seconds

_ENOUGH_SECONDS = 20.0  # further rounds are run only until then, or for as long as the first ones took
_AGREEING = 1.02


@dataclass(frozen=True, kw_only=True)
class Timings:
    undisturbed: np.ndarray  # seconds, by trial
    typical: np.ndarray  # in the same proportions, but until the slowest group of a typical run has finished
    noise: float | None
    rounds: int  # of the trial that ran most often

    @property
    def slowdown(self) -> float:
        return float(self.typical.sum() / self.undisturbed.sum())


def time_in_rounds[Trial](
    run: Callable[[Trial], np.ndarray], trials: Sequence[Trial], fewest: int, most: int
) -> Timings:
    """`run` gives the seconds of each group that runs the trial. They are alike on all ranks, and so is each choice.

    Each round takes another order, so that a slow spell of the machine bends no curve.
    """
    chance, runs = np.random.default_rng(0), [list[np.ndarray]() for _ in trials]
    spent, allowed = 0.0, np.inf
    for done in range(most):
        if done == fewest:
            allowed = max(_ENOUGH_SECONDS, 2 * spent)
        for number in chance.permutation(len(trials)):
            if done < fewest or (spent < allowed and not _is_settled(runs[number])):
                runs[number].append(run(trials[number]))
                spent += runs[number][-1].max()
    undisturbed = np.array([_undisturbed(own) for own in runs])
    slowest = np.array([[groups.max() for groups in own[:fewest]] for own in runs]).T
    return Timings(
        undisturbed=undisturbed,
        typical=typical_seconds(slowest, undisturbed),
        noise=noise_of(slowest),
        rounds=max(map(len, runs)),
    )


def _undisturbed(runs: Sequence[np.ndarray]) -> float:
    """Each group's fastest run. Of those the middle one, since the fastest group may have had a link to itself."""
    return statistics.median_low(np.min(runs, axis=0).tolist())


def _is_settled(runs: Sequence[np.ndarray]) -> bool:
    """The odd runs and the even ones tell the same."""
    halves = [_undisturbed(half) for half in (runs[::2], runs[1::2]) if half]
    return len(halves) == 2 and max(halves) <= _AGREEING * min(halves)
