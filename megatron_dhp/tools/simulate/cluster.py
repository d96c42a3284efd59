"""The planner's problem for a model on a cluster that exists only on paper."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from megatron_dhp.errors import DHPError
from megatron_dhp.planner import DEVICES, CostModel, Problem, activation_bytes_per_token, estimate_cost
from megatron_dhp.planner.models import Model

_ACTIVATION_SHARE = 0.6  # of free memory, as training takes when it derives the budget
_BYTES_PER_PARAMETER = 6  # bf16 weights and fp32 gradients
_SHARDED_BYTES_PER_PARAMETER = 12  # fp32 weights and Adam's moments, under the distributed optimizer


@dataclass(frozen=True, kw_only=True)
class Cluster:
    device: str  # a key of DEVICES
    devices: int
    devices_per_node: int = 8
    pipeline_stages: int = 1
    virtual_stages: int = 1
    expert_parallel: int = 1


def build_problem(model: Model, cluster: Cluster, budget: int | None, cost: CostModel | None = None) -> Problem:
    """Ranks lie in Megatron's default order: TP within the pool, and the pool within a pipeline stage."""
    shape, stages = model.shape, cluster.pipeline_stages
    tp = shape.tensor_parallel
    if cluster.devices % (tp * stages):
        raise DHPError(f"--world-size {cluster.devices} is not a multiple of TP {tp} x PP {stages}; change one of them")
    if shape.heads % tp or (shape.kv_heads % tp and tp % shape.kv_heads):
        raise DHPError(
            f"TP {tp} does not divide the model's {shape.heads} heads and {shape.kv_heads} KV heads; lower it"
        )
    if cluster.virtual_stages > 1 and stages == 1:
        raise DHPError(f"--virtual-stages {cluster.virtual_stages} needs a pipeline; set --pp above 1")
    if stages * cluster.virtual_stages > shape.layers:
        raise DHPError(f"{stages * cluster.virtual_stages} pipeline chunks exceed the model's {shape.layers} layers")
    ranks = cluster.devices // (tp * stages)
    return Problem(
        ranks=ranks,
        node_of=tuple(rank * tp // cluster.devices_per_node for rank in range(ranks)),
        max_tokens_per_rank=budget or _budget_from_memory(model, cluster, ranks),
        kv_heads=max(1, shape.kv_heads // tp),
        cost=cost or estimate_cost(shape, cluster.device),
        pipeline_stages=stages,
        virtual_stages=cluster.virtual_stages,
        micro_batch_multiple=stages if cluster.virtual_stages > 1 else 1,
        lock_step=shape.moe_top_k > 0,
        pack_multiple=tp,
    )


def with_links(cost: CostModel, within_node: float | None, between_nodes: float | None) -> CostModel:
    """The speeds are in GB/s."""
    speeds = {"bytes_per_second_within_node": within_node, "bytes_per_second_between_nodes": between_nodes}
    return dataclasses.replace(cost, **{name: speed * 1e9 for name, speed in speeds.items() if speed})


def longest_like(problem: Problem, sizes: np.ndarray) -> np.ndarray:
    """For each sample, a length that the pool holds at its ratio of patches to tokens: its own, if it fits."""
    memory = sizes[:, 0] + np.ceil(problem.cost.tokens_per_patch * sizes[:, 2])
    sure = problem.longest_sample() - (problem.pack_multiple + 3) * problem.ranks
    longest = np.where(memory <= sure, sizes[:, 0], np.floor(sizes[:, 0] * sure / memory)).astype(np.int64)
    for sample in np.flatnonzero((memory > sure) & (memory <= problem.max_tokens_per_rank * problem.ranks)):
        if problem.fits(sizes[sample].tolist()):
            longest[sample] = sizes[sample, 0]
    return longest


def _budget_from_memory(model: Model, cluster: Cluster, ranks: int) -> int:
    shape, memory = model.shape, DEVICES[cluster.device].memory_bytes
    parameters = model.parameters / (shape.tensor_parallel * cluster.pipeline_stages)
    # Nearly all of a mixture's weights are experts'.
    state = parameters * (_BYTES_PER_PARAMETER / cluster.expert_parallel + _SHARDED_BYTES_PER_PARAMETER / ranks)
    budget = int((memory - state) * _ACTIVATION_SHARE / activation_bytes_per_token(shape)) // 64 * 64
    if budget <= 0:
        raise DHPError(
            f"the model and its optimizer take {state / 1e9:.0f} GB of a {cluster.device}'s {memory / 1e9:.0f} GB, "
            "which leaves no room for tokens; raise --tp or --pp, or give --max-tokens-per-rank"
        )
    return budget
