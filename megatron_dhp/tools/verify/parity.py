"""Attention and collectives over groups, compared with their unsplit results."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from megatron_dhp.runtime.attention import AttentionPack, packed_attention
from megatron_dhp.runtime.groups import GroupView, RankPool
from megatron_dhp.runtime.kernels import BlockKernel
from megatron_dhp.runtime.layout import PackLayout
from megatron_dhp.runtime.reference import Reference

Shape = tuple[int, int]  # a2a, ring

# Shorter than a group, around a kernel's tile, and several tiles long.
SAMPLE_LENGTHS = (7, 1, 333, 64, 2, 129, 701)


def shapes_to_check(ranks: int, kv_heads: int, most: int) -> list[Shape]:
    """Every shape that fits, or if they are over `most`, the smallest ones and a spread up to the whole pool."""
    shapes = [
        (a2a, size // a2a)
        for size in range(1, ranks + 1)
        for a2a in range(1, kv_heads + 1)
        if size % a2a == 0 and kv_heads % a2a == 0
    ]
    if len(shapes) <= most:
        return shapes
    whole_ring = shapes.index((1, ranks))
    others = [index for index in range(len(shapes)) if index != whole_ring]
    smallest = (most - 1) // 2
    spread = np.linspace(len(others) - 1, smallest, most - 1 - smallest).round().astype(int)
    return [shapes[index] for index in sorted({whole_ring, *others[:smallest], *(others[i] for i in spread)})]


def tiled_group(pool: RankPool, shape: Shape) -> GroupView:
    """This rank's group when the pool is cut into groups of one shape. The ranks left over form a ring."""
    a2a, ring = shape
    first = pool.rank - pool.rank % (a2a * ring)
    if first + a2a * ring > pool.size:
        return pool.view(range(first, pool.size))
    return pool.view(range(first, first + a2a * ring), a2a)


def shard(tensors: Sequence[Tensor], layout: PackLayout) -> list[Tensor]:
    """A rank's rows of whole packs, with NaN in the padding."""
    source = torch.from_numpy(layout.source()).to(tensors[0].device)
    return [tensor[source].masked_fill_((source < 0)[:, None, None], torch.nan) for tensor in tensors]


def _as_branches(samples: Sequence[int]) -> tuple[Sequence[int], Sequence[int]]:
    lengths: list[int] = []
    follows: list[int] = []
    for tokens in samples:
        branch = tokens // 3
        follows += [-1, len(lengths)] if branch > 1 else [-1]
        lengths += [tokens - branch, branch] if branch > 1 else [tokens]
    return lengths, follows


def attention_errors(
    reference: Reference, group: GroupView, kernel: BlockKernel, one_exchange: bool | None = None, *, cut: bool = False
) -> list[float]:
    """The errors of (out, dq, dk, dv) on this member's rows. Anything not finite in the padding counts as infinite.

    With `cut`, samples run as a prefix and a branch.
    """
    lengths, follows = _as_branches(reference.lengths) if cut else (reference.lengths, ())
    layout = PackLayout(lengths, group.size(), group.rank(), multiple=4, follows=follows)
    *qkv, dout = shard(reference.inputs, layout)
    q, k, v = (tensor.requires_grad_() for tensor in qkv)
    pack = AttentionPack(layout, group, one_exchange)
    variant = reference.variant
    sinks = q.new_tensor(variant.sinks) if variant.sinks else None
    out = packed_attention(q, k, v, pack, scale=reference.scale, kernel=kernel, window=variant.window, sinks=sinks)
    results = [result.detach().cpu() for result in (out, *torch.autograd.grad(out, qkv, dout))]
    source = torch.from_numpy(layout.source())
    errors = reference.errors([result[source >= 0] for result in results], source[source >= 0])
    return [error if result.isfinite().all() else np.inf for error, result in zip(errors, results, strict=True)]


def collective_faults(group: GroupView) -> list[str]:
    """The collectives that give a wrong answer over this group."""
    size, index = group.size(), group.rank()
    members = torch.arange(size, dtype=torch.float32, device=group.device)
    total, first, swapped = members + index, members + index, torch.empty_like(members)
    dist.all_reduce(total, group=group)
    dist.broadcast(first, group.global_ranks[0], group=group)
    dist.all_to_all_single(swapped, members + size * index, group=group)
    answers = {
        "all_reduce": (total, members * size + members.sum()),
        "broadcast": (first, members),
        "all_to_all_single": (swapped, members * size + index),
    }
    return [f"{name} is wrong" for name, (got, expected) in answers.items() if not torch.equal(got, expected)]
