"""Packed causal attention over a group: an all-to-all outside, a ring inside."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

from megatron_dhp.errors import DHPError
from megatron_dhp.runtime.all_to_all import HeadExchange
from megatron_dhp.runtime.branches import BranchSchedule
from megatron_dhp.runtime.device import upload
from megatron_dhp.runtime.groups import GroupView
from megatron_dhp.runtime.kernels.base import MOST_SEGMENT_ROWS, BlockKernel
from megatron_dhp.runtime.layout import PackLayout
from megatron_dhp.runtime.schedule import Schedule
from megatron_dhp.runtime.sinks import sink_gradient, with_sinks
from megatron_dhp.runtime.window import WindowSchedule

_ALIGNMENT_BYTES = 16


def suits_one_exchange(group: GroupView) -> bool:
    """Whether this rank's ring would save kernel calls by it, and has all its pairs connected since start-up."""
    return group.ring > 2 and len({group.pool.node_of[rank] for rank in group.levels()[1].ranks}) == 1


class AttentionPack:
    """A micro-batch's layout and group, with the index tensors that all its layers share. It never changes.

    `one_exchange` says whether the ring's members swap their keys all at once or pass them on step by step, and must
    be the same on all of them. By default they do where the ring lies within a node and has over two members.
    """

    def __init__(self, layout: PackLayout, group: GroupView, one_exchange: bool | None = None) -> None:
        if (layout.degree, layout.index) != (group.size(), group.rank()):
            raise DHPError(
                f"the layout is for member {layout.index} of {layout.degree}, but this rank is member {group.rank()} "
                f"of {group}; build it with degree=group.size() and index=group.rank()"
            )
        self._layout, self._group = layout, group
        a2a_group, ring_group = group.levels()
        lengths = layout.local_lengths
        self._rows, self._sample_rows = layout.rows, int(lengths.sum())
        padding = np.flatnonzero(layout.source()[: self._sample_rows] < 0)
        self._padding = upload(padding, group.device) if padding.size else None
        self._heads = HeadExchange(lengths, a2a_group) if group.a2a > 1 else None
        if one_exchange is None:
            one_exchange = suits_one_exchange(group)
        # Beside a sample whose gathered keys are too many for one call, the ring's steps cost nothing.
        gathered = int(lengths.max()) * group.a2a * (group.ring - 1)
        self._one_exchange = bool(one_exchange) and 0 < gathered <= MOST_SEGMENT_ROWS
        self._schedule = (
            BranchSchedule(layout, ring_group, one_exchange=self._one_exchange)
            if layout.follows
            else Schedule(lengths * group.a2a, ring_group, one_exchange=self._one_exchange)
        )
        self._ring = lengths * group.a2a, ring_group
        self._window_schedules: dict[int, WindowSchedule] = {}

    @property
    def layout(self) -> PackLayout:
        return self._layout

    @property
    def group(self) -> GroupView:
        return self._group

    @property
    def one_exchange(self) -> bool:
        return self._one_exchange

    def __deepcopy__(self, memo: object) -> "AttentionPack":
        return self

    def _schedule_for(self, window: int | None) -> Schedule | BranchSchedule | WindowSchedule:
        if window is not None and self._layout.follows:
            raise DHPError("attention with a window cannot share a prefix; lay out whole samples")
        if window is None or window >= max(self._layout.lengths):
            return self._schedule
        if window not in self._window_schedules:
            self._window_schedules[window] = WindowSchedule(*self._ring, window)
        return self._window_schedules[window]

    def _own_heads(self, by_head: Tensor) -> Tensor:
        """A view of the entries for the heads that this member has in the ring."""
        return by_head.chunk(self._heads.size)[self._heads.group.rank()] if self._heads else by_head

    def _to_ring(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Drop the tail and zero the padding. The causal mask hides padding, but 0 x NaN would still be NaN."""
        tensors = [tensor[: self._sample_rows] for tensor in tensors]
        if self._padding is not None:
            tensors = [tensor.index_fill(0, self._padding, 0) for tensor in tensors]
        return self._heads.gather_tokens(tensors) if self._heads else [_aligned(tensor) for tensor in tensors]

    def _from_ring(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        if self._heads:
            tensors = self._heads.gather_heads(tensors)
        tail = self._rows - self._sample_rows
        return [pad(tensor, (0, 0, 0, 0, 0, tail)) for tensor in tensors] if tail else tensors


def _aligned(tensor: Tensor) -> Tensor:
    """The tensor as fused kernels take it: strided, such as a slice of one QKV projection, only if that is aligned."""
    steps = (tensor.storage_offset(), tensor.stride(0), tensor.stride(1))
    if tensor.stride(2) == 1 and not any(step * tensor.itemsize % _ALIGNMENT_BYTES for step in steps):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


class KeptAttention:
    """Carries one attention call's results to the second run of a recomputed layer, which then repeats none of it.

    A call fills it if it is empty. The next one, whose inputs must have the same values, empties it. In between it
    holds the result and the log-sum-exp, and after an all-to-all also q, k, v and the output as the ring saw them.
    """

    def __init__(self) -> None:
        self._pack: AttentionPack | None = None
        self._tensors: list[Tensor] = []
        self._version = 0

    def _put(self, pack: AttentionPack, result: Tensor, *others: Tensor) -> None:
        self._pack, self._tensors, self._version = pack, [result.detach(), *others], result._version

    def _take(self, pack: AttentionPack) -> list[Tensor]:
        tensors, self._tensors = self._tensors, []
        if tensors and pack is not self._pack:
            raise DHPError("this KeptAttention was filled for another pack; use one for each layer and micro-batch")
        if tensors and tensors[0]._version != self._version:
            raise DHPError("attention's result was changed in place while it was kept for recompute; change a copy")
        return tensors


class _PackedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        pack: AttentionPack,
        kernel: BlockKernel,
        scale: float,
        window: int | None,
        kept: KeptAttention | None,
    ) -> Tensor:
        schedule = pack._schedule_for(window)
        if kept and (taken := kept._take(pack)):
            result, lse, *exchanged = taken
            q, k, v, out = exchanged or (*pack._to_ring((q, k, v)), result)
        else:
            q, k, v = pack._to_ring((q, k, v))
            out, lse = schedule.forward(q, k, v, kernel, scale)
            if sinks is not None:
                out, lse = with_sinks(out, lse, pack._own_heads(sinks))
            (result,) = pack._from_ring([out])
            if kept:
                kept._put(pack, result, lse, *((q, k, v, out) if pack._heads else ()))
        # Without an all-to-all the result, which the next layer keeps anyway, begins with `out`.
        ctx.save_for_backward(q, k, v, out if pack._heads else result, lse, sinks)
        ctx.call = pack, schedule, kernel, scale
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        pack, schedule, kernel, scale = ctx.call
        # Reading these may recompute the forward pass, which communicates: it must precede our own transfers.
        q, k, v, out, lse, sinks = ctx.saved_tensors
        (dout,) = pack._to_ring([dout])
        out, dsinks = out[: len(q)], None
        gradients = schedule.backward(dout.contiguous(), (q, k, v, out, lse), kernel, scale)
        if ctx.needs_input_grad[3]:
            dsinks = torch.zeros_like(sinks)
            pack._own_heads(dsinks).copy_(sink_gradient(dout, out, lse, pack._own_heads(sinks)))
        return *pack._from_ring(gradients), dsinks, None, None, None, None, None


def packed_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pack: AttentionPack,
    *,
    scale: float | None = None,
    kernel: BlockKernel,
    kept: KeptAttention | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Causal attention within each sample, for q [rows, heads, dim] and k, v [rows, kv_heads, dim].

    Every member of the pack's group must call it, and later run its backward. What padding and tail rows hold
    reaches no real row; their outputs are finite and their gradients zero. `scale` defaults to dim ** -0.5.
    A layer that runs twice passes one `kept` to both calls, on every member. v, and then the result, may be narrower
    than `dim`, the kernel's head size; it is padded to that.

    With a `window` a query sees that many keys, its own included. `sinks` [heads] are scores that join each softmax and
    bring no value; as with any weight, their gradient is the sum of the members' gradients. A soft cap is the kernel's.
    """
    _check_inputs(q, k, v, pack, kernel)
    if window is not None and (type(window) is not int or window < 1):
        raise DHPError(f"attention got a window of {window!r} keys; give a whole number from 1, or None")
    if window and not kernel.workload.windows:
        raise DHPError(f"kernel {kernel.name} has not been tried on a window; select it with windows=True")
    if sinks is not None and (sinks.shape != q.shape[1:2] or sinks.device != q.device):
        raise DHPError(f"attention got sinks {list(sinks.shape)} on {sinks.device}; give [{q.shape[1]}] on {q.device}")
    scale, missing = q.shape[2] ** -0.5 if scale is None else float(scale), k.shape[2] - v.shape[2]
    out = _PackedAttention.apply(q, k, pad(v, (0, missing)) if missing else v, sinks, pack, kernel, scale, window, kept)
    return out[..., :-missing] if missing else out


def _check_inputs(q: Tensor, k: Tensor, v: Tensor, pack: AttentionPack, kernel: BlockKernel) -> None:
    rows, workload = pack._rows, kernel.workload
    ends = (rows, workload.head_dim)
    values_fit = v.dim() == 3 and v.shape[:2] == k.shape[:2] and 0 < v.shape[2] <= ends[1]
    if not values_fit or any(t.dim() != 3 or t.shape[::2] != ends for t in (q, k)) or q.shape[1] % k.shape[1]:
        raise DHPError(
            f"attention got q {list(q.shape)}, k {list(k.shape)} and v {list(v.shape)}; this pack and kernel need "
            f"q [{rows}, heads, {ends[1]}] and k, v [{rows}, kv_heads, {ends[1]}], with kv_heads dividing heads; "
            "v may be narrower"
        )
    if k.shape[1] % pack.group.a2a:
        raise DHPError(
            f"a2a size {pack.group.a2a} of {pack.group} does not divide this rank's {k.shape[1]} KV heads; "
            "use an a2a size that does"
        )
    if not q.dtype == k.dtype == v.dtype or q.dtype not in kernel.dtypes or q.device.type != workload.device.type:
        raise DHPError(
            f"attention got {q.dtype}, {k.dtype} and {v.dtype} on {q.device}, but kernel {kernel.name} was chosen "
            f"for {workload.dtype} on {workload.device}; cast q, k and v, or select the kernel for them"
        )
