"""A pack as multi-token prediction sees it: each row takes the value of the next token of its sample."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from megatron_dhp.batch.packing import MicroBatch
from megatron_dhp.runtime.layout import PackLayout, starts_of


class ShiftRoute(NamedTuple):
    """One member's part in a shift. A sample's last row and the padding receive nothing."""

    send_order: np.ndarray  # its rows, by the member that wants them
    send_counts: list[int]
    receive_counts: list[int]
    receive_rows: np.ndarray


def route_shift(layout: PackLayout) -> ShiftRoute:
    """Rows keep the order of their tokens on every member, so both ends of a message agree on its order."""
    source, ends = layout.source(), np.cumsum(layout.lengths)
    real = np.flatnonzero(source >= 0)
    senders, receivers = real[~np.isin(source[real], ends - layout.lengths)], real[~np.isin(source[real], ends - 1)]
    to, origin = layout.locate(source[senders] - 1)[0], layout.locate(source[receivers] + 1)[0]
    return ShiftRoute(
        senders[np.argsort(to, kind="stable")],
        np.bincount(to, minlength=layout.degree).tolist(),
        np.bincount(origin, minlength=layout.degree).tolist(),
        receivers[np.argsort(origin, kind="stable")],
    )


def shifted_mask_sums(batches: Iterable[MicroBatch], depth: int) -> np.ndarray:
    """This rank's part of the loss mask's sum after 0 to `depth` shifts, each of which drops a sample's first token."""
    sums = np.zeros(1 + depth)
    for batch in batches:
        source, starts = batch.layout.source(), starts_of(np.array(batch.layout.lengths))
        position = source - starts[np.searchsorted(starts, source, side="right") - 1]
        sums += [batch.columns["loss_mask"][position >= shifts].sum(dtype=float) for shifts in range(1 + depth)]
    return sums
