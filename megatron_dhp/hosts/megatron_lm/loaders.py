"""Puts a script's loaders behind DHP's read-ahead, and keeps their checkpoints true."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.rerun_state_machine import RerunDataIterator
from megatron.training import get_args

from megatron_dhp.data.loaders.read_ahead import LoaderSteps, check_readers
from megatron_dhp.errors import DHPError
from megatron_dhp.files import load_json
from megatron_dhp.hosts.handlers import SPLITS, sample_ranges
from megatron_dhp.hosts.megatron_lm.run import MegatronRun, PlannedDataset
from megatron_dhp.mcore.older_core import train_state
from megatron_dhp.outputs import OWN_FILE, write_output

_NOTE = "dhp_loader.json"  # beside the loaders' own states, which stay as Megatron without DHP reads them


def build_loader(run: MegatronRun, original: Callable[..., object], dataset: object, consumed_samples: int) -> object:
    if isinstance(dataset, PlannedDataset):
        run.sources.setdefault(dataset.split, dataset.source)
        return sample_ranges(dataset.split, consumed_samples - dataset.start, _samples_per_micro_batch(dataset.split))
    return original(dataset, consumed_samples) if _is_reader() else None  # the others are sent their samples


def build_iterators(
    run: MegatronRun, original: Callable[..., tuple[RerunDataIterator | None, ...]], *args: object, **kwargs: object
) -> tuple[RerunDataIterator | None, ...]:
    """Replaces each split's iterator by its ranges. Under virtual PP the first model chunk's loaders serve all."""
    return tuple(_ranges_for(run, *pair) for pair in zip(SPLITS, original(*args, **kwargs), strict=True))


def save_loader_state(
    run: MegatronRun,
    original: Callable[..., None],
    iterator: RerunDataIterator | None,
    iteration: int,
    folder: str | None,
    **groups: object,
) -> None:
    if iterator is None or not folder:
        return original(iterator, iteration, folder, **groups)
    source = run.sources["train"]
    if not isinstance(source, LoaderSteps) or not _is_reader():
        return None
    state = source.save_state(train_state().consumed_train_samples)  # a step to be replayed is not yet counted
    shared = _is_shared(source.loader)
    stand_in = SimpleNamespace(save_state=lambda: state["loader"], is_save_state_rank_independent=shared)
    original(SimpleNamespace(iterable=stand_in), iteration, folder, **groups)
    if dist.get_rank() == 0:
        with write_output(_iteration_folder(folder, iteration) / _NOTE, OWN_FILE) as file:
            json.dump({key: value for key, value in state.items() if key != "loader"}, file)
    return None


def _is_reader() -> bool:
    """One rank of each data-parallel replica is: the one that Megatron saves a loader's state from."""
    return not (
        parallel_state.get_tensor_model_parallel_rank()
        or parallel_state.get_pipeline_model_parallel_rank()
        or parallel_state.get_context_parallel_rank()
    )


def _samples_per_micro_batch(split: str) -> int:
    """As Megatron counts them, over all data-parallel ranks."""
    args = get_args()
    size = None if split == "train" else getattr(args, "eval_micro_batch_size", None)
    return (size or args.micro_batch_size) * parallel_state.get_data_parallel_world_size()


def _ranges_for(run: MegatronRun, split: str, iterator: RerunDataIterator | None) -> RerunDataIterator | None:
    source = run.sources.get(split)
    if source is not None and not isinstance(source, LoaderSteps):
        return iterator  # that of a `PlannedDataset` yields ranges already
    if run.engine is not None and (source is not None or iterator is not None):
        raise DHPError("the script builds new loaders during training, which DHP cannot follow: run a job for each.")
    start = train_state().consumed_train_samples if split == "train" else 0
    if source is None:
        first = iterator[0] if isinstance(iterator, list) else iterator
        loader = first.iterable if first is not None and _is_reader() else None
        if not any(run.communicators.gather(loader is not None)):
            return None
        run.sources[split] = _read_ahead(run, split, loader, start)
    return RerunDataIterator(sample_ranges(split, start, _samples_per_micro_batch(split)))


def _read_ahead(run: MegatronRun, split: str, loader: Any, start: int) -> LoaderSteps:
    folder = getattr(get_args(), "dataloader_save", None) if split == "train" else None
    may_be_saved = split == "train" and bool(folder or run.save_folder) and hasattr(loader, "save_state")
    source = LoaderSteps(
        loader,
        run.communicators.read_ahead(),
        readers=parallel_state.get_data_parallel_world_size(),
        start=start,
        samples_per_item=_samples_per_micro_batch(split),
        adapter=run.adapter,
        checkpointed=may_be_saved,
        name=split,
    )
    if may_be_saved:
        loader.save_state = source.state_before_read_ahead
    if folder:
        run.communicators.together(partial(_resume, source, folder))
    return source


def _resume(source: LoaderSteps, folder: str) -> None:
    """Checks that the state which the script gave the loader is this rank's, and passes over what the note says."""
    if source.loader is None:
        return
    if not hasattr(source.loader, "save_state"):
        raise DHPError(
            f"--dataloader-save is {folder}, but the training loader ({type(source.loader).__name__}) has no "
            "save_state(): give it one, or drop the flag."
        )
    saved = _iteration_folder(folder, train_state().iteration)
    readers = parallel_state.get_data_parallel_world_size()
    if not train_state().iteration:
        return
    if (files := len(list(saved.glob("**/train_dataloader_dprank*.pt")))) and not _is_shared(source.loader):
        check_readers(files, readers)
    if (saved / _NOTE).exists():
        note = load_json(saved / _NOTE)
        source.resume(note | {"readers": readers} if _is_shared(source.loader) and not note["skip"] else note)


def _is_shared(loader: object) -> bool:
    return getattr(loader, "is_save_state_rank_independent", False)


def _iteration_folder(folder: str, iteration: int) -> Path:
    return Path(folder, f"iter_{iteration:07d}")
