"""The answer: stages, and how to launch them."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import groupby

from megatron_dhp.errors import DHPError


@dataclass(frozen=True, kw_only=True)
class Launch:
    """A pipeline of equal replicas, in Megatron's terms."""

    replicas: int
    stages: tuple[tuple[str, int], ...]  # each stage's site and number of layers

    @property
    def world_size(self) -> int:
        return self.replicas * len(self.stages)

    def flags(self) -> list[str]:
        flags = ["--pipeline-model-parallel-size", str(len(self.stages))]
        if len(self.stages) > 1:
            decoder = "|".join(f"t*{layers}" for _, layers in self.stages)
            flags += ["--pipeline-model-parallel-layout", f"E,{decoder},L"]
        return flags

    def site_ranks(self) -> dict[str, range]:
        """The global ranks of each site: one block, as the stage changes slowest in Megatron's default order."""
        ranks, first = {}, 0
        for site, stages in groupby(site for site, _ in self.stages):
            ranks[site] = range(first, first + self.replicas * len(list(stages)))
            first = ranks[site].stop
        return ranks

    def to_json(self) -> dict[str, object]:
        ranks = [{"site": site, "first_rank": own[0], "last_rank": own[-1]} for site, own in self.site_ranks().items()]
        return {"flags": self.flags(), "world_size": self.world_size, "replicas": self.replicas, "ranks": ranks}


@dataclass(frozen=True, kw_only=True)
class Stage:
    """One stage of a plan. Layers count from 0, and both ends are included. Times are per micro-batch."""

    site: str
    first_layer: int
    last_layer: int
    replicas: int
    compute_seconds: float
    communication_seconds: float | None  # into this stage; None where the link is another site's secret
    memory_bytes: float

    @property
    def seconds(self) -> float:
        return max(self.compute_seconds, self.communication_seconds or 0.0)


@dataclass(frozen=True, kw_only=True)
class PipelinePlan:
    """A whole pipeline, or the part of it that one site knows."""

    iteration_seconds: float
    bottleneck_seconds: float
    micro_batches: int
    total_stages: int
    first_stage: int  # the place of stages[0] in the pipeline
    stages: Sequence[Stage]
    launch: Launch | None  # where all stages have equal replicas by rule, and all cuts are known

    def megatron_flags(self) -> list[str]:
        """The words to add to Megatron-LM's command line."""
        if self.launch is None:
            raise DHPError("Megatron needs equal replicas in all stages; plan with --megatron, or give replicas")
        return self.launch.flags()

    def to_json(self) -> dict[str, object]:
        """What `--json` prints."""
        document = {"version": 1, **asdict(self), "stages": [asdict(stage) for stage in self.stages]}
        del document["launch"]
        return document | ({"megatron": self.launch.to_json()} if self.launch else {})
