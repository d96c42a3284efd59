"""The trials and the fit, on simulated clusters whose true costs are known."""

from dataclasses import replace

import numpy as np
import pytest

from megatron_dhp.batch.sample import Frame
from megatron_dhp.engine.calibration.fit import fit_cost, relative_errors, typical_seconds
from megatron_dhp.engine.calibration.trials import TrialDesign
from megatron_dhp.planner import ModelShape, Problem, VisionShape, estimate_cost
from megatron_dhp.planner.shapes import DeltaShape

VISION = VisionShape(layers=24, hidden=1024, ffn_hidden=4096, patch_width=1536, patches_per_frame=256)
SHAPE = ModelShape(
    layers=28, hidden=3584, ffn_hidden=18944, heads=28, kv_heads=4, head_dim=128, vocab=152064, vision=VISION
)
FRAME, BUDGET = Frame(0, 64, 256, (2, 256, 256)), 16384
PLACEMENTS = {
    "one-rank": [0],
    "one-node": [0] * 8,
    "four-nodes": np.repeat(range(4), 8),
    "a-node-for-each-rank": range(6),
    "scattered": [0, 1, 0, 1, 2, 0, 1],
}


PIPELINES = {
    "one-stage": {},
    "uneven-stages": {"pipeline_stages": 4, "stage_layers": (4, 9, 9, 6)},
    "virtual-stages": {"pipeline_stages": 2, "stage_layers": (14, 14), "virtual_stages": 2, "micro_batch_multiple": 2},
}


def problem_on(nodes, **pipeline):
    pool = {"ranks": len(nodes), "node_of": tuple(nodes), "max_tokens_per_rank": BUDGET, "kv_heads": 4}
    return Problem(**pool, layers=SHAPE.layers, cost=estimate_cost(SHAPE, "910b"), **pipeline)


@pytest.mark.parametrize(
    ("placement", "pipeline"),
    [*((placement, "one-stage") for placement in PLACEMENTS), *(("one-node", name) for name in list(PIPELINES)[1:])],
)
@pytest.mark.parametrize(("noise", "allowed"), [(0.0, 0.005), (0.03, 0.03)])
def test_the_fit_predicts_trials_that_it_has_not_seen(placement, pipeline, noise, allowed):
    problem, chance = problem_on(PLACEMENTS[placement], **PIPELINES[pipeline]), np.random.default_rng(1)
    wrong = [name for name in problem.cost.to_json() if "seconds" in name or "bytes_per_token" in name]
    true = {name: getattr(problem.cost, name) * chance.uniform(1.3, 4) for name in wrong}
    true |= {"seconds_per_sample": 1e-3, "ring_overlap": 0.5}
    true["bytes_per_second_between_nodes"] = problem.cost.bytes_per_second_between_nodes / 2
    cluster, designer = replace(problem, cost=replace(problem.cost, **true)), TrialDesign(problem, FRAME)
    trials, unseen = designer.for_fit(BUDGET), designer.held_out(BUDGET)
    seconds = [trial.predicted_seconds(cluster) * chance.normal(1, noise) for trial in trials]

    fitted = replace(problem, cost=fit_cost(problem, trials, seconds))
    truth = [trial.predicted_seconds(cluster) for trial in unseen]
    assert np.abs(relative_errors(problem, unseen, truth)).mean() > 0.2
    assert np.abs(relative_errors(fitted, unseen, truth)).mean() < allowed
    if not noise:  # each on its own, since they fall on different stages and plans trade them against each other
        for name in ("seconds_per_patch", "seconds_per_supervised_token", "recompute_seconds_per_token"):
            assert getattr(fitted.cost, name) == pytest.approx(true[name], rel=0.05), name


def test_the_fit_learns_windows_and_delta_nets_only_where_a_model_has_them():
    delta = DeltaShape(key_heads=16, value_heads=32, key_dim=128, value_dim=128)
    mixed = replace(SHAPE, mixers="GGW*" * 7, window=1024, delta=delta)
    own = ("seconds_per_windowed_square", "state_bytes_per_sample", "seconds_per_token_in_group")
    for shape in (SHAPE, mixed):
        problem = replace(problem_on(PLACEMENTS["four-nodes"]), cost=estimate_cost(shape, "910b"))
        true = {name: 4 * getattr(problem.cost, name) for name in own}
        cluster, designer = replace(problem, cost=replace(problem.cost, **true)), TrialDesign(problem, FRAME)
        trials = designer.for_fit(BUDGET)
        fitted = fit_cost(problem, trials, [trial.predicted_seconds(cluster) for trial in trials])
        assert {name: getattr(fitted, name) for name in own} == pytest.approx(true, rel=0.05, abs=0)
        groups = [(trial.sizes, trial.groups[0]) for trial in trials]
        assert all(problem.load(sizes, g.degree, g.a2a, 0, g.one_exchange) <= 1.01 * BUDGET for sizes, g in groups)


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("frame", [FRAME, None])
def test_trials_keep_to_the_budget_and_the_check_reaches_beyond_the_fit(placement, frame):
    problem = problem_on(PLACEMENTS[placement])
    designer = TrialDesign(problem, frame)
    trials, unseen = designer.for_fit(BUDGET), designer.held_out(BUDGET)
    for trial in trials + unseen:
        group = trial.groups[0]
        assert problem.load(trial.sizes, group.degree, group.a2a, group.recompute, group.one_exchange) <= BUDGET * 1.01
        ranks = [rank for group in trial.groups for rank in group.ranks]
        assert len(ranks) == len(set(ranks))
    assert not set(trials) & set(unseen)
    assert max(t.sizes[-1][0] for t in unseen) > max(t.sizes[-1][0] for t in trials)


def test_a_slow_spell_in_most_runs_of_a_trial_bends_no_curve():
    true = np.array([0.1, 0.2, 0.4, 0.8, 1.6])
    rounds = np.outer([0.98, 1.0, 1.02], true)
    rounds[1:, 1] *= 3
    assert typical_seconds(rounds) == pytest.approx(true)
