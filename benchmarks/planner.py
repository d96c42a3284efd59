"""The default solver beside tuned peers, on your own lengths: mean and range over seeds.

    python benchmarks/planner.py lengths.csv --world-size 64 --max-tokens-per-rank 8192 --global-batch-size 512

It takes the flags of `megatron-dhp simulate`. Step times are simulated; solve times are measured, in CPU time.
"""

import argparse
import sys
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from megatron_dhp.errors import DHPError
from megatron_dhp.planner import Problem, SizeTable, bound_seconds
from megatron_dhp.tools import peers
from megatron_dhp.tools.simulate.scenario import add_scenario_arguments, count, load_scenario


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


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=count, default=4, metavar="N", help="(default: 4)")
    parser.add_argument("--steps", type=count, default=4, metavar="N", help="for each seed (default: 4)")
    add_scenario_arguments(parser)
    arguments = parser.parse_args(argv)
    try:
        scenario = load_scenario(arguments)
    except DHPError as error:
        print(error, file=sys.stderr)
        return 2
    print(scenario.sizes.describe(), *scenario.notes, sep="\n", flush=True)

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
