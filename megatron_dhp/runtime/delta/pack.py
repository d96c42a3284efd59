"""The pieces of samples that a rank holds, and where the rows before each piece come from."""

from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from megatron_dhp.runtime.attention import AttentionPack
from megatron_dhp.runtime.delta.chunked import Runs
from megatron_dhp.runtime.delta.kernels import DeltaHeads
from megatron_dhp.runtime.device import upload
from megatron_dhp.runtime.groups import GroupView
from megatron_dhp.runtime.layout import PackLayout, ranges, starts_of


class DeltaPack:
    """The index tensors that a micro-batch's layers share. A member of a group holds two pieces of each sample.

    The convolution runs over a strip in which each piece follows the `reach` rows before it. Those are zeros at the
    start of a sample, and may lie on several members where pieces are short.
    """

    def __init__(self, layout: PackLayout, group: GroupView, reach: int) -> None:
        self.group, self.rows, self.sample_rows = group, layout.rows, layout.local_lengths.tolist()
        lengths = layout.local_lengths if layout.degree == 1 else np.repeat(layout.local_lengths // 2, 2)
        self.pieces, self.piece_rows = Runs(lengths, group.device), int(lengths.sum())
        self.strip_rows = self.piece_rows + reach * len(lengths)
        starts = starts_of(lengths + reach)
        self.places = upload(ranges(starts + reach, lengths), group.device)
        padding = np.flatnonzero(layout.source()[: self.piece_rows] < 0)
        self._padding = upload(padding, group.device) if padding.size else None
        self._blank_states: dict[tuple[DeltaHeads, torch.dtype], Tensor] = {}
        if layout.degree > 1:
            sender, row, receiver, piece, offset = _preceding_rows(layout, reach)
            sent, received = sender == layout.index, np.flatnonzero(receiver == layout.index)
            received = received[np.argsort(sender[received], kind="stable")]
            self.rows_to_send = upload(row[sent], group.device)
            self.send_counts = np.bincount(receiver[sent], minlength=layout.degree).tolist()
            self.receive_counts = np.bincount(sender[received], minlength=layout.degree).tolist()
            self.places_received = upload(starts[piece[received]] + offset[received], group.device)

    def real_rows(self, rows: Tensor) -> Tensor:
        """Without the tail, and with zeros for padding: it follows all real rows, but 0 x NaN would still be NaN."""
        rows = rows[: self.piece_rows]
        return rows if self._padding is None else rows.index_fill(0, self._padding, 0)

    def blank_states(self, heads: DeltaHeads, dtype: torch.dtype) -> Tensor:
        """[0 | I] for each piece and head. Kernels keep it for backward, so all layers get the same one."""
        if (heads, dtype) not in self._blank_states:
            identity = torch.eye(heads.key_dim, dtype=dtype, device=self.group.device)
            blank = torch.nn.functional.pad(identity, (heads.value_dim, 0))
            self._blank_states[heads, dtype] = blank.repeat(len(self.pieces.lengths), heads.value_heads, 1, 1)
        return self._blank_states[heads, dtype]


def _preceding_rows(layout: PackLayout, reach: int) -> tuple[np.ndarray, ...]:
    """Each real row that precedes a piece, by receiver: (sender, its row there, receiver, piece, place before it)."""
    lengths = np.asarray(layout.lengths, dtype=np.int64)
    receiver, sample, late, offset = np.indices((layout.degree, len(lengths), 2, reach)).reshape(4, -1)
    number = np.where(late, 2 * layout.degree - 1 - receiver, receiver)
    position = number * (layout.local_lengths // 2)[sample] - reach + offset
    real = (position >= 0) & (position < lengths[sample])
    sender, row = layout.locate((starts_of(lengths)[sample] + position)[real])
    return sender, row, receiver[real], (2 * sample + late)[real], offset[real]


_made: WeakKeyDictionary[AttentionPack, dict[int, DeltaPack]] = WeakKeyDictionary()


def delta_pack_of(pack: AttentionPack, reach: int) -> DeltaPack:
    """Made on first use, and dropped with the micro-batch."""
    made = _made.setdefault(pack, {})
    if reach not in made:
        made[reach] = DeltaPack(pack.layout, pack.group, reach)
    return made[reach]
