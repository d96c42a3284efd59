"""Unsplit attention, written out, and the measure by which fast attention is judged against it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

RESULT_NAMES = ("out", "dq", "dk", "dv")


@dataclass(frozen=True, kw_only=True)
class Variant:
    """How a layer departs from plain causal attention."""

    window: int | None = None  # the keys that a query sees, its own included
    softcap: float | None = None
    sinks: tuple[float, ...] = ()  # a score for each head


PLAIN = Variant()


def _weights(scores: Tensor, variant: Variant) -> Tensor:
    """From scaled scores [heads, queries, keys]."""
    heads, tokens, _ = scores.shape
    if variant.softcap:
        scores = variant.softcap * (scores / variant.softcap).tanh()
    every = torch.ones(tokens, tokens, dtype=torch.bool, device=scores.device)
    scores = scores.masked_fill(every.triu(1) | every.tril(-(variant.window or tokens)), -torch.inf)
    if variant.sinks:
        scores = torch.cat([scores, scores.new_tensor(variant.sinks).view(heads, 1, 1).expand(-1, tokens, 1)], 2)
    return scores.softmax(-1)[..., :tokens]


def unsplit_attention(
    inputs: Sequence[Tensor], lengths: Sequence[int], scale: float, variant: Variant = PLAIN
) -> list[Tensor]:
    """(out, dq, dk, dv) of packed causal attention from (q, k, v, dout), in their own precision."""
    results = []
    # On autograd's own thread, the first matrix product warns that it has no CUDA context.
    with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
        for q, k, v, dout in zip(*(tensor.detach().split(list(lengths)) for tensor in inputs), strict=True):
            leaves = [tensor.requires_grad_() for tensor in (q, k, v)]
            keys, values = (tensor.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for tensor in (k, v))
            weights = _weights(torch.einsum("qhd,khd->hqk", q, keys) * scale, variant)
            out = torch.einsum("hqk,khd->qhd", weights, values)
            results.append((out.detach(), *torch.autograd.grad(out, leaves, dout)))
    return [torch.cat(parts) for parts in zip(*results, strict=True)]


class Reference:
    """Random inputs for a pack, their exact results, and the error that a working precision may show.

    The error of a result is that of its worst row, relative to the row's size plus the typical row's. It may be
    twice what written-out attention shows in the same precision, plus a few roundings.
    """

    def __init__(
        self,
        lengths: Sequence[int],
        *,
        heads: int,
        kv_heads: int,
        head_dim: int,
        dtype: torch.dtype,
        device: torch.device,
        scale: float | None = None,
        seed: int = 0,
        variant: Variant = PLAIN,
    ) -> None:
        self.variant = variant
        self.lengths, self.scale = tuple(lengths), head_dim**-0.5 if scale is None else scale
        generator = torch.Generator().manual_seed(seed)
        inputs = [
            torch.randn(sum(lengths), count, head_dim, generator=generator, device="cpu").to(dtype)
            for count in (heads, kv_heads, kv_heads, heads)
        ]
        self.inputs = [tensor.to(device) for tensor in inputs]
        with_float64 = self.inputs if device.type == "cuda" else inputs
        self._exact = unsplit_attention([tensor.double() for tensor in with_float64], lengths, self.scale, variant)
        self._sizes = [exact.flatten(1).norm(dim=1) for exact in self._exact]
        floor = torch.finfo(dtype).eps * (1 if dtype.itemsize == 2 else 64)
        # Half precision is slow on most CPUs, and fp32 on a GPU may be set to use TF32.
        plain = unsplit_attention(self.inputs if dtype.itemsize == 2 else inputs, lengths, self.scale, variant)
        self.limits = [2 * error + floor for error in self.errors(plain)]

    def errors(self, results: Sequence[Tensor], tokens: Tensor | None = None) -> list[float]:
        """The errors of (out, dq, dk, dv), whose rows are these `tokens` of the pack, or all of them."""
        errors = []
        for result, exact, sizes in zip(results, self._exact, self._sizes, strict=True):
            rows = slice(None) if tokens is None else tokens.to(exact.device)
            gaps = (result.detach().to(exact.device).double() - exact[rows]).flatten(1).norm(dim=1)
            # Samples of one token have no query or key gradient at all; the output then sets the scale.
            relative = gaps / (sizes[rows] + (sizes if sizes.any() else self._sizes[0]).mean())
            errors.append(relative.nan_to_num(torch.inf, torch.inf).max().item() if len(relative) else 0.0)
        return errors

    def faults(self, errors: Sequence[float]) -> list[str]:
        """A phrase for each result whose error is over its limit."""
        return [
            f"{name} is off by {error:.1e} (limit {limit:.1e})"
            for name, error, limit in zip(RESULT_NAMES, errors, self.limits, strict=True)
            if error > limit
        ]
