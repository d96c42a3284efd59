"""Packed blocks on kernels that take only dense batches [B, H, S, D]: torch's CPU and memory-efficient ones."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from megatron_dhp.runtime.device import upload
from megatron_dhp.runtime.kernels.base import Block, BlockKernel, Gradients, Workload
from megatron_dhp.runtime.kernels.capped import capped_backward, capped_forward
from megatron_dhp.runtime.layout import Indices, ranges, starts_of
from megatron_dhp.runtime.merge import wide_type

aten = torch.ops.aten

# A call costs more than the attention of a segment this short, so such segments share padded batches.
_SHORT_ROWS = 64
# Under a window, so many queries share a call, with the keys that any of them sees.
_TILE_ROWS = 128


class _Run:
    """Neighbouring segments of one length: a batch that is a view of the packed rows."""

    def __init__(self, start: int, count: int, length: int) -> None:
        self._rows, self._shape = slice(start, start + count * length), (count, length)

    def take(self, packed: Tensor) -> Tensor:
        return packed[self._rows].unflatten(0, self._shape).transpose(1, 2)

    def put(self, packed: Tensor, batch: Tensor) -> None:
        self.take(packed).copy_(batch)

    def add(self, packed: Tensor, batch: Tensor) -> None:
        self.take(packed).add_(batch)


class _Bucket:
    """Segments from anywhere in the pack, gathered into a batch and padded with zeros."""

    def __init__(self, starts: Indices, lengths: Indices, device: torch.device) -> None:
        count, width = self._shape = (len(lengths), int(lengths.max()))
        self._rows = upload(ranges(starts, lengths), device)
        self._slots = upload(ranges(np.arange(count) * width, lengths), device)

    def take(self, packed: Tensor) -> Tensor:
        batch = packed.new_zeros((self._shape[0] * self._shape[1], *packed.shape[1:]))
        batch.index_copy_(0, self._slots, packed.index_select(0, self._rows))
        return batch.unflatten(0, self._shape).transpose(1, 2)

    def put(self, packed: Tensor, batch: Tensor) -> None:
        packed.index_copy_(0, self._rows, batch.transpose(1, 2).flatten(0, 1).index_select(0, self._slots))

    def add(self, packed: Tensor, batch: Tensor) -> None:
        packed.index_add_(0, self._rows, batch.transpose(1, 2).flatten(0, 1)[self._slots].to(packed.dtype))


@dataclass(frozen=True)
class _Batch:
    queries: _Run | _Bucket
    keys: _Run | _Bucket
    hidden: Tensor | None = None  # bool [B, 1, 1 or queries, keys]

    def bias(self, dtype: torch.dtype) -> Tensor | None:
        if self.hidden is None:
            return None
        return torch.zeros_like(self.hidden, dtype=dtype).masked_fill_(self.hidden, -torch.inf)


def _window_batches(block: Block, window: int) -> list[_Batch]:
    """Tiles of queries along the band. Neighbouring tiles share keys, but no two in one batch do."""
    counts = -(-block.q_lengths // _TILE_ROWS)
    segment, first = np.repeat(np.arange(len(counts)), counts), ranges(np.zeros_like(counts), counts) * _TILE_ROWS
    rows = np.minimum(block.q_lengths[segment] - first, _TILE_ROWS)
    own_key = (block.k_lengths - block.q_lengths)[segment] + first
    earlier = np.minimum(own_key, window - 1)
    q_starts, k_starts = (
        starts_of(block.q_lengths)[segment] + first,
        starts_of(block.k_lengths)[segment] + own_key - earlier,
    )
    keys = earlier + rows

    def hidden(tiles: Indices) -> Tensor:
        # A row of padding sees what the last real one does, so that none sees nothing.
        own = np.minimum(np.arange(rows[tiles].max()), rows[tiles, None] - 1) + earlier[tiles, None]
        distance = own[:, None, :, None] - np.arange(keys[tiles].max())
        return upload((distance < 0) | (distance >= window), block.device)

    batches, short = [], keys <= _SHORT_ROWS
    size_class = np.ceil(np.log2(keys))
    for value in np.unique(size_class[short]):
        tiles = np.flatnonzero(size_class == value)
        queries = _Bucket(q_starts[tiles], rows[tiles], block.device)
        batches.append(_Batch(queries, _Bucket(k_starts[tiles], keys[tiles], block.device), hidden(tiles)))
    masks: dict[tuple[int, int], Tensor] = {}
    for tile in np.flatnonzero(~short).tolist():
        if (shape := (int(rows[tile]), int(keys[tile]))) not in masks:
            masks[shape] = hidden(np.array([tile]))
        batches.append(
            _Batch(_Run(int(q_starts[tile]), 1, shape[0]), _Run(int(k_starts[tile]), 1, shape[1]), masks[shape])
        )
    return batches


def _batches(block: Block) -> list[_Batch]:
    if block.window:
        return _window_batches(block, block.window)
    q_lengths, k_lengths = block.q_lengths, block.k_lengths
    q_starts, k_starts = starts_of(q_lengths), starts_of(k_lengths)
    longer = np.maximum(q_lengths, k_lengths)
    size_class = np.ceil(np.log2(longer)).astype(np.int64)
    bucketed = (longer <= _SHORT_ROWS) & (np.bincount(size_class)[size_class] > 2)
    batches = []
    for value in np.unique(size_class[bucketed]):
        chosen = bucketed & (size_class == value)
        # The causal mask already hides the padding, which comes last.
        padding = np.arange(k_lengths[chosen].max()) >= k_lengths[chosen, None, None, None]
        batches.append(
            _Batch(
                _Bucket(q_starts[chosen], q_lengths[chosen], block.device),
                _Bucket(k_starts[chosen], k_lengths[chosen], block.device),
                upload(padding, block.device) if padding.any() and not block.causal else None,
            )
        )
    firsts = np.flatnonzero(np.diff(q_lengths, prepend=0) | np.diff(k_lengths, prepend=0))
    for first, count in zip(firsts.tolist(), np.diff(firsts, append=len(longer)).tolist(), strict=True):
        if not bucketed[first]:
            queries = _Run(int(q_starts[first]), count, int(q_lengths[first]))
            batches.append(_Batch(queries, _Run(int(k_starts[first]), count, int(k_lengths[first]))))
    return batches


def _repack(parts: Sequence[Tensor], places: Sequence[_Run | _Bucket], rows: int) -> Tensor:
    if len(places) == 1 and isinstance(places[0], _Run):
        return parts[0].transpose(1, 2).flatten(0, 1)
    packed = parts[0].new_empty((rows, parts[0].shape[1], *parts[0].shape[3:]))
    for part, place in zip(parts, places, strict=True):
        place.put(packed, part)
    return packed


class DenseKernel(BlockKernel):
    """Cuts a block into dense batches. Subclasses attend within one, where the log-sum-exp is [B, H, S]."""

    @abstractmethod
    def _dense_forward(
        self, qkv: Sequence[Tensor], bias: Tensor | None, causal: bool, scale: float
    ) -> Sequence[Tensor]:
        """(out, lse)."""

    @abstractmethod
    def _dense_backward(
        self, tensors: Sequence[Tensor], bias: Tensor | None, causal: bool, scale: float
    ) -> Sequence[Tensor]:
        """(dq, dk, dv) from (dout, q, k, v, out, lse)."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, block: Block, scale: float) -> tuple[Tensor, Tensor]:
        batches, causal = block.derived(_batches), block.causal and not block.window
        results = [
            self._dense_forward((b.queries.take(q), *map(b.keys.take, (k, v))), b.bias(q.dtype), causal, scale)
            for b in batches
        ]
        out, lse = (_repack(parts, [b.queries for b in batches], len(q)) for parts in zip(*results, strict=True))
        return out, lse.T

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, block: Block, scale: float
    ) -> Gradients:
        batches, causal = block.derived(_batches), block.causal and not block.window

        def differentiate(batch: _Batch) -> Sequence[Tensor]:
            rows, keys = batch.queries.take, batch.keys.take
            tensors = (rows(dout), rows(q), keys(k), keys(v), rows(out), rows(lse.T))
            return self._dense_backward(tensors, batch.bias(q.dtype), causal, scale)

        if block.window:
            totals = [tensor.new_zeros(tensor.shape, dtype=wide_type(q.dtype)) for tensor in (q, k, v)]
            for batch in batches:
                places = batch.queries, batch.keys, batch.keys
                for place, total, share in zip(places, totals, differentiate(batch), strict=True):
                    place.add(total, share)
            return totals[0].to(q.dtype), totals[1].to(q.dtype), totals[2].to(q.dtype)
        dq, dk, dv = zip(*map(differentiate, batches), strict=True)
        of_queries, of_keys = [b.queries for b in batches], [b.keys for b in batches]
        return _repack(dq, of_queries, len(q)), _repack(dk, of_keys, len(k)), _repack(dv, of_keys, len(k))


def _repeat_kv(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Give every query head its own key and value head, for kernels without grouped-query attention."""
    repeats = q.shape[1] // k.shape[1]
    return (q, k, v) if repeats == 1 else (q, k.repeat_interleave(repeats, 1), v.repeat_interleave(repeats, 1))


def _fold_kv(gradients: Sequence[Tensor], kv_heads: int) -> Sequence[Tensor]:
    dq, dk, dv = gradients[:3]
    if dk.shape[1] == kv_heads:
        return dq, dk, dv
    return dq, dk.unflatten(1, (kv_heads, -1)).sum(2), dv.unflatten(1, (kv_heads, -1)).sum(2)


class CpuKernel(DenseKernel):
    """The fused kernel behind `scaled_dot_product_attention` on the CPU. Capped scores are written out."""

    name = "cpu"
    device_type = "cpu"
    dtypes = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
    caps_scores = True
    # Older releases need a key and value head for every query head.
    _shares_kv_heads = torch.__version__ >= "2.9"

    def _dense_forward(
        self, qkv: Sequence[Tensor], bias: Tensor | None, causal: bool, scale: float
    ) -> Sequence[Tensor]:
        if cap := self.workload.softcap:
            return capped_forward(_repeat_kv(*qkv), bias, causal, scale, cap)
        qkv = qkv if self._shares_kv_heads else _repeat_kv(*qkv)
        return aten._scaled_dot_product_flash_attention_for_cpu(*qkv, 0.0, causal, attn_mask=bias, scale=scale)

    def _dense_backward(
        self, tensors: Sequence[Tensor], bias: Tensor | None, causal: bool, scale: float
    ) -> Sequence[Tensor]:
        dout, *qkv, out, lse = tensors
        if cap := self.workload.softcap:
            return _fold_kv(
                capped_backward((dout, *_repeat_kv(*qkv), out, lse), bias, causal, scale, cap), qkv[1].shape[1]
            )
        gradients = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            dout,
            *(qkv if self._shares_kv_heads else _repeat_kv(*qkv)),
            out,
            lse,
            0.0,
            causal,
            attn_mask=bias,
            scale=scale,
        )
        return _fold_kv(gradients, qkv[1].shape[1])


class EfficientKernel(DenseKernel):
    """torch's memory-efficient CUDA kernel: for fp32, and for devices older than flash attention."""

    name = "torch-efficient"
    device_type = "cuda"
    dtypes = (torch.float32, torch.bfloat16, torch.float16)
    _LSE_ALIGNMENT = 32
    _BIAS_ALIGNMENT = 16

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        self._require_head_dim(multiple=16 // workload.dtype.itemsize, most=65536)

    def _aligned(self, bias: Tensor | None, q: Tensor) -> Tensor | None:
        if bias is None:
            return None
        keys = bias.shape[-1]
        return pad(bias, (0, -keys % self._BIAS_ALIGNMENT))[..., :keys].expand(*q.shape[:3], keys)

    def _dense_forward(
        self, qkv: Sequence[Tensor], bias: Tensor | None, causal: bool, scale: float
    ) -> Sequence[Tensor]:
        out, lse, _, _ = aten._scaled_dot_product_efficient_attention(
            *_repeat_kv(*qkv), self._aligned(bias, qkv[0]), True, 0.0, causal, scale=scale
        )
        return out, lse[..., : out.shape[2]]

    def _dense_backward(
        self, tensors: Sequence[Tensor], bias: Tensor | None, causal: bool, scale: float
    ) -> Sequence[Tensor]:
        dout, q, k, v, out, lse = tensors
        lse = pad(lse, (0, -lse.shape[-1] % self._LSE_ALIGNMENT), value=torch.inf).contiguous()
        no_seed = torch.empty((), dtype=torch.int64)
        wanted = [True, True, True, False]
        inputs = (dout, *_repeat_kv(q, k, v), self._aligned(bias, q), out, lse, no_seed, no_seed)
        with self._torch_determinism():
            gradients = aten._scaled_dot_product_efficient_attention_backward(*inputs, 0.0, wanted, causal, scale=scale)
        return _fold_kv(gradients, k.shape[1])
