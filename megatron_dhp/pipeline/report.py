"""A plan as text, and as a picture of the layers that each stage holds beside what it costs."""

import shlex
import unicodedata
from collections.abc import Sequence

from megatron_dhp.errors import DHPError
from megatron_dhp.files import FilePath
from megatron_dhp.pictures import PictureKind, fonts_for
from megatron_dhp.pipeline.plan import Launch, PipelinePlan, Stage
from megatron_dhp.pipeline.problem import Site

_MOST_STAGES_DRAWN = 256
_WIDTH_INCHES, _MARGIN_INCHES, _STAGE_INCHES = 11, 1.8, 0.34


def _is_picture_size(width: float, height: float) -> bool:
    stages = (height - _MARGIN_INCHES) / _STAGE_INCHES
    return width == _WIDTH_INCHES and stages > 0.5 and abs(stages - round(stages)) < 0.04  # to the pixel


PICTURE = PictureKind("a picture of a pipeline", _is_picture_size)


def format_bytes(count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.4g} {unit}"
    return f"{count:.4g} bytes"


def format_plan(plan: PipelinePlan, sites: Sequence[Site]) -> str:
    rows = [("stage", "site", "layers", "replicas", "compute", "communication", "memory")]
    for index, stage in enumerate(plan.stages, plan.first_stage):
        arrival = stage.communication_seconds
        rows.append(
            (
                str(index),
                stage.site,
                _layer_label(stage),
                str(stage.replicas),
                _format_seconds(stage.compute_seconds),
                "-" if arrival is None or index == 0 else _format_seconds(arrival),
                format_bytes(stage.memory_bytes),
            )
        )
    widths = [max(map(_columns, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(cell + " " * (width - _columns(cell)) for cell, width in zip(row, widths, strict=True)).rstrip()
        for row in rows
    ]
    used = (
        f"{site.name} {sum(stage.replicas for stage in plan.stages if stage.site == site.name)} of {site.gpus}"
        for site in sites
    )
    lines += ["", _headline(plan), f"Bottleneck: {_bottleneck(plan)}", f"GPUs used: {', '.join(used)}"]
    if plan.launch:
        lines += ["", *_launch_lines(plan.launch)]
    return "\n".join(lines)


def draw_plan(plan: PipelinePlan, path: FilePath) -> None:
    PICTURE.check(path)
    if len(plan.stages) > _MOST_STAGES_DRAWN:
        raise DHPError(f"a picture holds up to {_MOST_STAGES_DRAWN} stages, not {len(plan.stages)}; drop --draw")
    from matplotlib import colormaps
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    stages = plan.stages
    rows = range(len(stages))
    sites = list(dict.fromkeys(stage.site for stage in stages))
    colours = [colormaps["tab10"](sites.index(stage.site) % 10) for stage in stages]
    figure = Figure(figsize=(_WIDTH_INCHES, _MARGIN_INCHES + _STAGE_INCHES * len(stages)), layout="constrained")
    figure.suptitle(_headline(plan))
    layers, times = figure.subplots(1, 2, sharey=True)

    lengths = [stage.last_layer - stage.first_layer + 1 for stage in stages]
    layers.barh(rows, lengths, left=[stage.first_layer for stage in stages], height=0.7, color=colours)
    # A name that no installed font can draw gives way to the site's place in the chain.
    names = {site: site if fonts_for(site) else f"site {place}" for place, site in enumerate(sites, 1)}
    labels = [f"{names[stage.site]}: {_layer_label(stage)} on {_gpus(stage.replicas)}" for stage in stages]
    # A dollar in a site's name is not TeX.
    layers.set_yticks(rows, labels, parse_math=False, fontfamily=fonts_for("".join(labels)))
    layers.set(xlabel="layers", xlim=(0, stages[-1].last_layer + 1), ylim=(len(stages) - 0.4, -0.6))
    layers.xaxis.set_major_locator(MaxNLocator(integer=True))

    compute = [stage.compute_seconds * 1e3 for stage in stages]
    communication = [(stage.communication_seconds or 0) * 1e3 for stage in stages]
    times.barh([row + 0.12 for row in rows], compute, height=0.46, color=colours, label="compute (a colour per site)")
    times.barh([row - 0.24 for row in rows], communication, height=0.22, color="0.2", label="communication into it")
    times.axvline(plan.bottleneck_seconds * 1e3, color="crimson", linestyle="--", label="bottleneck")
    times.set(xlabel="milliseconds per micro-batch", xlim=(0, None))
    times.tick_params(left=False)
    for axes in (layers, times):
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower right", ncols=3, frameon=False)
    PICTURE.save(figure, path)


def _format_seconds(seconds: float) -> str:
    return f"{seconds:.4g} s" if seconds >= 1 else f"{seconds * 1e3:.4g} ms"


def _layer_label(stage: Stage) -> str:
    return str(stage.first_layer) + (f"-{stage.last_layer}" if stage.last_layer > stage.first_layer else "")


def _headline(plan: PipelinePlan) -> str:
    return (
        f"Predicted iteration: {_format_seconds(plan.iteration_seconds)} = ({plan.micro_batches} micro-batches + "
        f"{plan.total_stages} stages - 1) x {_format_seconds(plan.bottleneck_seconds)}"
    )


def _gpus(count: int) -> str:
    return "1 GPU" if count == 1 else f"{count} GPUs"


def _columns(text: str) -> int:
    """Its width in a terminal, where a CJK character takes two columns."""
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)


def _bottleneck(plan: PipelinePlan) -> str:
    for offset, stage in enumerate(plan.stages):
        index = plan.first_stage + offset
        if stage.communication_seconds and stage.communication_seconds >= plan.bottleneck_seconds:
            sender = plan.stages[offset - 1].site
            path = f"the network of {sender}" if sender == stage.site else f"the link from {sender} to {stage.site}"
            return f"{path}, into stage {index}"
        if stage.compute_seconds >= plan.bottleneck_seconds:
            return f"compute of stage {index} at {stage.site}"
    return "another site, or a link between sites"


def _launch_lines(launch: Launch) -> list[str]:
    return [
        f"Launch Megatron on {launch.world_size} ranks, {launch.replicas} to a stage, with:",
        f"  {shlex.join(launch.flags())}",
        "Rank order:",
        *(f"  {site}: ranks {ranks[0]}-{ranks[-1]}" for site, ranks in launch.site_ranks().items()),
    ]
