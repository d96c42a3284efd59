"""What a user's loop hands in, and what it gets back."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from megatron_dhp.batch.sample import Frame
from megatron_dhp.data.corpus import Corpus
from megatron_dhp.data.loaders.adapters import LoadedSample
from megatron_dhp.errors import DHPError


@dataclass(frozen=True)
class Sample:
    """One causal sequence. It is checked when it is handed in, so that a mistake is an error on every rank."""

    tokens: ArrayLike | Tensor  # [T]
    supervised: ArrayLike | Tensor  # bool [T]: the tokens whose values are wanted
    columns: Mapping[str, Any] = field(default_factory=dict)  # for the loss function, which gets each whole
    temperature: float = 1.0
    positions: ArrayLike | Tensor | None = None  # [T] or [axes, T]; by default 0 to T - 1
    frames: Sequence[Frame] = ()
    pixels: Sequence[Tensor] = ()  # of each frame
    name: str = ""  # for messages

    @classmethod
    def of(cls, prompt: "ArrayLike | Tensor | Sample", answer: ArrayLike | Tensor, **columns: object) -> "Sample":
        """A prompt and its answer's tokens. A sample stands for all that precedes its first supervised token."""
        start = prompt if isinstance(prompt, Sample) else cls(prompt, ())
        tokens, answer = _on_host(start.tokens), _on_host(answer)
        if tokens.squeeze().ndim > 1 or answer.squeeze().ndim > 1:  # a batch, which is refused when it is handed in
            return replace(start, tokens=tokens if tokens.squeeze().ndim > 1 else answer)
        answer = answer.ravel()
        length = int(np.append(np.flatnonzero(_on_host(start.supervised)), tokens.size)[0])
        positions = start.positions
        if positions is not None:
            before = np.atleast_2d(_on_host(positions))[:, :length]
            after = before.max(initial=-1) + 1 + np.arange(len(answer))
            positions = np.concatenate([before, np.tile(after, (len(before), 1))], axis=1)
        frames = sum(frame.start < length for frame in start.frames)
        return replace(
            start,
            tokens=np.append(tokens.ravel()[:length], answer if len(answer) else answer.astype(int)),
            supervised=np.arange(length + len(answer)) >= length,
            columns={**start.columns, **columns},
            positions=positions,
            frames=start.frames[:frames],
            pixels=start.pixels[:frames],
        )

    @classmethod
    def from_corpus(cls, corpus: Corpus, index: int) -> "Sample":
        """A row of a manifest, with its media decoded."""
        row = corpus.sample(index)
        pixels = [torch.from_numpy(each) for each in corpus.decode(index, range(len(row.frames)))]
        return cls(row.tokens, row.supervised, {}, 1.0, row.positions, row.frames, pixels, row.name)

    def with_columns(self, **columns: object) -> "Sample":
        return replace(self, columns={**self.columns, **columns})


@dataclass(frozen=True)
class TokenValues:
    """What the model says of each supervised token of one sample, in fp32. Indexing gives the sample's columns."""

    log_probs: Tensor | None = None  # None from a model with a value head
    entropy: Tensor | None = None  # if it was asked for
    values: Tensor | None = None  # from a value head, at the token before
    columns: Mapping[str, Any] = field(default_factory=dict)

    def __getitem__(self, column: str) -> Any:
        if column not in self.columns:
            raise DHPError(f"it has no column {column!r}, only {sorted(self.columns)}: give it to every sample")
        return self.columns[column]


Entry: TypeAlias = Sample | Sequence[Sample]  # several are under one loss
EntryValues: TypeAlias = TokenValues | tuple[TokenValues, ...]
Metrics: TypeAlias = Mapping[str, float | Tensor]
Loss: TypeAlias = Callable[[Any], Tensor | tuple[Tensor, Metrics]]  # of an entry's values


@dataclass(frozen=True)
class Trained:
    """The result of forward and backward."""

    loss: float  # that was differentiated; the same on all ranks
    metrics: dict[str, float]  # means over the entries of all ranks that reported each
    # For each of this rank's entries, in its order:
    values: list[EntryValues]
    entry_losses: list[float]
    entry_metrics: list[dict[str, float]]


def loaded_sample(sample: Sample, name: str, *, words: int, position_axes: int) -> LoadedSample:
    """The sample in rows, each of which predicts the next token. Rows without loss say nothing of their sample."""
    tokens, supervised = _on_host(sample.tokens), _on_host(sample.supervised)
    if tokens.ndim != 1 or not tokens.size or tokens.dtype.kind not in "iu":
        raise DHPError(f"{name} has tokens of {tokens.dtype} {list(tokens.shape)}: give one or more ids, as [T].")
    if (outside := tokens[(tokens < 0) | (tokens >= words)]).size:
        raise DHPError(f"{name} has the token {outside[0]}, but the model's ids are 0 to {words - 1}: correct it.")
    if supervised.shape != tokens.shape or not np.isin(supervised, (0, 1)).all():
        raise DHPError(
            f"{name} has {len(tokens)} tokens, and `supervised` is {supervised.dtype} {list(supervised.shape)}: give "
            "true or false for each token, and put weights into a column."
        )
    if supervised[0]:
        raise DHPError(f"{name} has its first token supervised, which nothing predicts: put a prompt before it.")
    if not 0 < (temperature := float(sample.temperature)) < math.inf:
        raise DHPError(f"{name} has the temperature {temperature}: give a number above 0.")
    positions = np.atleast_2d(np.arange(len(tokens)) if sample.positions is None else _on_host(sample.positions))
    if positions.shape not in ((1, len(tokens)), (position_axes, len(tokens))) or positions.min() < 0:
        raise DHPError(
            f"{name} has positions of the shape {list(positions.shape)}, from {positions.min(initial=0)}: this model "
            f"takes [{position_axes}, {len(tokens)}], from 0 up."
        )
    mask = np.append(supervised[1:], 0).astype(np.float32)
    columns = {
        "tokens": tokens,
        "labels": np.append(tokens[1:], 0),
        "loss_mask": mask,
        "position_ids": np.repeat(positions, position_axes // len(positions), axis=0),
        "temperature": mask * np.float32(temperature),
        "slot": (np.cumsum(mask, dtype=np.int64) - 1) * (mask > 0),  # among the sample's supervised rows
    }
    return LoadedSample(columns, sample.frames, sample.pixels, name)


def columns_on(columns: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    """Arrays become tensors on `device`: copies, which hold on to no larger storage and no graph."""
    forwards = {name: value.copy() if isinstance(value, np.ndarray) else value for name, value in columns.items()}
    return {
        name: torch.as_tensor(value).detach().to(device, copy=True) if isinstance(value, Tensor | np.ndarray) else value
        for name, value in forwards.items()  # torch takes no reversed array
    }


def _on_host(values: ArrayLike | Tensor) -> np.ndarray:
    return values.detach().cpu().numpy() if isinstance(values, Tensor) else np.asarray(values)
