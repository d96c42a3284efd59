"""Plans in which samples share prefixes, or are coupled."""

import json
import math
import random
from dataclasses import replace

import numpy as np
import pytest

from megatron_dhp.errors import DHPError, TooLongError
from megatron_dhp.planner import Group, Plan, SampleSize, SizeTable, check_plan, group_seconds, solve, step_seconds
from megatron_dhp.planner.native import search
from megatron_dhp.planner.plan import Prefix
from megatron_dhp.planner.prefixes import Marks
from megatron_dhp.planner.units import solve_in_units
from tests.planner.cases import COST, JOB_COST, problem_of, random_case

SOLVERS = ("default", "paper", "static")


def marks_along(*stretches):
    """A sample begins with these (text, tokens), of which equal texts after equal ones are the same."""
    texts = [hash(tuple(text for text, _ in stretches[: n + 1])) for n in range(len(stretches))]
    ends = np.cumsum([tokens for _, tokens in stretches])
    return Marks(np.array(texts)[:, None].view(np.uint8), np.stack([ends, 0 * ends, 0 * ends], axis=1))


def planned(problem, lengths, marks=(), coupled=(), solver="default"):
    sizes = SizeTable.checked([[tokens, 0, 0, 0] for tokens in lengths])
    names = [f"row {n}" for n in range(len(sizes))]
    plan = solve_in_units(problem, sizes, solver, names, coupled, dict(enumerate(marks)))
    check_plan(problem, sizes, plan)
    return plan, step_seconds(problem, sizes, plan)


def families(plan):
    return sorted((prefix.samples, prefix.tokens) for group in plan.groups() for prefix in group.prefixes)


def true_load(problem, sizes, group):
    """Piece by piece, as the pack is laid out."""
    shared = {sample: prefix for prefix in group.prefixes for sample in prefix.samples}
    pieces = [prefix.tokens for prefix in group.prefixes]
    pieces += [sizes[n].tokens - (shared[n].tokens if n in shared else 0) for n in group.samples]
    rows = sum(pieces) if group.degree == 1 else sum(2 * math.ceil(each / 2 / group.degree) for each in pieces)
    rows += -rows % problem.pack_multiple
    patches = sum(sizes[n].patches for n in group.samples) * problem.cost.tokens_per_patch / group.degree
    states = (group.degree > 1) * len(pieces) * problem.cost.tokens_per_sample_in_group
    return (
        rows * problem.tokens_per_row(group.degree, group.a2a, group.recompute, group.one_exchange) + patches + states
    )


@pytest.mark.parametrize("solver", SOLVERS)
def test_any_plan_fits_and_keeps_coupled_samples_together(solver):
    shared = refused = 0
    for seed in range(45):
        (problem, sizes), draw = random_case(seed, most_ranks=6, most_samples=10), random.Random(seed)
        marks = {
            number: marks_along(*[(draw.randrange(2), tokens) for tokens in (32, 40, 900) if size.tokens > 2 * tokens])
            for number, size in enumerate(sizes)
            if size.tokens > 80
        }
        coupled, table = [seed % 2 and draw.random() < 0.3 for _ in sizes], SizeTable.checked(sizes)
        try:
            plan = solve_in_units(problem, table, solver, list(map(str, sizes)), coupled, marks)
        except TooLongError:
            assert any(coupled[1:])
            refused += 1
            continue
        check_plan(problem, table, plan)
        assert Plan.from_json(json.loads(json.dumps(plan.to_json()))) == plan
        shared += plan.saved_tokens > 0
        for group in plan.groups():
            assert true_load(problem, sizes, group) <= problem.max_tokens_per_rank + 1e-6
            assert all(n - 1 in group.samples for n in group.samples if n and coupled[n])
            for prefix in group.prefixes:
                at = [marks[n].digests[marks[n].sizes[:, 0] == prefix.tokens].tobytes() for n in prefix.samples]
                assert len(set(at)) == 1 and at[0]
    assert shared > 4 and refused < 15


def test_the_search_and_the_formula_price_units_alike():
    for seed in range(12):
        problem, sizes = random_case(seed, most_ranks=6, most_samples=12)
        pairs = SizeTable.checked([SampleSize(max(1, size.tokens // 3)) for size in sizes * 2]).in_pairs()
        if pairs := pairs[problem.holds(pairs)]:
            plan, seconds = search(problem, pairs, only_static=False)
            assert seconds == pytest.approx(step_seconds(problem, pairs, plan), rel=1e-3)


def test_a_family_costs_its_pieces_and_what_the_branches_see_of_the_prefix():
    free = dict.fromkeys(("seconds_per_micro_batch", "seconds_per_token", "seconds_per_vision_token"), 0)
    problem = problem_of(1, cost=replace(COST, **free, seconds_per_token_squared=1))
    group = Group((0,), (0, 1), prefixes=(Prefix((0, 1), 100),))
    assert group_seconds(problem, [[110], [130]], group) == pytest.approx(100**2 + 10**2 + 30**2 + 2 * 100 * 40)


def test_coupled_samples_are_not_priced_as_one_long_sample():
    problem = problem_of(2, budget=10**5, cost=replace(COST, seconds_per_token_squared=1e-6, seconds_per_hop=100))
    plan, _ = planned(problem, [1000] * 8 + [4000], coupled=[False] + [True] * 7)
    assert sorted(group.degree for group in plan.groups()) == [1, 1]


def test_each_sample_takes_the_prefix_that_saves_most():
    system, video = (0, 200), (1, 5000)
    marks = [marks_along(system, (2 + n, 40)) for n in range(4)] + [marks_along(system, video, (n, 9)) for n in (0, 1)]
    plan, _ = planned(problem_of(1), [300] * 4 + [5300] * 2, marks)
    assert families(plan) == [((0, 1, 2, 3), 200), ((4, 5), 5200)]


def test_a_short_prefix_leaves_the_plan_as_it_was():
    problem, lengths = problem_of(4), [900, 5000, 20000, 700, 3000]
    assert planned(problem, lengths, [marks_along((0, 40))] * 5)[0] == solve(problem, [[n, 0, 0, 0] for n in lengths])


def test_a_family_that_the_pool_cannot_hold_is_split():
    plan, _ = planned(problem_of(2, budget=1000), [1400] * 8, [marks_along((0, 1200))] * 8)
    assert [len(samples) for samples, _ in families(plan)] == [2] * 4


def test_a_family_is_split_where_that_is_faster_and_not_elsewhere():
    problem = problem_of(32, budget=40000, cost=JOB_COST)
    plan, seconds = planned(problem, [4000] * 128, [marks_along((0, 1000))] * 128)
    assert len(families(plan)) >= 16 and seconds < 0.9 * planned(problem, [4000] * 128)[1]
    plan, _ = planned(problem_of(4, budget=40000, cost=JOB_COST), [60000] * 8, [marks_along((0, 59000))] * 8)
    assert families(plan) == [(tuple(range(8)), 59000)]


def test_a_pair_that_fits_only_with_its_prompt_shared():
    problem, pair = problem_of(2, budget=1000), dict(lengths=[1500, 1600], coupled=[False, True])
    assert families(planned(problem, marks=[marks_along((0, 1400))] * 2, **pair)[0]) == [((0, 1), 1400)]
    with pytest.raises(TooLongError, match=r"row 0 and the 1 sample.* 3100 tokens.*per-rank to 1552"):
        planned(problem, **pair)


def test_a_logged_prefix_must_suit_its_samples():
    with pytest.raises(DHPError, match="two or more of the group's samples"):
        Group.from_json({"ranks": [0], "samples": [0, 1], "prefixes": [{"samples": [1, 2], "tokens": 5}]})
    with pytest.raises(DHPError, match="no smaller than one of its samples"):
        check_plan(problem_of(1), [[5], [9]], Plan([[Group((0,), (0, 1), prefixes=(Prefix((0, 1), 5),))]]))
