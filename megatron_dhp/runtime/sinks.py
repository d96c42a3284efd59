"""Attention sinks: for each head, one more key that every query sees, with a given score and a value of zero."""

import torch
from torch import Tensor


def with_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """The merged output [T, H, D] and log-sum-exp [H, T] with the sinks [H]. Given these, a kernel's backward holds."""
    scores = sinks.to(lse.dtype)[:, None]
    return (out * torch.sigmoid(lse - scores).T[..., None]).to(out.dtype).contiguous(), torch.logaddexp(lse, scores)


def sink_gradient(dout: Tensor, out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """What these rows add to the sinks' gradient, from the results of `with_sinks`."""
    weights = (sinks.to(lse.dtype)[:, None] - lse).exp()
    return -(weights * (dout.to(lse.dtype) * out).sum(2).T).sum(1).to(sinks.dtype)
