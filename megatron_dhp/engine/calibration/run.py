"""Calibration from start to end: links, memory, times, the fit and its check."""

import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from megatron_dhp.engine import memory as device_memory
from megatron_dhp.engine.calibration.budget import LARGEST_TRIAL, measure_budget
from megatron_dhp.engine.calibration.fit import fit_cost, relative_errors
from megatron_dhp.engine.calibration.repeats import time_in_rounds
from megatron_dhp.engine.calibration.restore import restoring_state
from megatron_dhp.engine.calibration.runner import TrialRunner
from megatron_dhp.engine.calibration.trials import Mix, Trial, TrialDesign
from megatron_dhp.engine.communicators import Communicators
from megatron_dhp.engine.console import say
from megatron_dhp.engine.model import HostModel
from megatron_dhp.errors import DHPError
from megatron_dhp.planner import CostModel, Problem
from megatron_dhp.planner.memory import no_room
from megatron_dhp.planner.profile import Profile
from megatron_dhp.runtime.kernels import BlockKernel

FEWEST_ROUNDS, MOST_ROUNDS = 3, 12
_LONGEST_TRIAL_SECONDS = 2.0
_WARM_UP_ROWS = 16
_LINK_BYTES_ON_CPU, _LINK_BYTES, _LINK_REPEATS = 4 << 20, 64 << 20, 5


def calibrate(
    job: Communicators, model: HostModel, kernel: BlockKernel, problem: Problem, blank: Profile, *, needs_budget: bool
) -> Profile:
    """`blank` with measured figures, the same on every rank. Trials stay within the problem's token budget."""
    began, allocator = time.perf_counter(), device_memory.allocator_of(job.device)
    say("calibrating: timing the model on synthetic micro-batches")
    try:
        with restoring_state(model.chunks, job.device):
            profile = _measure(TrialRunner(job, model, kernel, problem), problem, blank, allocator, needs_budget)
    except torch.OutOfMemoryError as error:
        raise DHPError(
            f"calibration ran out of device memory ({error}). Check that no other process uses the device; "
            "otherwise raise TP or PP, or add recompute."
        ) from error
    if allocator is not None:
        allocator.empty_cache()
        allocator.reset_peak_memory_stats(job.device)
    say(f"calibrated in {time.perf_counter() - began:.0f} s")
    return job.gather(profile)[0]  # machines may round a fit differently


def _measure(
    runner: TrialRunner, problem: Problem, blank: Profile, allocator: device_memory.Allocator | None, needs_budget: bool
) -> Profile:
    memory = {}
    if allocator is not None:
        memory["capacity_bytes"] = int(-runner.largest(-device_memory.capacity_bytes(allocator, runner.job.device)))
    design = TrialDesign(problem, runner.frame)
    runner.fill_pipeline(design.trial(_WARM_UP_ROWS))
    if runner.frame is not None:  # the tower tries its kernel at its first run, which must count in no peak or time
        runner.run(design.trial(runner.frame.tokens * runner.model.config.tensor_model_parallel_size, Mix(vision=1.0)))
    per_step = float(np.median([runner.reduce_gradients() for _ in range(FEWEST_ROUNDS + 1)][1:]))
    links = _measure_links(runner, problem.node_of)
    cost, load = problem.cost, problem.max_tokens_per_rank
    if allocator is not None:
        budget = measure_budget(runner, design, allocator)
        if "max_tokens_per_rank" in budget.memory:
            memory |= budget.memory
            cost, load = budget.cost, min(load, budget.memory["max_tokens_per_rank"])
        elif needs_budget:
            raise no_room(budget.memory["room_bytes"])
    problem = replace(problem, cost=cost.with_amounts({"seconds_per_step": per_step, **links}))
    design = TrialDesign(problem, runner.frame)
    load = _largest_quick_load(runner, design, min(load, LARGEST_TRIAL))
    fitted, held_out = design.for_fit(load), design.held_out(load)
    timings = time_in_rounds(runner.run_groups, [*fitted, *held_out], FEWEST_ROUNDS, MOST_ROUNDS, runner.largest)
    seconds = timings.typical
    cost = fit_cost(problem, fitted, seconds[: len(fitted)].tolist())
    untimed = _untimed(fitted, problem.cost)
    slowdown = cost.seconds_per_token / problem.cost.seconds_per_token or 1.0
    cost = replace(cost, **{name: getattr(problem.cost, name) * slowdown for name in untimed})
    errors = np.abs(relative_errors(replace(problem, cost=cost), held_out, seconds[len(fitted) :].tolist()))
    unlinked = [name for name in cost.to_json() if name.startswith("bytes_per_second") and name not in links]
    quality = {
        "error": float(errors.mean()),
        "worst_error": float(errors.max()),
        **({} if timings.noise is None else {"noise": timings.noise}),
        "slowdown": timings.slowdown,
        "trials": len(fitted),
        "held_out_trials": len(held_out),
        "rounds": timings.rounds,
        "largest_load": load,
        "estimated": unlinked + untimed,
    }
    return replace(blank, cost=cost, memory=memory, quality=quality)


def _untimed(trials: Sequence[Trial], estimate: CostModel) -> list[str]:
    """The model's own costs that no trial shows."""
    timed = {
        "seconds_per_patch": any(size.patches for trial in trials for size in trial.sizes),
        "recompute_seconds_per_token": any(trial.groups[0].recompute for trial in trials),
    }
    return [name for name, shown in timed.items() if getattr(estimate, name) and not shown]


def _largest_quick_load(runner: TrialRunner, design: TrialDesign, limit: int) -> int:
    load = min(limit, 256)
    while load < limit:
        trial = design.trial(load)
        # A second run, since the first of a size may compile something.
        if all(runner.run(trial) > _LONGEST_TRIAL_SECONDS / 2 for _ in range(2)):
            break
        load = min(limit, 2 * load)
    return load


def _measure_links(runner: TrialRunner, node_of: Sequence[int]) -> dict[str, float]:
    """The cost model's rates, for those kinds of link that the pool has, with all ranks sending at once."""
    nodes = [[rank for rank, own in enumerate(node_of) if own == node] for node in sorted(set(node_of))]
    rings = {
        "bytes_per_second_within_node": nodes,
        "bytes_per_second_between_nodes": [
            [ranks[place] for ranks in nodes if place < len(ranks)] for place in range(max(map(len, nodes)))
        ],
    }
    return {name: _rate(runner, kind) for name, kind in rings.items() if max(map(len, kind)) > 1}


def _rate(runner: TrialRunner, rings: Sequence[Sequence[int]]) -> float:
    pool = runner.job.pool
    group = pool.view(next(ring for ring in rings if pool.rank in ring))
    following, preceding = (group.rank() + 1) % group.size(), (group.rank() - 1) % group.size()
    size = _LINK_BYTES_ON_CPU if pool.device.type == "cpu" else _LINK_BYTES
    sent, received = torch.zeros(2, size, dtype=torch.uint8, device=pool.device)

    def pass_on() -> None:
        for _ in range(_LINK_REPEATS):
            group.exchange({following: sent}, {preceding: received}).wait()

    return size * _LINK_REPEATS / min(runner.time(pass_on) for _ in range(3))
