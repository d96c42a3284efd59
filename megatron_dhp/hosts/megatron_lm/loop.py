"""Handlers in the training loop: its start and end, its steps, and the counts and logs of each."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from megatron.core import parallel_state
from megatron.training import get_args, get_tensorboard_writer, get_wandb_writer

from megatron_dhp.engine.step import Reports, Schedule
from megatron_dhp.engine.step_log import StepRecord
from megatron_dhp.errors import DHPError
from megatron_dhp.hosts import handlers
from megatron_dhp.hosts.megatron_lm.run import MegatronLM, MegatronRun
from megatron_dhp.mcore import older_core
from megatron_dhp.mcore.patching import Hook, Patches, bind

Result = TypeVar("Result")


def pretrain(host: MegatronLM, original: Callable[..., Result], *args: object, **kwargs: object) -> Result:
    given, patches = bind(original, args, kwargs).arguments, Patches("Megatron-LM")
    if given["process_non_loss_data_func"] is not None and given["non_loss_data_func"] is None:
        # Some versions parse the arguments only inside this call.
        target = "megatron.training.initialize:_initialize_distributed"
        patches.apply([Hook(target, _refuse_lone_evaluation, "refuses before any group exists")])
    try:
        return original(*args, **kwargs)
    finally:
        patches.undo()
        if host.run is not None:  # the read-ahead must be out of its collectives before the script destroys the groups
            host.run.close()


def _refuse_lone_evaluation(original: Callable[..., Result], *args: object, **kwargs: object) -> Result:
    if getattr(get_args(), "dhp", False) and get_args().eval_iters:
        raise DHPError(
            "process_non_loss_data_func has one rank run a step alone, and a planned step needs them all: pass "
            "non_loss_data_func to pretrain() instead, or use --eval-iters 0."
        )
    return original(*args, **kwargs)


def train(host: MegatronLM, original: Callable[..., Result], *args: object, **kwargs: object) -> Result:
    if host.run is not None:
        call = bind(original, args, kwargs).arguments
        host.run.engine_for(call["model"], call["forward_step_func"], call.get("optimizer"))
    elif getattr(get_args(), "dhp", False):
        raise DHPError(
            "--dhp is on, but the process groups were made without it: call megatron_dhp.install() before "
            "Megatron is initialised."
        )
    return original(*args, **kwargs)


def get_schedule(run: MegatronRun, original: Callable[..., Schedule], *args: object, **kwargs: object) -> Schedule:
    return partial(_run_step, handlers.get_schedule(run, original, *args, **kwargs))


def _run_step(planned: Schedule, **call: object) -> Reports:
    reports = planned(**call)
    if reports and call.get("forward_only") and get_args().sft:
        older_core.level_evaluation_reports(reports, parallel_state.get_data_parallel_group(with_context_parallel=True))
    return reports


def skip_step(run: MegatronRun, original: Callable[..., None], data_iterator: handlers.DataIterator) -> None:
    handlers.skip_step(data_iterator)


def count_operations(run: MegatronRun, original: Callable[..., float], *args: object, **kwargs: object) -> float:
    """Counts the step's real tokens. Left alone, Megatron takes every sample to be --seq-length long."""
    if run.last_step is None:
        return original(*args, **kwargs)
    call = bind(original, args, kwargs)
    if _set_real_tokens(call.arguments, run.last_step):
        return original(*call.args, **call.kwargs)
    return older_core.count_operations(original, call.args[0], *_tokens_and_squares(run.last_step))


def log_step(run: MegatronRun, original: Callable[..., Result], *args: object, **kwargs: object) -> Result:
    if (record := run.last_step) is None:
        return original(*args, **kwargs)
    call, arguments = bind(original, args, kwargs), get_args()
    number = call.arguments["iteration"]
    handlers.write_step_log(run, number, call.arguments["loss_dict"], call.arguments["grad_norm"])
    _set_real_tokens(call.arguments, record)
    result = original(*call.args, **call.kwargs)
    metrics_are_due = number % arguments.tensorboard_log_interval == 0
    handlers.report_step(
        record,
        number,
        console=number % arguments.log_interval == 0 or bool(call.arguments.get("is_first_iteration")),
        tensorboard=get_tensorboard_writer() if metrics_are_due else None,
        wandb=get_wandb_writer() if metrics_are_due else None,
    )
    return result


def _set_real_tokens(arguments: dict[str, Any], record: StepRecord) -> bool:
    """Gives a call the step's tokens, and says whether it takes them."""
    if takes_them := "total_real_tokens_in_batch" in arguments:
        tokens, squares = _tokens_and_squares(record)
        arguments.update(total_real_tokens_in_batch=tokens, seqlen_squared_sum_in_batch=squares)
    return takes_them


def _tokens_and_squares(record: StepRecord) -> tuple[float, float]:
    lengths = record.step.sizes.tokens.astype(float)
    return float(lengths.sum()), float(lengths @ lengths)
