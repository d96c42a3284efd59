"""Reads the log that training writes, a JSON line for each step."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from megatron_dhp.config.values import Amount, Text, Whole, brief, convert
from megatron_dhp.errors import DHPError
from megatron_dhp.files import load_json, read_lines
from megatron_dhp.planner import Plan, Problem, SizeTable, check_plan

FORMAT_VERSION = 2
_TIMES = ("seconds", "schedule_seconds", "predicted_seconds", "plan_wait_seconds", "data_wait_seconds")
_LARGEST_LOSS = 1e30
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
    losses: dict[int, float]  # by step, where the log has one


def find_log(source: str) -> Path:
    """The log that a user means by a file's or a folder's name."""
    path = Path(source).expanduser()
    return path / "steps.jsonl" if path.is_dir() else path


def read_run(path: Path, step: int | None = None) -> LoggedRun:
    """Reads a log once, line by line, so it may be a pipe. Keeps the plan of `step`, or of the last."""
    steps: list[int] = []
    losses: dict[int, float] = {}
    times, sizes, cut_short, kept = [], [], False, None
    for number, line in enumerate(read_lines(path), 1):
        if not line.strip():
            continue
        try:
            entry = json.loads(line)
        except (ValueError, RecursionError) as error:
            if line.endswith("\n"):
                reason = getattr(error, "msg", "a number is too long, or the nesting too deep")
                raise DHPError(f"{path}:{number}: not valid JSON ({reason}); remove the line") from None
            cut_short = True
            break
        try:
            _check_keys(entry)
            steps.append(convert(Whole, entry["step"], "step"))
            times.append([convert(Amount, entry[key], key) for key in _TIMES])
            sizes.append(SizeTable.checked(entry["sizes"]))
        except DHPError as error:
            raise DHPError(f"{path}:{number}: {error}") from None
        if _is_loss(entry.get("loss")):
            losses[steps[-1]] = entry["loss"]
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
        solver = convert(Text, entry["solver"], "solver")
    except DHPError as error:
        raise DHPError(f"{path}:{number}: {error}") from None
    columns = dict(zip(_TIMES, np.array(times).T, strict=True))
    return LoggedRun(path, steps, columns, sizes, cut_short, shown, plan, problem, solver, losses)


def read_validation(log: Path) -> dict[int, float]:
    """The validation losses by step, which pretrain_vlm.py notes beside its checkpoints and its log."""
    if not (path := log.parent / "dhp_checkpoints.json").is_file():
        return {}
    ledger = load_json(path)
    losses = ledger.get("losses", {}) if isinstance(ledger, dict) else None
    if not isinstance(losses, dict) or not all(step.isdecimal() and _is_loss(loss) for step, loss in losses.items()):
        raise DHPError(f"{path} does not give a loss for each step; put back the file that the run wrote, or remove it")
    return dict(sorted((int(step), loss) for step, loss in losses.items()))


def _is_loss(value: object) -> bool:
    return isinstance(value, (int, float)) and abs(value) < _LARGEST_LOSS


def _check_keys(entry: object) -> None:
    version = entry.get("version", FORMAT_VERSION) if isinstance(entry, dict) else FORMAT_VERSION
    if version not in range(1, FORMAT_VERSION + 1):
        raise DHPError(
            f"the log has version {brief(version)}, and this release reads up to {FORMAT_VERSION}; upgrade megatron-dhp"
        )
    if missing := [key for key in _KEYS if not isinstance(entry, dict) or key not in entry]:
        raise DHPError(f"the line lacks {', '.join(missing)}; name a file that --dhp-step-log wrote")
