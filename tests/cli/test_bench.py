"""`bench`, on forked ranks in place of torchrun's."""

import json
import sys
from dataclasses import replace

import pytest
import torch

from megatron_dhp.cli import main
from megatron_dhp.planner import Plan, Problem, solve
from megatron_dhp.tools import peers
from megatron_dhp.tools.bench import contest
from megatron_dhp.tools.bench import run as bench
from megatron_dhp.tools.bench.results import describe
from tests import ranks
from tests.engine.calibration.observers import briefly

VOCABULARY = 640


def best_that_recomputes(jobs, *args):
    """Whatever calibration finds, Megatron's recompute is put to the test."""
    return peers.run_static([job for job in jobs if job.setup.recomputed_layers], *args)


def bench_rank(words):
    """Returns, for each step, the rows that Megatron's output layer saw and the layers that its own recompute ran."""
    from megatron.core import tensor_parallel
    from megatron.core.transformer.transformer_layer import TransformerLayer

    from megatron_dhp.engine.step import Engine
    from megatron_dhp.tools.bench.ranks import main

    counts = []
    run_step, linear, layer = Engine.run_step, tensor_parallel.ColumnParallelLinear.forward, TransformerLayer.__call__

    def counted_step(*args, **kwargs):
        counts.append({"logits": 0, "second_passes": 0})
        return run_step(*args, **kwargs)

    def counted_linear(self, rows, *args, **kwargs):
        if counts and self.output_size == VOCABULARY:
            counts[-1]["logits"] += len(rows)
        return linear(self, rows, *args, **kwargs)

    def counted_layer(*args, **kwargs):
        if counts and not torch.is_grad_enabled():  # only Megatron's recompute calls the layer itself like that
            counts[-1]["second_passes"] += 1
        return layer(*args, **kwargs)

    Engine.run_step, TransformerLayer.__call__ = counted_step, counted_layer
    tensor_parallel.ColumnParallelLinear.forward = counted_linear
    contest.run_static = best_that_recomputes
    briefly()
    sys.argv = ["ranks.py", *words, "--verbose"]
    assert main() == 0
    return counts


def test_bench_trains_the_same_batches_under_every_solver_and_as_megatron(tmp_path, monkeypatch, capsys):
    counts = []
    small = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 4, "head_dim": 16}
    workload = replace(bench.ON_CPU, language=small | {"vocab_size": VOCABULARY}, vision={})
    monkeypatch.setattr(bench, "ON_CPU", workload)
    monkeypatch.setattr(contest, "run_static", best_that_recomputes)
    monkeypatch.setattr(bench, "train_locally", lambda words, n, *rest: counts.extend(ranks.run(bench_rank, n, words)))
    words = ["--json", "--ranks", "2", "--batches", "2", "--rounds", "1", "--output", str(tmp_path)]
    flags = ["--dhp-cpu", "--video-max-frames", "16", "--global-batch-size", "4"]
    assert main(["bench", *words, "--", *flags, "--dhp-recompute", "auto"]) == 0  # which the counting would turn off

    results = json.loads(capsys.readouterr().out)
    assert list(results["tokens_per_second"]) == ["one_rank", "static", "paper", "default", "megatron"]
    assert all(len(rounds) == 1 and min(rounds) > 0 for rounds in results["tokens_per_second_by_round"].values())
    assert 0 <= results["plan_wait_share"] < 1 and results["estimate_error"] > 0
    assert f"static, degree {results['static_degree']}" in describe(results)
    steps = [json.loads(line) for line in (tmp_path / "steps.jsonl").read_text().splitlines()][3:]
    alone, peer, over = steps[:2], steps[8:], results["over_megatron"]
    assert {tuple(group["ranks"]) for step in alone for batch in step["micro_batches"] for group in batch} == {(0,)}
    assert len(steps) == 10 and alone[0]["sizes"] != alone[1]["sizes"]
    for step, same in zip(steps, alone * 5, strict=True):
        assert [size[:3] for size in step["sizes"]] == [size[:3] for size in same["sizes"]]
        assert (step["loss"], step["grad_norm"]) == pytest.approx((same["loss"], same["grad_norm"]), rel=1e-4)
        assert solve(Problem.from_json(step["problem"]), step["sizes"], step["solver"]) == Plan.from_json(step)
    assert [step["solver"] for step in steps[::2]] == ["default", "static", "paper", "default", "static"]

    assert over["speed_up"] > 0 and over["recomputed_layers"] > 0
    for step, *seen in zip(steps, *(rank[3:] for rank in counts), strict=True):
        logits, second_passes = (sum(rank[key] for rank in seen) for key in ("logits", "second_passes"))
        groups = Plan.from_json(step).groups()
        if step in peer:
            assert step["problem"]["max_tokens_per_rank"] == over["max_tokens_per_rank"]
            assert {(g.degree, g.a2a, g.recompute) for g in groups} == {(over["degree"], over["a2a"], 0)}
            assert logits >= sum(size[0] for size in step["sizes"])
            assert second_passes == over["recomputed_layers"] * sum(group.degree for group in groups)
        else:
            assert logits == second_passes == 0
