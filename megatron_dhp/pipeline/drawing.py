"""A plan as a picture: which layers each stage holds, beside what it costs."""

from pathlib import Path

from megatron_dhp.errors import DHPError
from megatron_dhp.files import FilePath, atomic_write
from megatron_dhp.pipeline.plan import PipelinePlan
from megatron_dhp.pipeline.report import headline, layer_label

_FORMATS = ("png", "svg", "pdf")


def draw_plan(plan: PipelinePlan, path: FilePath) -> None:
    file_format = Path(path).suffix.lower().lstrip(".")
    if file_format not in _FORMATS:
        raise DHPError(f"cannot draw to {path}: end its name in {', '.join('.' + each for each in _FORMATS)}")
    try:
        from matplotlib import colormaps
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator
    except ImportError:
        raise DHPError("drawing needs matplotlib; pip install 'megatron-dhp[report]'") from None

    stages = plan.stages
    rows = range(len(stages))
    sites = list(dict.fromkeys(stage.site for stage in stages))
    colours = [colormaps["tab10"](sites.index(stage.site) % 10) for stage in stages]
    figure = Figure(figsize=(11, 1.8 + 0.34 * len(stages)), layout="constrained")
    figure.suptitle(headline(plan))
    layers, times = figure.subplots(1, 2, sharey=True)

    lengths = [stage.last_layer - stage.first_layer + 1 for stage in stages]
    layers.barh(rows, lengths, left=[stage.first_layer for stage in stages], height=0.7, color=colours)
    labels = [
        f"{stage.site}: {layer_label(stage)} on {stage.replicas} GPU{'s' * (stage.replicas > 1)}" for stage in stages
    ]
    layers.set_yticks(rows, labels, parse_math=False)  # a dollar in a site's name is not TeX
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
    with atomic_write(path, "wb") as stream:
        figure.savefig(stream, format=file_format, dpi=110)
