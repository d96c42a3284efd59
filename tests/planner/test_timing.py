"""Predicted times, against an oracle and against counts that textbooks give."""

import dataclasses

import pytest

from megatron_dhp.planner import (
    Group,
    Plan,
    SampleSize,
    bound_seconds,
    group_seconds,
    solve,
    step_seconds,
)
from megatron_dhp.planner.timing import idle_share, timeline
from tests.planner import oracle
from tests.planner.cases import COST, problem_of, random_case


@pytest.mark.parametrize("seed", range(60))
def test_step_time_matches_the_oracle(seed):
    problem, sizes = random_case(seed, most_ranks=8, most_samples=12)
    problem = dataclasses.replace(problem, virtual_stages=1, micro_batch_multiple=1, sync_ends=False)
    plan = solve(problem, sizes)
    assert step_seconds(problem, sizes, plan) == pytest.approx(oracle.plan_time(problem, sizes, plan), rel=1e-9)
    assert bound_seconds(problem, sizes) <= step_seconds(problem, sizes, plan) * (1 + 1e-9)


@pytest.mark.parametrize(("stages", "virtual", "count"), [(2, 1, 5), (4, 1, 2), (4, 2, 8), (2, 3, 4), (3, 2, 3)])
def test_equal_micro_batches_leave_the_textbook_bubble(stages, virtual, count):
    multiple = stages if virtual > 1 else 1
    problem = problem_of(1, pipeline_stages=stages, virtual_stages=virtual, micro_batch_multiple=multiple)
    sizes, plan = [SampleSize(1000)] * count, Plan([[Group((0,), (i,))] for i in range(count)])
    each = group_seconds(problem, sizes, plan.groups()[0]) / stages
    bubble = (stages - 1) / virtual
    assert step_seconds(problem, sizes, plan) == pytest.approx((count + bubble) * each)
    assert idle_share(problem, sizes, plan) == pytest.approx(bubble / (count + bubble))


@pytest.mark.parametrize("virtual", [1, 2])
def test_the_encoder_runs_first_the_output_layer_last_and_recompute_in_backward(virtual):
    seconds = {"seconds_per_micro_batch": 0, "seconds_per_token_squared": 0, "seconds_per_token": 12}
    seconds |= {"seconds_per_vision_token": 100, "seconds_per_supervised_token": 3000, "recompute_seconds_per_token": 4}
    cost = dataclasses.replace(COST, **seconds, recomputed_memory_share=0.5, encoder_backward_share=0.25)
    problem = problem_of(
        1, cost=cost, pipeline_stages=2, stage_layers=(2, 6), virtual_stages=virtual, micro_batch_multiple=virtual
    )
    spans = timeline(problem, [SampleSize(1, 1, 0, 1)], Plan([[Group((0,), (0,), recompute=4)]]))
    expected = {1: [76, 1003, 2007.5, 27.5], 2: [75.5, 1.5, 0.5, 1001.5, 2003.75, 1.25, 3.75, 26.25]}
    assert [span.end - span.start for span in spans] == pytest.approx(expected[virtual])


def test_idle_ranks_pay_for_fillers_and_lock_step_for_waiting():
    cost = dataclasses.replace(COST, seconds_per_micro_batch=1, seconds_per_token=1, seconds_per_token_squared=0)
    sizes, plan = [SampleSize(9), SampleSize(4)], Plan([[Group((0,), (0,))], [Group((1,), (1,))]])
    assert step_seconds(problem_of(2, cost=cost), sizes, plan) == pytest.approx(10)
    assert step_seconds(problem_of(2, cost=cost, sync_ends=True), sizes, plan) == pytest.approx(11)
    assert step_seconds(problem_of(2, cost=cost, lock_step=True), sizes, plan) == pytest.approx(15)
    assert step_seconds(problem_of(2, cost=cost, micro_batch_multiple=4), sizes, plan) == pytest.approx(12)
