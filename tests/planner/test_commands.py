"""`plan`, `simulate`, `report` and the benchmark, as a user runs them."""

import argparse
import json
import runpy
from pathlib import Path

import pytest

from megatron_dhp.cli import main
from megatron_dhp.config.dhp import DHPConfig, add_dhp_arguments
from megatron_dhp.planner import SOLVERS, Plan, Problem, solve, step_seconds
from megatron_dhp.planner.models import load_model
from megatron_dhp.planner.profile import Profile
from tests.planner.cases import COST, long_tail, problem_of

SMALL = ["--world-size", "12", "--global-batch-size", "24", "--max-tokens-per-rank", "8k", "--steps", "2"]
PROBLEM = {"ranks": 6, "ranks_per_node": 4, "max_tokens_per_rank": 8192, "kv_heads": 4, "cost": COST.to_json()}


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("lengths.csv").write_text("tokens\n" + "".join(f"{size.tokens}\n" for size in long_tail(300, 90000)))
    return "lengths.csv"


def simulate(capsys, *flags):
    assert main(["simulate", *map(str, flags), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("solver", SOLVERS)
def test_plan_writes_what_the_solver_gives(tmp_path, solver):
    steps = [[size[:2] for size in long_tail(10, 40000, seed)] for seed in range(2)]
    (tmp_path / "problem.json").write_text(json.dumps({**PROBLEM, "steps": steps}), encoding="utf-8-sig")
    assert main(["plan", str(tmp_path / "problem.json"), "--output", str(tmp_path / "o.json"), "--solver", solver]) == 0
    written = json.loads((tmp_path / "o.json").read_text())["steps"]
    assert [Plan.from_json(step) for step in written] == [solve(Problem.from_json(PROBLEM), s, solver) for s in steps]
    assert all(step["solve_ms"] > 0 for step in written)


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (PROBLEM, 'needs "steps"'),
        ({**PROBLEM, "steps": [[[5, 0]], [[10**6, 0]]]}, "step 1: sample 0 has 1000000 tokens"),
        ({**PROBLEM, "steps": [5]}, "step 0"),
        ({**PROBLEM, "ranks": "six", "steps": [[[5]]]}, "ranks is 'six'"),
    ],
)
def test_plan_refuses_bad_problems(tmp_path, capsys, document, message):
    (tmp_path / "problem.json").write_text(json.dumps(document))
    assert main(["plan", str(tmp_path / "problem.json"), "--output", str(tmp_path / "o.json")]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "o.json").exists()


def test_simulate_prints_a_table_and_draws(table, capsys):
    assert main(["simulate", table, *SMALL, "--skip-megatron"]) == 0
    out = capsys.readouterr().out
    assert "best static layout" in out
    assert "--dhp --dhp-max-tokens-per-rank 8192" in out
    assert Path("dhp-simulation.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("layout", [[], ["--world-size", 48, "--tp", 2, "--pp", 2, "--virtual-stages", 2]])
def test_dhp_beats_every_peer(table, capsys, layout):
    results = simulate(capsys, table, *SMALL, *layout)["results"]
    assert results.pop("default")["dhp_speed_up"] == 1
    assert set(results) == {"static", "paper", "megatron_static", "megatron_ring", "megatron_dynamic"}
    assert all(result["dhp_speed_up"] > 1 for result in results.values())


def test_equal_lengths_are_told_to_stay_static(table, capsys):
    Path(table).write_text("16384\n")
    flags = simulate(capsys, table, *SMALL, "--skip-megatron")["flags"]
    parser = add_dhp_arguments(argparse.ArgumentParser())
    config = DHPConfig.from_arguments(parser.parse_args(flags))
    assert (config.enabled, config.solver, config.static_degree) == (True, "static", 2)


def test_long_samples_are_never_dropped_unasked(table, capsys):
    flags = [table, *SMALL, "--world-size", "4", "--skip-megatron"]
    assert main(["simulate", *flags]) == 2
    assert "too long for 4 ranks at 8,192 tokens a rank; the longest is lengths.csv:" in capsys.readouterr().err
    over = sum(size.tokens > 4 * 8192 for size in long_tail(300, 90000))
    assert f"left out {over} of 300" in simulate(capsys, *flags, "--long-samples", "skip")["notes"][0]
    assert f"shortened {over} of 300" in simulate(capsys, *flags, "--long-samples", "thin")["notes"][0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model", "gpt-9"], "qwen3-vl-8b"),
        (["--tp", "5"], "not a multiple of TP 5"),
        (["--tp", "3", "--world-size", "48"], "does not divide"),
        (["--virtual-stages", "2"], "needs a pipeline"),
        (["--device", "l40s"], "holds no micro-batch"),
        (["--output", "picture.txt"], "end it in .png"),
    ],
)
def test_simulate_refuses_bad_flags(table, capsys, flags, message):
    assert main(["simulate", table, *flags]) == 2
    assert message in capsys.readouterr().err


def test_simulate_takes_measured_costs_only_for_their_own_model(table, capsys):
    Profile(shape=load_model("qwen3-vl-8b").shape, cost=COST, device="test").save("profile.json")
    flags = [table, *SMALL, "--skip-megatron", "--profile", "profile.json"]
    assert simulate(capsys, *flags)["problem"]["cost"]["seconds_per_token"] == COST.seconds_per_token
    assert main(["simulate", *flags, "--model", "qwen3-vl-2b"]) == 2
    assert "measured with layers = 36" in capsys.readouterr().err


def test_simulate_reads_a_manifest_and_its_index(tmp_path, capsys):
    from megatron_dhp.demo.tiny import write_tiny_model

    turns = [[{"role": "user", "content": "a " * n}, {"role": "assistant", "content": "b"}] for n in (5, 50, 500)]
    (tmp_path / "data.jsonl").write_text("".join(json.dumps({"messages": turn}) + "\n" for turn in turns))
    flags = ["--model", write_tiny_model(str(tmp_path / "model")), *SMALL, "--skip-megatron"]
    from_manifest = simulate(capsys, tmp_path / "data.jsonl", *flags, "--index-workers", 1)
    (index,) = tmp_path.glob(".dhp-index/*.index")
    assert simulate(capsys, index, *flags) == from_manifest


def log_line(step):
    problem, sizes = problem_of(4), long_tail(8, 30000, step)
    plan = solve(problem, sizes)
    predicted = step_seconds(problem, sizes, plan)
    entry = {"version": 1, "step": step, "solver": "default", "problem": problem.to_json(), "sizes": sizes}
    entry |= {"seconds": 10, "plan_wait_seconds": 0.1, "data_wait_seconds": 0.5, "micro_batches": plan.to_json()}
    return json.dumps(entry | {"predicted_seconds": predicted, "schedule_seconds": 1.25 * predicted}) + "\n"


def test_report_sums_up_a_log_that_is_still_being_written(tmp_path, capsys):
    folder = tmp_path / "a $run^$"
    folder.mkdir()
    (folder / "steps.jsonl").write_text(log_line(1) + "\n" + log_line(2) + log_line(3)[:50])
    assert main(["report", str(folder)]) == 0
    out = capsys.readouterr().out
    for expected in ("steps 1 to 2", "incomplete", "1.0% of it for plans and 5.0% for data", "mean error 20.0%"):
        assert expected in out
    assert (folder / "report.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("", [], "no complete step"),
        ("{\n" + log_line(1), [], "steps.jsonl:1: not valid JSON"),
        ('{"step": 1}\n', [], "steps.jsonl:1: the line lacks"),
        ('{"version": 2}\n', [], "upgrade"),
        (log_line(1), ["--step", "7"], "--step 7 is not in"),
    ],
    ids=range(5),
)
def test_report_refuses_bad_logs(tmp_path, capsys, text, flags, message):
    (tmp_path / "steps.jsonl").write_text(text)
    assert main(["report", str(tmp_path), *flags]) == 2
    assert message in capsys.readouterr().err


def test_benchmark_runs(table, capsys):
    benchmark = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "planner.py"))
    assert benchmark["main"]([table, *SMALL, "--seeds", "2"]) == 0
    rows = [line.split("|") for line in capsys.readouterr().out.splitlines() if line.startswith("| ")][2:]
    means = {row[1].strip(): float(row[2].split()[0]) for row in rows}
    assert 1 < means.pop("default") < min(means.values())
