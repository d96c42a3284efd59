"""What members of a group pass on between the pieces of a sample: the rows before a piece, and the state."""

from collections import deque
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_dhp.runtime.delta.pack import DeltaPack
from megatron_dhp.runtime.groups import GroupView

# What a layer that runs twice received in its first pass, which fills it. The second empties it.
Arrivals: TypeAlias = deque[Tensor]


def preceding_rows(rows: Tensor, pack: DeltaPack, arrivals: Arrivals | None, replay: bool) -> Tensor:
    """The rows for `pack.places_received`."""
    return _PrecedingRows.apply(rows.index_select(0, pack.rows_to_send), pack, arrivals, replay)


def incoming_states(summaries: Tensor, group: GroupView, arrivals: Arrivals | None, replay: bool) -> Tensor:
    """The state [samples, 2, H, K, V] before each of this member's pieces, from their summaries [..., K, V + K].

    A piece with the summary [B | M] maps a state S to M S + B. The chains, one for each sample and head, are dealt
    among the members, so what a member sends, computes and keeps does not grow with the group.
    """
    chains = _IncomingStates.apply(summaries.transpose(1, 2).flatten(0, 1), group, arrivals, replay)
    return chains.unflatten(0, (len(summaries), -1)).transpose(1, 2)


def _swap(rows: Tensor, sent: Sequence[int], received: Sequence[int], group: GroupView) -> Tensor:
    arrived = rows.new_empty(sum(received), *rows.shape[1:])
    group.exchange(dict(enumerate(rows.split(list(sent)))), dict(enumerate(arrived.split(list(received))))).wait()
    return arrived


class _PrecedingRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, pack: DeltaPack, arrivals: Arrivals | None, replay: bool) -> Tensor:
        ctx.reverse = pack.receive_counts, pack.send_counts, pack.group
        if arrivals and replay:
            return arrivals.popleft()
        arrived = _swap(rows, pack.send_counts, pack.receive_counts, pack.group)
        if arrivals is not None:
            arrivals.append(arrived.detach())
        return arrived

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _swap(gradient, *ctx.reverse), None, None, None


class _Chains:
    """Moves [chains, 2, ...] on the pieces' holders to [2 x members, own chains, ...] in a sample's order, and back."""

    def __init__(self, chains: int, group: GroupView) -> None:
        self._group, members = group, group.size()
        self._shares = [(chains + member) // members for member in range(members)]
        self._own = self._shares[group.rank()]

    def collect(self, held: Tensor) -> Tensor:
        members = self._group.size()
        arrived = _swap(held, self._shares, [self._own] * members, self._group).unflatten(0, (members, self._own))
        return torch.cat([arrived[:, :, 0], arrived[:, :, 1].flip(0)])

    def hand_back(self, in_order: Tensor) -> Tensor:
        early, late = in_order.chunk(2)
        by_holder = torch.stack([early, late.flip(0)], dim=2).flatten(0, 1)
        return _swap(by_holder, [self._own] * len(early), self._shares, self._group)


class _IncomingStates(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, summaries: Tensor, group: GroupView, arrivals: Arrivals | None, replay: bool) -> Tensor:
        ctx.chains = chains = _Chains(len(summaries), group)
        if arrivals and replay:
            transitions, states = arrivals.popleft(), arrivals.popleft()
        else:
            key_dim, width = summaries.shape[-2:]
            added, transitions = chains.collect(summaries).split([width - key_dim, key_dim], dim=-1)
            transitions, in_order = transitions.contiguous(), added.new_zeros(added.shape)
            for piece in range(len(added) - 1):
                in_order[piece + 1] = torch.baddbmm(added[piece], transitions[piece], in_order[piece])
            states = chains.hand_back(in_order)
            if arrivals is not None:
                arrivals.extend([transitions, states.detach()])
        ctx.save_for_backward(transitions, states)
        return states

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_states: Tensor) -> tuple[Tensor | None, ...]:
        transitions, states = ctx.saved_tensors
        direct = ctx.chains.collect(of_states)
        of_outgoing = torch.zeros_like(direct)
        for piece in range(len(direct) - 1, 0, -1):
            of_outgoing[piece - 1] = torch.baddbmm(direct[piece], transitions[piece].mT, of_outgoing[piece])
        of_added = ctx.chains.hand_back(of_outgoing)
        return torch.cat([of_added, of_added @ states.mT], dim=-1), None, None, None
