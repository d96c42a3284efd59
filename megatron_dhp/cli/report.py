"""`megatron-dhp report`: sum up a run's log, and draw one of its steps beside the best static layout."""

import argparse
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from megatron_dhp.data.escapes import printable
from megatron_dhp.errors import DHPError
from megatron_dhp.outputs import is_stream
from megatron_dhp.pictures import NEEDS_MATPLOTLIB, can_draw
from megatron_dhp.planner import Plan, Problem, SizeTable, step_seconds
from megatron_dhp.planner.timing import idle_share, recomputed_share
from megatron_dhp.tools.jobs import Job
from megatron_dhp.tools.loss_chart import describe_losses, draw_losses
from megatron_dhp.tools.peers import largest_samples, run_static
from megatron_dhp.tools.report import LoggedRun, find_log, read_run, read_validation
from megatron_dhp.tools.step_picture import STEP_PICTURE, Panel, draw_step


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="megatron-dhp report",
        description="Sum up a run's log, and draw its losses, and one of its steps beside the best static layout.",
    )
    parser.add_argument("run", metavar="RUN", help="the file that --dhp-step-log wrote, or a folder with steps.jsonl")
    parser.add_argument("--step", type=int, metavar="N", help="the step to draw (default: the last)")
    parser.add_argument("--output", "-o", metavar="PICTURE", help="PNG, SVG or PDF (default: report.png by the log)")
    arguments = parser.parse_args(argv)
    log = find_log(arguments.run)
    beside_log = (Path() if is_stream(log) else log.parent) / "report.png"
    picture = arguments.output or (beside_log if can_draw() else None)
    if picture:
        STEP_PICTURE.check(picture, [log])

    run = read_run(log, arguments.step)
    validation = {} if is_stream(log) else read_validation(log)
    problem, sizes, number = run.problem, run.sizes[run.shown], run.steps[run.shown]
    lengths = SizeTable.joined(run.sizes)
    # A resumed run may have had other ranks or another budget, so only what fits now constrains the static layout.
    job = Job(problem)
    if (static := run_static([job], [sizes], largest_samples(lengths[problem.holds(lengths)]))) is None:
        raise DHPError(f"{run.path}: no static layout holds step {number}; choose another with --step")
    seconds = step_seconds(problem, sizes, run.plan)
    print(f"{run.path}: steps {run.steps[0]} to {run.steps[-1]}, {problem.ranks} ranks, solver {printable(run.solver)}")
    print(*describe_losses(run.losses, validation), *_summary(run, lengths), sep="\n")
    print(
        f"step {number}, predicted: {seconds:.3g} s and {idle_share(problem, sizes, run.plan):.1%} idle; the best "
        f"static layout ({static.layout()}) {static.step_seconds:.3g} s and "
        f"{static.idle_share:.1%} idle"
    )
    print(_savings(number, problem, sizes, run.plan))
    if not picture:
        print(f"no picture: {NEEDS_MATPLOTLIB}")
        return 0
    panels = [
        Panel(f"Best static layout: {static.layout()}", job, static.plans[0]),
        Panel("This run's plan", job, run.plan),
    ]
    title = f"Step {number} of {run.path}, measured at {run.times['schedule_seconds'][run.shown]:.3g} s"
    history = list(zip(run.steps, run.times["schedule_seconds"], run.times["predicted_seconds"], strict=True))
    losses = partial(draw_losses, run.losses, validation) if run.losses or validation else None
    draw_step(picture, title, sizes, panels, lengths, history, last_chart=losses)
    print(f"picture: {picture}")
    return 0


def _savings(number: int, problem: Problem, sizes: SizeTable, plan: Plan) -> str:
    groups = plan.groups()
    counts = [group.recompute for group in groups if group.recompute]
    recompute = (
        f"{len(counts)} recompute up to {max(counts)} of {problem.layers} layers, so "
        f"{recomputed_share(problem, sizes, plan):.1%} of the layers' forward work runs twice"
        if counts
        else "none recomputes by plan"
    )
    exchanges = sum(group.one_exchange for group in groups)
    shared = f"; shared prefixes save {plan.saved_tokens:,} tokens" if plan.saved_tokens else ""
    return f"step {number}, of {len(groups)} group(s): {recompute}; {exchanges} run their ring as one exchange{shared}"


def _summary(run: LoggedRun, lengths: SizeTable) -> Iterator[str]:
    if run.cut_short:
        yield "left out the last line, which is incomplete"
    yield lengths.describe()
    first = int(len(run.steps) > 1)  # the first step warms up
    times = {key: values[first:] for key, values in run.times.items()}
    total = times["seconds"].sum() or 1
    tokens = sum(sizes.total().tokens for sizes in run.sizes[first:])
    yield (
        f"measured{', after the first step' if first else ''}: {times['seconds'].mean():.3g} s a step, "
        f"{tokens / total:,.0f} tokens a second; waited {times['plan_wait_seconds'].sum() / total:.1%} of it for plans "
        f"and {times['data_wait_seconds'].sum() / total:.1%} for data"
    )
    measured, predicted = times["schedule_seconds"], times["predicted_seconds"]
    error = np.mean(np.abs(predicted - measured) / np.maximum(measured, 1e-9))
    yield (
        f"forward and backward: measured {measured.mean():.3g} s, predicted {predicted.mean():.3g} s; "
        f"mean error {error:.1%}"
    )
