"""The bench's figures, from the step log of its run."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from megatron_dhp.engine.calibration.fit import noise_of
from megatron_dhp.planner.profile import Profile
from megatron_dhp.tools.bench.contest import CONTENDERS, ONE_RANK, SolverTurn

FORMAT_VERSION = 1
_MUCH_NOISE = 0.04


class Timed(NamedTuple):
    turn: SolverTurn
    step: dict[str, Any]  # its line of the step log
    seconds: float  # until the next step began: waiting, the optimizer and logging too


def summarise(timed: Sequence[Timed], profile: Profile) -> dict[str, Any]:
    contenders = {name: [each for each in timed if each.turn.solver == name] for name in CONTENDERS}
    default, problem = contenders["default"], contenders["default"][0].step["problem"]
    reduction = profile.cost.seconds_per_step if problem["ranks"] > 1 else 0.0
    contenders[ONE_RANK] = _as_if_alone(contenders[ONE_RANK], reduction)
    speeds = {name: _speed_of_each_round(steps) for name, steps in contenders.items()}
    predicted, measured = _predicted_and_measured([each for each in timed if each.turn.solver != ONE_RANK])
    lengths = [size[0] for each in default if each.turn.round == 0 for size in each.step["sizes"]]
    return {
        "tokens_per_second": {name: float(np.median(rounds)) if rounds else None for name, rounds in speeds.items()},
        "plan_wait_share": _share(default, "plan_wait_seconds"),
        "estimate_error": _mean_error(predicted, np.median(measured, axis=0)),
        "data_wait_share": _share(default, "data_wait_seconds"),
        "noise": noise_of(measured),
        "fastest_runs": {
            "tokens_per_second": {
                name: _speed(_fastest(steps)) if steps else None for name, steps in contenders.items()
            },
            "estimate_error": _mean_error(predicted / profile.quality["slowdown"], measured.min(axis=0)),
        },
        "tokens_per_second_by_round": speeds,
        "static_degree": len(contenders["static"][0].step["micro_batches"][0][0]["ranks"]),
        "calibration": dict(profile.quality),
        "device": profile.device,
        "ranks": problem["ranks"],
        "workload": {
            "layers": profile.shape.layers,
            "hidden": profile.shape.hidden,
            "batches": len({each.turn.batch for each in default}),
            "samples": len(lengths),
            "median_tokens": int(np.median(lengths)),
            "longest_tokens": max(lengths),
            "max_tokens_per_rank": problem["max_tokens_per_rank"],
        },
        "version": FORMAT_VERSION,
    }


def describe(results: dict[str, Any]) -> str:
    speeds, work, ranks = results["tokens_per_second"], results["workload"], results["ranks"]
    fastest = results["fastest_runs"]["tokens_per_second"]
    names = {"one_rank": "one rank", "static": f"static, degree {results['static_degree']}"}
    lines = [
        f"Measured on {ranks} x {results['device']}: a model of {work['layers']} layers and width {work['hidden']}, "
        f"{work['samples']} samples in {work['batches']} batch(es),",
        f"median {work['median_tokens']} and longest {work['longest_tokens']} tokens, at most "
        f"{work['max_tokens_per_rank']} a rank in a micro-batch.",
        "",
        f"{'':20}{'tokens/s':>10}{'range of rounds':>20}{'to static':>11}{'fastest runs':>15}{'to static':>11}",
    ]
    for name, rounds in results["tokens_per_second_by_round"].items():
        if rounds:
            spread = f"{min(rounds):,.0f} to {max(rounds):,.0f}"
            lines.append(
                f"{names.get(name, name):20}{speeds[name]:10,.0f}{spread:>20}{speeds[name] / speeds['static']:11.2f}"
                f"{fastest[name]:15,.0f}{fastest[name] / fastest['static']:11.2f}"
            )
    lines.append("")
    if speeds["one_rank"] and ranks > 1:
        typical, best = (each["default"] / each["one_rank"] / ranks for each in (speeds, fastest))
        lines.append(f"The default reaches {typical:.0%} of {ranks} x one rank, and {best:.0%} in the fastest runs.")
    lines.append(
        f"It waits {results['plan_wait_share']:.2%} of a step for plans, and {results['data_wait_share']:.2%} for data."
    )
    lines.append(
        f"Predicted step times are off by {results['estimate_error']:.1%} on average, and by "
        f"{results['fastest_runs']['estimate_error']:.1%} in the fastest runs."
    )
    if results["noise"] is not None:
        lines.append(f"Repeats of one step differ by {results['noise']:.1%}.")
    if (results["noise"] or 0) > _MUCH_NOISE:
        lines.append(
            "The machine is disturbed, which costs several ranks more than one, as all wait for the slowest. "
            "Raise --rounds and go by the fastest runs."
        )
    return "\n".join(lines)


def _as_if_alone(steps: Sequence[Timed], reduction: float) -> list[Timed]:
    """Less the gradient reduction with the idle ranks. Nothing, if the steps needed those ranks after all."""
    if any(group["ranks"] != [0] for each in steps for batch in each.step["micro_batches"] for group in batch):
        return []
    return [each._replace(seconds=each.seconds - min(reduction, each.seconds / 2)) for each in steps]


def _speed_of_each_round(steps: Sequence[Timed]) -> list[float]:
    numbers = sorted({each.turn.round or 0 for each in steps})
    return [_speed([each for each in steps if each.turn.round == number]) for number in numbers]


def _fastest(steps: Sequence[Timed]) -> list[Timed]:
    """The least disturbed run of each batch."""
    return list({each.turn.batch: each for each in sorted(steps, key=lambda each: -each.seconds)}.values())


def _speed(steps: Sequence[Timed]) -> float:
    return sum(size[0] for each in steps for size in each.step["sizes"]) / sum(each.seconds for each in steps)


def _share(steps: Sequence[Timed], key: str) -> float:
    return sum(each.step[key] for each in steps) / sum(each.seconds for each in steps)


def _predicted_and_measured(timed: Sequence[Timed]) -> tuple[np.ndarray, np.ndarray]:
    """Seconds, as [plans] and [rounds, plans]."""
    by_plan = defaultdict(list)
    for each in timed:
        by_plan[each.turn.solver, each.turn.batch].append(each.step)
    predicted = np.array([steps[0]["predicted_seconds"] for steps in by_plan.values()])
    measured = np.array([[step["schedule_seconds"] for step in steps] for steps in by_plan.values()]).T
    return predicted, measured


def _mean_error(predicted: np.ndarray, measured: np.ndarray) -> float:
    return float(np.abs(predicted / measured - 1).mean())
