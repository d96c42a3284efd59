"""Pictures of a step, rank by time, with the lengths behind it."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from megatron_dhp.files import FilePath
from megatron_dhp.pictures import PictureKind, fonts_for
from megatron_dhp.planner import Plan, Problem, SizeTable, group_seconds, step_seconds
from megatron_dhp.planner.timing import Span, idle_share, overhead_share, timeline, work_seconds

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_Colour = tuple[float, float, float, float]

_INCHES = (12, 7.2)
STEP_PICTURE = PictureKind("a picture of a step", lambda width, height: (width, height) == _INCHES)
_IDLE, _OVERHEAD, _SAMPLES, _WORK = "#f3c9c4", "#f08c2e", "#9aa5b1", "#1f6fb2"


def draw_step(
    path: FilePath,
    title: str,
    problem: Problem,
    sizes: SizeTable,
    plans: Mapping[str, Plan],
    lengths: SizeTable,
    history: Sequence[tuple[int, float, float]] = (),
) -> None:
    """Draws `plans` for the step of `sizes` side by side, under their captions, above the data's `lengths`.

    `history` has (step, measured seconds, predicted seconds) for each step of a run.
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
    classes = sorted({(group.degree - 1).bit_length() for plan in plans.values() for group in plan.groups()})
    colours = {rung: colormaps["YlGnBu"](0.22 + 0.7 * rung / max(classes[-1], 2)) for rung in classes}
    seconds = {caption: step_seconds(problem, sizes, plan) for caption, plan in plans.items()}
    panels = upper.subplots(1, len(plans), sharex=True, sharey=True, squeeze=False)[0]
    for axes, (caption, plan) in zip(panels, plans.items(), strict=True):
        _draw_plan(axes, problem, sizes, plan, seconds[caption], colours)
        idle, overhead = idle_share(problem, sizes, plan), overhead_share(problem, sizes, plan)
        axes.set_title(f"{caption}\n{seconds[caption]:.4g} s, {idle:.1%} idle, {overhead:.1%} overhead", fontsize=11)
    panels[0].set(xlim=(0, 1.01 * max(seconds.values())), ylim=(problem.ranks - 0.5, -0.5))
    panels[0].set_ylabel("rank, in the first pipeline stage" if problem.pipeline_stages > 1 else "rank")
    keys = [Patch(color=colour, label=_class_name(rung)) for rung, colour in colours.items()]
    keys += [Patch(color=_OVERHEAD, label="overhead"), Patch(color=_IDLE, label="idle")]
    upper.legend(handles=keys, loc="outside right center", frameon=False)

    charts = lower.subplots(1, 2 if history else 1, squeeze=False)[0]
    _draw_lengths(charts[0], problem, lengths)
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
    axes: "Axes", problem: Problem, sizes: SizeTable, plan: Plan, seconds: float, colours: Mapping[int, _Colour]
) -> None:
    from matplotlib.collections import PolyCollection
    from matplotlib.ticker import MaxNLocator, MultipleLocator

    work = work_seconds(problem.cost, sizes)
    corners, fills, overheads = [], [], []
    for block in _blocks(problem, sizes, plan):
        group, ranks = block.group, np.sort(block.group.ranks)
        # Overhead is spread all through a pass. It is drawn at the end.
        useful = work[list(group.samples)].sum() / group.degree / (group_seconds(problem, sizes, group) or 1)
        border = block.start + useful * (block.end - block.start)
        for run in np.split(ranks, np.flatnonzero(np.diff(ranks) > 1) + 1):
            top, bottom = run[0] - 0.5, run[-1] + 0.5
            corners.append([(block.start, top), (block.end, top), (block.end, bottom), (block.start, bottom)])
            overheads.append([(border, top), (block.end, top), (block.end, bottom), (border, bottom)])
            fills.append(colours[(group.degree - 1).bit_length()])
    axes.axvspan(0, seconds, color=_IDLE, linewidth=0, zorder=0)
    axes.add_collection(PolyCollection(corners, facecolors=fills, linewidths=0))
    axes.add_collection(PolyCollection(overheads, facecolors=_OVERHEAD, linewidths=0))
    outline = min(0.6, 40 / problem.ranks)
    axes.add_collection(PolyCollection(corners, facecolors="none", edgecolors="white", linewidths=outline))
    axes.set_xlabel("predicted seconds")
    node = problem.node_of.count(problem.node_of[0])
    by_node = 2 < problem.ranks / node <= 12
    axes.yaxis.set_major_locator(MultipleLocator(node) if by_node else MaxNLocator(integer=True, min_n_ticks=1))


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
