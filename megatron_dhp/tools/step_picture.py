"""Pictures of a step, rank by time, with the lengths behind it."""

import textwrap
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from megatron_dhp.files import FilePath
from megatron_dhp.pictures import PictureKind, fonts_for
from megatron_dhp.planner import Plan, Problem, SizeTable, group_seconds, step_seconds
from megatron_dhp.planner.timing import Span, timeline, work_seconds
from megatron_dhp.tools.jobs import Job

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_Colour = tuple[float, float, float, float]

_INCHES = (12, 7.2)
STEP_PICTURE = PictureKind("a picture of a step", lambda width, height: (width, height) == _INCHES)
_IDLE, _OVERHEAD, _SAMPLES, _WORK = "#f3c9c4", "#f08c2e", "#9aa5b1", "#1f6fb2"
_RECOMPUTE, _UNUSED_LOGITS, _ONE_EXCHANGE = "#a23b9c", "#6b6b6b", "...."


class Panel(NamedTuple):
    """One way to run the step."""

    caption: str
    job: Job
    plan: Plan


def draw_step(
    path: FilePath,
    title: str,
    sizes: SizeTable,
    shown: Sequence[Panel],
    lengths: SizeTable,
    history: Sequence[tuple[int, float, float]] = (),
    last_chart: Callable[["Axes"], None] | None = None,
) -> None:
    """Draws the step of `sizes` in each of the ways `shown`, side by side, above the data's `lengths`.

    `history` has (step, measured seconds, predicted seconds) for each step of a run. `last_chart` draws one more
    chart in the lower row.
    """
    from matplotlib import colormaps
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    figure = Figure(figsize=_INCHES, layout="constrained")
    fonts = fonts_for(title)
    title = title if fonts else title.encode("ascii", "backslashreplace").decode()
    figure.suptitle(textwrap.fill(title, 120), fontfamily=fonts, parse_math=False)  # a dollar in a path is not TeX
    upper, lower = figure.subfigures(2, 1, height_ratios=(5, 2), squeeze=False)[:, 0]
    # Degrees are coloured in classes that end at powers of two: 1, 2, 3-4, 5-8, ...
    groups = [group for panel in shown for group in panel.plan.groups()]
    classes = sorted({(group.degree - 1).bit_length() for group in groups})
    colours = {rung: colormaps["YlGnBu"](0.22 + 0.7 * rung / max(classes[-1], 2)) for rung in classes}
    seconds = [step_seconds(job.problem, job.priced(sizes), plan) for _, job, plan in shown]
    panels = upper.subplots(1, len(shown), sharex=True, squeeze=False)[0]
    for axes, (caption, job, plan), taken in zip(panels, shown, seconds, strict=True):
        _draw_plan(axes, job, sizes, plan, taken, colours)
        idle, overhead, extra = job.time_shares(sizes, plan)
        figures = f"{taken:.4g} s: {idle:.0%} idle, {overhead:.0%} overhead, {extra:.0%} extra"
        axes.set_title(f"{caption}\n{figures}", fontsize=10)
    panels[0].set(xlim=(0, 1.01 * max(seconds)))
    panels[0].set_ylabel("rank, in the first pipeline stage" if shown[0].job.problem.pipeline_stages > 1 else "rank")
    keys = [Patch(color=colour, label=_class_name(rung)) for rung, colour in colours.items()]
    if any(group.one_exchange for group in groups):
        keys.append(Patch(facecolor=_SAMPLES, edgecolor="white", hatch=_ONE_EXCHANGE, label="one exchange"))
    keys.append(Patch(color=_RECOMPUTE, label="recompute"))
    if any(panel.job.setup.full_logits for panel in shown):
        keys.append(Patch(color=_UNUSED_LOGITS, label="unused logits"))
    keys += [Patch(color=_OVERHEAD, label="overhead"), Patch(color=_IDLE, label="idle")]
    upper.legend(handles=keys, loc="outside right center", frameon=False)

    charts = lower.subplots(1, 1 + bool(history) + bool(last_chart), squeeze=False)[0]
    if last_chart:
        last_chart(charts[-1])
    _draw_lengths(charts[0], shown[-1].job.problem, lengths)
    if history:
        _draw_history(charts[1], history)
    for axes in (*panels, *charts):
        axes.spines[["top", "right"]].set_visible(False)
    STEP_PICTURE.save(figure, path)


def _class_name(rung: int) -> str:
    return ("1 rank", "2 ranks")[rung] if rung < 2 else f"{2 ** (rung - 1) + 1} to {2**rung} ranks"


def _blocks(problem: Problem, sizes: SizeTable, plan: Plan) -> list[Span]:
    """The first stage's passes. Without a pipeline a backward pass follows its forward at once, and they are joined."""
    spans = [span for span in timeline(problem, sizes, plan) if span.stage == 0]
    if problem.pipeline_stages > 1:
        return spans
    ends = {span.group: span.end for span in spans if span.backward}
    return [span._replace(end=ends[span.group]) for span in spans if not span.backward]


def _draw_plan(
    axes: "Axes", job: Job, sizes: SizeTable, plan: Plan, seconds: float, colours: Mapping[int, _Colour]
) -> None:
    from matplotlib.collections import PolyCollection
    from matplotlib.ticker import MaxNLocator, MultipleLocator

    problem, priced = job.problem, job.priced(sizes)
    outlines, strips, exchanges = [], [], []
    fills: list[_Colour | str] = []
    blocks = _blocks(problem, priced, plan)
    for block, work in zip(blocks, job.work_of(sizes, [block.group for block in blocks]), strict=True):
        group, ranks = block.group, np.sort(block.group.ranks)
        # The kinds of work are spread all through a pass. They are drawn one after another.
        shares = np.cumsum([0, *work]) / (group_seconds(problem, priced, group) or 1)
        borders = [*(block.start + shares * (block.end - block.start)), block.end]
        kinds = (colours[(group.degree - 1).bit_length()], _RECOMPUTE, _UNUSED_LOGITS, _OVERHEAD)
        for run in np.split(ranks, np.flatnonzero(np.diff(ranks) > 1) + 1):
            top, bottom = run[0] - 0.5, run[-1] + 0.5
            outlines.append(_box(block.start, block.end, top, bottom))
            strips += [_box(left, right, top, bottom) for left, right in pairwise(borders)]
            fills += kinds
            if group.one_exchange:
                exchanges.append(_box(borders[0], borders[1], top, bottom))
    axes.axvspan(0, seconds, color=_IDLE, linewidth=0, zorder=0)
    axes.add_collection(PolyCollection(strips, facecolors=fills, linewidths=0))
    axes.add_collection(PolyCollection(exchanges, hatch=_ONE_EXCHANGE, linewidths=0, facecolors="none", edgecolors="w"))
    axes.add_collection(
        PolyCollection(outlines, linewidths=min(0.6, 40 / problem.ranks), facecolors="none", edgecolors="w")
    )
    axes.set_ylim(problem.ranks - 0.5, -0.5)
    axes.set_xlabel("predicted seconds")
    node = problem.node_of.count(problem.node_of[0])
    by_node = 2 < problem.ranks / node <= 12
    axes.yaxis.set_major_locator(MultipleLocator(node) if by_node else MaxNLocator(integer=True, min_n_ticks=1))


def _box(left: float, right: float, top: float, bottom: float) -> list[tuple[float, float]]:
    return [(left, top), (right, top), (right, bottom), (left, bottom)]


def _draw_lengths(axes: "Axes", problem: Problem, lengths: SizeTable) -> None:
    from matplotlib.ticker import MaxNLocator, NullFormatter, PercentFormatter

    tokens = lengths.tokens
    low = np.floor(np.log2(tokens.min()))
    high = max(np.ceil(np.log2(tokens.max())), low + 1)
    edges = 2 ** np.linspace(low, high, int(high - low) * max(1, int(12 / (high - low))) + 1)
    work = work_seconds(problem.cost, lengths)
    axes.stairs(np.histogram(tokens, edges)[0] / len(tokens), edges, fill=True, color=_SAMPLES, label="of samples")
    shares = np.histogram(tokens, edges, weights=work)[0] / (work.sum() or 1)
    axes.stairs(shares, edges, color=_WORK, linewidth=2, label="of compute")
    axes.set(xscale="log", xlabel="tokens in a sample", ylabel="share")
    axes.set_xticks(2 ** np.arange(low, high + 1, 1 + (high - low) // 12))
    axes.xaxis.set_major_formatter(lambda value, _: f"{value / 1024:g}k" if value >= 1024 else f"{value:g}")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.tick_params(which="minor", bottom=False)
    axes.yaxis.set_major_locator(MaxNLocator(4, steps=(1, 2, 5, 10)))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.legend(frameon=False)


def _draw_history(axes: "Axes", history: Sequence[tuple[int, float, float]]) -> None:
    from matplotlib.ticker import MaxNLocator

    steps, measured, predicted = zip(*history, strict=True)
    marker = "o" if len(steps) <= 50 else None
    axes.plot(steps, measured, color=_WORK, marker=marker, markersize=3, label="measured")
    axes.plot(steps, predicted, color=_SAMPLES, marker=marker, markersize=3, linestyle="--", label="predicted")
    axes.set(xlabel="step (forward and backward)", ylabel="seconds", ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.legend(frameon=False)
