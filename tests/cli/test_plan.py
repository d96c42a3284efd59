import json
from pathlib import Path

import pytest

from megatron_dhp.cli import main
from megatron_dhp.planner import SOLVERS, Plan, Problem, solve
from tests.planner.cases import COST, JOB_COST, long_tail

PROBLEM = {"ranks": 6, "ranks_per_node": 4, "max_tokens_per_rank": 8192, "kv_heads": 4, "cost": COST.to_json()}


@pytest.mark.parametrize("solver", SOLVERS)
def test_plan_writes_what_the_solver_gives(tmp_path, solver):
    steps = [[size[:2] for size in long_tail(10, 40000, seed)] for seed in range(2)]
    (tmp_path / "problem.json").write_text(json.dumps({**PROBLEM, "steps": steps}), encoding="utf-8-sig")
    assert main(["plan", str(tmp_path / "problem.json"), "--output", str(tmp_path / "o.json"), "--solver", solver]) == 0
    written = json.loads((tmp_path / "o.json").read_text())["steps"]
    assert [Plan.from_json(step) for step in written] == [solve(Problem.from_json(PROBLEM), s, solver) for s in steps]
    assert all(step["solve_ms"] > 0 for step in written)


def test_plan_reads_a_whole_jobs_costs_and_writes_recompute(tmp_path, capsys):
    job = {"cost": JOB_COST.to_json(), "layers": 8, "pipeline_stages": 2, "stage_layers": [3, 5]}
    assert main(["plan", saved(tmp_path, **job, steps=[[[90000, 89000, 0, 20], [700, 0, 0, 700]]])]) == 0
    (step,) = json.loads(capsys.readouterr().out)["steps"]
    (longest,) = (group for groups in step["micro_batches"] for group in groups if 0 in group["samples"])
    assert 0 < longest["recompute"] <= 8


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (PROBLEM, 'needs "steps"'),
        ({**PROBLEM, "cost": {**PROBLEM["cost"], "seconds_per_token": 1e308}, "steps": [[[5]]]}, "seconds_per_token"),
        ({**PROBLEM, "steps": [[[5, 0]], [[10**6, 0]]]}, "step 1: sample 0 has 1000000 tokens"),
        ({**PROBLEM, "steps": [5]}, "step 0"),
        ({**PROBLEM, "ranks": "six", "steps": [[[5]]]}, "ranks is 'six'"),
    ],
)
def test_plan_refuses_bad_problems(tmp_path, capsys, document, message):
    (tmp_path / "problem.json").write_text(json.dumps(document))
    assert main(["plan", str(tmp_path / "problem.json"), "--output", str(tmp_path / "o.json")]) == 2
    error = capsys.readouterr().err
    assert message in error and error.count("problem.json") == 1
    assert not (tmp_path / "o.json").exists()


def saved(tmp_path, **changes):
    (tmp_path / "problem.json").write_text(json.dumps({**PROBLEM, "steps": [[[9000], [700]]], **changes}))
    return str(tmp_path / "problem.json")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pipeline_stages": 2**31 - 1}, "pipeline_stages is 2147483647: give a whole number from 1 to 1024"),
        ({"pipeline_stages": 64, "virtual_stages": 64, "micro_batch_multiple": 64}, "over the limit of 1024"),
        ({"ranks": 10**9}, "from 1 to 65536"),
        ({"ranks": 65536, "pipeline_stages": 1024}, "pipeline_stages x ranks is"),
        ({"pipeline_stages": 1024, "micro_batch_multiple": 1024}, "over the limit of 65536"),
        ({"ranks": 65536, "pipeline_stages": 16, "micro_batch_multiple": 1024}, "passes"),
        ({"ranks": 1, "pipeline_stages": 1024, "steps": [[[5]] * 50_000]}, "50,000 samples through 1024 model chunks"),
        ({"cost": {**COST.to_json(), "seconds_per_token": 1e308}}, "from 0 to 1e+30"),
        ({"cost": {**COST.to_json(), "seconds_per_token": 10**400}}, "from 0 to 1e+30"),
        ({"cost": {**COST.to_json(), "bytes_per_second_within_node": 1e-320}}, "from 1e-30"),
        ({"steps": [[[10**30]]]}, "sample 0 has the size"),
        ({"steps": [[[1e400]]]}, "sample 0 has the size"),
    ],
)
def test_a_problem_past_a_limit_is_refused(tmp_path, capsys, changes, message):
    assert main(["plan", saved(tmp_path, **changes)]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("solver", SOLVERS)
def test_the_largest_constants_give_finite_times(tmp_path, capsys, solver):
    cost = {name: 1e-30 if name.startswith("bytes_per") else 1e30 for name in COST.to_json()}
    cost |= {name: 0.5 for name in cost if name.endswith(("overlap", "share", "with_a2a"))}
    cost |= {"tokens_per_patch": 0, "exchange_tokens_per_key": 1e6, "tokens_per_sample_in_group": 0}
    cost["window_tokens"] = most = 2**31 - 1
    path = saved(
        tmp_path, cost=cost, max_tokens_per_rank=most, pipeline_stages=2, stage_layers=[1, 2], steps=[[[most] * 3] * 9]
    )
    assert main(["plan", path, "--solver", solver]) == 0
    (step,) = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)["steps"]
    assert step["bound_seconds"] <= step["predicted_seconds"]


def test_plans_replace_only_plans_and_keep_their_mode(tmp_path, capsys):
    problem, manifest, plans = saved(tmp_path), tmp_path / "valid.jsonl", tmp_path / "plans.json"
    manifest.write_text('{"text": "mine"}\n')
    for path, message in ((Path(problem), "would overwrite the input"), (manifest, "is not a plan file")):
        before = path.read_bytes()
        assert main(["plan", problem, "-o", str(path)]) == 2
        assert message in capsys.readouterr().err and path.read_bytes() == before
    assert main(["plan", problem, "-o", str(plans)]) == 0
    plans.chmod(0o600)
    assert main(["plan", problem, "-o", str(plans), "--solver", "static"]) == 0
    assert json.loads(plans.read_text())["solver"] == "static" and plans.stat().st_mode & 0o777 == 0o600
