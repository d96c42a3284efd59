"""The two steps that a site runs on its own. Summaries travel down the chain, and cuts travel back."""

import numpy as np

from megatron_dhp.errors import DHPError
from megatron_dhp.files import FilePath
from megatron_dhp.outputs import check_output
from megatron_dhp.pipeline.costs import Floats, SiteCosts
from megatron_dhp.pipeline.limits import check_job, check_sites, explain_failure
from megatron_dhp.pipeline.messages import (
    CUT,
    SUMMARY,
    CutMessage,
    output_kind,
    read_cut,
    read_summary,
    summary_digest,
    write_cut,
    write_summary,
)
from megatron_dhp.pipeline.plan import Launch, PipelinePlan
from megatron_dhp.pipeline.problem import PipelineJob, Site
from megatron_dhp.pipeline.search import best_end, empty_summary, extend, trace_back
from megatron_dhp.pipeline.solve import describe_stages


def neighbours(job: PipelineJob, site: Site) -> tuple[str | None, str | None]:
    """The names of the sites before and after this one."""
    chain = [None, *job.site_names, None]
    position = chain.index(site.name)
    return chain[position - 1], chain[position + 1]


def forward(job: PipelineJob, site: Site, summary_path: FilePath | None, output: FilePath) -> None:
    """Write this site's summary. The last site picks the best entry instead, and writes it as a cut for itself."""
    _, following = neighbours(job, site)
    check_output(output, output_kind(SUMMARY if following else CUT), [summary_path])
    _, incoming, summary = _search(job, site, summary_path)
    if following and np.isfinite(summary).any():
        write_summary(output, job, site.name, following, summary)
    elif not following and (end := best_end(job, summary)):
        choice = CutMessage(
            answers=summary_digest(summary),
            stages=end.stages,
            layers=end.layers,
            total_stages=end.stages,
            bottleneck_seconds=float(summary[end]),
            later_stages=(),
        )
        write_cut(output, job, site.name, site.name, choice)
    else:
        raise explain_failure(job, [site], incoming)


def backtrack(
    job: PipelineJob, site: Site, summary_path: FilePath | None, cut_path: FilePath, output: FilePath | None
) -> PipelinePlan:
    """This site's stages. Every site but the first also writes the cut for the site before it."""
    previous, following = neighbours(job, site)
    if previous and output is None:
        raise DHPError(f"give --output: site {site.name!r} must write a cut for {previous!r}")
    if output is not None and not previous:
        raise DHPError(f"drop --output: site {site.name!r} is the first, so it sends no cut")
    if output is not None:
        check_output(output, output_kind(CUT), [summary_path, cut_path])
    received = read_cut(cut_path, job, following or site.name, site.name)
    # Searching again keeps a site free of state, and shows whether anything changed between the two steps.
    costs, incoming, summary = _search(job, site, summary_path)
    if received.answers != summary_digest(summary):
        raise DHPError(
            f"{cut_path} answers another summary than site {site.name!r} makes now: the cut is stale, or the site "
            "file or --summary has changed; run forward again from this site on"
        )
    if summary[received.cut] > received.bottleneck_seconds:
        raise DHPError(f"{cut_path} asks for a cut that the summary did not offer; have its sender make it again")

    start, spans = trace_back(costs, incoming, received.cut, received.bottleneck_seconds)
    layout = (*((site.name, span.stop - span.start) for span in spans), *received.later_stages)
    if previous and output is not None:
        reply = CutMessage(
            answers=summary_digest(incoming),
            stages=start.stages,
            layers=start.layers,
            total_stages=received.total_stages,
            bottleneck_seconds=received.bottleneck_seconds,
            later_stages=layout if job.replicas else (),
        )
        write_cut(output, job, site.name, previous, reply)
    return PipelinePlan(
        iteration_seconds=job.iteration_seconds(received.total_stages, received.bottleneck_seconds),
        bottleneck_seconds=received.bottleneck_seconds,
        micro_batches=job.micro_batches,
        total_stages=received.total_stages,
        first_stage=start.stages,
        stages=tuple(describe_stages(costs, spans, None if previous else 0.0)),
        launch=Launch(replicas=job.replicas, stages=layout) if job.replicas and not previous else None,
    )


def _search(job: PipelineJob, site: Site, summary_path: FilePath | None) -> tuple[SiteCosts, Floats, Floats]:
    check_job(job)
    check_sites(job, [site])
    previous, _ = neighbours(job, site)
    if previous is None:
        if summary_path is not None:
            raise DHPError(f"{summary_path} is out of order: site {site.name!r} is the first; drop --summary")
        incoming = empty_summary(job)
    elif summary_path is None:
        raise DHPError(f"give --summary: site {site.name!r} starts from the summary of {previous!r}")
    else:
        incoming = read_summary(summary_path, job, previous, site.name)
    costs = SiteCosts(job, site)
    return costs, incoming, extend(costs, incoming)
