"""Hooks in Bridge's training loop: the schedule, the forward steps' batches, and the accounts."""

from collections.abc import Callable
from functools import partial
from typing import Any

from megatron.bridge.training.utils.train_utils import prepare_forward_step_func

from megatron_dhp.engine.schedule import run_planned
from megatron_dhp.engine.session import Session
from megatron_dhp.engine.step_log import StepRecord
from megatron_dhp.errors import DHPError
from megatron_dhp.hosts.bridge.state import running
from megatron_dhp.mcore.patching import bind


def get_schedule(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Callable[..., Any]:
    schedule = original(*args, **kwargs)
    return schedule if running.session is None else partial(run_planned, running.session, schedule)


def train(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    call = bind(original, args, kwargs).arguments
    state = call["global_state"]
    if running.session is None:
        if getattr(getattr(state.cfg, "dhp", None), "enabled", False):
            raise DHPError("dhp.enabled is on, but the process groups were made without it: train through pretrain().")
        return original(*args, **kwargs)
    running.session.optimizer = call.get("optimizer")
    try:
        running.session.start(call["model"], prepare_forward_step_func(call["forward_step_func"], state))
        return original(*args, **kwargs)
    except SystemExit:  # Bridge's planned exits; it aborts the groups next
        running.end()
        raise


def train_step(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if (session := running.session) is None:
        return original(*args, **kwargs)
    session.last_step = None
    result = original(*args, **kwargs)
    if session.last_step is None:
        raise DHPError("dhp.enabled is on, but a step ran without a plan: something has replaced Bridge's schedule.")
    losses, _, _, exiting, _, grad_norm, *_ = result
    if not exiting:
        state = bind(original, args, kwargs).arguments["global_state"]
        _count_work(session, session.last_step, state)
        _log(session, session.last_step, state, losses.get("lm loss", next(iter(losses.values()), None)), grad_norm)
    return result


def gpt_batch(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if (batch := running.batch()) is None:
        return original(*args, **kwargs)
    return *_columns(batch), {"packed_seq_params": batch["packed_seq_params"]}


def vlm_batch(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The model's hook takes the pack and the frames from the session."""
    batch = running.batch()
    return original(*args, **kwargs) if batch is None else (*_columns(batch), None, None)


def qwen3_vl_step(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if (batch := running.batch()) is None:
        return original(*args, **kwargs)
    call, mask = bind(original, args, kwargs).arguments, batch["loss_mask"]
    model, checks = call["model"], call["state"].cfg.rerun_state_machine
    losses = model(input_ids=batch["tokens"], labels=batch["labels"], loss_mask=mask)
    return losses, call["loss_function_factory"](mask, model, checks.check_for_nan_in_loss, checks.check_for_spiky_loss)


def _columns(batch: dict[str, Any]) -> tuple[Any, ...]:
    return batch["tokens"], batch["labels"], batch["loss_mask"], None, batch["position_ids"]


def _count_work(session: Session, record: StepRecord, state: Any) -> None:
    """Bridge sums these over DP to count operations, so one replica reports the whole step."""
    step = record.agreed.step
    tokens, vision_tokens, patches = step.sizes.T.tolist()
    squares = 0
    if any(patches):
        frames = [frame for batch in step.micro_batches for frame in batch.frames]
        squares = sum(session.agreement.gather(sum(f.patches**2 for f in frames))) // running.groups.tp.size()
    totals = {
        "seqlen_sum": sum(tokens),
        "seqlen_sq_sum": sum(length**2 for length in tokens),
        "vision_patch_sum": sum(patches),
        "vision_patch_sq_sum": squares,
        "vision_merged_token_sum": sum(vision_tokens),
    }
    for name, total in totals.items():
        setattr(state, f"_flops_{name}", total if running.groups.dp.rank() == 0 else 0)
    state._flops_requires_global_reduce = True
    state.global_batch_packing_num_microbatches = len(step.micro_batches)


def _log(session: Session, record: StepRecord, state: Any, loss: Any, grad_norm: Any) -> None:
    number, logger = state.train_state.step + 1, state.cfg.logger
    session.log.write(number, record, loss=loss, grad_norm=grad_norm)
    if logger.log_interval and number % logger.log_interval == 0:
        session.log.say(record.line(number))
    if number % logger.tensorboard_log_interval == 0:
        metrics = record.metrics()
        for name, value in metrics.items() if state.tensorboard_logger else ():
            state.tensorboard_logger.add_scalar(name, value, number)
        if state.wandb_logger:
            state.wandb_logger.log(metrics, number)
