"""Timings of links and of attention, ours and the vendor's."""

import importlib
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from megatron_dhp.runtime.attention import AttentionPack, packed_attention
from megatron_dhp.runtime.device import synchronize
from megatron_dhp.runtime.groups import GroupView
from megatron_dhp.runtime.kernels import BlockKernel
from megatron_dhp.runtime.layout import PackLayout

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True, kw_only=True)
class Heads:
    """The attention of one tensor-parallel rank."""

    heads: int
    kv_heads: int
    head_dim: int
    dtype: torch.dtype
    device: torch.device

    def training_step(self, attend: Attend, rows: int) -> Callable[[], object]:
        """Forward and backward on random rows."""
        *qkv, dout = (
            torch.randn(rows, count, self.head_dim, dtype=self.dtype, device=self.device)
            for count in (self.heads, self.kv_heads, self.kv_heads, self.heads)
        )
        leaves = [tensor.requires_grad_() for tensor in qkv]
        return lambda: torch.autograd.grad(attend(*leaves), leaves, dout)


def rest() -> None:
    """The work of a rank that takes no part in a timing."""


def seconds_of(work: Callable[[], object], device: torch.device, repeats: int = 3) -> float:
    """The median time of `work`, after a first run that is not counted."""
    times = []
    for _ in range(repeats + 1):
        synchronize(device)
        start = time.perf_counter()
        work()
        synchronize(device)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def ring_bytes_per_second(group: GroupView, message_bytes: int, hops: int = 4) -> float:
    """What one member sends while all pass messages round the group, as attention does."""
    outgoing = torch.ones(message_bytes // 4, device=group.device)
    incoming = torch.empty_like(outgoing)
    following, preceding = (group.rank() + 1) % group.size(), (group.rank() - 1) % group.size()

    def circulate() -> None:
        for _ in range(hops):
            group.exchange({following: outgoing}, {preceding: incoming}).wait()

    return hops * outgoing.nbytes / seconds_of(circulate, group.device)


def ours(
    lengths: Sequence[int], group: GroupView, kernel: BlockKernel, one_exchange: bool | None = None
) -> tuple[Attend, int]:
    """Our attention over a pack, and the rows that this rank gives it."""
    pack = AttentionPack(PackLayout(lengths, group.size(), group.rank()), group, one_exchange)
    return lambda q, k, v: packed_attention(q, k, v, pack, kernel=kernel), pack.layout.rows


def torch_unsplit(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """One sample through `scaled_dot_product_attention`, which picks the device's own fused kernel."""
    if q.device.type == "cuda" and q.dtype == torch.float32:
        # No fused kernel shares heads in fp32, and the unfused one would hold the whole score matrix.
        k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for tensor in (k, v))
    batch = [tensor.transpose(0, 1)[None] for tensor in (q, k, v)]
    out = scaled_dot_product_attention(batch[0], batch[1], batch[2], is_causal=True, enable_gqa=True)
    return out[0].transpose(0, 1)


def transformer_engine(heads: Heads, group: dist.ProcessGroup | None, comm_type: str = "p2p") -> Attend:
    """One sample through Transformer Engine, under its own CP over a real group, or unsplit."""
    module = importlib.import_module("transformer_engine.pytorch").DotProductAttention(
        heads.heads, heads.head_dim, num_gqa_groups=heads.kv_heads, attn_mask_type="causal", qkv_format="sbhd"
    )
    if group is not None:
        module.set_context_parallel_group(group, dist.get_process_group_ranks(group), torch.cuda.Stream(), comm_type)
    return lambda q, k, v: module(q[:, None], k[:, None], v[:, None]).view(q.shape)
