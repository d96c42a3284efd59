"""Calibration from start to end: links, memory, times, the fit and its check."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from megatron_dhp.engine import sizing
from megatron_dhp.engine.calibration.fit import fit_cost, relative_errors
from megatron_dhp.engine.calibration.links import measure_links
from megatron_dhp.engine.calibration.memory import LARGEST_TRIAL, measure_budget
from megatron_dhp.engine.calibration.repeats import time_in_rounds
from megatron_dhp.engine.calibration.rig import Rig
from megatron_dhp.engine.calibration.traceless import traceless
from megatron_dhp.engine.calibration.trials import Designer
from megatron_dhp.engine.session import Session
from megatron_dhp.errors import DHPError
from megatron_dhp.planner import Problem
from megatron_dhp.planner.profile import Profile

FEWEST_ROUNDS, MOST_ROUNDS = 3, 12
_LONGEST_TRIAL_SECONDS = 2.0
_WARM_UP_ROWS = 16


def calibrate(
    session: Session, model: Sequence[Any], forward_step: Callable[..., Any] | None, problem: Problem, blank: Profile
) -> Profile:
    """`blank` with measured figures, the same on every rank. Trials stay within the problem's token budget."""
    began, backend = time.perf_counter(), sizing.memory_backend(session.device)
    session.log.say("calibrating: timing the model on synthetic micro-batches")
    try:
        with traceless(model, session.device):
            profile = _measure(Rig(session, model, forward_step, problem, blank.shape), problem, blank, backend)
    except torch.OutOfMemoryError as error:
        raise DHPError(
            f"calibration ran out of device memory ({error}). Check that no other process uses the device; "
            "otherwise raise TP or PP, or add recompute."
        ) from error
    if backend is not None:
        backend.empty_cache()
        backend.reset_peak_memory_stats(session.device)
    session.log.say(f"calibrated in {time.perf_counter() - began:.0f} s")
    return session.agreement.gather(profile)[0]  # machines may round a fit differently


def _measure(rig: Rig, problem: Problem, blank: Profile, backend: Any) -> Profile:
    memory: dict[str, Any] = {}
    if backend is not None:
        memory["capacity_bytes"] = int(-rig.largest(-sizing.capacity_bytes(backend, rig.session.device)))
    designer = Designer(problem, rig.frame)
    rig.run(designer.trial(_WARM_UP_ROWS))
    per_step = float(np.median([rig.reduce_gradients() for _ in range(FEWEST_ROUNDS + 1)][1:]))
    links = measure_links(rig, problem.node_of)
    cost, load = replace(problem.cost, seconds_per_step=per_step, **links), problem.max_tokens_per_rank
    if backend is not None:
        budget = measure_budget(rig, designer, backend)
        if budget.max_tokens_per_rank:
            memory |= {"max_tokens_per_rank": budget.max_tokens_per_rank, "room_bytes": budget.room_bytes}
            cost, load = replace(cost, tokens_per_patch=budget.tokens_per_patch), min(load, budget.max_tokens_per_rank)
        elif rig.session.config.max_tokens_per_rank is None:
            raise sizing.no_room(budget.room_bytes)
    problem = replace(problem, cost=cost)
    designer = Designer(problem, rig.frame)
    load = _largest_quick_load(rig, designer, min(load, LARGEST_TRIAL))
    fitted, held_out = designer.for_fit(load), designer.held_out(load)
    timings = time_in_rounds(rig.run_groups, [*fitted, *held_out], FEWEST_ROUNDS, MOST_ROUNDS, rig.largest)
    seconds = timings.typical
    cost = fit_cost(problem, fitted, seconds[: len(fitted)].tolist())
    if not (timed_frames := any(size[2] for trial in fitted for size in trial.sizes)):
        slowdown = cost.seconds_per_token / problem.cost.seconds_per_token
        cost = replace(cost, seconds_per_patch=problem.cost.seconds_per_patch * slowdown)
    errors = np.abs(relative_errors(replace(problem, cost=cost), held_out, seconds[len(fitted) :].tolist()))
    unmeasured = [name for name in cost.to_json() if name.startswith("bytes_per_second") and name not in links]
    quality = {
        "error": float(errors.mean()),
        "worst_error": float(errors.max()),
        **({} if timings.noise is None else {"noise": timings.noise}),
        "slowdown": timings.slowdown,
        "trials": len(fitted),
        "held_out_trials": len(held_out),
        "rounds": timings.rounds,
        "largest_load": load,
        "estimated": unmeasured + ["seconds_per_patch"] * (blank.shape.vision is not None and not timed_frames),
    }
    return replace(blank, cost=cost, memory=memory, quality=quality)


def _largest_quick_load(rig: Rig, designer: Designer, limit: int) -> int:
    load = min(limit, 256)
    while load < limit:
        trial = designer.trial(load)
        # A second run, since the first of a size may compile something.
        if all(rig.run(trial) > _LONGEST_TRIAL_SECONDS / 2 for _ in range(2)):
            break
        load = min(limit, 2 * load)
    return load
