"""The handlers that all hosts share.

Under DHP a host's data iterator yields ranges of a split's stream in place of samples. The host counts, skips and
replays them as it would samples, and the schedule's handler has the engine run the samples that they stand for.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, Protocol, SupportsFloat, TypedDict, TypeVar

from megatron.core.num_microbatches_calculator import get_num_microbatches
from megatron.core.rerun_state_machine import RerunState, RerunStateMachine, get_rerun_state_machine

from megatron_dhp.engine.console import say
from megatron_dhp.engine.step import Reports, Schedule
from megatron_dhp.engine.step_log import StepRecord
from megatron_dhp.errors import DHPError
from megatron_dhp.hosts.run import TrainingRun

SPLITS = ("train", "valid", "test")
Result = TypeVar("Result")
Verdict = tuple[bool, bool, int]  # on a step: whether to save, whether to exit, and with which status
_TRAINING_ON = (
    "From that step's checkpoint Megatron only repeats it, to test the hardware. To train on, resume with "
    "--rerun-mode disabled (rerun_state_machine.rerun_mode) until the next checkpoint."
)


class SampleRange(TypedDict):
    """A plain dict, since Megatron's rerun state machine stores these in checkpoints."""

    dhp_split: str
    start: int
    count: int


DataIterator = Iterator[object] | list[Iterator[object] | None] | None  # a list under virtual PP


def sample_ranges(split: str, start: int, count: int) -> Iterator[SampleRange]:
    """Endless. `count` is what the host takes one micro-batch to be, over all data-parallel ranks."""
    return (SampleRange(dhp_split=split, start=place, count=count) for place in itertools.count(start, count))


def get_schedule(run: TrainingRun, original: Callable[..., Schedule], *args: object, **kwargs: object) -> Schedule:
    return partial(run_step, run, original(*args, **kwargs))


def run_step(run: TrainingRun, schedule: Schedule, **call: Any) -> Reports:
    """Stands in for `schedule`, with its keyword arguments. The global batch stays the one that the host counts."""
    engine = run.engine_for(call["model"], call["forward_step_func"])
    split, start, count = _draw(call["data_iterator"], call["num_microbatches"])
    reports, record = engine.run_step(schedule, split, start, count, **call)
    if split == "train":
        run.last_step = record
    return reports


def train_step(run: TrainingRun, original: Callable[..., Result], *args: object, **kwargs: object) -> Result:
    run.last_step = None
    # Megatron checks no result of a first step, since it could not yet save. `judge_step` sees to that.
    get_rerun_state_machine().first_iteration_complete = True
    result = original(*args, **kwargs)
    run.has_stepped = True
    if run.last_step is None:
        raise DHPError(
            "DHP is on, but a step ran without a plan: something has replaced Megatron's schedule after DHP hooked "
            "it. Call DHP's install() last."
        )
    return result


def judge_step(run: TrainingRun, original: Callable[..., Verdict], machine: RerunStateMachine) -> Verdict:
    """Says on which samples a step failed. Where there is something to save, Megatron goes on to save and exit."""
    saves, must_exit, _ = verdict = original(machine)
    if must_exit and run.engine is not None and run.last_step is not None:
        if machine.state in (RerunState.RERUNNING_FROM_CHECKPOINT, RerunState.RERUNNING_AGAIN_FROM_CHECKPOINT):
            say(f"training stops, as this checkpoint was saved at a step that had failed. {_TRAINING_ON}")
            return verdict
        fault = f"training stops, as {run.engine.describe_failure(run.last_step)}."
        if not (run.save_folder and run.has_stepped):
            raise DHPError(fault)
        say(f"{fault} {_TRAINING_ON}" if saves else fault)
    return verdict


def skip_step(data_iterator: DataIterator) -> None:
    while get_rerun_state_machine().should_run_forward_backward(data_iterator):
        _draw(data_iterator, get_num_microbatches())


class TensorBoard(Protocol):
    def add_scalar(self, name: str, value: float, step: int, /) -> object: ...


class WeightsAndBiases(Protocol):
    def log(self, values: dict[str, float], step: int, /) -> object: ...


def write_step_log(
    run: TrainingRun, number: int, losses: Mapping[str, SupportsFloat], grad_norm: SupportsFloat | None
) -> None:
    if run.engine is not None and run.last_step is not None:
        others = dict(losses)
        loss = others.pop("lm loss" if "lm loss" in others else next(iter(others), ""), None)
        run.engine.log.write(number, run.last_step, loss=loss, grad_norm=grad_norm, metrics=others)


def report_step(
    record: StepRecord, number: int, *, console: bool, tensorboard: TensorBoard | None, wandb: WeightsAndBiases | None
) -> None:
    """Adds a step's groups and times to those of the host's outputs that are due."""
    if console:
        say(record.line(number))
    if tensorboard:
        for name, value in record.metrics().items():
            tensorboard.add_scalar(name, value, number)
    if wandb:
        wandb.log(record.metrics(), number)


def _draw(data_iterator: DataIterator, number: int) -> tuple[str, int, int]:
    """The split, start and count of the next `number` ranges. Each model chunk's iterator moves on."""
    iterators = data_iterator if isinstance(data_iterator, list) else [data_iterator]
    drawn: list[list[Any]] = [[next(each) for _ in range(number)] for each in iterators if each is not None]
    first = drawn[0][0] if drawn else None
    if not isinstance(first, dict) or "dhp_split" not in first:
        raise DHPError(
            f"DHP is on, but the data iterator yields {type(first).__name__} and not DHP's places in the data: "
            "its loader was built around DHP's hooks. Let the host build the loader from your dataset."
        )
    return first["dhp_split"], first["start"], sum(each["count"] for each in drawn[0])
