import numpy as np
import pytest

from megatron_dhp.batch.packing import MicroBatch
from megatron_dhp.batch.shifting import route_shift, shifted_mask_sums
from megatron_dhp.runtime.layout import PackLayout

LENGTHS = [1, 2, 37, 3, 10, 11, 1, 20]
VALUES = 1.0 + np.arange(sum(LENGTHS))
SAMPLES = np.split(VALUES, np.cumsum(LENGTHS)[:-1])


def rows_of(values, layout):
    return np.append(values, 0)[layout.source()]


@pytest.mark.parametrize("degree", [1, 2, 3, 5, 8])
def test_a_shift_over_a_group_is_that_of_each_whole_sample(degree):
    layouts = [PackLayout(LENGTHS, degree, member, 4) for member in range(degree)]
    routes = list(map(route_shift, layouts))
    sent = [
        np.split(rows_of(VALUES, layout)[route.send_order], np.cumsum(route.send_counts)[:-1])
        for layout, route in zip(layouts, routes, strict=True)
    ]
    expected = np.concatenate([np.append(sample[1:], 0) for sample in SAMPLES])
    for member, (layout, route) in enumerate(zip(layouts, routes, strict=True)):
        assert [len(messages[member]) for messages in sent] == route.receive_counts
        found = np.zeros(layout.rows)
        found[route.receive_rows] = np.concatenate([messages[member] for messages in sent])
        assert found.tolist() == rows_of(expected, layout).tolist()


@pytest.mark.parametrize("degree", [1, 3, 5])
def test_the_members_sums_add_up_to_those_of_the_shifted_samples(degree):
    layouts = [PackLayout(LENGTHS, degree, member, 4) for member in range(degree)]
    batches = [MicroBatch((), 1, layout, {"loss_mask": rows_of(VALUES, layout)}, None) for layout in layouts]
    assert shifted_mask_sums(batches, 3).tolist() == [sum(each[n:].sum() for each in SAMPLES) for n in range(4)]
