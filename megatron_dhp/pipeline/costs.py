"""What a stage costs at one site. A stage holds the layers `start` to `stop - 1`; a cut at `l` follows `l` layers."""

from collections.abc import Sequence
from functools import cached_property
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from megatron_dhp.pipeline.plan import Stage
from megatron_dhp.pipeline.problem import PipelineJob, Site

Floats: TypeAlias = NDArray[np.float64]


def _range_sums(values: Sequence[float]) -> Floats:
    """`[start, stop]` -> `sum(values[start:stop])`, without the cancellation of subtracting prefix sums."""
    return np.cumsum(np.triu(np.tile([0.0, *values], (len(values) + 1, 1)), 1), axis=1)


class SiteCosts:
    """Stage costs in seconds, infinite where a stage is not allowed.

    The search hands out `slots`. A slot is one GPU or, when every stage has the same replicas, one stage's GPUs.
    """

    def __init__(self, job: PipelineJob, site: Site) -> None:
        self.job, self.site = job, site
        position = job.site_names.index(site.name)
        later_sites = len(job.site_names) - 1 - position
        self.layers = job.layer_range(position)
        self.max_stages = (job.stages or len(job.layers)) - later_sites  # of the pipeline up to this site's end
        self.slots = min(site.gpus // job.replicas, len(self.layers)) if job.replicas else site.gpus

        cut_bytes = np.array([0.0, *(layer.output_bytes for layer in job.layers)])
        self.inner_cut: Floats = cut_bytes / site.bytes_per_second
        self.outer_cut: Floats = np.zeros_like(cut_bytes)
        if later_sites and site.link_to_next:
            self.outer_cut = cut_bytes / site.link_to_next.bytes_per_second + site.link_to_next.latency_seconds

    # Tables of layers x layers, made on first use: a search that is too large is refused before it pays for them.
    @cached_property
    def _seconds(self) -> Floats:
        return _range_sums([layer.seconds for layer in self.job.layers])

    @cached_property
    def _parameter_bytes(self) -> Floats:
        return _range_sums([layer.parameter_bytes for layer in self.job.layers])

    @cached_property
    def _memory_bytes(self) -> Floats:
        return _range_sums([layer.memory_bytes for layer in self.job.layers])

    def stages_ending_at(self, stop: int) -> Floats:
        """`[start, slots - 1]` -> the least cost of one stage on at most that many slots."""
        replicas = np.array([self.job.replicas]) if self.job.replicas else np.arange(1, self.slots + 1)
        # A further replica can cost more in all-reduce than it saves; a stage then leaves it unused.
        costs = np.minimum.accumulate(self._compute_seconds(stop, replicas), axis=1)
        costs[self._forbidden_starts(stop) | (self._excess_bytes(stop) > 0)] = np.inf
        return costs

    def describe(self, start: int, stop: int, slots: int, communication_seconds: float | None) -> Stage:
        replicas = self.job.replicas or slots
        return Stage(
            site=self.site.name,
            first_layer=start,
            last_layer=stop - 1,
            replicas=replicas,
            compute_seconds=float(self._compute_seconds(stop, np.array([replicas]))[start, 0]),
            communication_seconds=communication_seconds,
            memory_bytes=float(self._memory_bytes[start, stop]),
        )

    def _compute_seconds(self, stop: int, replicas: NDArray[np.int64]) -> Floats:
        work = self._seconds[:stop, stop, None] / (self.site.speed * replicas)
        reduced_bytes = 2 * (replicas - 1) / replicas * self._parameter_bytes[:stop, stop, None]
        return work + reduced_bytes / self.site.bytes_per_second / self.job.micro_batches

    def _forbidden_starts(self, stop: int) -> NDArray[np.bool_]:
        forbidden = np.arange(stop) < self.layers.start
        forbidden[0] |= stop < self.job.min_first_stage_layers
        return forbidden

    def _excess_bytes(self, stop: int) -> Floats:
        return np.maximum(self._memory_bytes[:stop, stop] - (self.site.memory_bytes or np.inf), 0)


class MemoryExcess(SiteCosts):
    """Costs with which the search finds the nearest miss: the bytes by which a stage overflows a GPU."""

    def __init__(self, job: PipelineJob, site: Site) -> None:
        super().__init__(job, site)
        self.slots = min(self.slots, len(self.layers))
        self.inner_cut = self.outer_cut = np.zeros_like(self.inner_cut)

    def stages_ending_at(self, stop: int) -> Floats:
        return np.where(self._forbidden_starts(stop), np.inf, self._excess_bytes(stop))[:, None]
