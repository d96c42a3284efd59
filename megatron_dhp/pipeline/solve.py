"""Plan a whole chain in one process, with the steps that its sites would run apart."""

import math
import sys
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from megatron_dhp.pipeline.costs import Floats, SiteCosts
from megatron_dhp.pipeline.limits import check_job, check_sites, explain_failure
from megatron_dhp.pipeline.plan import Launch, PipelinePlan, Stage
from megatron_dhp.pipeline.problem import PipelineJob, PipelineProblem, Site
from megatron_dhp.pipeline.search import Cut, StageChoice, best_end, empty_summary, extend, trace_back


class _Search(NamedTuple):
    """A finished forward pass."""

    iteration_seconds: float
    end: Cut
    chain: list[SiteCosts]
    summaries: list[Floats]  # what each site starts from, and last what the chain ends with

    def preference(self) -> tuple[float, int, int]:
        return self.iteration_seconds, self.end.stages, self.chain[0].job.replicas or 0


def plan_pipeline(problem: PipelineProblem, *, megatron: bool = False) -> PipelinePlan:
    """The fastest pipeline. With `megatron`, or if the problem gives `replicas`, all stages have equal replicas."""
    job, sites = problem.job, problem.sites
    check_job(job)
    check_sites(job, sites)
    best = _best_equal_replicas(job, sites) if megatron and job.replicas is None else _search(job, sites)
    if best is None:
        raise explain_failure(job, sites, empty_summary(job))
    return _trace(best)


def describe_stages(costs: SiteCosts, spans: Sequence[StageChoice], link_seconds: float | None) -> list[Stage]:
    """One site's stages; `link_seconds` is the communication into the first."""
    arrivals = [link_seconds, *(float(costs.inner_cut[span.start]) for span in spans[1:])]
    return [costs.describe(*span, arrival) for span, arrival in zip(spans, arrivals, strict=True)]


def _best_equal_replicas(job: PipelineJob, sites: Sequence[Site]) -> _Search | None:
    """The best search over all replica counts, the most promising first."""
    best, most = None, min(site.gpus for site in sites)
    seconds = sum(layer.seconds for layer in job.layers)
    parameter_bytes = sum(layer.parameter_bytes for layer in job.layers)
    bounds = [(_lower_bound(job, sites, count, seconds, parameter_bytes), count) for count in range(1, most + 1)]
    for bound, replicas in sorted(bounds):
        if bound > (best.iteration_seconds if best else sys.float_info.max):
            break
        if replicas > most:
            continue
        found = _search(replace(job, replicas=replicas), sites)
        if found is None:  # more replicas leave fewer stages, so they have no plan either
            most = bisect_left(
                range(1, replicas), True, key=lambda count: not _search(replace(job, replicas=count), sites)
            )
        elif best is None or found.preference() < best.preference():
            best = found
    return best


def _search(job: PipelineJob, sites: Sequence[Site]) -> _Search | None:
    chain = [SiteCosts(job, site) for site in sites]
    summaries = [empty_summary(job)]
    for costs in chain:
        summaries.append(extend(costs, summaries[-1]))
    end = best_end(job, summaries[-1])
    return end and _Search(job.iteration_seconds(end.stages, float(summaries[-1][end])), end, chain, summaries)


def _trace(search: _Search) -> PipelinePlan:
    seconds, cut, chain, summaries = search
    job, bottleneck = chain[0].job, float(summaries[-1][cut])
    stages: list[Stage] = []
    for position, costs in reversed(list(enumerate(chain))):
        cut, spans = trace_back(costs, summaries[position], cut, bottleneck)
        link_seconds = float(chain[position - 1].outer_cut[cut.layers]) if position else 0.0
        stages = describe_stages(costs, spans, link_seconds) + stages
    sizes = tuple((stage.site, stage.last_layer - stage.first_layer + 1) for stage in stages)
    return PipelinePlan(
        iteration_seconds=seconds,
        bottleneck_seconds=bottleneck,
        micro_batches=job.micro_batches,
        total_stages=len(stages),
        first_stage=0,
        stages=tuple(stages),
        launch=Launch(replicas=job.replicas, stages=sizes) if job.replicas else None,
    )


def _lower_bound(
    job: PipelineJob, sites: Sequence[Site], replicas: int, seconds: float, parameter_bytes: float
) -> float:
    """The iteration if the fastest GPUs shared all work perfectly. It spares searching hopeless replica counts."""
    speeds = [site.speed for site in sites for _ in range(min(site.gpus // replicas, len(job.layers)))]
    speeds.sort(reverse=True)
    reduced_bytes = 2 * (replicas - 1) / replicas * parameter_bytes
    # Counted in seconds at speed 1, so an all-reduce weighs what its site could have computed meanwhile.
    work = seconds / replicas
    work += reduced_bytes / job.micro_batches * min(site.speed / site.bytes_per_second for site in sites)
    work *= 1 - 1e-9  # rounding must not lift the bound above a real plan
    bounds = [
        job.iteration_seconds(stages, work / speed)
        for stages, speed in enumerate(accumulate(speeds), 1)
        if len(sites) <= stages <= len(job.layers) and job.stages in (None, stages)
    ]
    return min(bounds, default=math.inf)
