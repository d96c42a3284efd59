"""Problems, plans and sizes reject bad values, and survive files and pickles."""

import dataclasses
import json
import pickle
import subprocess
import sys

import numpy as np
import pytest

from megatron_dhp import DHPError
from megatron_dhp.planner import SOLVERS, Group, Plan, Problem, SampleSize, check_plan, smallest_budget, solve
from tests.planner import oracle
from tests.planner.cases import COST, JOB_COST, problem_of, random_case


def test_planning_loads_no_torch():
    code = (
        "import sys, megatron_dhp.cli.plan, megatron_dhp.cli.simulate, megatron_dhp.cli.report;"
        "sys.exit(bool({'torch', 'scipy', 'matplotlib'} & sys.modules.keys()))"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)


@pytest.mark.parametrize("seed", range(10))
def test_problems_and_plans_survive_json_and_pickle(seed):
    problem, sizes = random_case(seed)
    plan = solve(problem, sizes, "static")
    for value in (problem, plan):
        assert type(value).from_json(json.loads(json.dumps(value.to_json()))) == value
        assert pickle.loads(pickle.dumps(value)) == value


def test_digest_tells_plans_apart():
    groups = [Group((0, 1), (0, 1)), Group((1, 0), (0, 1)), Group((0, 1), (1, 0)), Group((0, 1), (0, 1), a2a=2)]
    groups += [Group((0, 1), (0, 1), recompute=1), Group((0, 1), (0, 1), one_exchange=True)]
    assert len({Plan([[group]]).digest() for group in groups}) == 6
    assert Plan([[Group(np.arange(2), [0, 1])]]).digest() == Plan([[groups[0]]]).digest()


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "at least one micro-batch"),
        ([[]], "at least one group"),
        ([[{"ranks": [0], "samples": []}]], "samples are"),
        ([[{"ranks": [0, 0], "samples": [0]}]], "ranks are"),
        ([[{"ranks": [0.5], "samples": [0]}]], r"ranks\[0\] is 0.5"),
        ([[{"ranks": [0, 1, 2], "samples": [0], "a2a": 2}]], "use a divisor"),
        ([[{"ranks": [0], "samples": [0], "recompute": -1}]], "recompute is -1"),
        ([[{"ranks": [0], "samples": [0], "one_exchange": "yes"}]], "true or false"),
        ([[{"ranks": [0, 1], "samples": [0]}, {"ranks": [1], "samples": [1]}]], "rank 1 is in two groups"),
        ([[{"ranks": [0], "samples": [0]}], [{"ranks": [0], "samples": [0]}]], "sample 0 is in two groups"),
    ],
)
def test_bad_plans_cannot_be_built(batches, message):
    with pytest.raises(DHPError, match=message):
        Plan.from_json(batches)


@pytest.mark.parametrize(
    ("group", "message"),
    [
        (Group((0, 1), (0,)), "see sample 1"),
        (Group((5, 6), (0, 1)), "rank 6, outside the pool"),
        (Group((0,), (0, 1)), "14 tokens on a rank"),
        (Group(range(6), (0, 1), a2a=3), "a2a size 3"),
    ],
)
def test_plans_are_checked_against_the_problem(group, message):
    with pytest.raises(DHPError, match=message):
        check_plan(problem_of(6, budget=10, kv_heads=4), [SampleSize(7), SampleSize(7)], Plan([[group]]))


@pytest.mark.parametrize(
    ("groups", "settings", "message"),
    [
        ([Group((0,), (0, 1), recompute=1)], {}, "160 tokens on a rank"),
        ([Group((0,), (0, 1), recompute=5)], {}, "more than the 4 layers"),
        ([Group((0, 1), (0, 1), recompute=1)], {"may_recompute": False}, "more than the 0 layers"),
        ([Group((0, 1), (0, 1), one_exchange=True)], {}, "ring of 3 or more"),
        ([Group((2, 3, 4), (0, 1), one_exchange=True)], {}, "within a node"),
        ([Group((0, 1, 2), (0, 1), one_exchange=True)], {"cost": COST}, "exchange_tokens_per_key"),
        ([Group((0,), (0,), recompute=1), Group((1,), (1,))], {"lock_step": True}, r"recompute \[0, 1\] layers"),
    ],
)
def test_recompute_and_the_one_exchange_are_checked(groups, settings, message):
    problem = problem_of(6, budget=100, per_node=4, layers=4, **{"cost": JOB_COST, **settings})
    with pytest.raises(DHPError, match=message):
        check_plan(problem, [SampleSize(100)] * 2, Plan([groups]))


@pytest.mark.parametrize("seed", range(40))
def test_a_load_is_the_memory_counted_layer_by_layer(seed):
    problem, sizes = random_case(seed, most_ranks=8, most_samples=3)
    for degree in problem.degrees():
        for setting in oracle.settings(problem, range(degree)):
            rounding = problem.load(sizes, degree, *setting) - oracle.memory(problem, sizes, degree, *setting)
            assert -1e-9 <= rounding <= 1 + 1e-9


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ranks": 0}, "ranks is 0"),
        ({"max_tokens_per_rank": 1.5}, "max_tokens_per_rank is 1.5"),
        ({"node_of": [0]}, "one for each of the 4 ranks"),
        ({"fixed_a2a": 3}, "does not divide"),
        ({"fixed_a2a": 8}, "larger than the pool"),
        ({"fixed_a2a": 4, "max_a2a": 2}, "upper bound"),
        ({"fixed_a2a": 2, "static_degree": 3}, "not a multiple"),
        ({"lock_step": "no"}, "true or false"),
        ({"pipeline_stages": 4, "virtual_stages": 2}, "too few to interleave"),
        ({"stage_layers": [2, 2]}, "one for each of the 1 stages"),
        ({"layers": 5, "pipeline_stages": 2, "stage_layers": [2, 2]}, "add up to"),
        ({"cost": {**JOB_COST.to_json(), "recomputed_memory_share": 0.5}}, "keeps no less"),
        ({"version": 2}, "upgrade"),
        ({"rank": 4}, "unknown key 'rank'"),
        ({"cost": {**COST.to_json(), "seconds_per_hop": float("nan")}}, "cost.seconds_per_hop is nan"),
        ({"cost": {**COST.to_json(), "bytes_per_second_within_node": 0}}, "from 1e-30"),
    ],
)
def test_bad_problems_name_the_value(change, message):
    with pytest.raises(DHPError, match=message):
        Problem.from_json({**problem_of(4).to_json(), **change})


@pytest.mark.parametrize("sizes", [[], [[0]], [[5, 6]], [[5, 0, -1]], [[1.5]], [["7"]], [7], np.ones((2, 3)), 7])
def test_bad_sizes_are_refused(sizes):
    with pytest.raises(DHPError):
        solve(problem_of(2), sizes)


def test_six_ranks_with_four_kv_heads_are_never_three_by_two():
    shapes = problem_of(6, kv_heads=4).allowed_shapes()
    assert [shape for shape in shapes if shape[0] * shape[1] == 6] == [(1, 6), (2, 3)]
    assert problem_of(6, kv_heads=4, fixed_a2a=2).allowed_shapes() == [(1, 1), (2, 1), (2, 2), (2, 3)]


@pytest.mark.parametrize("seed", range(30))
def test_longest_sample_is_the_last_that_fits(seed):
    problem, _ = random_case(seed)
    assert problem.fits(SampleSize(problem.longest_sample()))
    assert problem.longest_sample() == 2**31 - 1 or not problem.fits(SampleSize(problem.longest_sample() + 1))


def test_a_clip_is_charged_for_its_patches():
    cost = dataclasses.replace(COST, tokens_per_patch=0.25)
    clip, text = SampleSize(1200, 1190, 4760), SampleSize(1200)
    budget = smallest_budget(clip, 3, tokens_per_patch=0.25)
    assert budget == 400 + 397
    assert problem_of(4, budget, cost=cost).min_degree(clip) == 3
    assert problem_of(4, budget - 1, cost=cost).min_degree(clip) == 4
    assert problem_of(4, budget, cost=cost).min_degree(text) == 2


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_sample_too_long_is_named_with_a_budget_that_holds_it(solver):
    sizes, names = [SampleSize(10), SampleSize(65)], ["a.jsonl:1", "a.jsonl:2"]
    with pytest.raises(DHPError, match=r"a.jsonl:2 has 65 tokens.*to 18,"):
        solve(problem_of(4, budget=16), sizes, solver, names)
    assert len(solve(problem_of(4, budget=18), sizes, solver).groups()) <= 2
