"""One site's part of the dynamic program.

A *summary* is a table `[stages, layers]` -> the least bottleneck of a pipeline that holds the model's first `layers`
layers in that many stages and has crossed the link into the next site; infinite where there is none. The sender adds
its own link, so the receiver needs to know nothing else. Stage costs meet only through the cut between them, and not
through each other's replicas, which is why a summary loses nothing.
"""

from typing import NamedTuple

import numpy as np

from megatron_dhp.errors import DHPError
from megatron_dhp.pipeline.costs import Floats, SiteCosts
from megatron_dhp.pipeline.problem import PipelineJob

_BLOCK_VALUES = 1 << 16  # stays in the processor's cache
MAX_TABLE_BYTES = 4e9
_MAX_COMPARISONS = 1e11  # of one site's search


class Cut(NamedTuple):
    """An entry of a summary: a point in the pipeline, by the stages and layers before it."""

    stages: int
    layers: int


class StageChoice(NamedTuple):
    """A stage: the layers from `start` to `stop - 1`, on this many slots."""

    start: int
    stop: int
    slots: int


def empty_summary(job: PipelineJob) -> Floats:
    """What the first site starts from."""
    summary = np.full((len(job.layers) + 1,) * 2, np.inf)
    summary[0, 0] = 0
    return summary


def extend(costs: SiteCosts, incoming: Floats) -> Floats:
    """The summary after this site has added at least one stage."""
    summary = np.full_like(incoming, np.inf)
    counts, starts = np.nonzero(np.isfinite(incoming))
    if not len(counts):
        return summary
    fewest, first_start = int(counts.min()), int(starts.min())
    limit = min(int(counts.max()) + costs.slots, costs.max_stages)
    layers = costs.layers.stop - first_start
    comparisons = layers**2 / 2 * min(limit - fewest, layers / 3) * costs.slots
    _check_size(costs, (limit + 1) * len(incoming) * costs.slots * 8, comparisons)
    # ready[s, l, g]: the least bottleneck on entering a stage after s stages, l layers and at most g of our slots.
    ready = np.repeat(incoming[: limit + 1, :, None], costs.slots, axis=2)
    for stop in range(first_start + 1, costs.layers.stop + 1):
        stages = np.ascontiguousarray(costs.stages_ending_at(stop)[:, ::-1])
        count = fewest
        while count < min(limit, stop):
            start = max(first_start, count)
            end = min(count + max(1, _BLOCK_VALUES // ((stop - start) * costs.slots)), limit, stop)
            best = _add_stage(ready[count:end, start:stop], stages[start:])
            summary[count + 1 : end + 1, stop] = best[:, -1]
            onward = ready[count + 1 : end + 1, stop, 1:]
            np.minimum(onward, np.maximum(best[:, :-1], costs.inner_cut[stop]), out=onward)
            count = end
    return np.maximum(summary, costs.outer_cut)


def _add_stage(ready: Floats, reversed_stages: Floats) -> Floats:
    """`[s, g - 1]` -> min over starts and over splits `a + r = g` of `max(ready[s, start, a], stage[start, r - 1])`.

    Both costs fall as slots are added, so a bottleneck T needs one slot, and one more for each value above T in either
    list. The best bottleneck on g slots is therefore the g-th largest value of the two lists together, and one sort
    answers every g. Pairing one list with the other reversed keeps exactly the larger half of their values.
    """
    paired = np.maximum(ready, reversed_stages)
    if reversed_stages.shape[1] == 1:  # every stage takes one slot: there is no split to choose
        return paired.min(axis=1)
    paired.sort(axis=2)
    return paired.min(axis=1)[:, ::-1]


def best_end(job: PipelineJob, summary: Floats) -> Cut | None:
    """The last site's choice: the whole model in the least time and, among equals, in the fewest stages."""
    layers = len(job.layers)
    counts = [job.stages] if job.stages else range(1, layers + 1)
    seconds, stages = min((job.iteration_seconds(count, summary[count, layers]), count) for count in counts)
    return Cut(stages, layers) if np.isfinite(seconds) else None


def trace_back(costs: SiteCosts, incoming: Floats, end: Cut, bottleneck: float) -> tuple[Cut, list[StageChoice]]:
    """Where this site begins, and its stages, if it is to reach `end` within `bottleneck`, as `extend` found it can.

    Of the ways to do so, take one with the fewest slots, and of those the most even in layers.
    """
    counts, cuts = np.ogrid[: end.stages + 1, : end.layers + 1]
    # A price is the slots used plus a fraction below 1: the sum of the stages' squared lengths.
    scale = 1 / (2 * end.layers**2)
    entry = np.where(incoming[counts, cuts] <= bottleneck, scale * cuts**2 / np.maximum(counts, 1), np.inf)
    ready = entry.copy()
    last_stage: dict[int, tuple[np.ndarray, np.ndarray]] = {}
    for stop in range(costs.layers.start + 1, end.layers + 1):
        too_slow = costs.stages_ending_at(stop) > bottleneck
        slots = np.where(too_slow[:, -1], np.inf, 1 + too_slow.sum(axis=1))
        prices = ready[:-1, :stop] + slots + scale * (stop - np.arange(stop)) ** 2
        last_stage[stop] = prices.argmin(axis=1), slots
        if costs.inner_cut[stop] <= bottleneck:
            ready[1:, stop] = np.minimum(entry[1:, stop], prices.min(axis=1))

    spans: list[StageChoice] = []
    while not spans or np.isinf(entry[end]):  # entering the site here is free, so it beats any further stage
        starts, slots = last_stage[end.layers]
        start = int(starts[end.stages - 1])
        spans.append(StageChoice(start, end.layers, int(slots[start])))
        end = Cut(end.stages - 1, start)
    return end, spans[::-1]


def _check_size(costs: SiteCosts, table_bytes: float, comparisons: float) -> None:
    if table_bytes > MAX_TABLE_BYTES:
        need = f"{table_bytes / 1e9:.1f} GB, over the limit of {MAX_TABLE_BYTES / 1e9:.0f} GB"
    elif comparisons > _MAX_COMPARISONS:
        need = f"{comparisons:.1e} comparisons, over the limit of {_MAX_COMPARISONS:.0e}"
    else:
        return
    raise DHPError(
        f"searching {len(costs.job.layers)} layers on the {costs.site.gpus} GPUs of site {costs.site.name!r} takes "
        f"{need}; give stages or replicas, merge layers, or count each node as one GPU"
    )
