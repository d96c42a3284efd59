"""Seeded problems and batches for the planner's tests."""

import dataclasses
import random

from megatron_dhp.planner import CostModel, Problem, SampleSize

COST = CostModel(
    seconds_per_micro_batch=0.02,
    seconds_per_token=1e-4,
    seconds_per_token_squared=2e-9,
    seconds_per_vision_token=3e-5,
    seconds_per_hop=3e-3,
    ring_bytes_per_token=4e5,
    a2a_bytes_per_token=1.5e6,
    bytes_per_second_within_node=200e9,
    bytes_per_second_between_nodes=25e9,
)
# With all that a whole job pays: the output layer, recompute, and what rings cost beside the kernel.
JOB_COST = dataclasses.replace(
    COST,
    seconds_per_supervised_token=1e-5,
    ring_seconds_per_token=6e-6,
    a2a_seconds_per_token=1.2e-5,
    exchange_seconds_per_token=1e-5,
    exchange_tokens_per_key=0.01,
    recompute_seconds_per_token=3e-5,
    recomputed_memory_share=0.2,
    recomputed_memory_share_with_a2a=0.3,
)


def problem_of(ranks, budget=8192, per_node=8, **settings):
    nodes = tuple(rank // per_node for rank in range(ranks))
    return Problem(
        **{"kv_heads": 8, "cost": COST, "node_of": nodes, **settings}, ranks=ranks, max_tokens_per_rank=budget
    )


def long_tail(count, longest, seed=0, median=6000):
    draw = random.Random(seed)
    lengths = [min(longest, 1 + int(median * draw.lognormvariate(0, 1.1))) for _ in range(count)]
    return [SampleSize(tokens, tokens * 9 // 10) for tokens in lengths]


def random_case(seed, most_ranks=20, most_samples=40):
    """Any mix of the settings, with samples that fit."""
    problem, _ = plain_case(seed, most_ranks, 1)
    draw, scale = random.Random(f"job {seed}"), 4096 / problem.max_tokens_per_rank
    share = draw.choice([0, 0.17, 0.6, 1])
    cost = dataclasses.replace(
        problem.cost,
        seconds_per_supervised_token=draw.choice([0, 2e-5]) * scale,
        encoder_backward_share=draw.choice([0, 2 / 3]),
        ring_seconds_per_token=draw.choice([0, 1e-5]) * scale,
        a2a_seconds_per_token=draw.choice([0, 2e-5]) * scale,
        exchange_seconds_per_token=draw.choice([0, 1.5e-5]) * scale,
        exchange_tokens_per_key=draw.choice([None, 0, 0.01, 0.3]),
        recompute_seconds_per_token=draw.choice([0, 3e-5, 3e-5]) * scale,
        recomputed_memory_share=share,
        recomputed_memory_share_with_a2a=draw.choice([None, (1 + share) / 2, 1]),
    )
    if seed % 3 == 2:  # a model with windows and delta nets
        mixers, budget = random.Random(f"mixers {seed}"), problem.max_tokens_per_rank
        cost = dataclasses.replace(
            cost,
            window_tokens=mixers.choice([0, budget // 8, 2 * budget]),
            seconds_per_windowed_square=mixers.choice([0, 1e-8]) * scale**2,
            halo_bytes_per_token=mixers.choice([0, 4e5]) * scale,
            state_bytes_per_sample=mixers.choice([0, 5e8]),
            seconds_per_token_in_group=mixers.choice([0, 1e-5]) * scale,
            tokens_per_sample_in_group=mixers.choice([0, 1, budget // 10, 2 * budget // 3]),
        )
    split = [draw.randint(1, 9) for _ in range(problem.pipeline_stages)]
    layers = draw.choice([{}, {"layers": sum(split)}, {"stage_layers": split}, {"stage_layers": split}])
    problem = dataclasses.replace(problem, cost=cost, may_recompute=draw.random() < 0.85, **layers)
    sizes = _fitting_sizes(problem, draw, most_samples)
    return problem, [SampleSize(*size[:3], draw.randint(0, size.tokens)) for size in sizes]


def plain_case(seed, most_ranks=20, most_samples=40):
    """The same without recompute, stage costs or the one exchange."""
    draw = random.Random(seed)
    ranks, kv_heads = draw.randint(1, most_ranks), draw.choice([1, 2, 4, 6, 8])
    budget, stages = draw.choice([16, 100, 4096]), draw.choice([1, 1, 2, 3])
    virtual = draw.choice([1, 2, 3]) if stages > 1 else 1
    scale = 4096 / budget
    cost = dataclasses.replace(
        COST,
        seconds_per_micro_batch=draw.choice([0, 0.02, 1]),
        seconds_per_token=1e-4 * scale,
        seconds_per_token_squared=draw.choice([0, 2e-9, 1e-7]) * scale**2,
        seconds_per_hop=draw.choice([0, 3e-3, 0.3]),
        seconds_per_patch=draw.choice([0, 1e-5]) * scale,
        seconds_per_sample=draw.choice([0, 1e-3]),
        seconds_per_step=draw.choice([0, 0.1]),
        ring_overlap=draw.choice([0, 0.5, 1]),
        patches_per_frame=draw.choice([0, 7, 64]),
        tokens_per_patch=draw.choice([0, 0.13, 1]),
    )
    per_node = draw.choice([1, 2, 3, 8])
    divisors = [a2a for a2a in range(1, ranks + 1) if kv_heads % a2a == 0]
    bound = draw.choice([{}, {}, {"max_a2a": draw.randint(1, 4)}, {"fixed_a2a": draw.choice(divisors)}])
    problem = Problem(
        ranks=ranks,
        max_tokens_per_rank=budget,
        kv_heads=kv_heads,
        cost=cost,
        node_of=draw.choice([(), [r // per_node for r in range(ranks)], [draw.randrange(3) for _ in range(ranks)]]),
        pipeline_stages=stages,
        virtual_stages=virtual,
        micro_batch_multiple=stages + draw.randint(0, 1) if virtual > 1 else draw.choice([1, 1, 1, 2]),
        lock_step=draw.random() < 0.25,
        sync_ends=draw.random() < 0.3,
        pack_multiple=draw.choice([1, 1, 2, 3, 8]),
        **bound,
    )
    return problem, _fitting_sizes(problem, draw, most_samples)


def _fitting_sizes(problem, draw, most_samples):
    sizes, count = [], draw.randint(1, most_samples)
    longest = min(problem.longest_sample(), 6 * problem.ranks * problem.max_tokens_per_rank)
    while len(sizes) < count:
        tokens = max(1, int(longest * min(1, 1.05 * draw.random()) ** draw.choice([1, 4])))
        vision = draw.choice([0, draw.randint(0, tokens)])
        size = SampleSize(tokens, vision, 4 * vision)
        if problem.least_load([size], problem.degrees()[-1]) <= problem.max_tokens_per_rank:  # as `static` needs
            sizes.append(size)
    return sizes
