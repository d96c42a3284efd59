"""What DHP needs to know of a sample from any loader, and the adapter that finds samples in Megatron's batches."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch

from megatron_dhp.batch.sample import Frame
from megatron_dhp.errors import DHPError
from megatron_dhp.planner import SampleSize

_DTYPES = {"tokens": np.int64, "labels": np.int64, "loss_mask": np.float32, "position_ids": np.int64}
_PLUG_IN = "Give DHP an adapter that turns the loader's items into samples (docs/loaders.md)"


@dataclass(frozen=True)
class LoadedSample:
    """One causal sequence, without padding. It attends to nothing outside itself.

    `columns` holds arrays or CPU tensors with the tokens on the last axis: `tokens`, `labels` (already shifted) and
    `loss_mask`, each [T]; `position_ids`, [T] or [axes, T], by default 0 to T - 1; and any others, which are cut
    in the same way and reach the forward step under their names.

    `pixels` has a tensor for each of `frames`, in whatever form the encoder takes: uint8 pictures, or patches
    [patches, width] with the grid as the frame's `shape`. Frames of equal `shape` and `video` are stacked.
    """

    columns: Mapping[str, Any]
    frames: Sequence[Frame] = ()
    pixels: Sequence[torch.Tensor] = ()
    name: str = ""  # for messages
    continues: bool = False  # it is a later document of the row that the sample before it came from

    def __post_init__(self) -> None:
        label = self.name or "a sample"
        if missing := [key for key in ("tokens", "labels", "loss_mask") if key not in self.columns]:
            raise DHPError(f"{label} lacks the columns {', '.join(missing)}: give each a value for every token.")
        columns = {key: _array(column, _DTYPES.get(key)) for key, column in self.columns.items()}
        length = columns["tokens"].size
        if columns["tokens"].ndim != 1 or not length:
            raise DHPError(
                f"{label} has tokens of the shape {list(columns['tokens'].shape)}: give one or more, as [T]."
            )
        columns.setdefault("position_ids", np.arange(length))
        for key, column in columns.items():
            if column.shape[-1:] != (length,):
                raise DHPError(
                    f"{label} has {length} tokens, but its column {key} has the shape {list(column.shape)}: "
                    "put a value for every token on the last axis."
                )
        if len(self.pixels) != len(self.frames):
            raise DHPError(f"{label} has {len(self.frames)} frames and {len(self.pixels)} pixel tensors: pair them.")
        for frame in self.frames:
            if not 0 <= frame.start <= length - frame.tokens:
                raise DHPError(f"{label} has {length} tokens, and {frame} lies outside them: do not cut off frames.")
        object.__setattr__(self, "columns", columns)

    @property
    def size(self) -> SampleSize:
        vision, patches = sum(f.tokens for f in self.frames), sum(f.patches for f in self.frames)
        return SampleSize(
            len(self.columns["tokens"]), vision, patches, int(np.count_nonzero(self.columns["loss_mask"]))
        )


Adapter: TypeAlias = Callable[[Any], Iterable[LoadedSample]]  # from what one `next()` of a loader returns


def megatron_samples(item: Any) -> Iterator[LoadedSample]:
    """The default adapter: a dict of Megatron's batch keys, [T] or [batch, T], or a list of such dicts.

    A row is cut at its `cu_seqlens`, or where its `attention_mask` starts a new document. What follows a piece's
    last supervised token reaches no loss in a causal model, so it is left out; that takes the padding away.
    `LoadedSample`s pass through.
    """
    if isinstance(item, LoadedSample):
        yield item
    elif isinstance(item, list | tuple):
        for each in item:
            yield from megatron_samples(each)
    elif isinstance(item, Mapping) and all(item.get(key) is not None for key in ("tokens", "labels", "loss_mask")):
        for row in _rows(item):
            yield from _split_row(row)
    else:
        found = (
            f"a dict with the keys {', '.join(map(str, item))}" if isinstance(item, Mapping) else type(item).__name__
        )
        raise DHPError(f"the loader yields {found}, where DHP looks for tokens, labels and loss_mask. {_PLUG_IN}.")


def _array(value: Any, dtype: Any = None) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy()
    return np.asarray(value, dtype)


def _rows(item: Mapping[str, Any]) -> Iterator[dict[str, np.ndarray]]:
    shape = tuple(np.shape(item["tokens"]))
    arrays = {key: _array(value) for key, value in item.items() if isinstance(value, torch.Tensor | np.ndarray)}
    arrays |= {key: _array(item[key]) for key in _DTYPES if item.get(key) is not None}
    for key, value in item.items():
        if key != "attention_mask" and not key.startswith("cu_seqlens") and _is_lost(value, shape):
            raise DHPError(f"the loader's {key} is no value for each token, so DHP cannot cut it. {_PLUG_IN}.")
    if len(shape) == 1:
        yield arrays
        return
    for number in range(shape[0]):
        yield {
            key: array[number if len(array) == shape[0] else 0] if array.ndim > 1 else array
            for key, array in arrays.items()
            if array.shape == shape or key.startswith("cu_seqlens") or key == "attention_mask"
        }


def _is_lost(value: Any, shape: tuple[int, ...]) -> bool:
    """Pictures and the like, which training must not go without. A number or a name for each row may be left out."""
    if isinstance(value, Mapping | list | tuple):
        parts = value.values() if isinstance(value, Mapping) else value
        return any(isinstance(part, torch.Tensor | np.ndarray) and part.ndim > 1 for part in parts)
    found = tuple(getattr(value, "shape", ()))
    return len(found) > 1 and found not in (shape, (shape[0], 1))


def _split_row(row: dict[str, np.ndarray]) -> Iterator[LoadedSample]:
    length = len(row["tokens"])
    bounds = row.get("cu_seqlens_padded", row.get("cu_seqlens"))
    if bounds is None:
        bounds = _document_starts(row.get("attention_mask"), length)
    bounds = np.unique(np.clip([0, *bounds.ravel().tolist(), length], 0, length))  # collating pads them
    row.setdefault("position_ids", np.arange(length) - np.repeat(bounds[:-1], np.diff(bounds)))
    columns = {
        key: array
        for key, array in row.items()
        if array.shape == (length,)
        and not key.startswith("cu_seqlens")
        and key not in ("attention_mask", "padding_mask")
    }
    spans = [
        (begin, begin + supervised[-1] + 1)
        for begin, end in itertools.pairwise(bounds.tolist())
        if len(supervised := np.flatnonzero(row["loss_mask"][begin:end]))
    ]
    for number, (begin, end) in enumerate(spans or [(0, 1)]):  # a row without loss still counts as trained on
        # Copies, so that the padded batch and its shared memory can go.
        yield LoadedSample({key: array[begin:end].copy() for key, array in columns.items()}, continues=number > 0)


def _document_starts(hidden: np.ndarray | None, length: int) -> np.ndarray:
    """Megatron's mask is True where a query may not see a key."""
    if hidden is None or hidden.ndim < 2:
        return np.zeros(1, int)
    hidden, place = hidden.reshape(length, length), np.arange(length)
    starts = np.flatnonzero(hidden.argmin(axis=1) == place)
    first = np.maximum.accumulate(np.where(np.isin(place, starts), place, 0))
    if not np.array_equal(hidden, (place > place[:, None]) | (place < first[:, None])):
        raise DHPError(
            "the loader's attention_mask is not causal within whole documents, and DHP's attention has no other "
            "mask: train on this data without --dhp."
        )
    return starts
