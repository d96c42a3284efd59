"""Attention over a ring, forward and backward: a kernel call for each span, on the keys that a route brings."""

import functools
from collections.abc import Sequence

from torch import Tensor

from megatron_dhp.runtime.groups import GroupView
from megatron_dhp.runtime.kernels.base import BlockKernel, Gradients
from megatron_dhp.runtime.layout import Indices
from megatron_dhp.runtime.merge import add_, merge_, widened
from megatron_dhp.runtime.routes import OneExchange, Pair, Route, StepwiseRing
from megatron_dhp.runtime.spans import ChunkRows, Chunks, Span


class Schedule:
    """The attention of one pack on one member of a ring, whose rows of each sample number `lengths`."""

    def __init__(self, lengths: Indices, group: GroupView, *, one_exchange: bool) -> None:
        self._rows = ChunkRows(lengths, group.device)
        self._route: Route = OneExchange(self._rows, group) if one_exchange else StepwiseRing(self._rows, group)
        self._blocks = {span: self._rows.block(span) for span in self._route.spans}
        self._alone = group.size() == 1

    def _running(self, first: Tensor) -> Tensor:
        """Storage for a sum over the spans. A sum of two terms is rounded once whatever it is stored in."""
        return first.contiguous() if len(self._blocks) <= 2 else widened(first)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, kernel: BlockKernel, scale: float) -> tuple[Tensor, Tensor]:
        """The output and its log-sum-exp over the keys of the whole ring."""
        queries = functools.cache(functools.partial(self._rows.take, q))
        own = self._route.spans[0]
        for span, (keys, values) in [(own, (k, v))] if self._alone else self._route.forward((k, v)):
            part, part_lse = kernel.forward(queries(span.queries), keys, values, self._blocks[span], scale)
            if span is own:
                out, lse = self._running(part), part_lse.contiguous()
            else:
                merge_(out, lse, part, part_lse, self._rows.index(span.queries))
            del keys, values, part
        return out.to(q.dtype), lse

    def backward(self, dout: Tensor, saved: Sequence[Tensor], kernel: BlockKernel, scale: float) -> Gradients:
        """dq, dk and dv from the saved (q, k, v, out, lse)."""
        q, k, v, out, lse = saved
        own, take = self._route.spans[0], self._rows.take
        if self._alone:
            return kernel.backward(dout, q, k, v, out, lse, self._blocks[own], scale)
        dq: Tensor

        @functools.cache
        def of_queries(chunks: Chunks) -> tuple[Tensor, Tensor, Tensor, Tensor]:
            return take(dout, chunks), take(q, chunks), take(out, chunks), take(lse, chunks, dim=1)

        def differentiate(span: Span, pair: Pair) -> Pair:
            nonlocal dq
            (its_dout, its_q, its_out, its_lse), block = of_queries(span.queries), self._blocks[span]
            share, dk, dv = kernel.backward(its_dout, its_q, pair[0], pair[1], its_out, its_lse, block, scale)
            if span is own:
                dq = self._running(share)
            else:
                add_(dq, share, self._rows.index(span.queries))
            return dk, dv

        dk, dv = self._route.backward((k, v), differentiate)
        return dq.to(q.dtype), dk, dv
