"""Puts Bridge's loaders behind the read-ahead, and gives Bridge's loop ranges of the data to count."""

from collections.abc import Callable, Iterator

from megatron.bridge.data.loaders import get_eval_dataloader_type
from megatron.bridge.training.state import TrainState
from megatron.core.rerun_state_machine import RerunDataIterator

from megatron_dhp.data.loaders.read_ahead import LoaderSteps
from megatron_dhp.hosts.bridge.run import BridgeRun
from megatron_dhp.hosts.bridge.samples import BridgeSamples
from megatron_dhp.hosts.handlers import SPLITS, SampleRange, sample_ranges
from megatron_dhp.mcore.patching import bind


class _RangesWithState:
    """Stands in for a loader that has a state. Bridge finds these methods, and checkpoints through them."""

    def __init__(
        self, ranges: Iterator[SampleRange], source: LoaderSteps, train_state: TrainState, loader: object
    ) -> None:
        self._ranges, self._source, self._train_state = ranges, source, train_state
        self.restore_state = source.restore_state
        self.is_save_state_rank_independent = getattr(loader, "is_save_state_rank_independent", False)

    def __next__(self) -> SampleRange:
        return next(self._ranges)

    def save_state(self) -> object:
        state = self._source.save_state(self._train_state.consumed_train_samples)
        return state if state["skip"] else state["loader"]  # the loader's own also resumes without DHP


def build_iterators(
    run: BridgeRun, original: Callable[..., tuple[RerunDataIterator | None, ...]], *args: object, **kwargs: object
) -> tuple[RerunDataIterator | None, ...]:
    iterators, train_state = original(*args, **kwargs), bind(original, args, kwargs).arguments["train_state"]
    return tuple(_read_ahead(run, train_state, *pair) for pair in zip(SPLITS, iterators, strict=True))


def keep_ranges(run: BridgeRun, original: Callable[..., object], *args: object, **kwargs: object) -> tuple[object, int]:
    call = bind(original, args, kwargs).arguments
    return call["data_iterator"], call["default_seq_length"]


def _read_ahead(
    run: BridgeRun, train_state: TrainState, split: str, iterator: RerunDataIterator | None
) -> RerunDataIterator | None:
    if isinstance(iterator, list):  # one for each model chunk, all with the same samples
        iterator = iterator[0]
    loader, config, groups = iterator and iterator.iterable, run.container, run.groups
    present, stateful = map(
        any, zip(*run.communicators.gather((iterator is not None, hasattr(loader, "save_state"))), strict=True)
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
    run.sources[split] = source = LoaderSteps(
        loader if reads else None,
        run.communicators.read_ahead(),
        readers=readers,
        start=start,
        samples_per_item=global_batch if kind == "batch" else micro_batch * readers,
        adapter=config._dhp_adapter or BridgeSamples(config, vision=hasattr(config.model, "vision_config")),
        checkpointed=checkpointed,
        name=split,
    )
    ranges = sample_ranges(split, start, micro_batch * readers)
    return RerunDataIterator(_RangesWithState(ranges, source, train_state, loader) if checkpointed else ranges)
