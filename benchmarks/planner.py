"""DHP beside its rivals, each at its best, on your own lengths: mean and range over seeds.

    python benchmarks/planner.py lengths.csv --world-size 64 --global-batch-size 512
    python benchmarks/planner.py lengths.csv --world-size 64 --max-tokens-per-rank 8k --global-batch-size 5120 --growth

It takes the flags of `megatron-dhp simulate`. Step times are simulated; solve times are measured, in CPU time.
"""

import argparse
import sys
import time
from collections.abc import Sequence

import numpy as np

from megatron_dhp.errors import DHPError
from megatron_dhp.planner import SOLVERS, Problem, SizeTable, bound_seconds, solve, step_seconds
from megatron_dhp.tools.simulate.comparison import CAPTIONS, Comparison, compare
from megatron_dhp.tools.simulate.flags import describe_setting
from megatron_dhp.tools.simulate.scenario import add_scenario_arguments, count, load_scenario

_GROWTH = 10


def print_comparisons(comparisons: list[Comparison]) -> None:
    """One comparison for each seed."""

    def spread(values: list[float]) -> str:
        return f"{np.mean(values):.3f} ({min(values):.3f} to {max(values):.3f})"

    print("\n| Planner | Simulated step time over DHP's, mean (range) | Measured ms a plan | Setting at seed 0 |")
    print("| --- | --- | --- | --- |")
    for name, first in comparisons[0].rows().items():
        pairs = [(each.rows()[name], each.dhp) for each in comparisons if name in each.rows()]
        ratios = [result.step_seconds / dhp.step_seconds for result, dhp in pairs]
        milliseconds = np.mean([result.solve_ms for result, _ in pairs])
        print(f"| {CAPTIONS[name]} | {spread(ratios)} | {milliseconds:.1f} | {describe_setting(first)} |")
    if gains := [each.gain for each in comparisons if each.gain]:
        print(
            f"\nOver Megatron's best: {spread([gain.speed_up for gain in gains])}; from balance "
            f"{spread([gain.balance for gain in gains])}, from saved work {spread([gain.saved_work for gain in gains])}"
        )
    print(*dict.fromkeys(note for each in comparisons for note in each.notes), sep="\n")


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
        steps = scenario.draw_steps(_GROWTH, 0)
        fitting = [job.problem for job in scenario.sides.dhp if job.problem.holds(scenario.sizes).all()]
        print_growth(fitting[0], steps, arguments.growth)
    else:
        draws = (scenario.draw_steps(arguments.steps, seed) for seed in range(arguments.seeds))
        print_comparisons([compare(scenario, steps) for steps in draws])
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
