"""What is recorded of each step: a line for the console, metrics, and an entry in the JSON log."""

import json
import math
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, SupportsFloat

from megatron_dhp.batch.steps import Step
from megatron_dhp.engine.console import Drift, describe_plan, is_last_rank, say
from megatron_dhp.engine.faults import RowLosses
from megatron_dhp.errors import DHPError
from megatron_dhp.outputs import check_output, is_stream, json_kind, write_failure, write_output
from megatron_dhp.planner import group_seconds
from megatron_dhp.planner.timing import recomputed_share

FORMAT_VERSION = 2  # in version 1 a size lacks its supervised tokens
STEP_LOG = json_kind("a step log", lambda entry: entry.keys() >= {"version", "step", "micro_batches"}, lines=True)


@dataclass(frozen=True)
class StepRecord:
    """A step that has run, with its times."""

    step: Step
    began: float  # time.perf_counter()
    plan_wait_seconds: float  # the longest of any rank
    data_wait_seconds: float
    schedule_seconds: float
    losses: Sequence[RowLosses]

    def metrics(self) -> dict[str, float]:
        groups, total = self.step.plan.groups(), self.step.sizes.total()
        return {
            "dhp/predicted-seconds": self.step.predicted_seconds,
            "dhp/measured-seconds": self.schedule_seconds,
            "dhp/plan-wait-seconds": self.plan_wait_seconds,
            "dhp/data-wait-seconds": self.data_wait_seconds,
            "dhp/tokens": total.tokens,
            "dhp/saved-tokens": self.step.plan.saved_tokens,
            "dhp/supervised-tokens": total.supervised_tokens,
            "dhp/micro-batches": len(self.step.plan.micro_batches),
            "dhp/groups": len(groups),
            "dhp/largest-group": max(group.degree for group in groups),
            "dhp/one-exchange-groups": sum(group.one_exchange for group in groups),
            "dhp/recomputed-share": recomputed_share(self.step.problem, self.step.sizes, self.step.plan),
            "dhp/masked-samples": len(self.step.broken),
        }

    def line(self, number: int) -> str:
        tokens, saved = self.step.sizes.total().tokens, self.step.plan.saved_tokens
        sharing = f", {saved} saved by shared prefixes" if saved else ""
        return (
            f"step {number} | groups {describe_plan(self.step.plan)} | tokens {tokens}{sharing} | "
            f"predicted {self.step.predicted_seconds:.3f} s, measured {self.schedule_seconds:.3f} s | "
            f"waited {self.plan_wait_seconds:.3f} s for the plan, {self.data_wait_seconds:.3f} s for data"
        )


def check_step_log(path: str | None) -> None:
    if path and is_last_rank():
        check_output(Path(path).expanduser(), STEP_LOG)


class StepLog:
    """Appends each training step to the JSON log at `path`, and tells of drifting predictions."""

    def __init__(self, path: str | None, *, costs_are_measured: bool) -> None:
        self._path = Path(path).expanduser() if path and is_last_rank() else None
        self._file = _open_stream(self._path) if self._path and is_stream(self._path) else None
        self._drift = Drift(measured=costs_are_measured)

    def write(
        self,
        number: int,
        record: StepRecord,
        *,
        loss: SupportsFloat | None,
        grad_norm: SupportsFloat | None,
        metrics: Mapping[str, SupportsFloat] | None = None,
    ) -> None:
        if warning := self._drift.warning(record.step.predicted_seconds, record.schedule_seconds):
            say(warning)
        if (path := self._path) is None:
            return
        entry = _entry(number, record) | {"loss": _finite(loss), "grad_norm": _finite(grad_norm)}
        if metrics:
            entry["metrics"] = {name: _finite(value) for name, value in metrics.items()}
        try:
            self._file = self._file or _open_after(number - 1, path)
            self._file.write(json.dumps(entry).encode() + b"\n")
        except (OSError, DHPError) as error:  # a full disk or a closed pipe is no reason to lose the training
            self._path = None
            reason = write_failure(path, error) if isinstance(error, OSError) else error
            say(f"the step log ends before step {number}, and training goes on: {reason}")

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


def _entry(number: int, record: StepRecord) -> dict[str, object]:
    step, seconds = record.step, time.perf_counter() - record.began
    return {
        "version": FORMAT_VERSION,
        "step": number,
        "began_at": time.time() - seconds,
        "seconds": seconds,
        "micro_batches": [
            [
                {**group.to_json(), "predicted_seconds": group_seconds(step.problem, step.sizes, group)}
                for group in groups
            ]
            for groups in step.plan.micro_batches
        ],
        "sizes": step.sizes.array.tolist(),
        "saved_tokens": step.plan.saved_tokens,
        "masked_samples": sorted(step.broken),
        "predicted_seconds": step.predicted_seconds,
        "schedule_seconds": record.schedule_seconds,
        "plan_wait_seconds": record.plan_wait_seconds,
        "data_wait_seconds": record.data_wait_seconds,
        "solver": step.solver,
        "problem": step.problem.to_json(),
    }


def _finite(value: SupportsFloat | None) -> float | None:
    """None in place of the NaN of a step that fp16 skipped, since JSON has none."""
    return float(value) if value is not None and math.isfinite(value) else None


def _open_stream(path: Path) -> IO[bytes]:
    """Opens a pipe or a terminal. Waiting for a pipe's reader would hang the job."""
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK)
    except OSError as error:
        raise DHPError(
            f"the step log {path} cannot be opened ({error.strerror}): start the pipe's reader first, or name a file."
        ) from None
    os.set_blocking(descriptor, True)
    return open(descriptor, "wb", buffering=0)


def _open_after(last_step: int, path: Path) -> IO[bytes]:
    """Opens a log for appending. It keeps the steps up to a resumed run's checkpoint, but no line cut short."""
    with write_output(path, STEP_LOG, "wb") as kept, path.open("a+b") as earlier:
        earlier.seek(0)
        for line in earlier:
            try:
                if json.loads(line)["step"] <= last_step and line.endswith(b"\n"):
                    kept.write(line)
            except (ValueError, KeyError, TypeError):
                continue
    return path.open("ab", buffering=0)
