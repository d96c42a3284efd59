"""`megatron-dhp plan`: plan the steps of a problem file, with the solver that training uses."""

import argparse
import json
import time
from collections.abc import Sequence

import numpy as np

from megatron_dhp.errors import DHPError
from megatron_dhp.files import load_json
from megatron_dhp.outputs import check_output, is_stream, json_kind, write_output
from megatron_dhp.planner import SOLVERS, Problem, bound_seconds, check_fit, solve, step_seconds
from megatron_dhp.planner.sizes import SizeTable
from megatron_dhp.planner.solvers import check_step

FORMAT_VERSION = 1
_PLAN_FILE = json_kind("a plan file", lambda document: document.keys() == {"version", "solver", "steps"})


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="megatron-dhp plan",
        description="Plan the steps of a problem file, with the solver that training uses. docs/planner.md has the "
        "formats.",
    )
    parser.add_argument("problem", metavar="PROBLEM.json", help="the pool, the costs and each step's sample sizes")
    parser.add_argument("--output", "-o", metavar="PLANS.json", help="where the plans go (default: standard output)")
    parser.add_argument("--solver", choices=SOLVERS, default="default")
    arguments = parser.parse_args(argv)
    if arguments.output is not None:
        check_output(arguments.output, _PLAN_FILE, [arguments.problem])

    problem, steps = _read_problem(arguments.problem, arguments.solver)
    solve(problem, steps[0][:1], arguments.solver)  # loads the solver, outside the timing
    entries = [_plan_step(problem, sizes, arguments.solver) for sizes in steps]
    text = json.dumps({"version": FORMAT_VERSION, "solver": arguments.solver, "steps": entries})
    if arguments.output is None:
        print(text)
        return 0
    with write_output(arguments.output, _PLAN_FILE, inputs=[arguments.problem]) as stream:
        stream.write(text + "\n")
    if is_stream(arguments.output):  # it may be standard output
        return 0
    seconds, bound, solve_ms = (
        np.array([entry[key] for entry in entries]).mean() for key in ("predicted_seconds", "bound_seconds", "solve_ms")
    )
    print(
        f"planned {len(steps)} step(s) into {arguments.output}, in {solve_ms:.1f} ms each; "
        f"a step is predicted to take {seconds:.4g} s, and no plan less than {bound:.4g} s"
    )
    return 0


def _read_problem(path: str, solver: str) -> tuple[Problem, list[SizeTable]]:
    document = load_json(path)
    if not isinstance(document, dict) or not isinstance(listed := document.pop("steps", None), list) or not listed:
        raise DHPError(f'{path} needs "steps": a list with one list of [tokens, vision_tokens] for each step')
    place, steps = path, []
    try:
        problem = Problem.from_json(document)
        for number, sizes in enumerate(listed):
            place = f"{path}: step {number}"
            steps.append(SizeTable.checked(sizes))
            check_fit(problem, steps[-1], solver, budget_name="max_tokens_per_rank")
            check_step(problem, steps[-1])
    except DHPError as error:
        raise DHPError(f"{place}: {str(error).removeprefix(f'{path}: ')}") from None
    return problem, steps


def _plan_step(problem: Problem, sizes: SizeTable, solver: str) -> dict[str, object]:
    began = time.perf_counter()
    plan = solve(problem, sizes, solver)
    return {
        "solve_ms": 1e3 * (time.perf_counter() - began),
        "predicted_seconds": step_seconds(problem, sizes, plan),
        "bound_seconds": bound_seconds(problem, sizes),
        "micro_batches": plan.to_json(),
    }
