import runpy
from pathlib import Path

import pytest

from tests.planner.cases import long_tail

SMALL = ["--world-size", "12", "--global-batch-size", "24", "--max-tokens-per-rank", "8k", "--steps", "2"]


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("lengths.csv").write_text("tokens\n" + "".join(f"{size.tokens}\n" for size in long_tail(300, 90000)))
    return "lengths.csv"


def test_benchmark_runs(table, capsys):
    benchmark = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "planner.py"))
    assert benchmark["main"]([table, *SMALL, "--seeds", "2"]) == 0
    rows = [line.split("|") for line in capsys.readouterr().out.splitlines() if line.startswith("| ")][2:]
    means = {row[1].strip(): float(row[2].split()[0]) for row in rows}
    assert 1 == means.pop("DHP") < min(means.values())
    assert benchmark["main"]([table, *SMALL, "--growth", "1"]) == 0
    assert "24 samples | 240 |" in capsys.readouterr().out
