"""The seam: the host's own forward-backward function, run on a plan's micro-batches."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from megatron.core import parallel_state

from megatron_dhp.batch.packing import MicroBatch
from megatron_dhp.engine.session import Session
from megatron_dhp.engine.step_log import StepRecord
from megatron_dhp.engine.tickets import draw_tickets
from megatron_dhp.errors import DHPError
from megatron_dhp.mcore.attention import planned_pack
from megatron_dhp.mcore.patching import temporarily
from megatron_dhp.runtime.device import synchronize, upload
from megatron_dhp.runtime.groups import GroupView


def run_planned(session: Session, schedule: Callable[..., Any], **call: Any) -> Any:
    """Takes the keyword arguments of Megatron's schedules. The global batch stays the one that the host counts."""
    model = call["model"] if isinstance(call["model"], list) else [call["model"]]
    session.start(model, call["forward_step_func"])
    began = time.perf_counter()
    split, start, count = draw_tickets(call["data_iterator"], call["num_microbatches"])
    agreed = session.agreement.step(lambda: session.sources[split].step(start, count))
    batches = agreed.step.micro_batches
    if agreed.broken:
        session.log.masked(agreed.broken.values())
        batches = tuple(batch.without_loss_on(agreed.broken) for batch in batches)
    scheduled = time.perf_counter()
    results = run_micro_batches(session, schedule, batches, **call)
    if split == "train":
        synchronize(session.device)
        session.last_step = StepRecord(agreed, began, schedule_seconds=time.perf_counter() - scheduled)
    return results


def run_micro_batches(
    session: Session, schedule: Callable[..., Any], batches: Sequence[MicroBatch], **call: Any
) -> Any:
    iterators = [iter(batches) for _ in call["model"]] if isinstance(call["model"], list) else [iter(batches)]
    planned = {
        "forward_step_func": partial(_forward_step, session, call["forward_step_func"]),
        "data_iterator": iterators if len(iterators) > 1 else iterators[0],
        "num_microbatches": len(batches),
    }
    return schedule(**call | planned)


def _forward_step(
    session: Session, forward_step: Callable[..., Any], batches: Iterator[MicroBatch], *args: Any, **kwargs: Any
) -> Any:
    # Drawn here, since a host's forward step leaves its iterator alone on some stages and TP ranks.
    batch = _on_device(session, next(batches))
    with _running(session, batch):
        output, loss_function = forward_step(iter([batch]), *args, **kwargs)
    return output, loss_function and partial(_loss, session, batch, loss_function)


def _on_device(session: Session, batch: MicroBatch) -> dict[str, Any]:
    """Megatron's batch keys, each [1, rows] (positions: [axes, rows]), and what our model needs for its frames."""
    columns = {**batch.columns, "padding_mask": batch.sample_of_row < 0}
    group = session.pool.view(batch.ranks, batch.a2a)
    tensors = {name: upload(column.reshape(-1, batch.layout.rows), session.device) for name, column in columns.items()}
    params = planned_pack(batch.layout, group, session.kernel)
    params.padding = tensors["padding_mask"][0]
    return {
        **tensors,
        "packed_seq_params": params,
        "route": batch.route,
        "pixels": batch.pixels,
        "frames": batch.frames,
    }


def _loss(session: Session, batch: dict[str, Any], loss_function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _running(session, batch):
        result = loss_function(*args, **kwargs)
    if not kwargs.get("non_loss_data") and len(result) != 3:
        raise DHPError(
            f"the loss function returned {len(result)} values, so a token's weight would depend on the plan. Return "
            "three: the loss summed over this rank's tokens, their count, and {name: tensor([sum, count])}."
        )
    return result


@contextlib.contextmanager
def _running(session: Session, batch: dict[str, Any]) -> Iterator[None]:
    session.batch = batch
    try:
        with _as_context_parallel_group(batch["packed_seq_params"].cp_group):
            yield
    finally:
        session.batch = None


def _as_context_parallel_group(group: GroupView) -> contextlib.AbstractContextManager[None]:
    """For users' code. It sets what the getters read, so it reaches those that were imported by name too."""
    return temporarily(
        parallel_state,
        _CONTEXT_PARALLEL_GROUP=group,
        _CONTEXT_PARALLEL_GLOBAL_RANKS=list(group.global_ranks),
        _HIERARCHICAL_CONTEXT_PARALLEL_GROUPS=group.levels(),
    )
