"""Puts Bridge's loaders behind the read-ahead, and gives Bridge's loop places in the data to count."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from megatron.bridge.data.loaders import get_eval_dataloader_type
from megatron.core.num_microbatches_calculator import get_num_microbatches
from megatron.core.rerun_state_machine import RerunDataIterator, get_rerun_state_machine

from megatron_dhp.batch.steps import StepPlanner
from megatron_dhp.data.lookahead import LookaheadSteps
from megatron_dhp.engine.session import Session
from megatron_dhp.engine.tickets import TicketLoader, draw_tickets
from megatron_dhp.hosts.bridge.samples import BridgeSamples
from megatron_dhp.hosts.bridge.state import running
from megatron_dhp.mcore.patching import bind


class _BridgeSteps(LookaheadSteps):
    def open(self, planner: StepPlanner) -> None:
        # Bridge's tower is tensor-parallel, so a TP group is one encoder and all its ranks need the same frames.
        super().open(replace(planner, tp_rank=0, tp_size=1))


class _SavedTickets:
    """Tickets for a loader that has a state. Bridge finds these methods, and checkpoints through them."""

    def __init__(self, tickets: Iterator[Any], source: LookaheadSteps, train_state: Any, loader: Any) -> None:
        self._tickets, self._source, self._train_state = tickets, source, train_state
        self.restore_state = source.restore_state
        self.is_save_state_rank_independent = getattr(loader, "is_save_state_rank_independent", False)

    def __next__(self) -> Any:
        return next(self._tickets)

    def save_state(self) -> Any:
        state = self._source.save_state(self._train_state.consumed_train_samples)
        return state if state["skip"] else state["loader"]  # the loader's own also resumes without DHP


def build_iterators(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    iterators = original(*args, **kwargs)
    if (session := running.session) is None:
        return iterators
    call = bind(original, args, kwargs).arguments
    return tuple(
        _plan_split(session, call["cfg"], call["train_state"], split, iterator)
        for split, iterator in zip(("train", "valid", "test"), iterators, strict=True)
    )


def keep_tickets(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if running.session is None:
        return original(*args, **kwargs)
    call = bind(original, args, kwargs).arguments
    return call["data_iterator"], call["default_seq_length"]


def skip_step(original: Callable[..., Any], state: Any, iterator: Any, *args: Any, **kwargs: Any) -> None:
    if running.session is None:
        return original(state, iterator, *args, **kwargs)
    while get_rerun_state_machine().should_run_forward_backward(iterator):
        draw_tickets(iterator, get_num_microbatches())


def _plan_split(session: Session, config: Any, train_state: Any, split: str, iterator: Any) -> Any:
    if isinstance(iterator, list):  # one for each model chunk, all with the same samples
        iterator = iterator[0]
    loader, groups = iterator and iterator.iterable, running.groups
    present, stateful = map(
        any, zip(*session.agreement.gather((iterator is not None, hasattr(loader, "save_state"))), strict=True)
    )
    if not present:
        return None
    train, validation = config.train, config.validation
    if split == "train":
        kind, start = config.dataset.dataloader_type, train_state.consumed_train_samples
        micro_batch, global_batch = train.micro_batch_size, train.global_batch_size
    else:
        kind, start = get_eval_dataloader_type(config, is_test=split == "test"), 0
        micro_batch, global_batch = validation.eval_micro_batch_size, validation.eval_global_batch_size
    readers, checkpointed = groups.dp.size(), stateful and split == "train"
    reads = groups.tp.rank() == groups.pp.rank() == groups.cp.rank() == 0  # the rank whose state Bridge saves
    session.sources[split] = source = _BridgeSteps(
        loader if reads else None,
        session.courier,
        readers=readers,
        start=start,
        samples_per_item=global_batch if kind == "batch" else micro_batch * readers,
        adapter=config._dhp_adapter or BridgeSamples(config, vision=bool(session.shape and session.shape.vision)),
        checkpointed=checkpointed,
        name=split,
    )
    tickets = iter(TicketLoader(split, start, micro_batch * readers))
    return RerunDataIterator(_SavedTickets(tickets, source, train_state, loader) if checkpointed else tickets)
