import numpy as np
import pytest

from megatron_dhp.batch.packing import RankPosition
from megatron_dhp.batch.steps import StepPlanner
from megatron_dhp.planner import ModelShape, Problem, SizeTable, estimate_cost


@pytest.fixture
def step():
    """Eight samples with media, and two without."""
    shape = ModelShape(layers=2, hidden=64, ffn_hidden=128, heads=4, kv_heads=2, head_dim=16, vocab=512)
    problem = Problem(ranks=2, max_tokens_per_rank=100, kv_heads=2, cost=estimate_cost(shape, "cpu"))
    sizes = SizeTable(np.array([(20, 4, 16)] * 8 + [(20, 0, 0)] * 2))
    return StepPlanner(problem, "default", RankPosition(0)).plan(sizes, [f"line {n}" for n in range(10)])
