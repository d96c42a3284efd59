"""`bench`, on forked ranks in place of torchrun's."""

import json
import sys
from dataclasses import replace

import pytest

from megatron_dhp.cli import main
from megatron_dhp.planner import Plan, Problem, solve
from megatron_dhp.tools.bench import run as bench
from megatron_dhp.tools.bench.results import describe
from tests import ranks
from tests.engine.calibration.observers import briefly


def bench_rank(words):
    from megatron_dhp.tools.bench.ranks import main

    briefly()
    sys.argv = ["ranks.py", *words]
    return main()


def test_bench_trains_the_same_batches_under_every_solver(tmp_path, monkeypatch, capsys):
    def on_forked_ranks(words, count, *rest):
        assert ranks.run(bench_rank, count, words) == [0] * count

    small = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 16}
    monkeypatch.setattr(bench, "ON_CPU", replace(bench.ON_CPU, language=small, vision={}, samples_per_batch=4))
    monkeypatch.setattr(bench, "train_locally", on_forked_ranks)
    words = ["--json", "--ranks", "2", "--batches", "2", "--rounds", "2", "--output", str(tmp_path)]
    assert main(["bench", *words, "--", "--dhp-cpu", "--video-max-frames", "16"]) == 0

    results = json.loads(capsys.readouterr().out)
    assert list(results["tokens_per_second"]) == ["one_rank", "static", "paper", "default"]
    assert all(len(rounds) == 2 and min(rounds) > 0 for rounds in results["tokens_per_second_by_round"].values())
    assert 0 <= results["plan_wait_share"] < 1 and results["estimate_error"] > 0
    assert "static, degree 2" in describe(results)
    steps = [json.loads(line) for line in (tmp_path / "steps.jsonl").read_text().splitlines()][2:]
    alone, together = steps[:2], steps[2:8] + steps[10:]
    assert {tuple(group["ranks"]) for step in alone for batch in step["micro_batches"] for group in batch} == {(0,)}
    assert len(steps) == 16 and alone[0]["sizes"] != alone[1]["sizes"]
    for step, same in zip(together, alone[:2] * 6, strict=True):
        assert step["sizes"] == same["sizes"] and step["loss"] == pytest.approx(same["loss"], rel=1e-2)
    assert {len(group["ranks"]) for step in together[:2] for batch in step["micro_batches"] for group in batch} == {2}
    assert [step["solver"] for step in steps[:8:2]] == ["default", "static", "paper", "default"]
    for step in steps:
        again = solve(Problem.from_json(step["problem"]), step["sizes"], step["solver"])
        assert again == Plan.from_json(step)
