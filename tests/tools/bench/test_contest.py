import numpy as np

from megatron_dhp.planner import SizeTable
from megatron_dhp.tools.bench.contest import best_static
from tests.engine.calibration.test_fit import BUDGET, problem_on


def test_the_static_degree_holds_the_longest_sample_of_any_batch():
    short, long = np.array([[1000, 0, 0]] * 16), np.array([[3 * BUDGET + 100, 0, 0]] + [[1000, 0, 0]] * 64)
    assert best_static(problem_on([0] * 8), [SizeTable(short)]).static_degree == 1
    assert best_static(problem_on([0] * 8), [SizeTable(short), SizeTable(long)]).static_degree >= 4
