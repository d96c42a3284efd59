"""`megatron-dhp simulate`: predict the gain on your data, model and cluster, and the flags to launch with."""

import argparse
import json
import shlex
from collections.abc import Iterator, Sequence

import numpy as np

from megatron_dhp.pictures import NEEDS_MATPLOTLIB, can_draw
from megatron_dhp.planner import SizeTable, bound_seconds, step_seconds
from megatron_dhp.planner.builder import BudgetOrigin
from megatron_dhp.tools import peers
from megatron_dhp.tools.peers import Contender
from megatron_dhp.tools.simulate.scenario import Scenario, add_scenario_arguments, count, load_scenario
from megatron_dhp.tools.step_picture import STEP_PICTURE, draw_step

FORMAT_VERSION = 1
_USUAL_PICTURE = "dhp-simulation.png"
_WORTHWHILE = 1.01  # a smaller predicted gain is within the cost model's error
_CAPTIONS = {
    "default": "DHP",
    "static": "best static layout",
    "paper": "the paper's method",
    "megatron_static": "Megatron static",
    "megatron_ring": "Megatron static, ring",
    "megatron_dynamic": "Megatron dynamic CP",
}


def main(argv: Sequence[str]) -> int:
    arguments = _parser().parse_args(argv)
    picture = arguments.output or (_USUAL_PICTURE if can_draw() and not arguments.json else None)
    if picture:
        STEP_PICTURE.check(picture, arguments.data)
    scenario = load_scenario(arguments)
    problem, steps = scenario.problem, scenario.draw_steps(arguments.steps, arguments.seed % 2**64)
    if not arguments.json:
        print(*_describe(scenario, arguments), sep="\n", flush=True)

    results = {
        "default": peers.run_default(problem, steps),
        "static": peers.run_static(problem, steps, scenario.sizes),
        "paper": peers.run_paper(problem, steps),
    }
    notes = []
    if not arguments.skip_megatron and peers.megatron_schedulers() is None:
        notes.append("Megatron's schedulers are left out: megatron-core is missing, or has no dynamic CP")
    elif not arguments.skip_megatron:
        for name, result in (
            ("megatron_static", peers.run_megatron_static(problem, steps, scenario.sizes)),
            ("megatron_ring", peers.run_megatron_static(problem, steps, scenario.sizes, ring_only=True)),
            ("megatron_dynamic", peers.run_megatron_dynamic(problem, steps)),
        ):
            if result is None:
                notes.append(f"{_CAPTIONS[name]} is left out: none of its settings holds these steps on this pool")
            else:
                results[name] = result
    bound = float(np.mean([bound_seconds(problem, sizes) for sizes in steps]))
    tokens = float(np.mean([sizes.total().tokens for sizes in steps]))
    if not arguments.json:
        print("", *_table(results, tokens), f"No plan can take less than {bound:.4g} s.", *notes, "", sep="\n")
        print(*_advice(scenario, results), sep="\n", flush=True)
    if picture:
        _draw(picture, scenario, steps, results)
    if arguments.json:
        print(json.dumps(_document(scenario, results, bound, tokens, notes)))
    else:
        print(f"\npicture: {picture}" if picture else f"\nno picture: {NEEDS_MATPLOTLIB}")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="megatron-dhp simulate",
        description="Predict the step time of DHP and of its rivals on your data, model and cluster, with no GPU.",
    )
    parser.add_argument("--steps", type=count, default=8, metavar="N", help="steps to draw from the data (default: 8)")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="of that draw (default: 0)")
    parser.add_argument("--output", "-o", metavar="PICTURE", help=f"PNG, SVG or PDF (default: {_USUAL_PICTURE})")
    parser.add_argument("--json", action="store_true", help="print JSON, and draw only if --output is given")
    parser.add_argument("--skip-megatron", action="store_true", help="leave out Megatron's schedulers, which are slow")
    add_scenario_arguments(parser)
    return parser


def _setup(scenario: Scenario) -> str:
    cluster, tp = scenario.cluster, scenario.model.shape.tensor_parallel
    cuts = "".join(f", {name} {size}" for name, size in (("TP", tp), ("PP", cluster.pipeline_stages)) if size > 1)
    return f"{scenario.model.name} on {cluster.devices} x {cluster.device}{cuts}, {scenario.batch_size} samples a step"


def _describe(scenario: Scenario, arguments: argparse.Namespace) -> Iterator[str]:
    problem, budget = scenario.problem, scenario.budget
    yield scenario.sizes.describe()
    yield from (f"  {note}" for note in scenario.notes)
    yield _setup(scenario)
    yield f"  a pool of {problem.ranks} ranks at {budget.tokens:,} tokens a rank, {budget.origin.value}"
    costs = f"measured, from {arguments.profile}" if arguments.profile else "from the model's size and assumed rates"
    yield f"  {arguments.steps} simulated steps, forward and backward; costs are {costs}"


def _table(results: dict[str, Contender], tokens: float) -> Iterator[str]:
    yield f"{'':21} {'step, s':>9} {'tokens/s':>11} {'idle':>7} {'overhead':>9} {'DHP speed-up':>13}"
    for name, result in results.items():
        gain = "" if name == "default" else f"{result.step_seconds / results['default'].step_seconds:.2f}x"
        yield (
            f"{_CAPTIONS[name]:21} {result.step_seconds:>#9.4g} {tokens / result.step_seconds:>11,.0f} "
            f"{result.idle_share:>7.1%} {result.overhead_share:>9.1%} {gain:>13}  {result.layout()}"
        ).rstrip()


def _static_suffices(results: dict[str, Contender]) -> bool:
    return results["static"].step_seconds < _WORTHWHILE * results["default"].step_seconds


def _flags(scenario: Scenario, results: dict[str, Contender]) -> list[str]:
    """The flags with which training poses this problem. There are none for a model that it refuses."""
    if not scenario.hosts:
        return []
    flags = ["--dhp"]
    if scenario.budget.origin is not BudgetOrigin.MEASURED:
        flags += ["--dhp-max-tokens-per-rank", str(scenario.budget.tokens)]
    if scenario.training_profile:
        flags += ["--dhp-profile", scenario.training_profile]
    if _static_suffices(results):
        layout = results["static"].setting
        flags += ["--dhp-solver", "static", "--dhp-static-degree", str(layout["degree"])]
        if layout["degree"] != 1:
            flags += ["--dhp-a2a-size", str(layout["a2a"])]
    return flags


def _advice(scenario: Scenario, results: dict[str, Contender]) -> Iterator[str]:
    if not scenario.hosts:
        yield f"This model was priced as a plain transformer, and no host trains it with DHP: {scenario.refusal}"
        return
    if _static_suffices(results):
        yield "One static layout, packed by time, comes within 1% of DHP here."
    yield f"Launch {' or '.join(scenario.hosts)} with:"
    yield "  " + shlex.join(_flags(scenario, results))


def _document(
    scenario: Scenario, results: dict[str, Contender], bound: float, tokens: float, notes: list[str]
) -> dict[str, object]:
    return {
        "version": FORMAT_VERSION,
        "problem": scenario.problem.to_json(),
        "bound_seconds": bound,
        "results": {
            name: {
                "step_seconds": result.step_seconds,
                "tokens_per_second": tokens / result.step_seconds,
                "idle_share": result.idle_share,
                "overhead_share": result.overhead_share,
                "dhp_speed_up": result.step_seconds / results["default"].step_seconds,
                "setting": result.setting,
            }
            for name, result in results.items()
        },
        "hosts": scenario.hosts,
        "flags": _flags(scenario, results),
        "notes": [*scenario.notes, *notes, *filter(None, [scenario.refusal])],
    }


def _draw(path: str, scenario: Scenario, steps: list[SizeTable], results: dict[str, Contender]) -> None:
    """Draws the step whose gain over the static layout is the median one."""
    problem = scenario.problem
    shown = {name: results[name] for name in ("megatron_static", "static", "default") if name in results}
    gains = [
        step_seconds(problem, sizes, static) / step_seconds(problem, sizes, default)
        for sizes, static, default in zip(steps, shown["static"].plans, shown["default"].plans, strict=True)
    ]
    step = int(np.argsort(gains)[(len(gains) - 1) // 2])
    plans = {}
    for name, result in shown.items():
        layout = f": {result.layout()}" if result.setting else ""
        plans[_CAPTIONS[name][0].upper() + _CAPTIONS[name][1:] + layout] = result.plans[step]
    draw_step(path, f"One simulated step: {_setup(scenario)}", problem, steps[step], plans, scenario.sizes)
