"""The bench's ranks: `BATCHES ROUNDS FLAGS...` is `pretrain_vlm FLAGS...` with the solvers taking turns."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from types import MethodType
from typing import TYPE_CHECKING, Any

from megatron_dhp import pretrain_vlm
from megatron_dhp.batch.steps import Step, StepPlanner
from megatron_dhp.data.corpus import Corpus
from megatron_dhp.finetune.streams import WatchedSteps
from megatron_dhp.mcore import mindspeed
from megatron_dhp.mcore.patching import Hook, Patches, temporarily
from megatron_dhp.planner import ModelShape, SizeTable
from megatron_dhp.tools.bench.contest import MEGATRON, ONE_RANK, SolverTurn, alone, best_megatron, best_static, turns
from megatron_dhp.tools.jobs import Job, with_all_rows_supervised

if TYPE_CHECKING:
    from megatron.core.models.gpt import GPTModel


class _FullLogitsPlanner(StepPlanner):
    def plan(self, sizes: SizeTable, *args: Any, **kwargs: Any) -> Step:
        return super().plan(with_all_rows_supervised(sizes), *args, **kwargs)


@dataclass
class _Contest:
    """What a rank's workers and its training thread share. It is complete before the workers start."""

    order: Sequence[SolverTurn]
    on_cpu: bool
    batch_size: int = 0
    shape: ModelShape | None = None
    language_models: Sequence["GPTModel"] = ()
    megatron: Job | None = None

    def turn(self, start: int) -> SolverTurn:
        return self.order[start // self.batch_size % len(self.order)]

    def steps(self, _original: object, corpus: Corpus, **options: object) -> "ContestSteps":
        return ContestSteps(self, corpus, **options)

    def meet_model(self, prepare_savings: Callable[..., Any], *args: object) -> object:
        from megatron.training import get_args

        from megatron_dhp.engine.model import language_model_of

        savings = prepare_savings(*args)
        self.batch_size, self.shape = get_args().global_batch_size, savings.model.shape
        self.language_models = list(map(language_model_of, savings.model.chunks))
        return savings

    def run_step(self, run: Callable[..., object], *args: Any, **call: object) -> object:
        _engine, _schedule, _split, start, _count = args
        if self.turn(start).solver != MEGATRON or self.megatron is None:
            return run(*args, **call)
        with as_stock_megatron(self.language_models, self.megatron):
            return run(*args, **call)


@contextmanager
def as_stock_megatron(language_models: Sequence["GPTModel"], job: Job) -> Iterator[None]:
    """Gives the models Megatron's own output layer, and its recompute of the job's layers, within a block."""
    with ExitStack() as stack:
        for model in language_models:
            stack.enter_context(temporarily(model, _postprocess=MethodType(type(model)._postprocess, model)))
            if job.setup.recomputed_layers and model.config.recompute_granularity != "full":
                method, count = job.own_recompute()
                settings = {"recompute_granularity": "full", "recompute_method": method, "recompute_num_layers": count}
                stack.enter_context(temporarily(model.config, **settings))
        yield


class ContestSteps(WatchedSteps):
    def __init__(self, contest: _Contest, corpus: Corpus, **options: Any) -> None:
        super().__init__(corpus, **options)
        self._contest = contest
        self._planners: dict[str, StepPlanner] = {}

    def open(self, planner: StepPlanner) -> None:
        contest, problem, count = self._contest, planner.problem, self._contest.batch_size
        if contest.shape is None:
            raise RuntimeError("the data was opened before the model was prepared")
        numbers = sorted({each.batch for each in contest.order})
        batches = [self._corpus.size_table(self._corpus.order(n * count, count, self._seed)) for n in numbers]
        static = replace(planner, problem=best_static(problem, batches), solver="static")
        self._planners = {
            ONE_RANK: replace(planner, problem=alone(problem, batches, contest.on_cpu), solver="default"),
            "static": static,
            "paper": replace(planner, solver="paper"),
            "default": replace(planner, solver="default"),
            MEGATRON: static,  # where Megatron cannot run, its turns are not counted
        }
        if job := best_megatron(problem, contest.shape, batches):
            contest.megatron = job
            self._planners[MEGATRON] = replace(_FullLogitsPlanner(**vars(static)), problem=job.problem)
        super().open(planner)

    def make_step(self, planner: StepPlanner, place: tuple[int, int]) -> Step:
        start, count = place
        turn = self._contest.turn(start)
        return super().make_step(self._planners[turn.solver], (turn.batch * count, count))


def main() -> int:
    contest = _Contest(turns(int(sys.argv.pop(1)), int(sys.argv.pop(1))), "--dhp-cpu" in sys.argv)
    mindspeed.activate()  # on Ascend it must come before Megatron is imported
    hooks = [
        Hook("megatron_dhp.finetune.datasets:WatchedSteps", contest.steps, "the solvers take turns"),
        Hook("megatron_dhp.engine.savings:prepare_savings", contest.meet_model, "Megatron's job needs the model"),
        Hook("megatron_dhp.engine.step:Engine.run_step", contest.run_step, "its turns run in its own layers"),
    ]
    Patches("megatron-dhp").apply(hooks)
    return pretrain_vlm.main()


if __name__ == "__main__":
    raise SystemExit(main())
