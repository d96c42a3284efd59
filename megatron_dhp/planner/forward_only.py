"""The problem of a pass without gradients, from that of training."""

from dataclasses import replace

from megatron_dhp.planner.activations import Activations
from megatron_dhp.planner.cost import CostModel, with_charges
from megatron_dhp.planner.problem import Problem
from megatron_dhp.planner.shapes import ModelShape

_MOST_VALUES = 2**31  # in one tensor, past which some kernels' indices overflow


def forward_only_problem(problem: Problem, shape: ModelShape, tokens: int | None = None) -> Problem:
    """Forward's share of the costs, and a budget for the same bytes. Whatever fits `problem` fits this one.

    Given a budget of `tokens`, it has that, and counts them as training does.
    """
    cost = _forward_cost(problem.cost, shape)
    if tokens is not None:
        return replace(problem, cost=cost, max_tokens_per_rank=tokens)
    split = shape.tensor_parallel == 1 or problem.pack_multiple > 1
    training = Activations(shape, problem.stage_layers, problem.virtual_stages, problem.micro_batch_multiple, split)
    passing = forward_only_activations(shape, sequence_parallel=split)
    budget, share = problem.max_tokens_per_rank, problem.least_tokens_per_row(1)
    widest = max(2 * max(map(shape.ffn_of, shape.kinds)), 3 * shape.heads * shape.head_dim, shape.hidden)
    most_rows = _MOST_VALUES * shape.tensor_parallel // widest
    growth = min(training.bytes_per_token / passing.bytes_per_token, most_rows / budget)
    lean = with_charges(cost, passing, may_recompute=False)
    patches = shape.vision.patches_per_token if shape.vision else 0
    gains_in_all = (
        growth * share >= 1
        and growth * (share + patches * cost.tokens_per_patch) >= 1 + patches * lean.tokens_per_patch
        and growth * cost.tokens_per_sample_in_group >= lean.tokens_per_sample_in_group
    )
    if not gains_in_all:  # training's figures are safe too
        return replace(problem, cost=cost)
    if cost.exchange_tokens_per_key is None:
        lean = replace(lean, exchange_tokens_per_key=None)
    return replace(problem, cost=lean, max_tokens_per_rank=int(budget * growth), may_recompute=False)


def forward_only_activations(shape: ModelShape, *, sequence_parallel: bool = True) -> Activations:
    """Such a pass holds one layer's values at a time: no more than training keeps of one layer of each kind."""
    mixers, mlps = map("".join, zip(*shape.kinds, strict=True))
    vision = shape.vision and replace(shape.vision, trainable=False, recompute=False)
    few = replace(shape, layers=len(mixers), mixers=mixers, mlps=mlps, recompute=False, spared_layers=0, vision=vision)
    return Activations(few, sequence_parallel=sequence_parallel)


def _forward_cost(cost: CostModel, shape: ModelShape) -> CostModel:
    """The shares are those by which `estimate_cost` counts passes."""
    forwards, backwards = 1 + shape.recomputed_layers / shape.layers, 1 + shape.trainable
    in_every_pass = (
        *("seconds_per_micro_batch", "seconds_per_sample", "seconds_per_hop", "ring_bytes_per_token"),
        *("ring_seconds_per_token", "exchange_seconds_per_token", "halo_bytes_per_token"),
    )
    shares = {
        in_every_pass: 1 / (forwards + 2),
        ("seconds_per_token", "seconds_per_token_in_group"): 1 / (forwards + backwards),
        ("seconds_per_token_squared", "seconds_per_windowed_square"): 1 / (forwards + 2.5),
        ("a2a_bytes_per_token", "a2a_seconds_per_token", "state_bytes_per_sample"): 1 / (forwards + 1),
        ("seconds_per_supervised_token",): 1 / (1 + backwards),
        ("seconds_per_patch", "seconds_per_vision_token"): 1 - cost.encoder_backward_share,
        ("seconds_per_step", "recompute_seconds_per_token", "encoder_backward_share"): 0.0,
    }
    return cost.with_amounts({name: share * getattr(cost, name) for names, share in shares.items() for name in names})
