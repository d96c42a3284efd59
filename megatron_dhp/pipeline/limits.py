"""Why a problem has no plan: which limit fails, and by how much."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from megatron_dhp.errors import DHPError
from megatron_dhp.pipeline.costs import Floats, MemoryExcess
from megatron_dhp.pipeline.problem import PipelineJob, Site
from megatron_dhp.pipeline.report import format_bytes
from megatron_dhp.pipeline.search import MAX_TABLE_BYTES, Cut, extend, trace_back

_TABLES_PER_SITE = 4  # of layers x layers: three sums in its costs, and its summary


def check_job(job: PipelineJob) -> None:
    """Refuse counts that no hardware could meet."""
    sites, layers = len(job.site_names), len(job.layers)
    if job.stages and job.stages < sites:
        raise DHPError(
            f"stages is {job.stages}, but each of the {sites} sites needs one: {sites - job.stages} too few; "
            "raise stages or drop a site"
        )
    stages = job.stages or sites
    needed = stages - 1 + job.min_first_stage_layers
    if needed > layers:
        first = f" (the first needs {job.min_first_stage_layers})" if job.min_first_stage_layers > 1 else ""
        raise DHPError(
            f"{stages} {'stages' if job.stages else 'sites'} need at least {needed} layers{first}, but the model has "
            f"{layers}: {needed - layers} too few; {'lower stages' if job.stages else 'drop a site'}"
        )


def check_sites(job: PipelineJob, sites: Sequence[Site]) -> None:
    """Refuse sites that have too few GPUs, or are too many. `sites` is the whole chain or a part of it."""
    if (table_bytes := _TABLES_PER_SITE * len(sites) * 8 * len(job.layers) ** 2) > MAX_TABLE_BYTES:
        raise DHPError(
            f"searching {len(job.layers)} layers at {len(sites)} sites takes {table_bytes / 1e9:.1f} GB, over the "
            f"limit of {MAX_TABLE_BYTES / 1e9:.0f} GB; merge layers, or plan the sites apart"
        )
    replicas = job.replicas or 1
    for site in sites:
        if site.gpus < replicas:
            raise DHPError(
                f"replicas is {replicas}, but site {site.name!r} has {site.gpus} GPUs: {replicas - site.gpus} too few; "
                "lower replicas"
            )
    room = sum(site.gpus // replicas for site in sites)
    if job.stages and len(sites) == len(job.site_names) and room < job.stages:
        raise _too_few_gpus(job, job.stages, room)


def explain_failure(job: PipelineJob, sites: Sequence[Site], incoming: Floats) -> DHPError:
    """The error for consecutive `sites` that cannot continue from the summary `incoming`."""
    chain = [MemoryExcess(job, site) for site in sites]
    summaries = _summaries(chain, incoming)
    excess = _acceptable(job, sites, summaries[-1])
    if np.isfinite(excess.min()):
        return _out_of_memory(chain, summaries, excess)
    reached = summaries[-1]
    if given := job.pre_partition:

        def reached_with(overlap: int) -> Floats:
            wider = replace(job, pre_partition=replace(given, overlap=overlap))
            return _summaries([MemoryExcess(wider, site) for site in sites], incoming)[-1]

        overlaps = range(len(job.layers) + 1)
        least = bisect_left(
            overlaps, True, key=lambda each: np.isfinite(_acceptable(job, sites, reached_with(each)).min())
        )
        if least in overlaps:
            return DHPError(
                f"no plan lies within the pre-partition: its overlap is {given.overlap} and must be at least {least}; "
                "raise it, or drop the pre-partition"
            )
        reached = reached_with(overlaps[-1])
    counts = np.flatnonzero(np.isfinite(reached[:, -1]))
    if job.stages and len(counts):
        return _too_few_gpus(job, job.stages, int(counts.max()))
    return DHPError(f"site {sites[0].name!r} cannot continue any pipeline in the summary; have it made again")


def _summaries(chain: Sequence[MemoryExcess], incoming: Floats) -> list[Floats]:
    summaries = [np.where(np.isfinite(incoming), 0.0, np.inf)]
    for costs in chain:
        summaries.append(extend(costs, summaries[-1]))
    return summaries


def _acceptable(job: PipelineJob, sites: Sequence[Site], summary: Floats) -> Floats:
    """The entries that count as success: at the end of the chain, only the whole model in the stages asked for."""
    if sites[-1].name != job.site_names[-1]:
        return summary
    kept = np.full_like(summary, np.inf)
    rows = job.stages or slice(None)
    kept[rows, -1] = summary[rows, -1]
    return kept


def _out_of_memory(chain: Sequence[MemoryExcess], summaries: Sequence[Floats], excess: Floats) -> DHPError:
    job, missing = chain[0].job, float(excess.min())
    cut = Cut(*map(int, np.unravel_index(excess.argmin(), excess.shape)))
    stages = []
    for costs, incoming in reversed(list(zip(chain, summaries, strict=False))):
        cut, spans = trace_back(costs, incoming, cut, missing)
        limit = costs.site.memory_bytes or np.inf
        stages += [(costs.describe(*span, None), limit) for span in spans]
    stage, limit = max(stages, key=lambda pair: pair[0].memory_bytes - pair[1])
    remedies = ["add memory"]
    if stage.first_layer < stage.last_layer:
        remedies.append("raise stages" if job.stages else "lower replicas" if (job.replicas or 1) > 1 else "add GPUs")
    if job.pre_partition:
        remedies.append("widen the pre-partition")
    return DHPError(
        f"no plan fits memory_bytes: the nearest is {format_bytes(missing)} over, where layers {stage.first_layer}-"
        f"{stage.last_layer} need {format_bytes(stage.memory_bytes)} and a GPU of site {stage.site!r} has "
        f"{format_bytes(limit)}; {' or '.join(remedies)}"
    )


def _too_few_gpus(job: PipelineJob, stages: int, room: int) -> DHPError:
    each = f" of {job.replicas} replicas" if job.replicas else ""
    return DHPError(
        f"stages is {stages}, but the sites can hold only {room}{each}: {stages - room} too many; "
        f"lower stages or add GPUs{', or widen the pre-partition' if job.pre_partition else ''}"
    )
