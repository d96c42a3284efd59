"""What DHP tells the user: at start-up, and for each step on the console, in a JSON log and in metric writers."""

import itertools
import json
import math
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed as dist

from megatron_dhp.engine.agreement import AgreedStep
from megatron_dhp.engine.drift import Drift
from megatron_dhp.errors import DHPError
from megatron_dhp.files import atomic_write
from megatron_dhp.planner import Group, Problem, group_seconds

FORMAT_VERSION = 1
_SHOWN = 8


@dataclass(frozen=True)
class StepRecord:
    agreed: AgreedStep
    began: float  # time.perf_counter()
    schedule_seconds: float

    def metrics(self) -> dict[str, float]:
        step = self.agreed.step
        degrees = [group.degree for group in step.plan.groups()]
        return {
            "dhp/predicted-seconds": step.predicted_seconds,
            "dhp/measured-seconds": self.schedule_seconds,
            "dhp/plan-wait-seconds": self.agreed.plan_wait_seconds,
            "dhp/data-wait-seconds": self.agreed.data_wait_seconds,
            "dhp/tokens": int(step.sizes[:, 0].sum()),
            "dhp/micro-batches": len(step.plan.micro_batches),
            "dhp/groups": len(degrees),
            "dhp/largest-group": max(degrees),
            "dhp/masked-samples": len(self.agreed.broken),
        }

    def line(self, number: int) -> str:
        step = self.agreed.step
        batches = [f"[{_describe_groups(groups)}]" for groups in step.plan.micro_batches]
        return (
            f"step {number} | groups {_shortened(batches, ' ')} | tokens {step.sizes[:, 0].sum()} | "
            f"predicted {step.predicted_seconds:.3f} s, measured {self.schedule_seconds:.3f} s | "
            f"waited {self.agreed.plan_wait_seconds:.3f} s for the plan, {self.agreed.data_wait_seconds:.3f} s for data"
        )


class StepLog:
    """It speaks on the job's last rank, which has the loss and Megatron's metric writers."""

    def __init__(self, path: str | None) -> None:
        self._speaks = dist.get_rank() == dist.get_world_size() - 1
        self._path = Path(path) if path and self._speaks else None
        self._appending = False
        self._masked = 0
        self.drift = Drift(measured=False)

    def say(self, *lines: str) -> None:
        if self._speaks:
            print("".join(f"[dhp] {line}\n" for line in lines), end="", flush=True)

    def masked(self, reasons: Iterable[str]) -> None:
        for reason in reasons:
            self._masked += 1
            self.say(f"masked out a sample ({self._masked} so far): {reason}")

    def open(self) -> None:
        if self._path is None:
            return
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.open("a").close()
        except OSError as error:
            raise DHPError(f"--dhp-step-log {self._path} cannot be written ({error}): choose another file.") from error

    def write(self, number: int, record: StepRecord, *, loss: Any, grad_norm: Any) -> None:
        if warning := self.drift.warning(record.agreed.step.predicted_seconds, record.schedule_seconds):
            self.say(warning)
        if self._path is None:
            return
        seconds = time.perf_counter() - record.began
        if not self._appending:
            self._appending = True
            _drop_steps_from(number, self._path)
        step = record.agreed.step
        problem = step.planner.problem
        entry = {
            "version": FORMAT_VERSION,
            "step": number,
            "loss": _finite(loss),
            "grad_norm": _finite(grad_norm),
            "began_at": time.time() - seconds,
            "seconds": seconds,
            "micro_batches": [
                [
                    {**group.to_json(), "predicted_seconds": group_seconds(problem, step.sizes, group)}
                    for group in groups
                ]
                for groups in step.plan.micro_batches
            ],
            "sizes": step.sizes.tolist(),
            "masked_samples": sorted(record.agreed.broken),
            "predicted_seconds": step.predicted_seconds,
            "schedule_seconds": record.schedule_seconds,
            "plan_wait_seconds": record.agreed.plan_wait_seconds,
            "data_wait_seconds": record.agreed.data_wait_seconds,
            "solver": step.planner.solver,
            "problem": problem.to_json(),
        }
        with self._path.open("a") as file:
            file.write(json.dumps(entry) + "\n")


def describe_problem(problem: Problem, global_ranks: Sequence[int], solver: str) -> list[str]:
    lines = [
        f"pool: {problem.ranks} ranks on {len(set(problem.node_of))} node(s); this one has the global ranks "
        f"{_shortened(list(map(str, global_ranks)))}; solver: {solver}"
    ]
    by_a2a = itertools.groupby(sorted(problem.allowed_shapes()), lambda shape: shape[0])
    rings = {a2a: [ring for _, ring in shapes] for a2a, shapes in by_a2a}
    spans = [f"{a2a}x{sizes[0]}" + f" to {a2a}x{sizes[-1]}" * (len(sizes) > 1) for a2a, sizes in rings.items()]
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
    return " ".join(
        f"{count}*" * (count > 1) + str(degree) + f"({a2a}x{degree // a2a})" * (a2a > 1)
        for (degree, a2a), count in sorted(shapes.items(), reverse=True)
    )


def _shortened(words: list[str], separator: str = ", ") -> str:
    return separator.join(words if len(words) <= _SHOWN else [*words[:_SHOWN], f"and {len(words) - _SHOWN} more"])


def _finite(value: Any) -> float | None:
    """JSON has no NaN, which a step skipped under fp16 would bring."""
    return float(value) if value is not None and math.isfinite(value) else None


def _drop_steps_from(number: int, path: Path) -> None:
    """A resumed run keeps the steps before its checkpoint. A line cut short by a crash goes too."""
    with path.open(errors="replace") as old, atomic_write(path) as new:
        for line in old:
            try:
                if json.loads(line)["step"] < number:
                    new.write(line)
            except (ValueError, KeyError, TypeError):
                continue
