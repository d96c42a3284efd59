"""The problem, split into what all sites share (`PipelineJob`) and what each keeps to itself (`Site`)."""

import unicodedata
from dataclasses import dataclass
from itertools import accumulate
from typing import Annotated, TypeAlias

from pydantic import BeforeValidator

from megatron_dhp.config.values import Amount, Between, Positive, Wanted

MAX_LAYERS = 4096  # the search keeps tables of layers x layers
MAX_SITES = 256
MAX_GPUS = 65536  # of one site


def _normal_name(value: object) -> str:
    name = " ".join(str(value).split()) if type(value) in (str, int) else ""
    if not 0 < len(name) <= 100 or any(unicodedata.category(character) in ("Cc", "Cs") for character in name):
        raise ValueError("not a name")
    return unicodedata.normalize("NFC", name)  # sites type each other's names on different systems


SiteName: TypeAlias = Annotated[
    str, BeforeValidator(_normal_name), Wanted("a name of up to 100 characters, in quotes if it reads as yes or no")
]


@dataclass(frozen=True, kw_only=True)
class Layer:
    seconds: float  # forward and backward of one micro-batch, on one GPU of speed 1
    output_bytes: float
    parameter_bytes: float
    memory_bytes: float


@dataclass(frozen=True, kw_only=True)
class Link:
    bytes_per_second: Positive
    latency_seconds: Amount = 0.0


@dataclass(frozen=True, kw_only=True)
class Site:
    """A site, by the keys of its file."""

    name: SiteName
    gpus: Annotated[int, Between(1, MAX_GPUS)]
    speed: Positive = 1.0
    bytes_per_second: Positive
    memory_bytes: Positive | None = None  # of one GPU
    link_to_next: Link | None = None


@dataclass(frozen=True, kw_only=True)
class PrePartition:
    overlap: int  # layers that a site may take beyond its share, on either side
    shares: tuple[float, ...]


@dataclass(frozen=True, kw_only=True)
class PipelineJob:
    """The model and the rules of the pipeline, which every site knows."""

    layers: tuple[Layer, ...]
    micro_batches: int
    site_names: tuple[str, ...]
    stages: int | None
    replicas: int | None  # of every stage, as Megatron needs
    min_first_stage_layers: int
    pre_partition: PrePartition | None

    def layer_range(self, position: int) -> range:
        """The layers that the site at this place in the chain may hold."""
        count, sites = len(self.layers), len(self.site_names)
        start, stop = position, count - (sites - 1 - position)
        if self.pre_partition is None:
            return range(start, stop)
        shares, overlap = self.pre_partition.shares, self.pre_partition.overlap
        borders = [0]
        for done, share in enumerate(accumulate(shares), 1):
            border = round(count * (share / sum(shares)))
            borders.append(min(max(border, borders[-1] + 1), count - (sites - done)))
        return range(max(start, borders[position] - overlap), min(stop, borders[position + 1] + overlap))

    def iteration_seconds(self, stages: int, bottleneck_seconds: float) -> float:
        return (self.micro_batches + stages - 1) * bottleneck_seconds


@dataclass(frozen=True, kw_only=True)
class PipelineProblem:
    """A job, with every site of its chain."""

    job: PipelineJob
    sites: tuple[Site, ...]
