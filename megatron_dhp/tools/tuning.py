"""Finds the setting at which a planner is fastest on some steps, without planning them at every setting."""

import math
import time
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from megatron_dhp.planner import Plan, SizeTable, bound_seconds, step_seconds
from megatron_dhp.tools.jobs import Job

Setting: TypeAlias = Mapping[str, float | None]

_TELLING_SAMPLES, _MOST_TRIAL_SAMPLES = 256, 1536
_LUCK = 0.05  # the lag that a finalist might make up, were all steps still to come


@dataclass(frozen=True, kw_only=True, eq=False)
class Candidate:
    """A planner at one setting."""

    job: Job
    setting: Setting
    plan: Callable[[SizeTable], Plan]
    family: Hashable  # every family is searched, beginning with its first candidate
    place: tuple[Hashable, ...] = ()  # within the family: the search changes one entry at a time
    bound: Callable[[SizeTable], float] | None = None  # of a step's time, if it knows a closer one than the job's


@dataclass(frozen=True, kw_only=True)
class Contender:
    """A planner at its best setting, with its plans and its means over the steps."""

    job: Job
    setting: Setting
    plans: list[Plan]
    seconds: list[float]  # of each step, simulated
    idle_share: float
    overhead_share: float
    extra_share: float  # second passes, and logits that no loss reads
    solve_ms: float  # measured, in CPU time

    @property
    def step_seconds(self) -> float:
        return sum(self.seconds) / len(self.seconds)

    def layout(self) -> str:
        """Its static layout in words; empty if it has none."""
        degree, a2a = self.setting.get("degree"), self.setting.get("a2a")
        if not degree or not a2a:
            return ""
        if a2a == 1:
            return "no CP" if degree == 1 else f"CP {degree}, ring"
        return f"CP {degree}, a2a" if a2a == degree else f"CP {degree}, a2a {a2a} x ring {degree // a2a}"


@dataclass
class _Run:
    """The steps that a candidate has planned so far."""

    candidate: Candidate
    plans: list[Plan] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    solving: float = 0.0

    def through(self, steps: Sequence[SizeTable]) -> float:
        """The time of these first steps; infinite if the setting does not hold one."""
        job = self.candidate.job
        while len(self.seconds) < len(steps) and math.inf not in self.seconds[-1:]:
            sizes, began = job.priced(steps[len(self.seconds)]), time.thread_time()
            try:
                self.plans.append(self.candidate.plan(sizes))
                self.solving += time.thread_time() - began
                self.seconds.append(step_seconds(job.problem, sizes, self.plans[-1]))
            except ValueError:  # DHPError is one, and Megatron raises them for sizes that it does not support
                self.seconds.append(math.inf)
        return sum(self.seconds[: len(steps)])


def fastest(candidates: Iterable[Candidate], steps: Sequence[SizeTable], finalists: int = 2) -> Contender | None:
    """The fastest candidate that the search finds; None if none holds every step. Only finalists plan them all."""
    trial = _trial_steps(steps)
    runs = sorted(_try_out(candidates, trial), key=lambda run: run.through(trial))
    best: _Run | None = None
    for run in runs:
        for count in range(len(trial), len(steps) + 1):
            allowed = best.through(steps[:count]) * (1 + _LUCK * (1 - count / len(steps))) if best else math.inf
            if run.through(steps[:count]) >= allowed:
                break
        else:
            best = run
        finalists -= math.inf not in run.seconds
        if not finalists:
            break
    return _contender(best, steps) if best else None


def _trial_steps(steps: Sequence[SizeTable]) -> Sequence[SizeTable]:
    """The first steps, on which settings are tried out. It takes more where a few long samples decide a step's time."""
    tokens = SizeTable.joined(steps).tokens.astype(float)
    samples = min(_MOST_TRIAL_SAMPLES, _TELLING_SAMPLES * np.square(tokens).mean() / tokens.mean() ** 2)
    return steps[: math.ceil(samples / len(steps[0]))]


def _try_out(candidates: Iterable[Candidate], steps: Sequence[SizeTable]) -> list[_Run]:
    """Climbs each family one entry of `place` at a time. A candidate whose bound cannot win is spared."""
    families: dict[Hashable, list[Candidate]] = {}
    for candidate in candidates:
        families.setdefault(candidate.family, []).append(candidate)
    bounds: dict[Hashable, float] = {}
    runs: dict[Candidate, _Run] = {}
    record = math.inf

    def least_seconds(candidate: Candidate) -> float:
        job, closer = candidate.job, candidate.bound
        if job not in bounds:
            bounds[job] = sum(bound_seconds(job.problem, job.priced(sizes)) for sizes in steps)
        if closer is None or bounds[job] >= record:
            return bounds[job]
        if closer not in bounds:
            bounds[closer] = sum(closer(job.priced(sizes)) for sizes in steps)
        return bounds[closer]

    def seconds(candidate: Candidate) -> float:
        nonlocal record
        if candidate not in runs and least_seconds(candidate) >= record:
            return math.inf
        taken = runs.setdefault(candidate, _Run(candidate)).through(steps)
        record = min(record, taken)
        return taken

    for family in sorted(families.values(), key=lambda family: least_seconds(family[0])):
        leader, before = next((each for each in family if seconds(each) < math.inf), None), None
        while leader is not None and leader is not before:
            before = leader
            for axis in range(len(leader.place)):
                line = [each for each in family if _differ_only_in(axis, each.place, leader.place)]
                leader = min([leader, *sorted(line, key=least_seconds)], key=seconds)
    return list(runs.values())


def _differ_only_in(axis: int, one: tuple[Hashable, ...], other: tuple[Hashable, ...]) -> bool:
    return one[:axis] == other[:axis] and one[axis + 1 :] == other[axis + 1 :]


def _contender(run: _Run, steps: Sequence[SizeTable]) -> Contender:
    job, total = run.candidate.job, sum(run.seconds)
    shares = [job.time_shares(sizes, plan) for sizes, plan in zip(steps, run.plans, strict=True)]
    idle, overhead, extra = (np.dot(run.seconds, shares) / (total or 1)).tolist()
    return Contender(
        job=job,
        setting=run.candidate.setting,
        plans=run.plans,
        seconds=run.seconds,
        idle_share=idle,
        overhead_share=overhead,
        extra_share=extra,
        solve_ms=1e3 * run.solving / len(steps),
    )
