"""The bench's figures, from the step log of its run."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, TypedDict

import numpy as np

from megatron_dhp.engine.calibration.fit import noise_of
from megatron_dhp.planner import Problem
from megatron_dhp.planner.profile import Profile
from megatron_dhp.planner.sizes import SampleSize, SizeTable
from megatron_dhp.tools.bench.contest import CONTENDERS, MEGATRON, ONE_RANK, SolverTurn, best_megatron

FORMAT_VERSION = 1
_MUCH_NOISE = 0.04
_TOLERANCE, _TOLERANCE_IN_16_BITS = 1e-4, 2e-2  # relative, of a loss or a gradient norm


class LoggedStep(TypedDict):
    """What the bench reads of a line of the step log."""

    loss: float | None
    grad_norm: float | None
    began_at: float
    seconds: float
    predicted_seconds: float
    schedule_seconds: float
    plan_wait_seconds: float
    data_wait_seconds: float
    sizes: list[list[int]]
    micro_batches: list[list[dict[str, list[int]]]]
    problem: dict[str, int]


class _FastestRuns(TypedDict):
    tokens_per_second: dict[str, float | None]
    estimate_error: float


class _OverMegatron(TypedDict):
    """The default's speed over Megatron's, with Megatron's setting. Unless the two agree, there is no ratio."""

    speed_up: float | None
    speed_up_by_round: list[float]
    largest_difference: float | None  # relative, between their losses or gradient norms on one batch
    recomputed_layers: int
    degree: int
    a2a: int
    max_tokens_per_rank: int


class BenchResults(TypedDict):
    """What `--json` prints. A contender that could not run has no rounds, and None for a speed."""

    tokens_per_second: dict[str, float | None]
    plan_wait_share: float
    estimate_error: float
    data_wait_share: float
    noise: float | None
    fastest_runs: _FastestRuns
    tokens_per_second_by_round: dict[str, list[float]]
    over_megatron: _OverMegatron | None
    static_degree: int
    calibration: dict[str, object]
    device: str
    ranks: int
    workload: dict[str, int]
    version: int


class Timed(NamedTuple):
    """A step of the bench that has run."""

    turn: SolverTurn
    step: LoggedStep
    seconds: float  # until the next step began: waiting, the optimizer and logging too

    @property
    def lengths(self) -> list[int]:
        return [SampleSize.of(size).tokens for size in self.step["sizes"]]


def summarise(timed: Sequence[Timed], profile: Profile) -> BenchResults:
    """The figures of the counted steps."""
    contenders = {name: [each for each in timed if each.turn.solver == name] for name in CONTENDERS}
    default, problem = contenders["default"], contenders["default"][0].step["problem"]
    reduction = profile.cost.seconds_per_step if problem["ranks"] > 1 else 0.0
    contenders[ONE_RANK] = _as_if_alone(contenders[ONE_RANK], reduction)
    over_megatron = _over_megatron(default, contenders[MEGATRON], profile)
    if over_megatron is None:
        contenders[MEGATRON] = []
    speeds = {name: _speed_of_each_round(steps) for name, steps in contenders.items()}
    predicted, measured = _predicted_and_measured(
        [each for each in timed if each.turn.solver not in (ONE_RANK, MEGATRON)]
    )
    lengths = [tokens for each in default if each.turn.round == 0 for tokens in each.lengths]
    seconds = sum(each.seconds for each in default)
    return {
        "tokens_per_second": {name: float(np.median(rounds)) if rounds else None for name, rounds in speeds.items()},
        "plan_wait_share": sum(each.step["plan_wait_seconds"] for each in default) / seconds,
        "estimate_error": _mean_error(predicted, np.median(measured, axis=0)),
        "data_wait_share": sum(each.step["data_wait_seconds"] for each in default) / seconds,
        "noise": noise_of(measured),
        "fastest_runs": {
            "tokens_per_second": {
                name: _speed(_fastest(steps)) if steps else None for name, steps in contenders.items()
            },
            "estimate_error": _mean_error(predicted / profile.quality["slowdown"], measured.min(axis=0)),
        },
        "tokens_per_second_by_round": speeds,
        "over_megatron": over_megatron,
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


def describe(results: BenchResults) -> str:
    """The figures as a table, and what they come to."""
    work, ranks = results["workload"], results["ranks"]
    speeds, fastest = (
        {name: speed for name, speed in each.items() if speed}
        for each in (results["tokens_per_second"], results["fastest_runs"]["tokens_per_second"])
    )
    names = {"one_rank": "one rank", MEGATRON: "Megatron", "static": f"static, degree {results['static_degree']}"}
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
    lines += ["", *_describe_megatron(results["over_megatron"])]
    if ONE_RANK in speeds and ranks > 1:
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


def _over_megatron(default: Sequence[Timed], megatron: Sequence[Timed], profile: Profile) -> _OverMegatron | None:
    """The two have the same rounds and batches. Megatron's job is found as the ranks found it."""
    batches = [SizeTable.checked(each.step["sizes"]) for each in default if each.turn.round == 0]
    if (job := best_megatron(Problem.from_json(default[0].step["problem"]), profile.shape, batches)) is None:
        return None
    ours, theirs = (
        np.array([(each.step["loss"], each.step["grad_norm"]) for each in steps], dtype=float)
        for steps in (default, megatron)
    )
    differences = np.abs(ours - theirs) / np.maximum(np.abs(theirs), 1e-30)
    differences[np.isnan(ours) & np.isnan(theirs)] = 0  # fp16 skipped the step on both sides
    difference = float(differences.max())
    agree = difference <= (_TOLERANCE if profile.shape.bytes_per_value >= 4 else _TOLERANCE_IN_16_BITS)
    ratios = np.divide(_speed_of_each_round(default), _speed_of_each_round(megatron)).tolist() if agree else []
    return {
        "speed_up": float(np.median(ratios)) if ratios else None,
        "speed_up_by_round": ratios,
        "largest_difference": difference if np.isfinite(difference) else None,
        "recomputed_layers": job.setup.recomputed_layers,
        "degree": job.problem.static_degree or 1,
        "a2a": job.problem.fixed_a2a or 1,
        "max_tokens_per_rank": job.problem.max_tokens_per_rank,
    }


def _describe_megatron(over: _OverMegatron | None) -> list[str]:
    if over is None:
        return ["Megatron is left out: with logits for every row, it does not hold these samples in the same memory."]
    setting = (
        f"Megatron has full logits, {over['recomputed_layers']} layer(s) recomputed, degree {over['degree']}, "
        f"a2a {over['a2a']} and {over['max_tokens_per_rank']} tokens a rank, in the same memory."
    )
    difference, ratios = over["largest_difference"], over["speed_up_by_round"]
    if not ratios:
        by = "" if difference is None else f" by {difference:.1e}"
        return [
            setting,
            f"warning: its losses or gradient norms differ from the default's{by}, so there is no ratio. Dropout, a "
            "learning rate and steps that fp16 skips do that; without them it is a fault.",
        ]
    return [
        setting,
        f"The default is {over['speed_up']:.2f}x as fast ({min(ratios):.2f} to {max(ratios):.2f} over the rounds); "
        f"losses and gradient norms agree to {difference:.1e}.",
    ]


def _as_if_alone(steps: Sequence[Timed], reduction: float) -> list[Timed]:
    """The steps without their gradient reduction with idle ranks; none, if they needed those ranks after all."""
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
    return sum(sum(each.lengths) for each in steps) / sum(each.seconds for each in steps)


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
