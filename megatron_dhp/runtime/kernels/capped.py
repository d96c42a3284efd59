"""Attention with soft-capped scores on dense batches [B, H, S, D], written out a few rows at a time."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from megatron_dhp.runtime.merge import widened

_ROWS = 128


def _scores(
    q: Tensor, k: Tensor, bias: Tensor | None, causal: bool, scale: float, cap: float
) -> Iterator[tuple[slice, slice, Tensor, Tensor]]:
    """Some rows, the keys that they may see, their scores as a share of the cap, and their masked scores."""
    for first in range(0, q.shape[2], _ROWS):
        rows, keys = slice(first, first + _ROWS), slice(first + _ROWS if causal else None)
        shares = (q[:, :, rows] @ k[:, :, keys].mT * (scale / cap)).tanh()
        scores = shares * cap
        if causal:
            scores += scores.new_full(scores.shape[2:], -torch.inf).triu(first + 1)
        if bias is not None:
            scores += bias.expand(-1, -1, q.shape[2], -1)[:, :, rows, keys]
        yield rows, keys, shares, scores


def capped_forward(
    qkv: Sequence[Tensor], bias: Tensor | None, causal: bool, scale: float, cap: float
) -> Sequence[Tensor]:
    """(out, lse)."""
    q, k, v = map(widened, qkv)
    out, lse = torch.empty_like(q), q.new_empty(q.shape[:3])
    for rows, keys, _, scores in _scores(q, k, bias, causal, scale, cap):
        out[:, :, rows], lse[:, :, rows] = scores.softmax(3) @ v[:, :, keys], scores.logsumexp(3)
    return out.to(qkv[0].dtype), lse


def capped_backward(
    tensors: Sequence[Tensor], bias: Tensor | None, causal: bool, scale: float, cap: float
) -> Sequence[Tensor]:
    """(dq, dk, dv) from (dout, q, k, v, out, lse)."""
    dout, q, k, v, out, lse = map(widened, tensors)
    dq, dk, dv = map(torch.zeros_like, (q, k, v))
    mean = (dout * out).sum(3, keepdim=True)
    for rows, keys, shares, scores in _scores(q, k, bias, causal, scale, cap):
        weights = (scores - lse[:, :, rows, None]).exp()
        slopes = weights * (dout[:, :, rows] @ v[:, :, keys].mT - mean[:, :, rows]) * (1 - shares.square()) * scale
        dq[:, :, rows] = slopes @ k[:, :, keys]
        dk[:, :, keys] += slopes.mT @ q[:, :, rows]
        dv[:, :, keys] += weights.mT @ dout[:, :, rows]
    return [gradient.to(tensors[0].dtype) for gradient in (dq, dk, dv)]
