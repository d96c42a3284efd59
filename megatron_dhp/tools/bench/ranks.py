"""The bench's ranks: `BATCHES ROUNDS FLAGS...` is `pretrain_vlm FLAGS...` with the solvers taking turns."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from megatron_dhp import pretrain_vlm
from megatron_dhp.batch.steps import Step, StepPlanner
from megatron_dhp.data.corpus import Corpus
from megatron_dhp.data.corpus_steps import CorpusSteps
from megatron_dhp.mcore import mindspeed
from megatron_dhp.planner import Problem
from megatron_dhp.tools.bench.contest import ONE_RANK, SolverTurn, alone, best_static, turns


class ContestSteps(CorpusSteps):
    def __init__(self, order: Sequence[SolverTurn], on_cpu: bool, corpus: Corpus, **options: Any) -> None:
        super().__init__(corpus, **options)
        self._order, self._on_cpu = order, on_cpu
        self._problems: dict[str, Problem] = {}

    def make_step(self, planner: StepPlanner, place: tuple[int, int]) -> Step:
        start, count = place
        turn, problem = self._order[start // count % len(self._order)], planner.problem
        if not self._problems:
            numbers = sorted({each.batch for each in self._order})
            batches = [self._corpus.size_table(self._corpus.order(n * count, count, self._seed)) for n in numbers]
            self._problems = {"static": best_static(problem, batches), ONE_RANK: alone(problem, batches, self._on_cpu)}
        solver = "default" if turn.solver == ONE_RANK else turn.solver
        planner = replace(planner, problem=self._problems.get(turn.solver, problem), solver=solver)
        return super().make_step(planner, (turn.batch * count, count))


def main() -> int:
    order = turns(int(sys.argv.pop(1)), int(sys.argv.pop(1)))
    mindspeed.activate()  # on Ascend it must come before Megatron is imported
    from megatron_dhp.finetune import datasets

    vars(datasets)["CorpusSteps"] = partial(ContestSteps, order, "--dhp-cpu" in sys.argv)
    return pretrain_vlm.main()


if __name__ == "__main__":
    raise SystemExit(main())
