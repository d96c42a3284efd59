"""Carries the encoder's features to the ranks that hold their tokens, and their gradients back."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megatron_dhp.batch.routing import FrameRoute
from megatron_dhp.batch.shifting import ShiftRoute
from megatron_dhp.runtime.device import upload
from megatron_dhp.runtime.groups import GroupView


def place_features(features: Tensor, route: FrameRoute, group: GroupView) -> Tensor:
    """This rank's encoder output [tokens, ...] in; out come its rows [rows, ...], zero where nothing arrived.

    Every member must call it and use the result, so that all of them enter the backward exchange.
    """
    if group.size() > 1:
        return move_rows(features, route, len(route.is_vision), group)
    return _place(features, route.receive_rows, len(route.is_vision))


def move_rows(values: Tensor, route: FrameRoute | ShiftRoute, rows: int, group: GroupView) -> Tensor:
    """Sends values [any, ...] along a route, and returns this member's [rows, ...]."""
    ordered = values.index_select(0, upload(route.send_order, values.device))
    return _place(_Exchange.apply(ordered, route.send_counts, route.receive_counts, group), route.receive_rows, rows)


def _place(values: Tensor, places: np.ndarray, rows: int) -> Tensor:
    return values.new_zeros(rows, *values.shape[1:]).index_copy_(0, upload(places, values.device), values)


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: Sequence[int], received: Sequence[int], group: GroupView) -> Tensor:
        ctx.reverse = (received, sent, group)
        return _exchange(rows, sent, received, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _exchange(grad.contiguous(), *ctx.reverse), None, None, None


def _exchange(rows: Tensor, sent: Sequence[int], received: Sequence[int], group: GroupView) -> Tensor:
    arrived = rows.new_empty(sum(received), *rows.shape[1:])
    group.exchange(dict(enumerate(rows.split(list(sent)))), dict(enumerate(arrived.split(list(received))))).wait()
    return arrived
