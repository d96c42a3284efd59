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
from tests.planner.cases import COST, JOB_COST, long_tail, problem_of, random_case

# As on CPU ranks, where a micro-batch costs as much as a thousand tokens.
SLUGGISH = dataclasses.replace(COST, seconds_per_micro_batch=0.1, seconds_per_hop=0.02, ring_overlap=0)


@pytest.mark.parametrize("seed", range(150))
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
        if group.recompute:  # a load within rounding of the budget may count as over it
            tighter = dataclasses.replace(problem, max_tokens_per_rank=problem.max_tokens_per_rank - 1)
            pack = [sizes[i] for i in group.samples]
            assert not oracle.fits(tighter, pack, group.degree, group.a2a, group.recompute - 1, group.one_exchange)
    assert len({(group.degree, group.a2a) for group in plans["static"].groups()}) == 1
    default, static = (step_seconds(problem, sizes, plans[solver]) for solver in ("default", "static"))
    assert default <= static * (1 + 1e-9)
    # The compiled search has its own copy of the cost model and the schedule.
    assert native.search(problem, SizeTable.checked(sizes), only_static=False)[1] == pytest.approx(default, rel=1e-9)


@pytest.mark.parametrize("cost", [COST, SLUGGISH], ids=["accelerator", "sluggish"])
@pytest.mark.parametrize(("ranks", "samples"), [(2, 6), (3, 5), (4, 4), (5, 3)])
@pytest.mark.parametrize("seed", range(3))
def test_default_matches_brute_force(ranks, samples, cost, seed):
    per_node = (ranks, 1 if ranks % 2 else 2)[seed % 2]  # on uneven nodes the best groups need not be consecutive
    problem = problem_of(ranks, budget=4096, per_node=per_node, kv_heads=4, cost=cost)
    sizes = long_tail(samples, problem.longest_sample(), seed, median=3000)
    best = oracle.best_time(problem, sizes)
    assert best * (1 - 1e-9) <= step_seconds(problem, sizes, solve(problem, sizes)) <= 1.005 * best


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
    for solver, stages in itertools.product(SOLVERS, (1, 2)):
        problem, sizes = problem_of(5, budget=100, cost=free, pipeline_stages=stages), long_tail(20, 500, median=50)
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
