"""Hooks in the training loop: the data loaders and the schedule."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.num_microbatches_calculator import get_num_microbatches
from megatron.core.rerun_state_machine import get_rerun_state_machine
from megatron.training import get_args

from megatron_dhp.batch.steps import StepSource
from megatron_dhp.engine.schedule import run_planned
from megatron_dhp.engine.session import Session
from megatron_dhp.engine.tickets import TicketLoader, draw_tickets
from megatron_dhp.errors import DHPError
from megatron_dhp.hosts.megatron_lm.loaders import is_reader, samples_per_ticket
from megatron_dhp.hosts.megatron_lm.state import current_session, plug_ins
from megatron_dhp.mcore.patching import bind


@dataclass(frozen=True)
class PlannedDataset:
    """What a dataset provider returns, on every rank, for a split that supplies its own steps."""

    split: str  # "train", "valid" or "test"
    source: StepSource


def build_loader(original: Callable[..., Any], dataset: Any, consumed_samples: int) -> Any:
    session = current_session()
    if session is None or dataset is None:
        return original(dataset, consumed_samples)
    if not isinstance(dataset, PlannedDataset):
        return original(dataset, consumed_samples) if is_reader() else None  # the others are sent their samples
    session.sources.setdefault(dataset.split, dataset.source)
    return iter(TicketLoader(dataset.split, consumed_samples, samples_per_ticket(dataset.split)))


def get_schedule(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Callable[..., Any]:
    schedule, session = original(*args, **kwargs), current_session()
    return schedule if session is None else partial(_run, session, schedule)


def _run(session: Session, schedule: Callable[..., Any], **call: Any) -> Any:
    reports = run_planned(session, schedule, **call)
    if not (reports and call.get("forward_only") and get_args().sft):
        return reports
    # Before 0.21, evaluation under --sft averages the micro-batches' means, and a filler's is 0 / 0.
    pool = parallel_state.get_data_parallel_group(with_context_parallel=True)
    for name in [name for name, value in reports[0].items() if value.numel() == 2]:
        total = torch.stack([report[name].view(2) for report in reports]).sum(dim=0)
        torch.distributed.all_reduce(total, group=pool)
        for report in reports:
            report[name] = total / (pool.size() * len(reports))
    return reports


def pretrain(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = bind(original, args, kwargs).arguments
    plug_ins.evaluates_alone = given["process_non_loss_data_func"] is not None and given["non_loss_data_func"] is None
    try:
        return original(*args, **kwargs)
    finally:  # the read-ahead must be out of its collectives before the script destroys the groups
        if (session := current_session()) is not None:
            session.close()


def train(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if (session := current_session()) is not None:
        call = bind(original, args, kwargs).arguments
        session.optimizer = call.get("optimizer")
        session.start(call["model"], call["forward_step_func"])
    elif getattr(get_args(), "dhp", False):
        raise DHPError(
            "--dhp is on, but the process groups were made without it: call megatron_dhp.install() before "
            "Megatron is initialised."
        )
    return original(*args, **kwargs)


def train_step(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    session = current_session()
    if session is None:
        return original(*args, **kwargs)
    session.last_step = None
    result = original(*args, **kwargs)
    if session.last_step is None:
        raise DHPError(
            "--dhp is on, but a step ran without a plan: something replaced Megatron's schedule after "
            "megatron_dhp.install(). Call install() last."
        )
    return result


def skip_step(original: Callable[..., Any], data_iterator: Any) -> None:
    if current_session() is None:
        return original(data_iterator)
    while get_rerun_state_machine().should_run_forward_backward(data_iterator):
        draw_tickets(data_iterator, get_num_microbatches())
