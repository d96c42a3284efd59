"""`megatron-dhp simulate`: predict the gain on your data, model and cluster, and the flags to launch with."""

import argparse
import json
import shlex
import textwrap
from collections.abc import Iterator, Sequence

import numpy as np

from megatron_dhp.pictures import NEEDS_MATPLOTLIB, can_draw
from megatron_dhp.planner import SizeTable, bound_seconds
from megatron_dhp.tools.simulate.comparison import CAPTIONS, Comparison, compare
from megatron_dhp.tools.simulate.flags import describe_setting, dhp_flags, megatron_flags
from megatron_dhp.tools.simulate.scenario import Scenario, add_scenario_arguments, count, load_scenario
from megatron_dhp.tools.simulate.sharing import predict_sharing
from megatron_dhp.tools.step_picture import STEP_PICTURE, Panel, draw_step
from megatron_dhp.tools.tuning import Contender

FORMAT_VERSION = 1
_USUAL_PICTURE = "dhp-simulation.png"
_CAPTION_WIDTH = 44


def main(argv: Sequence[str]) -> int:
    arguments = _parser().parse_args(argv)
    picture = arguments.output or (_USUAL_PICTURE if can_draw() and not arguments.json else None)
    if picture:
        STEP_PICTURE.check(picture, arguments.data)
    scenario = load_scenario(arguments)
    draws = scenario.draw_samples(arguments.steps, arguments.seed % 2**64)
    steps = [scenario.sizes[np.asarray(samples)] for samples in draws]
    if not arguments.json:
        print(*_describe(scenario, arguments), sep="\n", flush=True)

    comparison = compare(scenario, steps, with_schedulers=not arguments.skip_megatron)
    bound = float(np.mean([bound_seconds(comparison.dhp.job.problem, sizes) for sizes in steps]))
    tokens = float(np.mean([sizes.total().tokens for sizes in steps]))
    sharing = predict_sharing(scenario, comparison.dhp.job, draws)
    if not arguments.json:
        print("", *_table(comparison, tokens), sep="\n")
        print(f"No plan for DHP's setup can take less than {bound:.4g} s.", *comparison.notes, "", sep="\n")
        if sharing:
            print(sharing.describe(comparison.dhp.step_seconds), end="\n\n")
        print(*_advice(scenario, comparison, arguments.profile), sep="\n", flush=True)
    if picture:
        _draw(picture, scenario, steps, comparison)
    if arguments.json:
        document = _document(scenario, comparison, arguments.profile, bound, tokens)
        print(json.dumps(document | ({"shared_prefixes": sharing._asdict()} if sharing else {})))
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


def _title(scenario: Scenario) -> str:
    cluster = scenario.cluster
    stages = f", PP {cluster.pipeline_stages}" if cluster.pipeline_stages > 1 else ""
    rows = "pairs" if scenario.pairs else "samples"
    return f"{scenario.model.name} on {cluster.devices} x {cluster.device}{stages}, {scenario.batch_size} {rows} a step"


def _describe(scenario: Scenario, arguments: argparse.Namespace) -> Iterator[str]:
    total = scenario.sizes.total()
    yield f"{scenario.sizes.describe()}; {total.supervised_tokens / total.tokens:.1%} supervised"
    yield from (f"  {note}" for note in scenario.notes)
    yield _title(scenario)
    costs = f"measured, from {arguments.profile}" if arguments.profile else "from the model's size and assumed rates"
    yield f"  {arguments.steps} simulated steps, forward and backward; costs are {costs}"
    yield f"  the token budget of a rank is {scenario.sides.budget_origin.value}"


def _table(comparison: Comparison, tokens: float) -> Iterator[str]:
    yield f"{'':21} {'step, s':>8} {'tokens/s':>10} {'idle':>6} {'overhead':>8} {'extra':>6} {'DHP speed-up':>12}"
    for name, result in comparison.rows().items():
        gain = "" if name == "default" else f"{result.step_seconds / comparison.dhp.step_seconds:.2f}x"
        yield (
            f"{CAPTIONS[name]:21} {result.step_seconds:>#8.4g} {tokens / result.step_seconds:>10,.0f} "
            f"{result.idle_share:>6.1%} {result.overhead_share:>8.1%} {result.extra_share:>6.1%} {gain:>12}  "
            + describe_setting(result)
        )


def _advice(scenario: Scenario, comparison: Comparison, profile: str | None) -> Iterator[str]:
    if gain := comparison.gain:
        yield (
            f"Best against best, DHP is {gain.speed_up:.2f}x as fast as {CAPTIONS[gain.over]}: "
            f"{gain.balance:.2f}x from balance, times {gain.saved_work:.2f}x from saved work."
        )
        encoder = ", with the encoder recomputed" if gain.peer.job.setup.recomputes_encoder else ""
        yield f"Megatron's best setting{encoder}:"
        yield "  " + shlex.join(megatron_flags(gain.peer, scenario.sizes))
    if not scenario.hosts:
        yield f"This model was priced as a plain transformer, and no host trains it with DHP: {scenario.refusal}"
        return
    advised = comparison.advised()
    if advised is not comparison.dhp:
        yield "One static layout, packed by time, comes within 1% of DHP here."
    if scenario.cluster.pipeline_stages > 1:
        yield f"Give the pipeline's stages {', '.join(map(str, advised.job.problem.stage_layers))} layers."
    yield f"Launch {' or '.join(scenario.hosts)} with:"
    yield "  " + shlex.join(dhp_flags(advised, scenario.sides, profile))


def _figures(result: Contender, dhp: Contender, tokens: float) -> dict[str, object]:
    problem, setup = result.job.problem, result.job.setup
    return {
        "step_seconds": result.step_seconds,
        "tokens_per_second": tokens / result.step_seconds,
        "idle_share": result.idle_share,
        "overhead_share": result.overhead_share,
        "extra_share": result.extra_share,
        "dhp_speed_up": result.step_seconds / dhp.step_seconds,
        "setting": result.setting,
        "setup": {
            "tensor_parallel": setup.tensor_parallel,
            "recomputed_layers": setup.recomputed_layers,
            "recomputes_encoder": setup.recomputes_encoder,
            "plans_recompute": problem.most_recompute > 0,
            "full_logits": setup.full_logits,
            "stage_layers": problem.stage_layers,
            "max_tokens_per_rank": problem.max_tokens_per_rank,
        },
    }


def _document(
    scenario: Scenario, comparison: Comparison, profile: str | None, bound: float, tokens: float
) -> dict[str, object]:
    dhp, gain = comparison.dhp, comparison.gain
    return {
        "version": FORMAT_VERSION,
        "problem": dhp.job.problem.to_json(),
        "bound_seconds": bound,
        "results": {name: _figures(result, dhp, tokens) for name, result in comparison.results.items()},
        "gain": gain
        and {
            "over": gain.over,
            "speed_up": gain.speed_up,
            "balance": gain.balance,
            "saved_work": gain.saved_work,
            "peer": _figures(gain.peer, dhp, tokens),
        },
        "hosts": scenario.hosts,
        "flags": dhp_flags(comparison.advised(), scenario.sides, profile) if scenario.hosts else [],
        "megatron_flags": megatron_flags(gain.peer, scenario.sizes) if gain else [],
        "notes": [*scenario.notes, *comparison.notes, *filter(None, [scenario.refusal])],
    }


def _draw(path: str, scenario: Scenario, steps: list[SizeTable], comparison: Comparison) -> None:
    """Draws the step whose gain is the median one: Megatron's best, the same work with DHP's plans, and DHP."""
    shown = {"Best static layout": comparison.results["static"]}
    if gain := comparison.gain:
        shown = {CAPTIONS[gain.over]: gain.peer, "DHP's plans, Megatron's work": gain.balanced}
    shown["DHP"] = comparison.dhp
    gains = np.divide(next(iter(shown.values())).seconds, comparison.dhp.seconds)
    step = int(np.argsort(gains)[(len(steps) - 1) // 2])
    panels = [
        Panel(f"{caption}\n{textwrap.fill(describe_setting(each), _CAPTION_WIDTH)}", each.job, each.plans[step])
        for caption, each in shown.items()
    ]
    draw_step(path, f"One simulated step: {_title(scenario)}", steps[step], panels, scenario.sizes)
