"""cuDNN's attention inside torch for the bulk of long samples, and flash attention for the rest.

From Hopper on cuDNN is much the faster, but torch builds a plan for every new shape, which takes a tenth of a
second, and its packed form builds one at every call. So cuDNN gets only dense cores of a few round sizes.
"""

import copy
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Self

from megatron_dhp.runtime.kernels.base import Block, Gradients, UnfitError, Workload
from megatron_dhp.runtime.kernels.flash import TorchFlashKernel
from megatron_dhp.runtime.layout import starts_of
from megatron_dhp.runtime.merge import add_, merge_

aten = torch.ops.aten

_TILE_ROWS = 128
_SIZES_PER_DOUBLING = 16


@dataclass(frozen=True)
class _Piece:
    """A part of a block. No row and no key is in more than two, so their sums need no wider type."""

    rows: slice
    keys: slice
    flash: Block | None  # None for a core


def _round_size(rows: int) -> int:
    step = max(_TILE_ROWS, (1 << rows.bit_length()) // (2 * _SIZES_PER_DOUBLING))
    return rows // step * step


def _pieces(block: Block, least_scores: int) -> list[_Piece]:
    """Empty if no segment is worth cutting. A window has no dense core."""
    if block.window:
        return []
    q_lengths, k_lengths = block.q_lengths, block.k_lengths
    scores = q_lengths * k_lengths // (2 if block.causal else 1)
    long = np.flatnonzero((scores >= least_scores) & (np.minimum(q_lengths, k_lengths) >= _TILE_ROWS)).tolist()
    q_starts, k_starts = starts_of(q_lengths).tolist(), starts_of(k_lengths).tolist()
    pieces = []

    def add_flash(row: int, rows: list[int], key: int, keys: list[int], causal: bool) -> None:
        if sum(rows) and sum(keys):
            part = Block(np.array(rows), np.array(keys), causal=causal, device=block.device)
            pieces.append(_Piece(slice(row, row + sum(rows)), slice(key, key + sum(keys)), part))

    for segment in long:
        row, key, rows, keys = q_starts[segment], k_starts[segment], int(q_lengths[segment]), int(k_lengths[segment])
        core_rows, core_keys = _round_size(rows), _round_size(keys)
        pieces.append(_Piece(slice(row, row + core_rows), slice(key, key + core_keys), None))
        add_flash(row + core_rows, [rows - core_rows], key, [core_keys], False)
        first_row = core_rows if block.causal else 0
        add_flash(row + first_row, [rows - first_row], key + core_keys, [keys - core_keys], block.causal)
    for before, after in zip([-1, *long], [*long, len(scores)], strict=True):
        if long and (first := before + 1) < after:
            rows_between, keys_between = q_lengths[first:after].tolist(), k_lengths[first:after].tolist()
            add_flash(q_starts[first], rows_between, k_starts[first], keys_between, block.causal)
    return pieces


def _as_batch(packed: Tensor) -> Tensor:
    # Strides are part of a plan's identity.
    return packed.contiguous()[None].transpose(1, 2)


class TorchCudnnKernel(TorchFlashKernel):
    name = "torch-cudnn"
    # Over all heads. On fewer, the further calls cost the host what cuDNN saves the device.
    _least_scores = 2**30

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        self._require_head_dim(multiple=8, most=128)
        if workload.capability[0] not in (9, 10) or workload.cudnn_version < 91500:
            raise UnfitError("needs an sm90 or sm100 GPU, and a torch with cuDNN 9.15 or newer")
        if workload.deterministic:
            raise UnfitError("has no deterministic backward")

    def for_small_blocks(self) -> Self:
        kernel = copy.copy(self)
        kernel._least_scores = 0
        return kernel

    def forward(self, q: Tensor, k: Tensor, v: Tensor, block: Block, scale: float) -> tuple[Tensor, Tensor]:
        pieces = block.derived(_pieces, self._least_scores // q.shape[1])
        if not pieces:
            return super().forward(q, k, v, block, scale)
        out, lse = q.new_zeros(q.shape), q.new_full((q.shape[1], len(q)), -torch.inf, dtype=torch.float32)
        for piece in pieces:
            qkv = q[piece.rows], k[piece.keys], v[piece.keys]
            if piece.flash:
                part, part_lse = super().forward(*qkv, piece.flash, scale)
            else:
                part, part_lse, *_ = aten._scaled_dot_product_cudnn_attention(
                    *map(_as_batch, qkv), None, True, 0.0, block.causal, False, scale=scale
                )
                part, part_lse = part[0].transpose(0, 1), part_lse[0].flatten(1)
            merge_(out[piece.rows], lse[:, piece.rows], part, part_lse)
        return out, lse

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, block: Block, scale: float
    ) -> Gradients:
        pieces = block.derived(_pieces, self._least_scores // q.shape[1])
        if not pieces or self.deterministic:
            return super().backward(dout, q, k, v, out, lse, block, scale)
        dq, dk, dv = (tensor.new_zeros(tensor.shape) for tensor in (q, k, v))
        for piece in pieces:
            rows, keys = piece.rows, piece.keys
            tensors = dout[rows], q[rows], k[keys], v[keys], out[rows]
            # A copy, since a slice may be contiguous and yet not aligned.
            piece_lse = lse[:, rows].clone(memory_format=torch.contiguous_format)
            if piece.flash:
                parts = list(super().backward(*tensors, piece_lse, piece.flash, scale))
            else:
                no_seed, sizes = q.new_zeros((), dtype=torch.int64), (len(tensors[1]), len(tensors[2]))
                inputs = (*map(_as_batch, tensors), piece_lse[None, ..., None], no_seed, no_seed, None, None, None)
                batches = aten._scaled_dot_product_cudnn_attention_backward(
                    *inputs, *sizes, 0.0, block.causal, scale=scale
                )
                parts = [batch[0].transpose(0, 1) for batch in batches]
            for total, part in zip((dq[rows], dk[keys], dv[keys]), parts, strict=True):
                add_(total, part)
        return dq, dk, dv
