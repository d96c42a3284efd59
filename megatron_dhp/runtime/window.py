"""Attention within a sliding window: each chunk fetches the keys just before it, and one kernel call serves all.

Only keys within a window of their reader travel, straight from their owner, and their gradients return the same way.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from megatron_dhp.runtime.device import upload
from megatron_dhp.runtime.groups import GroupView
from megatron_dhp.runtime.kernels.base import Block, BlockKernel, Gradients
from megatron_dhp.runtime.layout import Indices, ranges, starts_of
from megatron_dhp.runtime.merge import add_, wide_type


class _Halos:
    """Brings the keys of each of a member's chunks, with those before it that its first row sees.

    What a chunk needs of an earlier one is always that one's last rows: its tail.
    """

    def __init__(self, lengths: Indices, group: GroupView, window: int) -> None:
        self._group, self._chunk, self._reach = group, lengths // 2, window - 1
        member, size = group.rank(), group.size()
        own_ends = starts_of(lengths)[:, None] + self._chunk[:, None] * np.array([1, 2])
        # Where each chunk ends among the rows at hand: the member's own, and then each peer's message.
        ends = np.empty((len(lengths), 2 * size), dtype=np.int64)
        ends[:, self._chunks_of(member)] = own_ends
        self._own_rows = self._rows = int(lengths.sum())
        self._sent: dict[int, Tensor] = {}
        self._received: dict[int, slice] = {}
        for peer in sorted(set(range(size)) - {member}):
            if (tails := self._message(member, peer)).any():
                self._sent[peer] = upload(ranges((own_ends - tails).ravel(), tails.ravel()), group.device)
            tails = self._message(peer, member)
            ends[:, self._chunks_of(peer)] = self._rows + np.cumsum(tails).reshape(tails.shape)
            self._received[peer] = slice(self._rows, self._rows + int(tails.sum()))
            self._rows = self._received[peer].stop
        tails = self._tails(np.arange(2 * size), member)
        self._keys = upload(ranges((ends[:, None] - tails).ravel(), tails.ravel()), group.device)
        self.key_lengths: Indices = tails.sum(2).ravel()

    def _chunks_of(self, member: int) -> Indices:
        return np.array([member, 2 * self._group.size() - 1 - member])

    def _tails(self, chunks: Indices, reader: int) -> Indices:
        """[samples, 2, chunks]: the rows of each of these chunks that the reader's early and late one see."""
        distance, rows = self._chunks_of(reader)[:, None] - chunks, self._chunk[:, None, None]
        return np.where(distance < 0, 0, np.clip(self._reach - (distance - 1) * rows, 0, rows))

    def _message(self, owner: int, reader: int) -> Indices:
        """[samples, 2]: the tails of the owner's two chunks. A key that both of the reader's need is sent once."""
        return self._tails(self._chunks_of(owner), reader).max(1)

    def gather(self, k: Tensor, v: Tensor) -> Sequence[Tensor]:
        at_hand = k.new_empty((self._rows, 2, *k.shape[1:]))
        at_hand[: self._own_rows, 0], at_hand[: self._own_rows, 1] = k, v
        sends = {peer: at_hand.index_select(0, rows) for peer, rows in self._sent.items()}
        self._group.exchange(sends, {peer: at_hand[rows] for peer, rows in self._received.items()}).wait()
        return [half.index_select(0, self._keys) for half in at_hand.unbind(1)]

    def send_home(self, dk: Tensor, dv: Tensor) -> Sequence[Tensor]:
        """The gradients of the member's own keys and values, summed in fp32 in an order that never varies."""
        totals = dk.new_zeros((self._rows, 2 * dk.shape[1], dk.shape[2]), dtype=wide_type(dk.dtype))
        # A row is named twice at most, and the order of two terms changes nothing.
        totals.index_add_(0, self._keys, torch.cat([dk, dv], 1).to(totals.dtype))
        sends = {peer: totals[rows].to(dk.dtype) for peer, rows in self._received.items()}
        returning = {peer: dk.new_empty((len(rows), *totals.shape[1:])) for peer, rows in self._sent.items()}
        self._group.exchange(sends, returning).wait()
        for peer, share in returning.items():
            add_(totals, share, self._sent[peer])
        return [half.to(dk.dtype).contiguous() for half in totals[: self._own_rows].chunk(2, 1)]


class WindowSchedule:
    """Like `Schedule`, for queries that see `window` keys, their own included."""

    def __init__(self, lengths: Indices, group: GroupView, window: int) -> None:
        self._halos = _Halos(lengths, group, window) if group.size() > 1 else None
        queries, keys = (np.repeat(lengths // 2, 2), self._halos.key_lengths) if self._halos else (lengths, lengths)
        self._block = Block(queries, keys, causal=True, window=window, device=group.device)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, kernel: BlockKernel, scale: float) -> tuple[Tensor, Tensor]:
        if self._halos:
            k, v = self._halos.gather(k, v)
        out, lse = kernel.forward(q, k, v, self._block, scale)
        return out.contiguous(), lse.contiguous()

    def backward(self, dout: Tensor, saved: Sequence[Tensor], kernel: BlockKernel, scale: float) -> Gradients:
        q, k, v, out, lse = saved
        if self._halos:
            k, v = self._halos.gather(k, v)
        dq, dk, dv = kernel.backward(dout, q, k, v, out, lse, self._block, scale)
        del k, v
        if self._halos:
            dk, dv = self._halos.send_home(dk, dv)
        return dq, dk, dv
