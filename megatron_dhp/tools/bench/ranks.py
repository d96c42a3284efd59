"""The bench's ranks: `BATCHES ROUNDS FLAGS...` is `pretrain_vlm FLAGS...` with the solvers taking turns."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from megatron_dhp import pretrain_vlm
from megatron_dhp.batch.steps import Step, StepPlanner
from megatron_dhp.data.corpus import Corpus
from megatron_dhp.data.streaming import CorpusSteps
from megatron_dhp.mcore import mindspeed
from megatron_dhp.planner import Problem, solve, step_seconds
from megatron_dhp.tools.bench.contest import ONE_RANK, Turn, turns


class ContestSteps(CorpusSteps):
    def __init__(self, order: Sequence[Turn], on_cpu: bool, corpus: Corpus, **options: Any) -> None:
        super().__init__(corpus, **options)
        self._order, self._on_cpu = order, on_cpu
        self._problems: dict[str, Problem] = {}

    def make_step(self, planner: StepPlanner, place: tuple[int, int]) -> Step:
        start, count = place
        turn, problem = self._order[start // count % len(self._order)], planner.problem
        if not self._problems:
            numbers = sorted({each.batch for each in self._order})
            batches = [self._corpus.sizes(self._corpus.order(n * count, count, self._seed)) for n in numbers]
            self._problems = {"static": best_static(problem, batches), ONE_RANK: alone(problem, batches, self._on_cpu)}
        solver = "default" if turn.solver == ONE_RANK else turn.solver
        planner = replace(planner, problem=self._problems.get(turn.solver, problem), solver=solver)
        return super().make_step(planner, (turn.batch * count, count))


def alone(problem: Problem, batches: Sequence[np.ndarray], on_cpu: bool) -> Problem:
    """The problem of the first rank alone; or of the pool, if a sample is too long for one device's memory."""
    needed = max(problem.load([size], 1) for size in np.concatenate(batches).tolist())
    if needed > problem.max_tokens_per_rank and not on_cpu:
        return problem
    budget = max(needed, problem.max_tokens_per_rank)
    return replace(problem, ranks=1, node_of=(0,), max_tokens_per_rank=budget, fixed_a2a=None)


def best_static(problem: Problem, batches: Sequence[np.ndarray]) -> Problem:
    """The problem with the one degree that holds every sample and is predicted to be fastest over all batches."""
    sizes = np.concatenate(batches).tolist()
    fitting = [
        replace(problem, static_degree=degree)
        for degree in problem.degrees()
        if all(problem.load([size], degree) <= problem.max_tokens_per_rank for size in sizes)
    ]
    return min(fitting, key=lambda p: sum(step_seconds(p, b, solve(p, b, "static")) for b in batches), default=problem)


def main() -> int:
    order = turns(int(sys.argv.pop(1)), int(sys.argv.pop(1)))
    mindspeed.activate()  # on Ascend it must come before Megatron is imported
    from megatron_dhp.finetune import datasets

    vars(datasets)["CorpusSteps"] = partial(ContestSteps, order, "--dhp-cpu" in sys.argv)
    return pretrain_vlm.main()


if __name__ == "__main__":
    raise SystemExit(main())
