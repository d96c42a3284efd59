"""Passes without gradients: what they cost, and that their plans hold whatever training's do."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from megatron_dhp.planner import ModelShape, SizeTable, VisionShape, solve, step_seconds
from megatron_dhp.planner.builder import BudgetOrigin, Parallelism, TokenBudget, build_problem
from megatron_dhp.planner.forward_only import forward_only_problem

TOWER = VisionShape(layers=24, hidden=1024, ffn_hidden=4096, patch_width=1536, patches_per_frame=1024)
SHAPE = ModelShape(layers=28, hidden=2048, ffn_hidden=6144, heads=16, kv_heads=8, head_dim=128, vocab=151936)


def problems(shape, origin=BudgetOrigin.ESTIMATED, tokens=8192, **parallelism):
    training = build_problem(shape, Parallelism(pools=[[0] * 8], **parallelism), "h100", TokenBudget(tokens, origin))
    return training, forward_only_problem(training, shape)


def test_they_take_a_third_of_the_time_and_fewer_micro_batches():
    (training, scoring), sizes = problems(SHAPE, plans_recompute=False), [[4000]] * 128
    plan = solve(training, sizes)
    assert step_seconds(scoring, sizes, plan) / step_seconds(training, sizes, plan) == pytest.approx(1 / 3, abs=0.02)
    assert len(solve(scoring, sizes).micro_batches) == 1 < len(plan.micro_batches)


def test_whatever_trains_can_be_scored():
    chance = np.random.default_rng(0)
    tokens = np.exp(chance.uniform(5, 15, 2000)).astype(int)
    vision = (tokens * chance.choice([0, 0.5, 1], len(tokens))).astype(int)
    towers = None, TOWER, replace(TOWER, trainable=False), replace(TOWER, recompute=True)
    for layers, tower, own, stages, origin in product((2, 28), towers, (False, True), (1, 2), BudgetOrigin):
        shape = replace(SHAPE, layers=layers, vision=tower, recompute=own)
        sizes = SizeTable.from_columns(tokens=tokens, vision_tokens=vision, patches=4 * vision * bool(tower))
        training, scoring = problems(shape, origin, pipeline_stages=stages)
        assert training.holds(sizes).any() and (scoring.holds(sizes) >= training.holds(sizes)).all()
