"""The one way in to every solver: sizes are checked before it runs, and its plan after."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from megatron_dhp.errors import DHPError
from megatron_dhp.planner.load import patch_charges, round_up
from megatron_dhp.planner.native import solve_default, solve_static
from megatron_dhp.planner.paper import solve_paper
from megatron_dhp.planner.plan import Plan
from megatron_dhp.planner.problem import MOST_PASSES, Problem
from megatron_dhp.planner.sizes import Sizes, SizeTable

MOST_SAMPLES = 2**20  # in a step
_MOST_SAMPLE_CHUNKS = 2**22  # samples x model chunks, as each sample may become a micro-batch

SOLVERS: Mapping[str, Callable[[Problem, SizeTable], Plan]] = {
    "default": solve_default,
    "paper": solve_paper,
    "static": solve_static,
}


def solve(problem: Problem, sizes: Sizes, solver: str = "default", names: Sequence[str] | None = None) -> Plan:
    """The plan of one step, a function of the arguments alone. `names` are what errors call the samples."""
    if solver not in SOLVERS:
        raise DHPError(f"the solver {solver!r} is unknown; choose from {', '.join(SOLVERS)}")
    table = SizeTable.checked(sizes)
    check_fit(problem, table, solver, names)
    check_step(problem, table)
    plan = SOLVERS[solver](problem, table)
    check_plan(problem, table, plan)
    return plan


def placeable(problem: Problem, sizes: SizeTable, solver: str) -> np.ndarray:
    """Whether the solver has a group that holds each of a step's samples."""
    fixed, budget = problem.static_degree if solver == "static" else None, problem.max_tokens_per_rank
    fitting = problem.least_loads_alone(sizes, fixed or problem.degrees()[-1]) <= budget
    if not fixed and not fitting.all():
        on_one_rank = problem.least_loads_alone(sizes, 1) <= budget
        fitting |= on_one_rank.all() if solver == "static" else on_one_rank
    return fitting


def check_fit(
    problem: Problem,
    sizes: Sizes,
    solver: str = "default",
    names: Sequence[str] | None = None,
    *,
    budget_name: str = "--dhp-max-tokens-per-rank",
) -> None:
    """Raises for the longest sample that the solver cannot place. Quick enough for a whole data set."""
    table = SizeTable.checked(sizes)
    fixed = problem.static_degree if solver == "static" else None
    degree, budget = fixed or problem.degrees()[-1], problem.max_tokens_per_rank
    if (fitting := placeable(problem, table, solver)).all():
        return
    sample = int(np.where(fitting, 0, table.tokens + patch_charges(table, problem.cost.tokens_per_patch)).argmax())
    size = table[sample]
    charged = f" and {size.patches} patches" if size.patches and problem.cost.tokens_per_patch else ""
    recomputed = ", with every layer recomputed" if problem.most_recompute else ""
    raise DHPError(
        f"{f'sample {sample}' if names is None else names[sample]} has {size.tokens} tokens{charged}: too long for "
        f"{'the static degree' if fixed else 'the pool'} of {degree} ranks at {budget} tokens a rank{recomputed}. "
        f"Raise {budget_name} to {problem.least_load([size], degree)}, use more ranks, or shorten the sample"
    )


def check_step(problem: Problem, sizes: SizeTable) -> None:
    """Raises for a step that is too large to plan."""
    if len(sizes) > MOST_SAMPLES:
        raise DHPError(f"a step has {len(sizes):,} samples, over the limit of {MOST_SAMPLES:,}; use smaller steps")
    if len(sizes) * problem.chunks > _MOST_SAMPLE_CHUNKS:
        raise DHPError(
            f"a step of {len(sizes):,} samples through {problem.chunks} model chunks is over the limit of "
            f"{_MOST_SAMPLE_CHUNKS:,} for their product; use smaller steps or fewer chunks"
        )
    memory = problem.least_loads_alone(sizes, 1).sum(dtype=float)
    _check_passes(problem, min(len(sizes), math.ceil(memory / problem.max_tokens_per_rank / problem.ranks)))


def _check_passes(problem: Problem, micro_batches: int) -> None:
    count = round_up(micro_batches, problem.micro_batch_multiple)
    if count * problem.chunks * problem.ranks > MOST_PASSES:
        raise DHPError(
            f"a step of {count:,} micro-batches through {problem.chunks} model chunk(s) on {problem.ranks:,} ranks is "
            f"over the limit of {MOST_PASSES:,} passes; use smaller steps, a larger token budget or fewer chunks"
        )


def check_plan(problem: Problem, sizes: Sizes, plan: Plan) -> None:
    """Raises unless the plan places every sample, inside the pool, the allowed shapes and the budget."""
    table, groups = SizeTable.checked(sizes), plan.groups()
    _check_passes(problem, len(plan.micro_batches))
    placed = [sample for group in groups for sample in group.samples]  # a Plan has none twice
    if len(placed) != len(table) or max(placed) >= len(table):
        odd = min(set(placed).symmetric_difference(range(len(table))))
        raise DHPError(f"the plan does not place exactly the step's {len(table)} samples: see sample {odd}")
    for degree, a2a in {(group.degree, group.a2a) for group in groups}:
        if a2a not in problem.a2a_sizes(degree):
            raise DHPError(f"the plan has a group of {degree} ranks with the a2a size {a2a}, which is not allowed")
    rows = list(table)
    for group in groups:
        if max(group.ranks) >= problem.ranks:
            raise DHPError(f"the plan uses rank {max(group.ranks)}, outside the pool of {problem.ranks}")
        if group.recompute > problem.most_recompute:
            raise DHPError(f"the plan recomputes more than the {problem.most_recompute} layers that it may: {group}")
        if group.one_exchange and not problem.may_exchange(group.ranks, group.a2a):
            raise DHPError(
                "the plan has one exchange, which needs a ring of 3 or more within a node, and the cost "
                f"exchange_tokens_per_key: {group}"
            )
        for prefix in group.prefixes:
            members = table[list(prefix.samples)]
            room = members.array.min(axis=0) - (1, 0, 0, 0)  # each sample keeps a row of its own
            if (room < (prefix.tokens, prefix.vision_tokens, prefix.patches, 0)).any():
                raise DHPError(f"the plan has a prefix that is no smaller than one of its samples: {prefix}")
        load = problem.load(group.pack(rows), group.degree, group.a2a, group.recompute, group.one_exchange)
        if load > problem.max_tokens_per_rank:
            raise DHPError(f"the plan puts {load} tokens on a rank, over {problem.max_tokens_per_rank}: {group}")
    for number, batch in enumerate(plan.micro_batches if problem.lock_step else ()):
        if len(counts := {group.recompute for group in batch}) > 1:
            raise DHPError(
                f"the groups of micro-batch {number} recompute {sorted(counts)} layers; lock_step needs one count"
            )
