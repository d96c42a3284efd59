"""The step log replaces only an earlier step log, and works on a pipe."""

import json
import os
import stat
from dataclasses import replace

import pytest
import torch.distributed as dist

from megatron_dhp.engine.console import describe_problem
from megatron_dhp.engine.step_log import StepLog, StepRecord, check_step_log
from megatron_dhp.errors import DHPError
from megatron_dhp.planner import Group, Plan, Problem, SizeTable


@pytest.fixture
def write(step, monkeypatch):
    monkeypatch.setattr(dist, "get_rank", lambda: 0)
    monkeypatch.setattr(dist, "get_world_size", lambda: 1)

    def write_steps(path, numbers, between=lambda: None):
        check_step_log(str(path))
        log = StepLog(str(path), costs_are_measured=False)
        between()
        for number in numbers:
            log.write(number, StepRecord(step, 0.0, 0.0, 0.0, 1.0, []), loss=float(number), grad_norm=float("nan"))
        log.close()

    return write_steps


def steps_in(text):
    return [json.loads(line)["step"] for line in text.splitlines()]


def test_recompute_and_the_one_exchange_are_in_the_line_the_metrics_and_the_log(step, write, tmp_path):
    cost = replace(step.problem.cost, recomputed_memory_share=0.25, recomputed_memory_share_with_a2a=None)
    cost = replace(cost, exchange_tokens_per_key=0.01)
    problem = Problem(ranks=6, max_tokens_per_rank=100, kv_heads=2, cost=cost, layers=8)
    wide = Group((0, 1, 2), (0,), recompute=4, one_exchange=True)
    plan = Plan(((wide, Group((3,), (1,), recompute=2), Group((4,), (2,)), Group((5,), (3,))),))
    sizes = [[360, 300, 1200, 7], [120, 0, 0, 120], [60, 0, 0, 30], [60, 0, 0, 3]]
    planned = replace(step, problem=problem, plan=plan, sizes=SizeTable.checked(sizes))
    record = StepRecord(planned, 0.0, 0.0, 0.0, 1.0, [])
    assert "| groups [3+e+r4 1+r2 2*1] |" in record.line(1)
    metrics = record.metrics()
    assert metrics["dhp/recomputed-share"] == pytest.approx((360 * 4 + 120 * 2) / (600 * 8))
    assert (metrics["dhp/one-exchange-groups"], metrics["dhp/supervised-tokens"]) == (1, 160)
    log = StepLog(str(tmp_path / "steps.jsonl"), costs_are_measured=False)
    log.write(1, record, loss=1.0, grad_norm=1.0)
    log.close()
    entry = json.loads((tmp_path / "steps.jsonl").read_text())
    assert (Plan.from_json(entry), Problem.from_json(entry["problem"]), entry["sizes"]) == (plan, problem, sizes)
    assert "up to all 8 layers, with which a rank holds 4.0 times" in str(
        describe_problem(problem, range(6), "default")
    )
    assert "recompute: none by plan" in describe_problem(replace(problem, may_recompute=False), range(6), "default")


def test_a_resumed_run_keeps_the_steps_before_it_and_the_files_mode(write, tmp_path):
    path = tmp_path / "new" / "steps.jsonl"
    write(path, [1, 2, 3])
    path.write_bytes(path.read_bytes() + b'{"version": 1, "step": 4, "beg')
    path.chmod(0o600)
    write(path, [3, 4])
    assert steps_in(path.read_text()) == [1, 2, 3, 4] and stat.S_IMODE(path.stat().st_mode) == 0o600


@pytest.mark.parametrize("text", ['{"messages": [], "step": 1}\n', "notes\n", '[{"step": 1}]'])
def test_another_file_is_left_alone(text, write, tmp_path):
    (tmp_path / "valid.jsonl").write_text(text)
    with pytest.raises(DHPError, match="is not a step log"):
        write(tmp_path / "valid.jsonl", [1])
    assert (tmp_path / "valid.jsonl").read_text() == text


def test_a_pipe_gets_the_steps_and_one_without_a_reader_is_refused(write, tmp_path, capsys):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(DHPError, match="start the pipe's reader first"):
        write(pipe, [1])
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    write(pipe, [1, 2])
    assert steps_in(os.read(reader, 1 << 16)) == [1, 2]
    write(pipe, [3, 4], between=lambda: os.close(reader))
    assert capsys.readouterr().out.count("the step log ends before step") == 1
