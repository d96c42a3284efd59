"""Handlers in Bridge's training loop: its start and end, its steps, and the forward steps' batches."""

from collections.abc import Callable
from typing import Any, TypeVar

from megatron.bridge.training.state import GlobalState
from megatron.bridge.training.utils.train_utils import prepare_forward_step_func
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor

from megatron_dhp.engine.model import ModelChunk
from megatron_dhp.engine.step_log import StepRecord
from megatron_dhp.errors import DHPError
from megatron_dhp.hosts import handlers
from megatron_dhp.hosts.bridge import rules
from megatron_dhp.hosts.bridge.run import BridgeRun, check_model
from megatron_dhp.hosts.run import Host
from megatron_dhp.mcore.device_batch import DeviceBatch
from megatron_dhp.mcore.patching import bind

Result = TypeVar("Result")


def begin_run(
    host: Host[BridgeRun], original: Callable[..., ProcessGroupCollection], *args: object, **kwargs: object
) -> ProcessGroupCollection:
    groups, container = original(*args, **kwargs), bind(original, args, kwargs).arguments["cfg"]
    if (config := rules.dhp_config(container)).enabled:
        host.begin(BridgeRun(config, container, groups))
    return groups


def end_run(host: Host[BridgeRun], original: Callable[..., Result], *args: object, **kwargs: object) -> Result:
    host.end()  # while the groups still exist, since the read-ahead may be in a collective
    return original(*args, **kwargs)


def end_failed_run(host: Host[BridgeRun], original: Callable[..., Result], *args: object, **kwargs: object) -> Result:
    try:
        return original(*args, **kwargs)
    finally:
        host.end()


def build_model(
    run: BridgeRun, original: Callable[..., list[ModelChunk]], *args: object, **kwargs: object
) -> list[ModelChunk]:
    chunks = original(*args, **kwargs)
    run.communicators.together(lambda: list(map(check_model, chunks)))
    return chunks


def train(host: Host[BridgeRun], original: Callable[..., Result], *args: object, **kwargs: object) -> Result:
    call = bind(original, args, kwargs).arguments
    state = call["global_state"]
    if host.run is None:
        if rules.dhp_config(state.cfg).enabled:
            raise DHPError("dhp.enabled is on, but the process groups were made without it: train through pretrain().")
        return original(*args, **kwargs)
    try:
        forward_step = prepare_forward_step_func(call["forward_step_func"], state)
        host.run.engine_for(call["model"], forward_step, call.get("optimizer"))
        return original(*args, **kwargs)
    except SystemExit:  # Bridge's planned exits; it aborts the groups next
        host.end()
        raise


def train_step(
    run: BridgeRun, original: Callable[..., tuple[Any, ...]], *args: object, **kwargs: object
) -> tuple[Any, ...]:
    result = handlers.train_step(run, original, *args, **kwargs)
    losses, _, _, exiting, _, grad_norm, *_ = result
    if exiting or (record := run.last_step) is None:
        return result
    state = bind(original, args, kwargs).arguments["global_state"]
    number, logger = state.train_state.step + 1, state.cfg.logger
    _count_work(run, record, state)
    handlers.write_step_log(run, number, losses, grad_norm)
    metrics_are_due = number % logger.tensorboard_log_interval == 0
    handlers.report_step(
        record,
        number,
        console=bool(logger.log_interval) and number % logger.log_interval == 0,
        tensorboard=state.tensorboard_logger if metrics_are_due else None,
        wandb=state.wandb_logger if metrics_are_due else None,
    )
    return result


def skip_step(
    run: BridgeRun,
    original: Callable[..., None],
    state: GlobalState,
    iterator: handlers.DataIterator,
    *args: object,
    **kwargs: object,
) -> None:
    handlers.skip_step(iterator)


def gpt_batch(
    batch: DeviceBatch, original: Callable[..., object], *args: object, **kwargs: object
) -> tuple[object, ...]:
    return *_columns(batch), {"packed_seq_params": batch.pack}


def vlm_batch(
    batch: DeviceBatch, original: Callable[..., object], *args: object, **kwargs: object
) -> tuple[object, ...]:
    """The columns alone: the model's hook takes the pack and the frames from the running batch."""
    return *_columns(batch), None, None


def qwen3_vl_step(
    batch: DeviceBatch, original: Callable[..., object], *args: object, **kwargs: object
) -> tuple[Tensor, Callable[..., object]]:
    call, mask = bind(original, args, kwargs).arguments, batch.loss_mask
    model, checks = call["model"], call["state"].cfg.rerun_state_machine
    losses = model(input_ids=batch.tokens, labels=batch.labels, loss_mask=mask)
    return losses, call["loss_function_factory"](mask, model, checks.check_for_nan_in_loss, checks.check_for_spiky_loss)


def _columns(batch: DeviceBatch) -> tuple[Tensor | None, ...]:
    return batch.tokens, batch.labels, batch.loss_mask, None, batch.position_ids


def _count_work(run: BridgeRun, record: StepRecord, state: GlobalState) -> None:
    """Tells Bridge the step's real work. It sums these over DP, so one replica reports all of it."""
    step, total = record.step, record.step.sizes.total()
    squares = 0
    if total.patches:
        own = sum(frame.patches**2 for batch in step.micro_batches for frame in batch.frames)
        squares = sum(run.communicators.gather(own)) // run.groups.tp.size()
    totals = {
        "seqlen_sum": total.tokens,
        "seqlen_sq_sum": sum(size.tokens**2 for size in step.sizes),
        "vision_patch_sum": total.patches,
        "vision_patch_sq_sum": squares,
        "vision_merged_token_sum": total.vision_tokens,
    }
    for name, value in totals.items():
        setattr(state, f"_flops_{name}", value if run.groups.dp.rank() == 0 else 0)
    state._flops_requires_global_reduce = True
