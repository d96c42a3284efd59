import pytest

from megatron_dhp.tools.verify.parity import shapes_to_check


@pytest.mark.parametrize("most", [1, 2, 7, 32])
def test_a_large_pool_gets_a_spread_of_shapes(most):
    assert shapes_to_check(4, 2, 32) == [(1, 1), (1, 2), (2, 1), (1, 3), (1, 4), (2, 2)]
    shapes = shapes_to_check(256, 8, most)
    assert len(shapes) == most and (1, 256) in shapes
    assert most < 32 or {(1, 3), (2, 3), (8, 32)} <= set(shapes)
