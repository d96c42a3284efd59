"""The setups from which DHP and Megatron each take their best: TP sizes, recompute and splits of the layers."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from megatron_dhp.errors import DHPError
from megatron_dhp.planner import DEVICES, CostModel, ModelShape, SizeTable, estimate_cost, match_device
from megatron_dhp.planner.builder import (
    NO_BUDGET,
    BudgetOrigin,
    Parallelism,
    budget_for_longest,
    build_problem,
    choose_budget,
    degree_of_longest,
)
from megatron_dhp.planner.layer_split import StageMemory, choose_stage_layers, even_stage_layers
from megatron_dhp.planner.models import Model
from megatron_dhp.planner.profile import Profile
from megatron_dhp.planner.shapes import DELTA, WINDOWED
from megatron_dhp.tools.jobs import (
    Job,
    Setup,
    as_megatron_runs,
    in_same_memory,
    recompute_counts,
    rescaled,
    with_all_rows_supervised,
)
from megatron_dhp.tools.simulate.cluster import Cluster

_SAMPLES_FOR_SPLIT = 20_000


@dataclass(frozen=True, kw_only=True)
class Choices:
    """What the user has fixed. Both sides keep it."""

    tensor_parallel: int | None = None
    recompute: Literal["auto", "off", "full"] = "auto"
    stage_layers: tuple[int, ...] = ()
    max_tokens_per_rank: int | None = None
    within_node: float | None = None  # GB/s
    between_nodes: float | None = None

    def check(self, model: Model, cluster: Cluster) -> None:
        if self.tensor_parallel or not cluster.tensor_parallel_sizes(model.shape):
            cluster.parallelism(replace(model.shape, tensor_parallel=self.tensor_parallel or 1))
        split, layers, stages = self.stage_layers, model.shape.layers, cluster.pipeline_stages
        if split and (len(split) != stages or sum(split) != layers or min(split) < cluster.virtual_stages):
            raise DHPError(
                f"--stage-layers is {','.join(map(str, split))}; give --pp {stages} counts of at least "
                f"{cluster.virtual_stages} that add up to the model's {layers} layers"
            )


class Sides(NamedTuple):
    dhp: list[Job]
    megatron: list[Job]  # none, if its logits leave no room
    budget_origin: BudgetOrigin
    trains_with_profile: bool  # it was measured on this very layout


def build_sides(model: Model, cluster: Cluster, choices: Choices, sizes: SizeTable, profile: Profile | None) -> Sides:
    jobs = _Jobs(model, cluster, choices, sizes, profile)
    if profile is None and choices.max_tokens_per_rank is None and cluster.device != "cpu":
        sides = jobs.from_memory()
    else:
        sides = jobs.from_one_budget()
    return sides._replace(megatron=[_with_heads_split(job, model.shape) for job in sides.megatron])


def _with_heads_split(job: Job, shape: ModelShape) -> Job:
    """Megatron runs delta nets and windows by an all-to-all of the whole group, which must divide their heads."""
    if not shape.layers_with(DELTA, WINDOWED):
        return job
    shape, cost = job.setup.applied_to(shape), job.problem.cost
    heads, channels = shape.kv_heads_per_rank if shape.window else 0, 0.0
    if delta := shape.delta:
        heads = math.gcd(heads, delta.key_heads // shape.tensor_parallel)
        channels = shape.layers_with(DELTA) * (delta.projected + delta.values) / shape.tensor_parallel
    # In its favour, half of them travel forward and backward, as in a pair within a node.
    seconds = channels * shape.bytes_per_value / cost.bytes_per_second_within_node
    cost = replace(cost, state_bytes_per_sample=0.0, tokens_per_sample_in_group=0, seconds_per_token_in_group=seconds)
    return replace(job, problem=replace(job.problem, cost=cost), split_heads=heads)


@dataclass(frozen=True)
class _Jobs:
    model: Model
    cluster: Cluster
    choices: Choices
    sizes: SizeTable
    profile: Profile | None

    def from_memory(self) -> Sides:
        """Each setup has the budget that its memory gives."""
        fixed = self.choices.tensor_parallel
        tp_sizes = [fixed] if fixed else self.cluster.tensor_parallel_sizes(self.model.shape)
        dhp: list[Job] = []
        megatron: list[Job] = []
        no_room = DHPError("no setup was tried")
        for side, full_logits in ((megatron, True), (dhp, False)):
            for setup in self._setups(tp_sizes, full_logits=full_logits):
                try:
                    side.append(self._job(setup)[0])
                except DHPError as error:
                    no_room = error
        if not dhp:
            raise no_room
        return Sides(_distinct(dhp), _distinct(megatron), BudgetOrigin.ESTIMATED, False)

    def from_one_budget(self) -> Sides:
        """A budget or a profile holds for one TP size and one way to run the encoder, so both sides keep those."""
        shape, profile, full = self.model.shape, self.profile, self.choices.recompute == "full"
        tp = profile.shape.tensor_parallel if profile else self.choices.tensor_parallel or 1
        encoder = Setup.of(profile.shape).recomputes_encoder if profile else full and shape.vision is not None
        own = Setup(tp, shape.layers * full, encoder)
        job, origin = self._job(own)
        base = job
        if origin is not BudgetOrigin.MEASURED and (self.choices.max_tokens_per_rank or self.cluster.device == "cpu"):
            # Megatron is granted as many rows, though their logits take more memory.
            base = self._job(own._replace(full_logits=True), job.problem.max_tokens_per_rank)[0]
        setups = [own._replace(recomputed_layers=count, full_logits=True) for count in self._counts(full_logits=True)]
        peers = in_same_memory(base.problem, base.setup.applied_to(shape), setups)
        return Sides([job], list(peers), origin, self._own_profile(own) is not None)

    def _counts(self, *, full_logits: bool) -> list[int]:
        """The counts of wholly recomputed layers that a side may choose. DHP has its plans for those in between."""
        layers = self.model.shape.layers
        if self.choices.recompute != "auto":
            return [layers if self.choices.recompute == "full" else 0]
        chunks = self.cluster.pipeline_stages * self.cluster.virtual_stages
        return recompute_counts(layers, chunks) if full_logits else [0, layers]

    def _setups(self, tp_sizes: list[int], *, full_logits: bool) -> Iterator[Setup]:
        vision, recompute = self.model.shape.vision, self.choices.recompute
        encoder = [recompute == "full" and vision is not None]
        if recompute == "auto" and vision is not None and vision.trainable:
            encoder.append(True)
        even = [False] if self.choices.stage_layers or self.cluster.pipeline_stages == 1 else [False, True]
        return itertools.starmap(
            Setup, itertools.product(tp_sizes, self._counts(full_logits=full_logits), encoder, [full_logits], even)
        )

    def _job(self, setup: Setup, given: int | None = None) -> tuple[Job, BudgetOrigin]:
        cluster, choices, shape = self.cluster, self.choices, setup.applied_to(self.model.shape)
        plans = choices.recompute == "auto" and not setup.full_logits
        parallelism = replace(cluster.parallelism(shape), plans_recompute=plans)
        split = self._stage_layers(setup, parallelism)
        parallelism = replace(parallelism, stage_layers=split)
        memory = cluster.memory(replace(self.model, shape=shape), split)
        if (measured := self._own_profile(setup)) and memory:
            memory = memory._replace(capacity_bytes=measured.memory.get("capacity_bytes", memory.capacity_bytes))
        given = given or choices.max_tokens_per_rank
        budget = choose_budget(shape, parallelism, given=given, memory=memory, profile=measured)
        problem = build_problem(shape, parallelism, cluster.device, budget, self.profile)
        if budget is NO_BUDGET:
            longest = self.sizes[problem.loads_alone(self.sizes, degree_of_longest(problem)).argmax()]
            budget = budget_for_longest(problem, [longest])
            problem = build_problem(shape, parallelism, cluster.device, budget, self.profile)
        problem = replace(problem, cost=self._with_links(problem.cost))
        single_pass = rescaled(problem.cost, shape, setup.without_recompute())
        return Job(as_megatron_runs(problem) if setup.full_logits else problem, setup, single_pass), budget.origin

    def _stage_layers(self, setup: Setup, parallelism: Parallelism) -> tuple[int, ...]:
        """The split that training would choose. Megatron's has no limit but the budget that it leaves."""
        cluster, choices, shape = self.cluster, self.choices, setup.applied_to(self.model.shape)
        stages, virtual, given = cluster.pipeline_stages, cluster.virtual_stages, choices.max_tokens_per_rank
        if choices.stage_layers or setup.even_stages or stages == 1:
            return choices.stage_layers or even_stage_layers(shape.layers, stages, virtual)
        most = None
        if cluster.device != "cpu" and (given or not setup.full_logits):
            memory = StageMemory(
                shape=shape,
                parallelism=parallelism,
                optimizer_shards=cluster.pool_size(shape),
                experts=self.model.experts,
                expert_parallel=cluster.expert_parallel,
                capacity_bytes=DEVICES[cluster.device].memory_bytes,
            )
            most = memory.most_layers(given)
        cost = self.profile.cost if self.profile else estimate_cost(shape, cluster.device)
        sizes = self.sizes[:: -(-len(self.sizes) // _SAMPLES_FOR_SPLIT)]
        sizes = with_all_rows_supervised(sizes) if setup.full_logits else sizes
        return choose_stage_layers(cost, sizes, shape.layers, stages, virtual_stages=virtual, most_layers=most)

    def _own_profile(self, setup: Setup) -> Profile | None:
        """Measured memory holds only for the layout and the device that it was measured on."""
        cluster, profile = self.cluster, self.profile
        if profile is None or match_device(profile.device) != (cluster.device, True):
            return None
        layout = {
            "pool_ranks": cluster.pool_size(setup.applied_to(self.model.shape)),
            "pipeline_model_parallel_size": cluster.pipeline_stages,
            "virtual_pipeline_model_parallel_size": cluster.virtual_stages,
            "expert_model_parallel_size": cluster.expert_parallel,
        }
        return profile if all((profile.layout.get(key) or 1) == size for key, size in layout.items()) else None

    def _with_links(self, cost: CostModel) -> CostModel:
        speeds = {
            "bytes_per_second_within_node": self.choices.within_node,
            "bytes_per_second_between_nodes": self.choices.between_nodes,
        }
        return cost.with_amounts({name: speed * 1e9 for name, speed in speeds.items() if speed})


def _distinct(jobs: list[Job]) -> list[Job]:
    """Without those whose even split is the chosen one too."""
    firsts: dict[object, Job] = {}
    for job in jobs:
        firsts.setdefault((job.setup._replace(even_stages=False), job.problem.stage_layers), job)
    return list(firsts.values())
