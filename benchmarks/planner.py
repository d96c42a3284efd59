"""The default solver beside tuned peers, on your own lengths: mean and range over seeds.

    python benchmarks/planner.py lengths.csv --world-size 64 --max-tokens-per-rank 8192 --global-batch-size 512
    python benchmarks/planner.py lengths.csv --world-size 64 --max-tokens-per-rank 8k --global-batch-size 5120 --growth

It takes the flags of `megatron-dhp simulate`. Step times are simulated; solve times are measured, in CPU time.
"""

import argparse
import sys
import time
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from megatron_dhp.errors import DHPError
from megatron_dhp.planner import SOLVERS, Problem, SizeTable, bound_seconds, solve, step_seconds
from megatron_dhp.tools import peers
from megatron_dhp.tools.simulate.scenario import add_scenario_arguments, count, load_scenario

_GROWTH = 10


def compare(problem: Problem, steps: list[SizeTable]) -> dict[str, peers.Contender | None]:
    """Each peer is tuned on these very steps, and a static layout need hold no other samples."""
    return {
        "default": peers.run_default(problem, steps),
        "static": peers.run_static(problem, steps),
        "paper": peers.run_paper(problem, steps),
        "Megatron static, ring": peers.run_megatron_static(problem, steps, ring_only=True),
        "Megatron static, a2a+p2p": peers.run_megatron_static(problem, steps),
        "Megatron dynamic CP": peers.run_megatron_dynamic(problem, steps),
        "Megatron dynamic CP, untuned": peers.run_megatron_dynamic(problem, steps, tune=False),
    }


def cpu_seconds(problem: Problem, sizes: SizeTable, solver: str) -> tuple[float, float]:
    """What one plan takes, and its simulated step time over the bound."""
    began = time.thread_time()
    plan = solve(problem, sizes, solver)
    return time.thread_time() - began, step_seconds(problem, sizes, plan) / bound_seconds(problem, sizes)


def print_growth(problem: Problem, steps: list[SizeTable], repeats: int) -> None:
    """Each solver's time for one of these steps, and for all of them as one step. The least of the repeats counts."""
    small, large = steps[0], SizeTable.joined(steps)
    solve(problem, small[:1])  # loads the search, outside the timing
    print(f"\n| Solver | Measured CPU s, {len(small):,} samples | {len(large):,} | Ratio | Simulated, over the bound |")
    print("| --- | --- | --- | --- | --- |")
    for solver in SOLVERS:
        runs = [[cpu_seconds(problem, sizes, solver) for sizes in (small, large)] for _ in range(repeats)]
        (quick, near), (slow, nearer) = np.min(runs, axis=0)
        print(f"| {solver} | {quick:.2f} | {slow:.2f} | {slow / quick:.1f} | {near:.3f}, {nearer:.3f} |", flush=True)


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=count, default=4, metavar="N", help="(default: 4)")
    parser.add_argument("--steps", type=count, default=4, metavar="N", help="for each seed (default: 4)")
    parser.add_argument(
        "--growth", type=count, nargs="?", const=3, metavar="REPEATS", help="time the solvers on ten times the batch"
    )
    add_scenario_arguments(parser)
    arguments = parser.parse_args(argv)
    try:
        scenario = load_scenario(arguments)
    except DHPError as error:
        print(error, file=sys.stderr)
        return 2
    print(scenario.sizes.describe(), *scenario.notes, sep="\n", flush=True)
    if arguments.growth:
        print_growth(scenario.problem, scenario.draw_steps(_GROWTH, 0), arguments.growth)
        return 0

    ratios, solve_ms = defaultdict(list), defaultdict(list)
    for seed in range(arguments.seeds):
        steps = scenario.draw_steps(arguments.steps, seed)
        bound = np.mean([bound_seconds(scenario.problem, sizes) for sizes in steps])
        for name, result in compare(scenario.problem, steps).items():
            ratios[name].append(result.step_seconds / bound if result else np.nan)
            solve_ms[name].append(result.solve_ms if result else np.nan)
    print("\n| Planner | Simulated step time over the bound, mean (range) | Measured ms a plan |\n| --- | --- | --- |")
    for name, values in ratios.items():
        if np.isnan(values).any():
            print(f"| {name} | not importable, or no setting fits | |")
        else:
            spread = f"{np.mean(values):.3f} ({min(values):.3f} to {max(values):.3f})"
            print(f"| {name} | {spread} | {np.mean(solve_ms[name]):.1f} |")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
