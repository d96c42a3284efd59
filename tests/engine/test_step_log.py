"""The step log replaces only an earlier step log, and works on a pipe."""

import json
import os
import stat

import pytest
import torch.distributed as dist

from megatron_dhp.engine.step_log import StepLog, StepRecord, check_step_log
from megatron_dhp.errors import DHPError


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
