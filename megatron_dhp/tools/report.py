"""Reads the log that training writes, a JSON line for each step."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from megatron_dhp.errors import DHPError
from megatron_dhp.planner import Plan, Problem, check_plan
from megatron_dhp.planner.checks import finite_number, whole_number
from megatron_dhp.planner.sizes import SizeTable

FORMAT_VERSION = 1
_TIMES = ("seconds", "schedule_seconds", "predicted_seconds", "plan_wait_seconds", "data_wait_seconds")
_KEYS = ("step", "micro_batches", "sizes", "problem", "solver", *_TIMES)


@dataclass(frozen=True)
class LoggedRun:
    """The figures of every step of a log, and the plan of one."""

    path: Path
    steps: list[int]
    times: dict[str, np.ndarray]  # by the log's keys, with a value for each step
    sizes: list[SizeTable]
    cut_short: bool  # its last line is incomplete, as while the job runs or after a crash
    shown: int  # the place in `steps` of the step whose plan was kept
    plan: Plan
    problem: Problem
    solver: str


def read_run(source: str, step: int | None = None) -> LoggedRun:
    """Reads a log, or the steps.jsonl of a folder. Keeps the plan of `step`, or of the last."""
    path = Path(source).expanduser()
    path = path / "steps.jsonl" if path.is_dir() else path
    steps: list[int] = []
    times, sizes, cut_short, kept = [], [], False, None
    for number, entry in _entries(path):
        if entry is None:
            cut_short = True
            continue
        try:
            _check_keys(entry)
            steps.append(whole_number("step", entry["step"], least=0))
            times.append([finite_number(key, entry[key]) for key in _TIMES])
            sizes.append(SizeTable.checked(entry["sizes"]))
        except DHPError as error:
            raise DHPError(f"{path}:{number}: {error}") from None
        if step in (None, steps[-1]):
            kept = (number, entry, len(steps) - 1)
    if not steps:
        raise DHPError(f"{path} has no complete step yet; wait for the first, or name another log")
    if kept is None:
        raise DHPError(f"--step {step} is not in {path}, which has steps {min(steps)} to {max(steps)}")
    number, entry, shown = kept
    try:
        problem, plan = Problem.from_json(entry["problem"]), Plan.from_json(entry)
        check_plan(problem, sizes[shown], plan)
    except DHPError as error:
        raise DHPError(f"{path}:{number}: {error}") from None
    columns = dict(zip(_TIMES, np.array(times).T, strict=True))
    return LoggedRun(path, steps, columns, sizes, cut_short, shown, plan, problem, str(entry["solver"]))


def _entries(path: Path) -> Iterator[tuple[int, Any]]:
    """Line by line, since a long run's log is large. None stands for a last line that was cut short."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            for number, line in enumerate(file, 1):
                if not line.strip():
                    continue
                try:
                    yield number, json.loads(line) or {}
                except json.JSONDecodeError as error:
                    if line.endswith("\n"):
                        raise DHPError(f"{path}:{number}: not valid JSON ({error.msg}); remove the line") from None
                    yield number, None
    except OSError as error:
        raise DHPError(f"cannot read {path}: {error.strerror}; name a file that --dhp-step-log wrote") from None
    except UnicodeDecodeError:
        raise DHPError(f"{path} is not UTF-8 text; name a file that --dhp-step-log wrote") from None


def _check_keys(entry: Any) -> None:
    version = entry.get("version", FORMAT_VERSION) if isinstance(entry, dict) else FORMAT_VERSION
    if version != FORMAT_VERSION:
        raise DHPError(
            f"the log has version {version!r}, and this release reads {FORMAT_VERSION}; upgrade megatron-dhp"
        )
    if missing := [key for key in _KEYS if not isinstance(entry, dict) or key not in entry]:
        raise DHPError(f"the line lacks {', '.join(missing)}; name a file that --dhp-step-log wrote")
