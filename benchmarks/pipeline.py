"""The cross-site pipeline planner beside two simpler ways to cut a model, and the time that it takes to plan.

    python benchmarks/pipeline.py [--only quality|speed]

Iteration times are simulated with the planner's own cost formulae. Planning times are measured on this CPU.
"""

import argparse
import random
import time
from dataclasses import replace
from itertools import pairwise
from statistics import mean
from typing import Any, TypeAlias

from megatron_dhp.pipeline import parse_problem, plan_pipeline
from megatron_dhp.pipeline.costs import SiteCosts
from megatron_dhp.pipeline.problem import Link, PipelineProblem

# For each stage: site, first layer, the layer after its last, replicas.
Placement: TypeAlias = list[tuple[str, int, int, int]]

LAYERS, GPUS, MICRO_BATCHES, SEEDS = 96, 32, 32, 5


def make_layers(count: int, seed: int | None) -> list[dict[str, float]]:
    """Equal layers or, with a seed, layers that differ up to 3 times in work and 16 times in output."""
    rng = random.Random(seed)
    layers = []
    for _ in range(count):
        work, output = (1.0, 1.0) if seed is None else (rng.uniform(0.5, 1.5), 4 ** rng.uniform(-1, 1))
        layers.append({"seconds": 0.012 * work, "output_bytes": 3.4e7 * output, "parameter_bytes": 4e8 * work})
    return layers


def shares(total: int, parts: int) -> list[tuple[int, int]]:
    return list(pairwise(total * part // parts for part in range(parts + 1)))


def make_problem(layers: list[dict[str, float]], gpus: int, sites: int, gigabits: float) -> PipelineProblem:
    link = {"bytes_per_second": gigabits * 1e9 / 8, "latency_seconds": 0.005}
    chain: list[dict[str, Any]] = [
        {"name": f"site{index}", "gpus": stop - start, "bytes_per_second": 1e11, "link_to_next": link}
        for index, (start, stop) in enumerate(shares(gpus, sites))
    ]
    return parse_problem({"micro_batches": MICRO_BATCHES, "layers": layers, "sites": chain})


def iteration_seconds(problem: PipelineProblem, placement: Placement) -> float:
    costs = {site.name: SiteCosts(problem.job, site) for site in problem.sites}
    times = [costs[site].describe(*span, None).compute_seconds for site, *span in placement]
    for (sender, *_), (site, cut, *_) in pairwise(placement):
        times.append((costs[sender].inner_cut if sender == site else costs[sender].outer_cut)[cut])
    return problem.job.iteration_seconds(len(placement), max(times))


def even_split(problem: PipelineProblem) -> float:
    """Equal layer counts, and each site's GPUs shared equally, at the number of stages that suits it best."""
    times = []
    for per_site in range(1, min(site.gpus for site in problem.sites) + 1):
        homes = [(site.name, stop - start) for site in problem.sites for start, stop in shares(site.gpus, per_site)]
        spans = shares(len(problem.job.layers), len(homes))
        placement = [(site, *span, gpus) for (site, gpus), span in zip(homes, spans, strict=True)]
        times.append(iteration_seconds(problem, placement))
    return min(times)


def link_blind(problem: PipelineProblem) -> float:
    """The best plan if the links between sites were free, run on the real ones."""
    free = Link(bytes_per_second=float("inf"), latency_seconds=0.0)
    plan = plan_pipeline(replace(problem, sites=tuple(replace(site, link_to_next=free) for site in problem.sites)))
    placement = [(stage.site, stage.first_layer, stage.last_layer + 1, stage.replicas) for stage in plan.stages]
    return iteration_seconds(problem, placement)


def quality() -> None:
    print(f"SIMULATED iteration time: {LAYERS} layers, {GPUS} GPUs in all, {MICRO_BATCHES} micro-batches, 5 ms links")
    for title, seeds in (("Equal layers", [None]), (f"Uneven layers, mean of {SEEDS} seeds", range(SEEDS))):
        print(f"\n{title}\nsites  link Gbit/s  planned s  over one site  even split / planned  link-blind / planned")
        one_site = None
        for sites, gigabits in [(1, 25), (2, 25), (3, 25), (4, 25), (4, 100), (4, 10), (4, 5), (4, 1)]:
            problems = [make_problem(make_layers(LAYERS, seed), GPUS, sites, gigabits) for seed in seeds]
            planned = mean(plan_pipeline(problem).iteration_seconds for problem in problems)
            even, blind = (mean(map(peer, problems)) / planned for peer in (even_split, link_blind))
            one_site = one_site or planned
            link = gigabits if sites > 1 else "-"
            print(
                f"{sites:5}  {link:>11}  {planned:9.3f}  {planned / one_site - 1:+13.1%}  {even:20.2f}  {blind:20.2f}"
            )


def speed() -> None:
    print("MEASURED planning time, CPU seconds\nlayers  GPUs  sites  free replicas  equal replicas")
    for layers, gpus, sites in [(96, 32, 4), (128, 1024, 8)]:
        problem = make_problem(make_layers(layers, 0), gpus, sites, 25)
        seconds = []
        for megatron in (False, True):
            start = time.process_time()
            plan_pipeline(problem, megatron=megatron)
            seconds.append(time.process_time() - start)
        print(f"{layers:6}  {gpus:4}  {sites:5}  {seconds[0]:13.2f}  {seconds[1]:14.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=["quality", "speed"])
    only = parser.parse_args().only
    for part in (quality, speed):
        if only in (None, part.__name__):
            part()
            print()


if __name__ == "__main__":
    main()
