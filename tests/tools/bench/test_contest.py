import numpy as np
import pytest

from megatron_dhp.planner import ModelShape, Problem, SizeTable, estimate_cost
from megatron_dhp.tools.bench.contest import best_megatron, best_static
from tests.engine.calibration.test_fit import BUDGET, problem_on


def test_the_static_degree_holds_the_longest_sample_of_any_batch():
    short, long = np.array([[1000, 0, 0]] * 16), np.array([[3 * BUDGET + 100, 0, 0]] + [[1000, 0, 0]] * 64)
    assert best_static(problem_on([0] * 8), [SizeTable(short)]).static_degree == 1
    assert best_static(problem_on([0] * 8), [SizeTable(short), SizeTable(long)]).static_degree >= 4


def test_megatron_recomputes_only_what_its_logits_leave_no_room_for():
    shape = ModelShape(layers=28, hidden=2048, ffn_hidden=6144, heads=16, kv_heads=8, head_dim=128, vocab=151936)
    problem = Problem(ranks=1, max_tokens_per_rank=16384, kv_heads=8, layers=28, cost=estimate_cost(shape, "h100"))
    short, long, endless = (best_megatron(problem, shape, [SizeTable.checked([[n]])]) for n in (4096, 16384, 65536))
    # A row's logits take 0.9 MB, and its 28 layers 2 MB.
    assert short.setup.recomputed_layers == 0 and 0.65 < short.problem.max_tokens_per_rank / 16384 < 0.8
    assert 8 <= long.setup.recomputed_layers <= 14 and long.problem.max_tokens_per_rank >= 16384
    again = long.setup.recomputed_layers / 28
    assert long.problem.cost.seconds_per_token == pytest.approx(problem.cost.seconds_per_token * (1 + again / 3))
    assert long.problem.most_recompute == 0 and endless is None
