"""Hooks that put a script's own loaders behind DHP's read-ahead, and keep their checkpoints true."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.rerun_state_machine import RerunDataIterator
from megatron.training import get_args, global_vars

from megatron_dhp.data.lookahead import LookaheadSteps, check_readers
from megatron_dhp.engine.session import Session
from megatron_dhp.engine.tickets import TicketLoader
from megatron_dhp.errors import DHPError
from megatron_dhp.files import atomic_write
from megatron_dhp.hosts.megatron_lm.batches import adopt_script_model
from megatron_dhp.hosts.megatron_lm.state import current_session, plug_ins

_SPLITS = ("train", "valid", "test")
_NOTE = "dhp_loader.json"  # beside the loaders' own states, which stay as Megatron without DHP reads them


def is_reader() -> bool:
    """One rank of each data-parallel replica: the one that Megatron saves a loader's state from."""
    return not (
        parallel_state.get_tensor_model_parallel_rank()
        or parallel_state.get_pipeline_model_parallel_rank()
        or parallel_state.get_context_parallel_rank()
    )


def samples_per_ticket(split: str) -> int:
    args = get_args()
    size = None if split == "train" else getattr(args, "eval_micro_batch_size", None)
    return (size or args.micro_batch_size) * parallel_state.get_data_parallel_world_size()


def build_iterators(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Under virtual PP it is called for each model chunk; the first one's loaders serve all."""
    iterators = original(*args, **kwargs)
    if (session := current_session()) is None:
        return iterators
    return tuple(_behind_tickets(session, *pair) for pair in zip(_SPLITS, iterators, strict=True))


def save_loader_state(
    original: Callable[..., Any], iterator: Any, iteration: int, folder: str | None, **groups: Any
) -> Any:
    session = current_session()
    if session is None or iterator is None or not folder:
        return original(iterator, iteration, folder, **groups)
    source = session.sources["train"]
    if not isinstance(source, LookaheadSteps) or not is_reader():
        return None
    state = source.save_state(_progress().consumed_train_samples)  # a step to be replayed is not yet counted
    own, shared = state.pop("loader"), _is_shared(source.loader)
    stand_in = SimpleNamespace(save_state=lambda: own, is_save_state_rank_independent=shared)
    original(SimpleNamespace(iterable=stand_in), iteration, folder, **groups)
    if dist.get_rank() == 0:
        with atomic_write(_iteration_folder(folder, iteration) / _NOTE) as file:
            json.dump(state, file)
    return None


def _behind_tickets(session: Session, split: str, iterator: Any) -> Any:
    source = session.sources.get(split)
    if source is not None and not isinstance(source, LookaheadSteps):
        return iterator  # a `PlannedDataset`, which has its tickets
    if session.started and (source is not None or iterator is not None):
        raise DHPError("the script builds new loaders during training, which DHP cannot follow: run a job for each.")
    start = _progress().consumed_train_samples if split == "train" else 0
    if source is None:
        first = iterator[0] if isinstance(iterator, list) else iterator
        loader = first.iterable if first is not None and is_reader() else None
        if not any(session.agreement.gather(loader is not None)):
            return None
        _read_ahead(session, split, loader, start)
    return RerunDataIterator(iter(TicketLoader(split, start, samples_per_ticket(split))))


def _read_ahead(session: Session, split: str, loader: Any, start: int) -> None:
    args = get_args()
    folder = getattr(args, "dataloader_save", None) if split == "train" else None
    session.sources[split] = source = LookaheadSteps(
        loader,
        session.courier,
        readers=parallel_state.get_data_parallel_world_size(),
        start=start,
        samples_per_item=samples_per_ticket(split),
        adapter=plug_ins.adapter,
        checkpointed=bool(folder),
        name=split,
    )
    session.longest_sample = getattr(args, "max_seq_length_per_sample", None) or args.seq_length
    session.adopt_model = partial(adopt_script_model, session)
    if folder:
        session.agreement.together(partial(_resume, source, folder))


def _resume(source: LookaheadSteps, folder: str) -> None:
    """The script has given the loader its state, and would go on without a word if that belonged to another rank."""
    if source.loader is None:
        return
    if not hasattr(source.loader, "save_state"):
        raise DHPError(
            f"--dataloader-save is {folder}, but the training loader ({type(source.loader).__name__}) has no "
            "save_state(): give it one, or drop the flag."
        )
    saved = _iteration_folder(folder, _progress().iteration)
    readers = parallel_state.get_data_parallel_world_size()
    if not _progress().iteration:
        return
    if (files := len(list(saved.glob("**/train_dataloader_dprank*.pt")))) and not _is_shared(source.loader):
        check_readers(files, readers)
    if (saved / _NOTE).exists():
        note = json.loads((saved / _NOTE).read_text())
        source.resume(note | {"readers": readers} if _is_shared(source.loader) and not note["skip"] else note)


def _is_shared(loader: Any) -> bool:
    return getattr(loader, "is_save_state_rank_independent", False)


def _iteration_folder(folder: str, iteration: int) -> Path:
    return Path(folder, f"iter_{iteration:07d}")


def _progress() -> Any:
    """Before 0.21, Megatron counts in its arguments."""
    return getattr(global_vars, "get_train_state", get_args)()
