"""Every solver's plans are valid, and the default's are good and the same everywhere."""

import ctypes
import dataclasses
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from megatron_dhp import DHPError
from megatron_dhp.planner import SOLVERS, Problem, SampleSize, bound_seconds, library, native, solve, step_seconds
from megatron_dhp.planner.paper import Split, solve_paper
from megatron_dhp.planner.sizes import SizeTable
from tests.planner import oracle
from tests.planner.cases import COST, JOB_COST, long_tail, plain_case, problem_of, random_case

# As on CPU ranks, where a micro-batch costs as much as a thousand tokens.
SLUGGISH = dataclasses.replace(COST, seconds_per_micro_batch=0.1, seconds_per_hop=0.02, ring_overlap=0)
# What release 47e8978 plans for `plain_case(seed)`: four digits of the digest for default, paper and static.
RELEASED_PLANS = (
    *("0b1afede3608", "920f974e0a78", "e31a77ed019c", "41412d59267b"),
    *("e4bde1f50043", "a0d23bccb72c", "1aebde5ed851", "33225e77dacf"),
    *("18d41e208321", "faef53e9a86c", "ce2fbd0ff143", "8279ed1a7427"),
    *("05137487fe02", "625d28d677c6", "8b40613aab66", "07c46b6e2333"),
)


@pytest.mark.parametrize("seed", range(120))
def test_plans_are_valid_under_any_settings(seed):
    problem, sizes = random_case(seed)
    plans = {solver: solve(problem, sizes, solver) for solver in SOLVERS}
    for plan in plans.values():
        assert sorted(sample for group in plan.groups() for sample in group.samples) == list(range(len(sizes)))
        count = len(plan.micro_batches)
        assert count % problem.micro_batch_multiple == 0 or count == len(sizes)
        for group in plan.groups():
            pack, setting = [sizes[i] for i in group.samples], (group.a2a, group.recompute, group.one_exchange)
            assert setting in oracle.settings(problem, group.ranks)
            assert oracle.fits(problem, pack, group.degree, *setting)
        assert not problem.lock_step or all(len({g.recompute for g in groups}) == 1 for groups in plan.micro_batches)
    for group in () if problem.lock_step else plans["default"].groups():
        pack = [sizes[i] for i in group.samples]
        assert group.recompute == problem.least_recompute(pack, group.degree, group.a2a, group.one_exchange)
    assert len({(group.degree, group.a2a) for group in plans["static"].groups()}) == 1
    default, static = (step_seconds(problem, sizes, plans[solver]) for solver in ("default", "static"))
    assert default <= static * (1 + 1e-9)
    # The compiled search has its own copy of the cost model and the schedule.
    assert native.search(problem, SizeTable.checked(sizes), only_static=False)[1] == pytest.approx(default, rel=1e-9)


@pytest.mark.parametrize("seed", range(len(RELEASED_PLANS)))
def test_a_problem_without_layers_has_the_released_plans(seed):
    problem, sizes = plain_case(seed)
    digests = [solve(problem, sizes, solver).digest()[:4] for solver in ("default", "paper", "static")]
    assert "".join(digests) == RELEASED_PLANS[seed]


@pytest.mark.parametrize("cost", [COST, SLUGGISH, JOB_COST], ids=["accelerator", "sluggish", "job"])
@pytest.mark.parametrize(("ranks", "samples"), [(2, 6), (3, 5), (4, 4), (5, 3)])
@pytest.mark.parametrize("seed", range(3))
def test_default_matches_brute_force(ranks, samples, cost, seed):
    per_node = (ranks, 1 if ranks % 2 else 2)[seed % 2]  # on uneven nodes the best groups need not be consecutive
    layers = 6 if cost is JOB_COST else 0
    problem = problem_of(ranks, budget=4096, per_node=per_node, kv_heads=4, cost=cost, layers=layers)
    sizes = long_tail(samples, problem.longest_sample(), seed, median=6000 if layers else 3000)
    best = oracle.best_time(problem, sizes)
    most = 1.025 if layers and per_node == 1 else 1.005  # there the best groups may overlap without nesting
    assert best * (1 - 1e-9) <= step_seconds(problem, sizes, solve(problem, sizes)) <= most * best


@pytest.mark.parametrize(("ranks", "samples", "split"), [(1, 5, (2, 4, 3)), (2, 4, (2, 4)), (3, 3, (1, 3, 3, 2))])
@pytest.mark.parametrize("seed", range(2))
def test_default_matches_brute_force_in_a_pipeline(ranks, samples, split, seed):
    problem = problem_of(ranks, budget=4096, cost=JOB_COST, pipeline_stages=len(split), stage_layers=split)
    sizes = long_tail(samples, problem.longest_sample(), seed, median=3000)
    assert step_seconds(problem, sizes, solve(problem, sizes)) <= 1.01 * oracle.best_pipeline_time(problem, sizes)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("settings", [{}, {"lock_step": True}, {"pipeline_stages": 2, "stage_layers": (4, 6)}])
def test_a_sample_too_long_for_the_pool_is_planned_with_the_least_recompute(solver, settings):
    problem = problem_of(2, budget=1000, cost=JOB_COST, layers=10, max_a2a=1, **settings)
    sizes = [SampleSize(4000), SampleSize(300), SampleSize(200)]
    (longest,) = (group for group in solve(problem, sizes, solver).groups() if 0 in group.samples)
    assert (longest.degree, longest.recompute) == (2, 7)  # 2,000 rows keep 0.44 each; with 6 layers, 0.52
    with pytest.raises(DHPError, match="sample 0 has 4000 tokens"):
        solve(dataclasses.replace(problem, may_recompute=False), sizes, solver)


def test_a_ranks_packs_are_even_and_recompute_only_what_does_not_fit():
    sizes = [SampleSize(tokens) for tokens in (6000, 1490, 1455, 1403, 1335, 1200, 900, 390, 232, 137, 121, 117, 55)]
    problem = problem_of(1, budget=4096, cost=JOB_COST, layers=10)
    groups = sorted(solve(problem, sizes).groups(), key=lambda group: group.recompute)
    assert [group.recompute for group in groups] == [0, 0, 0, 4]
    rows = [sum(sizes[sample].tokens for sample in group.samples) for group in groups[:3]]
    assert max(rows) < 1.05 * min(rows)


@pytest.mark.parametrize(("between_nodes", "expected"), [(200e9, (2, 0)), (1e9, (1, 7))])
def test_recompute_is_traded_against_a_wider_group(between_nodes, expected):
    cost = dataclasses.replace(JOB_COST, bytes_per_second_between_nodes=between_nodes)
    problem = problem_of(2, budget=1000, per_node=1, cost=cost, layers=10)
    plan = solve(problem, [SampleSize(2000)] * 2)
    assert {(group.degree, group.recompute) for group in plan.groups()} == {expected}


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(
    ("per_node", "tokens", "costs", "expected"),
    [
        (8, 56000, {}, True),
        (8, 64000, {}, False),  # the gathered keys do not fit
        (4, 56000, {}, False),
        (8, 56000, {"exchange_seconds_per_token": 1e-4}, False),
        (8, 56000, {"exchange_tokens_per_key": None}, False),
    ],
)
def test_one_exchange_is_taken_within_a_node_where_it_fits_and_is_cheaper(solver, per_node, tokens, costs, expected):
    problem = problem_of(8, budget=8000, per_node=per_node, kv_heads=1, cost=dataclasses.replace(JOB_COST, **costs))
    (group,) = solve(problem, [SampleSize(tokens)], solver).groups()
    assert group.one_exchange == expected


@pytest.mark.parametrize("seed", range(5))
def test_papers_dynamic_program_finds_the_best_degrees(seed):
    cost = dataclasses.replace(COST, ring_bytes_per_token=0)
    problem = problem_of(12, budget=1000, per_node=12, cost=cost)
    sizes = [SampleSize(900 + 1000 * (i % 2) + 7 * seed + i) for i in range(4)]  # no two share an atomic group

    def makespan(degrees):
        return max(oracle.group_time(problem, [size], range(d), 1) for size, d in zip(sizes, degrees, strict=True))

    (groups,) = solve_paper(problem, SizeTable.checked(sizes), [Split()]).micro_batches
    found = makespan([group.degree for group in sorted(groups, key=lambda group: group.samples)])
    splits = (degrees for degrees in itertools.product(range(1, 9), repeat=4) if sum(degrees) <= 12)
    assert found == pytest.approx(min(map(makespan, splits)), rel=1e-3)


@pytest.mark.parametrize(
    ("ranks", "samples", "settings", "most"),
    [
        (3, 12, {}, 1.03),
        (7, 32, {}, 1.03),
        (8, 16, {"sync_ends": True}, 1.04),
        (40, 200, {}, 1.03),
        (40, 200, {"lock_step": True}, 1.05),
        (8, 96, {"pipeline_stages": 4}, 1.2),
        (8, 96, {"pipeline_stages": 2, "virtual_stages": 2, "micro_batch_multiple": 2}, 1.1),
        (16, 96, {"cost": JOB_COST, "layers": 32}, 1.09),
        (8, 96, {"cost": JOB_COST, "pipeline_stages": 4, "stage_layers": (4, 9, 10, 9)}, 1.4),
        (1024, 16384, {}, 1.04),
    ],
)
def test_default_is_near_the_bound_and_beats_the_paper(ranks, samples, settings, most):
    problem = problem_of(ranks, **settings)
    sizes = long_tail(samples, min(problem.longest_sample(), 131072))
    seconds = step_seconds(problem, sizes, solve(problem, sizes))
    assert seconds <= most * bound_seconds(problem, sizes)
    assert samples > 1000 or seconds < step_seconds(problem, sizes, solve(problem, sizes, "paper"))


@pytest.mark.parametrize("stages", [2, 4, 8])
@pytest.mark.parametrize("seed", range(10))
def test_a_step_too_small_to_fill_its_pipeline_is_no_slower_than_the_papers(stages, seed):
    problem, sizes = problem_of(3, pipeline_stages=stages), long_tail(3 + seed % 4, 8192, seed, median=250)
    default, paper = (step_seconds(problem, sizes, solve(problem, sizes, solver)) for solver in ("default", "paper"))
    assert default <= paper * (1 + 1e-9)


@pytest.mark.parametrize("solver", SOLVERS)
def test_fewer_samples_than_ranks(solver):
    (group,) = solve(problem_of(4, budget=16), [SampleSize(40)], solver).groups()
    assert group.degree >= 3


@pytest.mark.parametrize("lock_step", [False, True])
def test_a_sample_may_fit_one_rank_and_no_wider_group(lock_step):
    cost = dataclasses.replace(JOB_COST, recomputed_memory_share_with_a2a=0.6, tokens_per_patch=1)
    problem = problem_of(2, budget=100, cost=cost, layers=8, fixed_a2a=2, lock_step=lock_step)
    sizes = [SampleSize(480), SampleSize(40, 30, 150)]
    for solver in ("default", "paper"):
        assert {g.samples: g.degree for g in solve(problem, sizes, solver).groups()} == {(0,): 1, (1,): 2}
    with pytest.raises(DHPError, match=r"sample 0 has 480 tokens.*every layer recomputed.* to 144,"):
        solve(problem, sizes, "static")


def test_groups_keep_to_the_real_nodes():
    problem = problem_of(8, budget=1000, node_of=[0, 1] * 4)
    for group in solve(problem, [SampleSize(4000)] * 2).groups():
        assert len({problem.node_of[rank] for rank in group.ranks}) == 1


def test_static_degree_is_kept_or_refused():
    problem = problem_of(7, budget=100, static_degree=3)
    assert {group.degree for group in solve(problem, long_tail(20, 300, median=50), "static").groups()} == {3}
    with pytest.raises(DHPError, match="static degree of 3"):
        solve(problem, [SampleSize(301)], "static")


def test_costs_of_zero_still_give_plans():
    free = dataclasses.replace(
        COST, **{name: 0 for name in COST.to_json() if "seconds_per" in name or "bytes_per_token" in name}
    )
    free = dataclasses.replace(free, recomputed_memory_share=0, exchange_tokens_per_key=0)
    for solver, stages, layers in itertools.product(SOLVERS, (1, 2), (0, 4)):
        problem = problem_of(5, budget=100, cost=free, pipeline_stages=stages, layers=layers)
        sizes = long_tail(20, 500, median=50)
        assert step_seconds(problem, sizes, solve(problem, sizes, solver)) == 0


def test_plans_do_not_depend_on_threads_or_on_the_build(tmp_path, monkeypatch):
    cases = [random_case(seed, most_ranks=40, most_samples=100) for seed in range(12)]
    with ThreadPoolExecutor(3) as threads:
        plans = list(threads.map(lambda case: solve(*case), cases))
    monkeypatch.setattr(library, "FLAGS", [*library.FLAGS, "-O1", "-march=native"])
    other = ctypes.CDLL(str(library.build_library(tmp_path)))
    monkeypatch.setattr(native, "load_library", lambda: other)
    monkeypatch.setattr(native, "_entry_point", native._entry_point.__wrapped__)
    assert [solve(*case) for case in cases] == plans


def test_a_missing_compiler_is_one_clear_error(tmp_path, monkeypatch):
    monkeypatch.setattr(native, "SOURCES", tmp_path)
    monkeypatch.setenv("CC", str(tmp_path / "no-such-compiler"))
    with pytest.raises(DHPError, match=r"Install a C compiler.*'paper'"):
        native.load_library()


def test_the_papers_solver_visits_each_sample_a_few_times_however_large_the_step(monkeypatch):
    visits, load = [], Problem.load
    monkeypatch.setattr(Problem, "load", lambda *arguments: visits.append(1) or load(*arguments))
    for sizes in (long_tail(2000, 8192), [SampleSize(4097)] * 2000):
        visits.clear()
        assert len(solve_paper(problem_of(4), SizeTable.checked(sizes), [Split()]).micro_batches) > 100
        assert len(visits) < 5 * len(sizes)


def test_the_papers_solver_shares_out_thousands_of_spare_ranks_and_states_its_limit():
    free_links = dataclasses.replace(COST, seconds_per_hop=0, ring_bytes_per_token=0)
    (group,) = solve(problem_of(16384, cost=free_links), [SampleSize(2**24)], "paper").groups()
    assert group.degree == 16384
    with pytest.raises(DHPError, match="over the limit of 16,384"):
        solve(problem_of(16385), [SampleSize(5)], "paper")
