"""What DHP prints: at start-up, for each step, and when predictions drift."""

import itertools
import statistics
from collections import Counter
from collections.abc import Sequence

import torch.distributed as dist

from megatron_dhp.config.dhp import flag_and_key
from megatron_dhp.planner import Group, Plan, Problem

_SHOWN = 8
_WARM_UP, _WINDOW, _FIRST_SILENCE = 2, 10, 100
# An estimate is expected to be rough, and a plan needs only the proportions to be right.
_TOLERANCE_MEASURED, _TOLERANCE_ESTIMATED = 1.2, 2.0


def say(*lines: str) -> None:
    """Prints on the job's last rank, which has the loss and Megatron's metric writers."""
    if lines and is_last_rank():
        print("".join(f"[dhp] {line}\n" for line in lines), end="", flush=True)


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
        remedy = (
            "Look for a slow device or link, or calibrate again"
            if self._measured
            else f"Add {flag_and_key('calibrate')}"
        )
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
        cause = f"the fixed a2a size {problem.fixed_a2a}" if problem.fixed_a2a else "these KV heads"
        lines.append(f"hierarchical groups: none, with this pool and {cause}")
    if problem.stage_layers and problem.pipeline_stages > 1:
        lines.append(f"layers of each pipeline stage: {_shortened(list(map(str, problem.stage_layers)))}")
    if problem.most_recompute:
        lines.append(
            f"recompute: planned for each group, up to all {problem.most_recompute} layers, with which a rank holds "
            f"{1 / problem.least_tokens_per_row(1):.1f} times the rows; +rN in a step's line is N layers"
        )
    else:
        lines.append("recompute: none by plan")
    if problem.cost.exchange_tokens_per_key is not None and max(Counter(problem.node_of).values()) > 2:
        lines.append("rings: step by step, or within a node as one exchange where that is cheaper; +e in a step's line")
    return lines


def describe_plan(plan: Plan) -> str:
    return _shortened([f"[{_describe_groups(groups)}]" for groups in plan.micro_batches], " ")


def _describe_groups(groups: Sequence[Group]) -> str:
    """Such as "6(2x3) 3+e+r9 4*1": a2a 2 x ring 3; a ring as one exchange, with 9 layers recomputed; single ranks."""
    shapes = Counter((group.degree, group.a2a, group.recompute, group.one_exchange) for group in groups)
    words = []
    for (degree, a2a, recompute, one_exchange), count in sorted(shapes.items(), reverse=True):
        shape = f"{degree}({a2a}x{degree // a2a})" if a2a > 1 else str(degree)
        shape += ("+e" if one_exchange else "") + (f"+r{recompute}" if recompute else "")
        words.append(f"{count}*{shape}" if count > 1 else shape)
    return " ".join(words)


def is_last_rank() -> bool:
    return dist.get_rank() == dist.get_world_size() - 1


def _shortened(words: list[str], separator: str = ", ") -> str:
    return separator.join(words if len(words) <= _SHOWN else [*words[:_SHOWN], f"and {len(words) - _SHOWN} more"])
