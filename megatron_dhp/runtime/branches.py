"""Attention over a pack with shared prefixes. A branch attends to itself as a sample does, and to all of its prefix.

The keys travel as in any ring. While they are at hand, one more unmasked block joins each family's branches, as one
run of queries, to the rows of its prefix that are no padding.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from megatron_dhp.runtime.device import upload
from megatron_dhp.runtime.groups import GroupView
from megatron_dhp.runtime.kernels.base import Block, BlockKernel, Gradients
from megatron_dhp.runtime.layout import Indices, PackLayout, ranges, starts_of
from megatron_dhp.runtime.merge import add_, merge_, widened
from megatron_dhp.runtime.routes import OneExchange, Pair, Route, StepwiseRing
from megatron_dhp.runtime.spans import ChunkRows, Chunks, Span, visible_span, whole_span


class _Call(NamedTuple):
    """A block, with its rows among the member's queries and among a span's keys. None is all of them."""

    queries: Tensor | None
    keys: Tensor | None
    block: Block


def _take(tensor: Tensor, rows: Tensor | None, dim: int = 0) -> Tensor:
    return tensor if rows is None else tensor.index_select(dim, rows)


class BranchSchedule:
    """Like `Schedule`, on one member of the ring of the group for which `layout` was made."""

    def __init__(self, layout: PackLayout, group: GroupView, *, one_exchange: bool) -> None:
        self._layout, self._group = layout, group
        self._lengths: Indices = layout.local_lengths * (layout.degree // group.size())
        self._rows = ChunkRows(self._lengths, group.device)
        self._route: Route = (OneExchange if one_exchange else StepwiseRing)(self._rows, group, whole_span)
        self._branches: dict[int, list[int]] = {prefix: [] for prefix in layout.prefixes}
        for piece, prefix in enumerate(layout.follows):
            if prefix >= 0:
                self._branches[prefix].append(piece)
        self._uploaded: dict[bytes, Tensor] = {}
        self._calls = {span: self._calls_on(span.owners) for span in self._route.spans}

    def _index(self, starts: Indices, lengths: Indices) -> Tensor:
        """Most steps of a ring have the same ones."""
        if (key := starts.tobytes() + lengths.tobytes()) not in self._uploaded:
            self._uploaded[key] = upload(ranges(starts.ravel(), lengths.ravel()), self._group.device)
        return self._uploaded[key]

    def _calls_on(self, owners: range) -> list[_Call]:
        """The keys come piece by piece, and within a piece owner by owner."""
        shares: Indices = np.repeat(self._lengths, len(owners))
        starts: Indices = starts_of(shares).reshape(-1, len(owners))
        span = visible_span(self._group.rank(), owners)
        early = self._index(starts, shares // 2) if span.keys is Chunks.EARLY else None
        calls = [_Call(self._rows.index(span.queries), early, self._rows.block(span))]
        # In two halves, a copy of gathered keys and its gradient take no more memory than the call above.
        for half in np.array_split(np.arange(len(owners)), min(2, len(owners))):
            calls += self._call_on_prefixes(starts[:, half], owners.start + half)
        return calls

    def _call_on_prefixes(self, starts: Indices, owners: Indices) -> list[_Call]:
        prefixes: Indices = np.array(list(self._branches))
        real = self._real_rows(prefixes, owners)
        held: np.ndarray = real.any(axis=1)
        if not held.any():
            return []
        families = [self._branches[prefix] for prefix in prefixes[held].tolist()]
        pieces: Indices = np.concatenate(families)
        queries: Indices = np.array([self._lengths[family].sum() for family in families])
        block = Block(queries, real[held].sum(axis=1), causal=False, device=self._group.device)
        rows = self._index(starts_of(self._lengths)[pieces], self._lengths[pieces])
        return [_Call(rows, self._index(starts[prefixes[held]], real[held]), block)]

    def _real_rows(self, pieces: Indices, owners: Indices) -> Indices:
        """[pieces, owners]: the rows that each holds before its padding, which comes last."""
        tokens: Indices = np.array(self._layout.lengths)[pieces, None]
        if (size := self._group.size()) == 1:
            return tokens
        chunk: Indices = self._lengths[pieces, None] // 2
        early: Indices = np.clip(tokens - owners * chunk, 0, chunk)
        return early + np.clip(tokens - (2 * size - 1 - owners) * chunk, 0, chunk)

    def _running(self, first: Tensor) -> Tensor:
        """Alone, a row sums two terms at most, and is rounded once whatever it is stored in."""
        return first.contiguous() if self._group.size() == 1 else widened(first)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, kernel: BlockKernel, scale: float) -> tuple[Tensor, Tensor]:
        own = self._route.spans[0]
        for span, pair in [(own, (k, v))] if self._group.size() == 1 else self._route.forward((k, v)):
            for queries, keys, block in self._calls[span]:
                part, part_lse = kernel.forward(
                    _take(q, queries), _take(pair[0], keys), _take(pair[1], keys), block, scale
                )
                if block.causal:
                    out, lse = self._running(part), part_lse.contiguous()
                else:
                    merge_(out, lse, part, part_lse, queries)
                del part
            del pair
        return out.to(q.dtype), lse

    def backward(self, dout: Tensor, saved: Sequence[Tensor], kernel: BlockKernel, scale: float) -> Gradients:
        q, k, v, out, lse = saved
        dq: Tensor

        def shares_of(call: _Call, pair: Pair) -> Pair:
            nonlocal dq
            rows, (keys, values) = call.queries, (_take(each, call.keys) for each in pair)
            share, dk, dv = kernel.backward(
                _take(dout, rows),
                _take(q, rows),
                keys,
                values,
                _take(out, rows),
                _take(lse, rows, 1),
                call.block,
                scale,
            )
            if call.block.causal:
                dq = self._running(share)
            else:
                add_(dq, share, rows)
            return dk, dv

        def differentiate(span: Span, pair: Pair) -> Pair:
            """A key has two shares at most: from its own piece, and from the branches."""
            first, *others = self._calls[span]
            totals = [
                share.contiguous()
                if first.keys is None
                else share.new_zeros(whole.shape).index_copy_(0, first.keys, share)
                for share, whole in zip(shares_of(first, pair), pair, strict=True)
            ]
            for call in others:
                for total, share in zip(totals, shares_of(call, pair), strict=True):
                    add_(total, share, call.keys)
            return totals

        if self._group.size() == 1:
            dk, dv = differentiate(self._route.spans[0], (k, v))
        else:
            dk, dv = self._route.backward((k, v), differentiate)
        return dq.to(q.dtype), dk, dv
