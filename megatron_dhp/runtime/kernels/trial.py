"""Proves a kernel on a small pack before it trains, as vendors' private functions can change without an error."""

import contextlib
import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
import torch

from megatron_dhp.runtime.device import upload
from megatron_dhp.runtime.kernels.base import Block, BlockKernel, Workload
from megatron_dhp.runtime.layout import ranges, starts_of
from megatron_dhp.runtime.merge import add_, merge_, widened
from megatron_dhp.runtime.reference import Reference, Variant

T = TypeVar("T")

_NAN_BYTE = 0xFF  # repeated, it is NaN in every floating-point type
_SMALL_POOL_BYTES = 1 << 20  # torch's allocators serve requests up to this size from blocks of their own
_SPARE_BYTES = (64 << 20, *[_SMALL_POOL_BYTES] * 8)  # more than a trial's workspaces, in both kinds of block

# Each sample is cut in two. The parts attend to themselves, and the late part to the early one.
_EARLY, _LATE = np.array([5, 150, 1]), np.array([9, 131, 2])
_WINDOW = 8  # so narrow that one key too many is far above rounding
_SOFTCAP = 1.0  # a model's own would hardly touch the trial's scores


def trial_faults(kernel: BlockKernel) -> list[str]:
    """What is wrong with the kernel, in all that its workload asks of it."""
    kernel = kernel.for_small_blocks()
    if kernel.workload.softcap:
        kernel = copy.copy(kernel)
        kernel.workload = replace(kernel.workload, softcap=_SOFTCAP)
    return _ring_faults(kernel) + (_window_faults(kernel) if kernel.workload.windows else [])


def _reference(workload: Workload, window: int | None = None) -> Reference:
    return Reference(
        (_EARLY + _LATE).tolist(),
        heads=4,
        kv_heads=2,
        head_dim=workload.head_dim,
        dtype=workload.dtype,
        device=workload.device,
        scale=0.7 * workload.head_dim**-0.5,  # not the default, so that a kernel that ignores ours is caught
        variant=Variant(window=window, softcap=workload.softcap),
    )


def _on_dirty_memory(reference: Reference, call: Callable[..., T], *arguments: object) -> T:
    # Fresh memory holds zeros, which hide a kernel that reads its workspace before writing it.
    device = reference.inputs[0].device
    fill_free_memory(device, _NAN_BYTE)
    try:
        return call(*arguments, reference.scale)
    finally:
        fill_free_memory(device, 0)


def _window_faults(kernel: BlockKernel) -> list[str]:
    """One block, in which each late part has the end of its early one before its own keys."""
    reference, device = _reference(kernel.workload, _WINDOW), kernel.workload.device
    q, k, v, dout = reference.inputs
    parts = np.stack([_EARLY, _LATE], axis=1).ravel()
    earlier = np.stack([0 * _EARLY, np.minimum(_EARLY, _WINDOW - 1)], axis=1).ravel()
    block = Block(parts, earlier + parts, causal=True, window=_WINDOW, device=device)
    keys = upload(ranges(starts_of(parts) - earlier, earlier + parts), device)
    with torch.no_grad():
        qkv = q, k[keys], v[keys]
        out, lse = (each.contiguous() for each in _on_dirty_memory(reference, kernel.forward, *qkv, block))
        dq, *shares = _on_dirty_memory(reference, kernel.backward, dout, *qkv, out, lse, block)
        dk, dv = (widened(torch.zeros_like(k)).index_add_(0, keys, widened(share)) for share in shares)
    return [f"in a window {fault}" for fault in reference.faults(reference.errors([out, dq, dk, dv]))]


def _ring_faults(kernel: BlockKernel) -> list[str]:
    """Causal and unmasked blocks, merged as a ring merges them."""
    reference, device, lengths = _reference(kernel.workload), kernel.workload.device, _EARLY + _LATE
    q, k, v, dout = reference.inputs
    parts = np.stack([_EARLY, _LATE], axis=1).ravel()
    within, across = Block(parts, parts, causal=True, device=device), Block(_LATE, _EARLY, causal=False, device=device)
    early = upload(ranges(starts_of(lengths), _EARLY), device)
    late = upload(ranges(starts_of(lengths) + _EARLY, _LATE), device)
    on_dirty_memory: Callable[..., Sequence[torch.Tensor]] = functools.partial(_on_dirty_memory, reference)
    with torch.no_grad():
        out, lse = map(widened, on_dirty_memory(kernel.forward, q, k, v, within))
        crossing = q[late], k[early], v[early]
        part, part_lse = on_dirty_memory(kernel.forward, *crossing, across)
        merge_(out, lse, part, part_lse, late)
        out = out.to(q.dtype)
        gradients = [widened(part) for part in on_dirty_memory(kernel.backward, dout, q, k, v, out, lse, within)]
        shares = on_dirty_memory(kernel.backward, dout[late], *crossing, out[late], lse.index_select(1, late), across)
        for gradient, share, rows in zip(gradients, shares, (late, early, early), strict=True):
            add_(gradient, share, rows)
    return reference.faults(reference.errors([out, *gradients]))


def fill_free_memory(device: torch.device, byte: int) -> None:
    """Writes this byte all over the blocks that the device's caching allocator will hand out next."""
    allocator = getattr(torch, device.type)
    if not hasattr(allocator, "memory_snapshot"):
        return
    allocator.empty_cache()
    sizes = list(_SPARE_BYTES)
    with contextlib.suppress(RuntimeError):  # CUDA's own asynchronous allocator lists no blocks
        index = allocator.current_device() if device.index is None else device.index
        for segment in (each for each in allocator.memory_snapshot() if each["device"] == index):
            for size in (block["size"] for block in segment["blocks"] if block["state"] == "inactive"):
                piece = _SMALL_POOL_BYTES if segment["segment_type"] == "small" else size
                sizes += [min(piece, size - start) for start in range(0, size, piece)]
    # All are held at once, so that each takes another block: the allocator gives the smallest that fits.
    held = [torch.full((size,), byte, dtype=torch.uint8, device=device) for size in sorted(sizes, reverse=True)]
    held.clear()
