"""What DHP tells the user: at start-up, and for each step on the console, in a JSON log and in metric writers."""

import itertools
import json
import math
import statistics
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import SupportsFloat

import torch.distributed as dist

from megatron_dhp.batch.steps import Step
from megatron_dhp.errors import DHPError
from megatron_dhp.outputs import OWN_FILE, write_output
from megatron_dhp.planner import Group, Problem, group_seconds

FORMAT_VERSION = 1
_SHOWN = 8
_WARM_UP, _WINDOW, _FIRST_SILENCE = 2, 10, 100
# An estimate is expected to be rough, and a plan needs only the proportions to be right.
_TOLERANCE_MEASURED, _TOLERANCE_ESTIMATED = 1.2, 2.0


@dataclass(frozen=True)
class StepRecord:
    """A step that has run, with its times."""

    step: Step
    began: float  # time.perf_counter()
    plan_wait_seconds: float  # the longest of any rank
    data_wait_seconds: float
    schedule_seconds: float

    def metrics(self) -> dict[str, float]:
        degrees = [group.degree for group in self.step.plan.groups()]
        return {
            "dhp/predicted-seconds": self.step.predicted_seconds,
            "dhp/measured-seconds": self.schedule_seconds,
            "dhp/plan-wait-seconds": self.plan_wait_seconds,
            "dhp/data-wait-seconds": self.data_wait_seconds,
            "dhp/tokens": self.step.sizes.total().tokens,
            "dhp/micro-batches": len(self.step.plan.micro_batches),
            "dhp/groups": len(degrees),
            "dhp/largest-group": max(degrees),
            "dhp/masked-samples": len(self.step.broken),
        }

    def line(self, number: int) -> str:
        batches = [f"[{_describe_groups(groups)}]" for groups in self.step.plan.micro_batches]
        return (
            f"step {number} | groups {_shortened(batches, ' ')} | tokens {self.step.sizes.total().tokens} | "
            f"predicted {self.step.predicted_seconds:.3f} s, measured {self.schedule_seconds:.3f} s | "
            f"waited {self.plan_wait_seconds:.3f} s for the plan, {self.data_wait_seconds:.3f} s for data"
        )


def say(*lines: str) -> None:
    """Prints on the job's last rank, which has the loss and Megatron's metric writers."""
    if _is_last_rank():
        print("".join(f"[dhp] {line}\n" for line in lines), end="", flush=True)


class StepLog:
    """Appends each training step to the JSON log at `path`, and tells of masked samples and drifting predictions."""

    def __init__(self, path: str | None, *, costs_are_measured: bool) -> None:
        self._path = Path(path) if path and _is_last_rank() else None
        self._appending = False
        self._masked = 0
        self._drift = Drift(measured=costs_are_measured)
        if self._path is None:
            return
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.open("a").close()
        except OSError as error:
            raise DHPError(f"--dhp-step-log {self._path} cannot be written ({error}): choose another file.") from error

    def masked(self, reasons: Iterable[str]) -> None:
        for reason in reasons:
            self._masked += 1
            say(f"masked out a sample ({self._masked} so far): {reason}")

    def write(
        self, number: int, record: StepRecord, *, loss: SupportsFloat | None, grad_norm: SupportsFloat | None
    ) -> None:
        step = record.step
        if warning := self._drift.warning(step.predicted_seconds, record.schedule_seconds):
            say(warning)
        if self._path is None:
            return
        seconds = time.perf_counter() - record.began
        if not self._appending:
            self._appending = True
            _drop_steps_from(number, self._path)
        entry = {
            "version": FORMAT_VERSION,
            "step": number,
            "loss": _finite(loss),
            "grad_norm": _finite(grad_norm),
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
            "masked_samples": sorted(step.broken),
            "predicted_seconds": step.predicted_seconds,
            "schedule_seconds": record.schedule_seconds,
            "plan_wait_seconds": record.plan_wait_seconds,
            "data_wait_seconds": record.data_wait_seconds,
            "solver": step.solver,
            "problem": step.problem.to_json(),
        }
        with self._path.open("a") as file:
            file.write(json.dumps(entry) + "\n")


class Drift:
    """Notices when the median of ten steps strays from its prediction. Each warning doubles the silence after it."""

    def __init__(self, *, measured: bool) -> None:
        self._measured = measured
        self._ratios: list[float] = []
        self._skipping, self._silence = _WARM_UP, _FIRST_SILENCE

    def warning(self, predicted_seconds: float, measured_seconds: float) -> str | None:
        if self._skipping or min(predicted_seconds, measured_seconds) <= 0:
            self._skipping = max(0, self._skipping - 1)
            return None
        self._ratios.append(measured_seconds / predicted_seconds)
        if len(self._ratios) < _WINDOW:
            return None
        ratios, self._ratios = self._ratios, []
        tolerance = _TOLERANCE_MEASURED if self._measured else _TOLERANCE_ESTIMATED
        if statistics.median(max(ratio, 1 / ratio) for ratio in ratios) <= tolerance:
            return None
        self._skipping, self._silence = self._silence, 2 * self._silence
        remedy = "Look for a slow device or link, or calibrate again" if self._measured else "Add --dhp-calibrate"
        return (
            f"warning: predictions drift: the last {_WINDOW} steps took {min(ratios):.2f} to {max(ratios):.2f} times "
            f"as long as predicted, so plans may be unbalanced; gradients are not affected. {remedy}."
        )


def describe_problem(problem: Problem, global_ranks: Sequence[int], solver: str) -> list[str]:
    lines = [
        f"pool: {problem.ranks} ranks on {len(set(problem.node_of))} node(s); this one has the global ranks "
        f"{_shortened(list(map(str, global_ranks)))}; solver: {solver}"
    ]
    by_a2a = itertools.groupby(sorted(problem.allowed_shapes()), lambda shape: shape[0])
    rings = {a2a: [ring for _, ring in shapes] for a2a, shapes in by_a2a}
    spans = [" to ".join(f"{a2a}x{ring}" for ring in sorted({sizes[0], sizes[-1]})) for a2a, sizes in rings.items()]
    lines.append(f"allowed shapes (a2a x ring): {', '.join(spans)}")
    for a2a, sizes in rings.items():
        if a2a > 1 and sizes[-1] > 1:
            members = list(global_ranks[: 2 * a2a])
            lines.append(
                f"hierarchical groups with a2a {a2a}, such as {a2a}x2: all-to-all within {members[:a2a]} and "
                f"{members[a2a:]}, rings {[members[i::a2a] for i in range(a2a)]}"
            )
    if len(lines) == 2:
        cause = f"--dhp-a2a-size {problem.fixed_a2a}" if problem.fixed_a2a else "these KV heads"
        lines.append(f"hierarchical groups: none, with this pool and {cause}")
    return lines


def _describe_groups(groups: Sequence[Group]) -> str:
    """Such as "6(2x3) 3 4*1": a group of 6 as a2a 2 x ring 3, a ring of 3, and four single ranks."""
    shapes = Counter((group.degree, group.a2a) for group in groups)
    words = []
    for (degree, a2a), count in sorted(shapes.items(), reverse=True):
        shape = f"{degree}({a2a}x{degree // a2a})" if a2a > 1 else str(degree)
        words.append(f"{count}*{shape}" if count > 1 else shape)
    return " ".join(words)


def _is_last_rank() -> bool:
    return dist.get_rank() == dist.get_world_size() - 1


def _shortened(words: list[str], separator: str = ", ") -> str:
    return separator.join(words if len(words) <= _SHOWN else [*words[:_SHOWN], f"and {len(words) - _SHOWN} more"])


def _finite(value: SupportsFloat | None) -> float | None:
    """None in place of the NaN of a step that fp16 skipped, since JSON has none."""
    return float(value) if value is not None and math.isfinite(value) else None


def _drop_steps_from(number: int, path: Path) -> None:
    """Keeps the steps before a resumed run's checkpoint. A line cut short by a crash goes too."""
    with path.open(errors="replace") as old, write_output(path, OWN_FILE) as new:
        for line in old:
            try:
                if json.loads(line)["step"] < number:
                    new.write(line)
            except (ValueError, KeyError, TypeError):
                continue
