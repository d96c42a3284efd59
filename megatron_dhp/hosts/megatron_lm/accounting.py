"""Hooks that keep Megatron's counts true, and add a step's groups and times to its logs."""

import copy
from collections.abc import Callable
from typing import Any

from megatron.training import get_args, get_tensorboard_writer, get_wandb_writer

from megatron_dhp.engine.step_log import StepRecord
from megatron_dhp.hosts.megatron_lm.state import current_session
from megatron_dhp.mcore.patching import bind


def count_operations(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Left alone, Megatron takes every sample to be --seq-length long."""
    session = current_session()
    if session is None or session.last_step is None:
        return original(*args, **kwargs)
    tokens, squares = _tokens_and_squares(session.last_step)
    call = bind(original, args, kwargs)
    if "total_real_tokens_in_batch" in call.arguments:
        call.arguments.update(total_real_tokens_in_batch=tokens, seqlen_squared_sum_in_batch=squares)
        return original(*call.args, **call.kwargs)

    def for_one_sample(length: int) -> float:
        arguments = copy.copy(call.args[0])
        arguments.seq_length = length
        return original(arguments, 1)

    # Older versions know only --seq-length. Their count is a x length + b x length squared; two lengths give both.
    per_square = for_one_sample(2) / 2 - for_one_sample(1)
    return (for_one_sample(1) - per_square) * tokens + per_square * squares


def log_step(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    session = current_session()
    if session is None or (record := session.last_step) is None:
        return original(*args, **kwargs)
    call, arguments = bind(original, args, kwargs), get_args()
    number, losses = call.arguments["iteration"], call.arguments["loss_dict"]
    loss = losses.get("lm loss", next(iter(losses.values()), None))
    session.log.write(number, record, loss=loss, grad_norm=call.arguments["grad_norm"])
    if "num_microbatches" in call.arguments:
        call.arguments["num_microbatches"] = len(record.agreed.step.micro_batches)
    if "total_real_tokens_in_batch" in call.arguments:
        tokens, squares = _tokens_and_squares(record)
        call.arguments.update(total_real_tokens_in_batch=tokens, seqlen_squared_sum_in_batch=squares)
    result = original(*call.args, **call.kwargs)
    if number % arguments.log_interval == 0 or call.arguments.get("is_first_iteration"):
        session.log.say(record.line(number))
    if number % arguments.tensorboard_log_interval == 0:
        if writer := get_tensorboard_writer():
            for name, value in record.metrics().items():
                writer.add_scalar(name, value, number)
        if wandb := get_wandb_writer():
            wandb.log(record.metrics(), number)
    return result


def average_expert_losses(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    session, call = current_session(), bind(original, args, kwargs)
    if session is not None and session.last_step is not None:
        call.arguments["loss_scale"] = 1 / len(session.last_step.agreed.step.micro_batches)
    return original(*call.args, **call.kwargs)


def _tokens_and_squares(record: StepRecord) -> tuple[float, float]:
    lengths = record.agreed.step.sizes[:, 0].astype(float)
    return float(lengths.sum()), float(lengths @ lengths)
