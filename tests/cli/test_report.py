import json

import pytest

from megatron_dhp.cli import main
from megatron_dhp.planner import solve, step_seconds
from tests.planner.cases import long_tail, problem_of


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
