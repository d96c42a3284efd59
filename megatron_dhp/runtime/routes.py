"""What the members of a ring send: keys and values to the spans that need them, and their gradients back home.

Queries never travel. A batch holds one message for each peer and direction, which is all that HCCL takes.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from megatron_dhp.runtime.device import upload
from megatron_dhp.runtime.groups import GroupView
from megatron_dhp.runtime.layout import ranges, starts_of
from megatron_dhp.runtime.merge import add_, wide_type, widened
from megatron_dhp.runtime.spans import ChunkRows, Chunks, Span, SpanRule, exchange_spans, ring_spans, visible_span
from megatron_dhp.runtime.transport import Transfer

# Partial key and value gradients are rounded at every hop. Up to this ring size that adds less error than the
# kernels make themselves; on longer rings they travel in fp32.
_LONGEST_RING_IN_HALF_PRECISION = 8

Pair = Sequence[Tensor]  # keys and values, or their gradients: each [T, Hkv, D]
Differentiate = Callable[[Span, Pair], Pair]


class Route(Protocol):
    """Serves a member's `spans` in their order. The first is of its own keys, and a transfer runs behind it."""

    spans: list[Span]

    def forward(self, own: Pair) -> Iterator[tuple[Span, Pair]]:
        """Each span with its keys and values."""

    def backward(self, own: Pair, differentiate: Differentiate) -> Pair:
        """The gradients of the member's own keys and values, summed over the spans of all members."""


class _Parcel:
    """Keys and values [2, T, Hkv, D] and the gradients of the ones before them, adjacent so as to be one message."""

    def __init__(self, like: Tensor, gradient_type: torch.dtype) -> None:
        self._split = 2 * like.numel() * gradient_type.itemsize // like.itemsize
        self._flat = like.new_empty(self._split + 2 * like.numel())
        self.gradients = self._flat[: self._split].view(gradient_type).view(2, *like.shape)
        self.keys = self._flat[self._split :].view(2, *like.shape)

    def message(self, *, gradients: bool, keys: bool) -> Tensor:
        return self._flat[0 if gradients else self._split : None if keys else self._split]


class StepwiseRing:
    """Keys go from neighbour to neighbour, and the next ones are in flight during each span."""

    def __init__(self, rows: ChunkRows, group: GroupView, rule: SpanRule = visible_span) -> None:
        self._rows, self._group = rows, group
        self.spans = ring_spans(group.rank(), group.size(), rule)

    def _pass_on(self, outgoing: Tensor, incoming: Tensor) -> Transfer:
        rank, size = self._group.rank(), self._group.size()
        return self._group.exchange({(rank + 1) % size: outgoing}, {(rank - 1) % size: incoming})

    def _visible(self, held: Tensor, span: Span) -> Pair:
        return self._rows.take(held, span.keys, dim=1).unbind()

    def forward(self, own: Pair) -> Iterator[tuple[Span, Pair]]:
        held = torch.stack(list(own))
        for span in self.spans[:-1]:
            arriving = torch.empty_like(held)
            transfer = self._pass_on(held, arriving)
            yield span, self._visible(held, span)
            transfer.wait()
            held = arriving
        yield self.spans[-1], self._visible(held, self.spans[-1])

    def backward(self, own: Pair, differentiate: Differentiate) -> Pair:
        """Gradients follow their keys a step behind, in the next keys' batch.

        A second batch would not be hidden under CUDA_DEVICE_MAX_CONNECTIONS=1: the kernel would queue behind it.
        """
        like, size = own[0], len(self.spans)
        wire = like.dtype if size <= _LONGEST_RING_IN_HALF_PRECISION else wide_type(like.dtype)
        held = _Parcel(like, wire)
        for place, tensor in zip(held.keys, own, strict=True):
            place.copy_(tensor)
        for step, span in enumerate(self.spans):
            arriving, contents = _Parcel(like, wire), {"gradients": step > 1, "keys": step < size - 1}
            transfer = self._pass_on(held.message(**contents), arriving.message(**contents))
            shares = differentiate(span, self._visible(held.keys, span))
            transfer.wait()
            held = arriving
            if step == 0:
                own_shares = shares
                continue
            if step == 1:
                held.gradients.zero_()
            for total, share in zip(held.gradients, shares, strict=True):
                add_(total, share, self._rows.index(span.keys))
            del shares
        totals = torch.empty_like(held.gradients)
        self._pass_on(held.gradients, totals).wait()
        return [total.add_(share).to(like.dtype) for total, share in zip(totals, own_shares, strict=True)]


class _Gathering:
    """The keys of a span's owners. They travel owner by owner, and kernels take them sample by sample."""

    def __init__(self, span: Span, rows: ChunkRows) -> None:
        lengths, owners = rows.lengths(span.keys), len(span.owners)
        self.span, self._shape = span, (owners, int(lengths.sum()))
        starts = starts_of(lengths)[:, None] + np.arange(owners) * lengths.sum()
        order = ranges(starts.ravel(), np.repeat(lengths, owners))
        inverse = np.empty_like(order)
        inverse[order] = np.arange(len(order))
        self._sample_order, self._owner_order = upload(order, rows.device), upload(inverse, rows.device)

    def empty(self, like: Tensor) -> Tensor:
        """Room for the messages: [owners, T, 2, Hkv, D]."""
        return like.new_empty((*self._shape, 2, *like.shape[1:]))

    def unpack(self, messages: Tensor) -> Pair:
        return [half.index_select(0, self._sample_order) for half in messages.flatten(0, 1).unbind(1)]

    def pack(self, pair: Pair) -> Tensor:
        return torch.stack([half.index_select(0, self._owner_order) for half in pair], 1).unflatten(0, self._shape)


class OneExchange:
    """All members swap keys at once, and each gets only those that its spans name. Gradients return the same way."""

    def __init__(self, rows: ChunkRows, group: GroupView, rule: SpanRule = visible_span) -> None:
        self._rows, self._group = rows, group
        rank, size = group.rank(), group.size()
        self.spans = exchange_spans(rank, size, rule)
        self._gatherings = [_Gathering(span, rows) for span in self.spans[1:]]
        self._readers: dict[Chunks, list[int]] = defaultdict(list)  # the peers that need these keys of ours
        for peer in range(size):
            for span in exchange_spans(peer, size, rule)[1:]:
                if rank in span.owners:
                    self._readers[span.keys].append(peer)

    def _by_owner(self, buffers: Sequence[Tensor]) -> dict[int, Tensor]:
        owners = (owner for span in self.spans[1:] for owner in span.owners)
        return dict(zip(owners, (message for buffer in buffers for message in buffer), strict=True))

    def _swap(self, own: Pair) -> tuple[list[Tensor], Transfer]:
        joined = torch.stack(list(own), 1)
        sends: dict[int, Tensor] = {}
        for chunks, peers in self._readers.items():
            sends |= dict.fromkeys(peers, self._rows.take(joined, chunks))
        arriving = [gathering.empty(own[0]) for gathering in self._gatherings]
        return arriving, self._group.exchange(sends, self._by_owner(arriving))

    def forward(self, own: Pair) -> Iterator[tuple[Span, Pair]]:
        arriving, transfer = self._swap(own)
        yield self.spans[0], own
        transfer.wait()
        for gathering in self._gatherings:
            yield gathering.span, gathering.unpack(arriving.pop(0))

    def backward(self, own: Pair, differentiate: Differentiate) -> Pair:
        """Each share is rounded once, by its kernel. The owner sums them in fp32, in an order that never varies."""
        like = own[0]
        arriving, transfer = self._swap(own)
        own_shares = differentiate(self.spans[0], own)
        transfer.wait()
        # No name holds a span's keys or their gradients, so that each is freed as soon as it has been used.
        leaving = [each.pack(differentiate(each.span, each.unpack(arriving.pop(0)))) for each in self._gatherings]
        returning: dict[Chunks, Tensor] = {}
        receives: dict[int, Tensor] = {}
        for chunks, peers in self._readers.items():
            returning[chunks] = like.new_empty((len(peers), int(self._rows.lengths(chunks).sum()), 2, *like.shape[1:]))
            receives |= dict(zip(peers, returning[chunks], strict=True))
        transfer = self._group.exchange(self._by_owner(leaving), receives)
        del leaving
        totals = [widened(share) for share in own_shares]
        transfer.wait()
        for chunks, shares in returning.items():
            for total, share in zip(totals, shares.unbind(2), strict=True):
                add_(total, share.sum(0, dtype=total.dtype), self._rows.index(chunks))
        return [total.to(like.dtype) for total in totals]
