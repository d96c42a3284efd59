"""The cost model that best explains measured times, in relative terms."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.optimize import nnls

from megatron_dhp.engine.calibration.trials import Trial
from megatron_dhp.planner import CostModel, Group, Problem

_SQUARES, _RING, _AGAIN = "seconds_per_token_squared", "ring_bytes_per_token", "recompute_seconds_per_token"
_TERMS = (
    *("seconds_per_micro_batch", "seconds_per_token", _SQUARES, "seconds_per_sample", "seconds_per_patch"),
    *("seconds_per_supervised_token", _AGAIN, "seconds_per_hop", _RING, "a2a_bytes_per_token"),
    *("ring_seconds_per_token", "a2a_seconds_per_token", "exchange_seconds_per_token"),
)
# Fitted only for a model that has such layers.
_LINEAR_TERMS = (
    *("seconds_per_windowed_square", "halo_bytes_per_token"),
    *("state_bytes_per_sample", "seconds_per_token_in_group"),
)
_OVERLAPS = (0.0, 0.25, 0.5, 0.75, 1.0)
_FAR_FACTORS = (1.0, 0.7, 1.4, 0.5, 2.0, 0.25, 4.0)
# How hard each term is drawn to its estimate: too weakly to outweigh a trial, but enough to settle what the trials
# leave open, such as the size of a transfer that attention hides.
_PULL = 1e-3
# Bytes do travel and second passes do run, however noisy the trials: each stays above this share of its estimate.
_FLOORS = {_RING: 0.5, "a2a_bytes_per_token": 0.5, _AGAIN: 0.1} | dict.fromkeys(_LINEAR_TERMS, 0.25)
_CLEARLY_BETTER = 0.97
_MOST_PASSES = 4
_PIPELINE_PASSES = 6


def fit_cost(problem: Problem, trials: Sequence[Trial], seconds: Sequence[float]) -> CostModel:
    """The costs that best explain the trials' times. What no trial shows stays as `problem.cost` estimates it."""
    fitted = problem
    # How long a wave of packs takes depends on which stage is slowest, and so on the costs: each in turn.
    for _ in range(1 if problem.micro_batch_multiple == 1 else _PIPELINE_PASSES):
        shares = [trial.pack_seconds(fitted) / trial.predicted_seconds(fitted) for trial in trials]
        fitted = replace(problem, cost=_fit_packs(problem, trials, np.multiply(seconds, shares)))
    return fitted.cost


def _fit_packs(problem: Problem, trials: Sequence[Trial], seconds: np.ndarray) -> CostModel:
    prior = problem.cost
    spans = {len({problem.node_of[rank] for rank in t.groups[0].ranks}) for t in trials if t.groups[0].degree > 1}
    # The byte counts absorb what a transfer costs beyond the wire, so the far rate needs a correction of its own.
    factors = _FAR_FACTORS if 1 in spans and len(spans) > 1 else (1.0,)
    best, least = prior, np.inf
    for factor in factors:
        start = replace(prior, bytes_per_second_between_nodes=prior.bytes_per_second_between_nodes * factor)
        terms = _terms(replace(problem, cost=start), trials) / seconds[:, None]
        for overlap in sorted(_OVERLAPS, key=lambda overlap: abs(overlap - prior.ring_overlap)):
            cost = _fit_terms(replace(start, ring_overlap=overlap), terms, trials)
            candidate = replace(problem, cost=cost)
            error = np.square([trial.pack_seconds(candidate) for trial in trials] / seconds - 1).mean() + 1e-9
            if error < least * _CLEARLY_BETTER:
                best, least = cost, error
    return best


def relative_errors(problem: Problem, trials: Sequence[Trial], seconds: Sequence[float]) -> np.ndarray:
    return np.array([trial.predicted_seconds(problem) for trial in trials]) / np.array(seconds) - 1


def typical_seconds(rounds: np.ndarray, proportions: np.ndarray | None = None) -> np.ndarray:
    """For [rounds, cases]: the cases' proportions, by default those of their fastest runs, at the medians' scale."""
    proportions = rounds.min(axis=0) if proportions is None else proportions
    return proportions * np.median(np.median(rounds, axis=0) / proportions)


def noise_of(rounds: np.ndarray) -> float | None:
    """How far the repeats in [rounds, cases] lie from their median, on average. One of them is the median itself."""
    if len(rounds) < 2:
        return None
    return float(np.abs(rounds / np.median(rounds, axis=0) - 1).sum(axis=0).mean() / (len(rounds) - 1))


def _names(estimate: CostModel) -> tuple[str, ...]:
    return (*_TERMS, *(name for name in _LINEAR_TERMS if getattr(estimate, name)))


def _terms(problem: Problem, trials: Sequence[Trial]) -> np.ndarray:
    """[trials, terms]: the planner's own formula, with one coefficient at 1 and nothing overlapped."""
    names = _names(problem.cost)
    nothing = dict.fromkeys((*names, "seconds_per_vision_token", "ring_overlap"), 0.0)
    units = [replace(problem, cost=problem.cost.with_amounts(nothing | {name: 1.0})) for name in names]
    return np.array([[trial.pack_seconds(unit) for unit in units] for trial in trials])


def _hiding_share(group: Group) -> float:
    """The share of attention that runs beside transfers: all blocks but the last, or the own block of one exchange."""
    return (1 if group.one_exchange else group.ring - 1) / group.ring


def _fit_terms(cost: CostModel, terms: np.ndarray, trials: Sequence[Trial]) -> CostModel:
    """Fits the coefficients. The formula is linear once it is known which rings outlast attention: each in turn."""
    squares, ring = _TERMS.index(_SQUARES), _TERMS.index(_RING)
    hiding = terms[:, squares] * [cost.ring_overlap * _hiding_share(trial.groups[0]) for trial in trials]
    names = _names(cost)
    estimate = np.array([getattr(cost, name) for name in names])
    unit = np.where(estimate > 0, estimate, 1 / np.maximum(terms.max(axis=0), 1e-30))
    floor = estimate * [_FLOORS.get(name, 0) for name in names]
    exposed = np.ones(len(trials), bool)
    for _ in range(_MOST_PASSES):
        matrix = terms.copy()
        matrix[:, ring] *= exposed
        matrix[:, squares] -= hiding * exposed
        matrix *= unit
        # An estimate that is far too small must not hold its term down.
        pull = _PULL * np.where(matrix.any(axis=0), np.minimum(1.0, np.abs(matrix).max(axis=0)), 1.0)
        wanted = np.concatenate([np.ones(len(trials)), pull * estimate / unit])
        matrix = np.vstack([matrix, np.diag(pull)])
        norms = np.linalg.norm(matrix, axis=0)  # the terms differ by many orders of magnitude
        values = floor + unit * nnls(matrix / norms, wanted - matrix @ (floor / unit))[0] / norms
        before, exposed = exposed, terms[:, ring] * values[ring] >= hiding * values[squares]
        if (before == exposed).all():
            break
    return replace(cost, **dict(zip(names, values.tolist(), strict=True)))
