"""Budgets and charges for memory: under pipelines, for a given budget, and from profiles."""

import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from megatron_dhp import DHPError
from megatron_dhp.planner import Group, Plan, activation_bytes_per_token, estimate_cost
from megatron_dhp.planner.builder import BudgetOrigin, Parallelism, TokenBudget, build_problem, choose_budget
from megatron_dhp.planner.memory import DeviceMemory, head_chunk_rows
from megatron_dhp.planner.profile import Profile
from megatron_dhp.planner.timing import timeline
from tests.planner.test_cost import SHAPE, VISION

GIB = 1 << 30
MEMORY, ONE_RANK, VLM = DeviceMemory(80 * GIB, 50 * GIB), Parallelism(pools=[[0]]), replace(SHAPE, vision=VISION)
GIVEN = TokenBudget(8192, BudgetOrigin.GIVEN)
SPLITS = [((36,), 1), ((18, 18), 1), ((4, 11, 11, 10), 1), ((14, 8, 8, 6), 1), ((9, 9, 9, 9), 3), ((12, 24), 2)]


def fullest_stage(problem, rows, counts):
    """The most bytes that layers hold on a stage, when micro-batches of these rows and recompute run in turn."""
    layer = activation_bytes_per_token(replace(SHAPE, layers=2)) - activation_bytes_per_token(replace(SHAPE, layers=1))
    kept = 2 * (SHAPE.hidden + SHAPE.heads * SHAPE.head_dim)
    plan = Plan(tuple((Group((0,), (number,), recompute=count),) for number, count in enumerate(counts)))
    held, peak = [0] * problem.pipeline_stages, 0
    for span in timeline(problem, [[each] for each in rows], plan):
        layers = problem.stage_layers[span.stage] // problem.virtual_stages
        again, own = math.ceil(span.group.recompute * layers / SHAPE.layers), rows[span.micro_batch]
        if span.backward:
            peak = max(peak, held[span.stage] + (again == layers) * own * layer)
        held[span.stage] += (-1 if span.backward else 1) * own * (again * kept + (layers - again) * layer)
    return peak


@pytest.mark.parametrize(("split", "virtual"), SPLITS)
def test_any_mix_of_full_micro_batches_fits_every_stage(split, virtual):
    parallelism = replace(ONE_RANK, pipeline_stages=len(split), stage_layers=split, virtual_stages=virtual)
    budget = choose_budget(SHAPE, parallelism, given=None, memory=MEMORY)
    problem, chance = build_problem(SHAPE, parallelism, "h100", budget), np.random.default_rng(0)
    assert (problem.stage_layers, problem.most_recompute) == (split, 36)
    mixes = [[0] * 16, [36] * 16, *chance.choice([0, 0, 0, 1, 17, 35, 36], (30, 16)).tolist()]
    peaks = [
        fullest_stage(problem, [int(budget.tokens / problem.tokens_per_row(1, 1, count)) for count in mix], mix)
        for mix in mixes
    ]
    assert 0.55 * MEMORY.free_bytes < peaks[0] <= max(peaks) <= 0.7 * MEMORY.free_bytes


def test_a_trained_encoder_is_charged_for_every_micro_batch_in_flight():
    budget = TokenBudget(8192, BudgetOrigin.ESTIMATED)
    one, four = (build_problem(VLM, replace(ONE_RANK, pipeline_stages=n), "h100", budget).cost for n in (1, 4))
    assert four.tokens_per_patch == pytest.approx(4 * one.tokens_per_patch, rel=0.05)


def test_a_given_budget_admits_the_same_samples_under_any_split_and_layers():
    def charges(shape, split):
        cost = build_problem(shape, replace(ONE_RANK, pipeline_stages=2, stage_layers=split), "h100", GIVEN).cost
        return cost.tokens_per_patch, cost.recomputed_memory_share, cost.recomputed_memory_share_with_a2a

    assert charges(VLM, (18, 18)) == charges(replace(VLM, fused_layers=False), (12, 24))


def test_without_planned_recompute_a_given_budget_keeps_its_charge_for_patches():
    problem = build_problem(VLM, replace(ONE_RANK, plans_recompute=False), "h100", GIVEN)
    patch = 2 * (VISION.patch_width + VISION.layers * (8 * VISION.hidden + 2 * VISION.ffn_hidden))
    assert problem.cost.tokens_per_patch == patch / (2 * 36 * 63488 + 6 * 151936)
    assert (
        problem.most_recompute
        == 0
        == build_problem(replace(VLM, recompute=True), ONE_RANK, "h100", GIVEN).most_recompute
    )


@pytest.mark.parametrize(("vocab", "hidden", "rows"), [(151936, 4096, 832), (18992, 8192, 7040), (512, 16, 16)])
def test_a_chunk_of_logits_is_bounded(vocab, hidden, rows):
    assert head_chunk_rows(vocab, hidden) == rows and 8 * vocab * rows <= GIB


@pytest.fixture
def earlier_profile(tmp_path):
    """A stored profile that knows nothing of the output layer's chunks or of recompute, with these memory figures."""

    def load(budget):
        document = json.loads(Path(__file__).parents[1].joinpath("released/files/profile.json").read_text())
        document["shape"] |= {key: getattr(VLM, key) for key in document["shape"] if key != "vision"}
        document["shape"]["vision"] = {key: getattr(VISION, key) for key in document["shape"]["vision"]}
        document["cost"] |= {"seconds_per_token": 2e-4, "tokens_per_patch": 0.0}
        document["memory"] = {
            "max_tokens_per_rank": budget,
            "capacity_bytes": 80 * GIB,
            "room_bytes": budget * 6 * 10**6,
        }
        (tmp_path / "profile.json").write_text(json.dumps(document))
        return Profile.load(tmp_path / "profile.json")

    return load


def test_an_earlier_profile_keeps_its_times_and_gets_the_estimate_for_the_rest(earlier_profile):
    profile = earlier_profile(8192)
    profile.check_matches(replace(profile, shape=replace(VLM, fused_layers=False)), "profile.json")
    budget = choose_budget(VLM, ONE_RANK, given=None, memory=MEMORY, profile=profile)
    cost, estimate = build_problem(VLM, ONE_RANK, "h100", budget, profile).cost, estimate_cost(VLM, "h100")
    assert budget == (8192, BudgetOrigin.MEASURED)
    assert (cost.seconds_per_token, cost.seconds_per_supervised_token, cost.exchange_tokens_per_key) == (2e-4, 0, None)
    assert cost.recompute_seconds_per_token == pytest.approx(2e-4 * 6.95 / 7.57 / 3, rel=0.01)  # the layers' forward
    assert cost.recomputed_share(2) > cost.recomputed_share(1) > 2 * 4096 / 68608  # its input and attention's result
    assert cost.tokens_per_patch == pytest.approx(estimate.tokens_per_patch, rel=0.05)


def test_an_earlier_profiles_small_budget_makes_room_for_the_output_layers_chunks(earlier_profile):
    assert 1024 < choose_budget(VLM, ONE_RANK, given=None, memory=MEMORY, profile=earlier_profile(2048)).tokens < 1900


def test_a_profile_serves_another_split_at_a_lower_budget(earlier_profile):
    def split(*billions):
        return replace(earlier_profile(8192), layout={"parameters_by_stage": [int(b * 1e9) for b in billions]})

    even, uneven = split(4, 4), split(3.5, 4.5)
    even.check_matches(uneven, "profile.json")
    assert even.for_split_of(even) == even
    assert 5000 < even.for_split_of(uneven).memory["max_tokens_per_rank"] < 8192 * 4 / 4.5
    with pytest.raises(DHPError, match="calibrate again, or give the same split"):
        even.for_split_of(split(0.5, 7.5))
