import json
from dataclasses import replace

import pytest

from megatron_dhp.cli import main
from megatron_dhp.planner import Group, Plan, solve, step_seconds
from tests.planner.cases import long_tail, problem_of


def log_line(step):
    """As version 1 wrote it, without supervised tokens."""
    problem, sizes = problem_of(4), long_tail(8, 30000, step)
    plan = solve(problem, sizes)
    predicted = step_seconds(problem, sizes, plan)
    entry = {
        "version": 1,
        "step": step,
        "solver": "default",
        "problem": problem.to_json(),
        "sizes": [size[:3] for size in sizes],
    }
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


@pytest.mark.parametrize("steps", [3, 120])
def test_report_tells_and_draws_the_losses(steps, tmp_path, capsys):
    entry = json.loads(log_line(1))
    losses = [None if step == 2 else 6 / step for step in range(1, steps + 1)]  # fp16 skipped the second
    lines = (json.dumps(entry | {"step": step, "loss": loss}) + "\n" for step, loss in enumerate(losses, 1))
    (tmp_path / "steps.jsonl").write_text("".join(lines))
    (tmp_path / "dhp_checkpoints.json").write_text('{"version": 1, "losses": {"3": 2.5, "2": 2.25}}')
    assert main(["report", str(tmp_path), "-o", str(tmp_path / "run.svg")]) == 0
    out, picture = capsys.readouterr().out, (tmp_path / "run.svg").read_text()
    assert f"training loss: 6 at step 1, {6 / steps:g} at step {steps}" in out
    assert "validation loss: 2.5 at step 3; lowest 2.25 at step 2" in out
    assert "validation" in picture and ("training, mean of 3" in picture) == (steps == 120)


def test_report_tells_and_draws_recompute_and_the_one_exchange(tmp_path, capsys):
    problem = problem_of(4, 1000, layers=8)
    fields = {"recomputed_memory_share": 0.25, "recompute_seconds_per_token": 1e-5, "exchange_tokens_per_key": 0.01}
    problem = replace(problem, cost=replace(problem.cost, tokens_per_patch=0, **fields))
    plan = Plan(((Group((0, 1, 2), (0,), recompute=4, one_exchange=True), Group((3,), (1,))),))
    entry = json.loads(log_line(1)) | {"version": 2, "problem": problem.to_json(), "micro_batches": plan.to_json()}
    (tmp_path / "steps.jsonl").write_text(json.dumps(entry | {"sizes": [[3600, 0, 0, 9], [400, 0, 0, 400]]}) + "\n")
    assert main(["report", str(tmp_path), "-o", str(tmp_path / "step.svg")]) == 0
    out = capsys.readouterr().out
    assert "1 recompute up to 4 of 8 layers, so 45.0% of" in out and "1 run their ring as one exchange" in out
    assert "one exchange" in (tmp_path / "step.svg").read_text()


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("", [], "no complete step"),
        ("{\n" + log_line(1), [], "steps.jsonl:1: not valid JSON"),
        ('{"step": 1}\n', [], "steps.jsonl:1: the line lacks"),
        ('{"version": 3}\n', [], "upgrade"),
        (log_line(1), ["--step", "7"], "--step 7 is not in"),
        ("[" * 100_000 + "\n", [], "steps.jsonl:1: not valid JSON"),
        (log_line(1).replace('"seconds": 10', '"seconds": 1e308'), [], "steps.jsonl:1: seconds is 1e+308"),
        (log_line(1).replace('"pipeline_stages": 1', '"pipeline_stages": 2147483647'), [], "from 1 to 1024"),
    ],
    ids=range(8),
)
def test_report_refuses_bad_logs(tmp_path, capsys, text, flags, message):
    (tmp_path / "steps.jsonl").write_text(text)
    assert main(["report", str(tmp_path), *flags]) == 2
    assert message in capsys.readouterr().err


def test_a_picture_replaces_neither_the_log_nor_a_users_picture(tmp_path, capsys):
    from matplotlib.figure import Figure

    (tmp_path / "steps.jsonl").write_text(log_line(1))
    (tmp_path / "log.png").symlink_to("steps.jsonl")
    Figure().savefig(tmp_path / "report.png")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for flags, message in (([], "is not a picture of a step"), (["-o", f"{tmp_path}/log.png"], "overwrite the input")):
        assert main(["report", str(tmp_path), *flags]) == 2
        printed = capsys.readouterr()
        assert message in printed.err and not printed.out
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
