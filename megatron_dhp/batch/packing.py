"""A rank's share of one micro-batch, as arrays on the host."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from megatron_dhp.batch.routing import FrameRoute
from megatron_dhp.batch.sample import Frame, Sample
from megatron_dhp.planner import Group
from megatron_dhp.runtime.layout import PackLayout

Columns = Mapping[str, np.ndarray]  # a value for each token, on the last axis, under Megatron's batch keys
_FILLER_TOKENS = 2


class Pixels(NamedTuple):
    frames: torch.Tensor  # uint8 [frames, pictures, height, width, 3]
    video: bool


@dataclass(frozen=True)
class MicroBatch:
    ranks: tuple[int, ...]
    a2a: int
    layout: PackLayout
    columns: Columns  # of this rank's rows; zero in padding
    sample_of_row: np.ndarray  # the row's sample within the step, or -1 for padding
    route: FrameRoute | None = None
    pixels: tuple[Pixels, ...] = ()  # of the frames that this rank encodes, in the route's order
    frames: tuple[Frame, ...] = ()  # those frames, where a loader's adapter described them

    def without_loss_on(self, samples: Collection[int]) -> "MicroBatch":
        kept = ~np.isin(self.sample_of_row, list(samples))
        return replace(self, columns={**self.columns, "loss_mask": self.columns["loss_mask"] * kept})


def columns_of(sample: Sample) -> Columns:
    """Labels are shifted here, before the sample is cut, so that none crosses a rank or a sample."""
    return {
        "tokens": sample.tokens,
        "labels": np.append(sample.tokens[1:], 0),
        "loss_mask": np.append(sample.supervised[1:], False).astype(np.float32),
        "position_ids": sample.positions,
    }


def pack(group: Group, rank: int, samples: Sequence[Columns], multiple: int) -> MicroBatch:
    """`samples` are the group's, in its order; `rank` is an index in the pool."""
    lengths = [sample["tokens"].shape[-1] for sample in samples]
    layout = PackLayout(lengths, group.degree, group.ranks.index(rank), multiple)
    source = layout.source()
    real = source >= 0
    columns = {name: np.concatenate([s[name] for s in samples], axis=-1)[..., source] for name in samples[0]}
    for column in columns.values():
        column[..., ~real] = 0
    sample_of_row = np.where(real, np.repeat(group.samples, lengths)[source], -1)
    return MicroBatch(group.ranks, group.a2a, layout, columns, sample_of_row)


def filler(rank: int, multiple: int) -> MicroBatch:
    """What an idle rank runs where it must keep in step with the others: a few rows of padding, with no loss."""
    layout = PackLayout([_FILLER_TOKENS], 1, 0, multiple)
    columns = {name: np.zeros(layout.rows, np.int64) for name in ("tokens", "labels", "position_ids")}
    loss_mask = np.zeros(layout.rows, np.float32)
    return MicroBatch((rank,), 1, layout, {**columns, "loss_mask": loss_mask}, np.full(layout.rows, -1))
