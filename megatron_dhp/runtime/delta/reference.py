"""A gated delta net's mixing, written out token by token, and the measure by which the fast forms are judged."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import conv1d, pad, silu

from megatron_dhp.runtime.delta.kernels import DeltaHeads, DeltaKernel, DeltaWorkload
from megatron_dhp.runtime.delta.mixer import NORM_EPSILON, mix_tokens
from megatron_dhp.runtime.delta.pack import DeltaPack
from megatron_dhp.runtime.groups import GroupView
from megatron_dhp.runtime.layout import PackLayout

RESULT_NAMES = ("out", "dqkv", "ddecay", "dbeta")
_WIDTH = 4  # of the convolution
# In roundings of the working precision. A piece that misses its state is off by about 1.
_ROUNDINGS = {torch.bfloat16: 12, torch.float16: 24}
_ROUNDINGS_OTHERWISE = 1024


def recurrence(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """As `DeltaKernel.run`, for one run."""
    outputs = []
    for query, key, value, decay, strength in zip(q, k, v, log_decay.exp(), beta, strict=True):
        state = state * decay[:, None, None]
        state = state + key[:, :, None] * (strength[:, None, None] * (value[:, None] - key[:, None] @ state))
        outputs.append((query[:, None] @ state)[:, 0])
    return torch.stack(outputs) * k.shape[2] ** -0.5, state


def unsplit_mixing(qkv: Tensor, log_decay: Tensor, beta: Tensor, taps: Tensor, heads: DeltaHeads) -> Tensor:
    """The output for one sample. `taps` [channels, width] weigh the convolution's rows, the row itself last."""
    width = taps.shape[1]
    q, k, v = silu((pad(qkv, (0, 0, width - 1, 0)).unfold(0, width, 1) * taps).sum(dim=2)).split(heads.sections, dim=1)
    q, k = (each.unflatten(1, (heads.key_heads, -1)) for each in (q, k))
    q, k = (each / (each.square().sum(dim=2, keepdim=True) + NORM_EPSILON).sqrt() for each in (q, k))
    q, k = (each.repeat_interleave(heads.value_heads // heads.key_heads, dim=1) for each in (q, k))
    blank = v.new_zeros(heads.value_heads, heads.key_dim, heads.value_dim)
    return recurrence(q, k, v.unflatten(1, (heads.value_heads, -1)), log_decay, beta, blank)[0]


def worst_row(result: Tensor, exact: Tensor, whole: Tensor) -> float:
    """The largest error of a row, relative to its own size plus that of a typical row of the `whole` result."""
    sizes = exact.flatten(1).norm(dim=1) + (whole.flatten(1).norm(dim=1).mean() or 1)
    gaps = (result.detach().cpu().double() - exact).flatten(1).norm(dim=1)
    return (gaps / sizes).nan_to_num(torch.inf).max().item()


def limit_for(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps * _ROUNDINGS.get(dtype, _ROUNDINGS_OTHERWISE)


class DeltaReference:
    """Random inputs for a pack, and their exact results. Decays are slow, so that a state reaches far.

    Heads do not meet, so only two key heads have inputs of their own, and the others repeat them: the recurrence
    keeps a state for each token.
    """

    def __init__(self, lengths: Sequence[int], workload: DeltaWorkload, seed: int = 0) -> None:
        self.lengths, self._workload, heads = tuple(lengths), workload, workload.heads
        generator, tokens = torch.Generator().manual_seed(seed), sum(lengths)
        drawn = min(2, heads.key_heads)
        served = heads.value_heads // heads.key_heads
        few = DeltaHeads(key_heads=drawn, value_heads=drawn * served, key_dim=heads.key_dim, value_dim=heads.value_dim)

        def draw(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, device="cpu")

        def for_all_heads(columns: Tensor) -> Tensor:
            """From [rows, ...] with the drawn key heads along the second axis."""
            by_head = columns.unflatten(1, (drawn, -1))
            return by_head[:, torch.arange(heads.key_heads, device="cpu") % drawn].flatten(1, 2)

        def for_all_channels(columns: Tensor) -> Tensor:
            return torch.cat([for_all_heads(each) for each in columns.split(few.sections, dim=1)], dim=1)

        precise = torch.promote_types(workload.dtype, torch.float32)
        qkv, taps = (draw(rows, sum(few.sections)).to(workload.dtype) for rows in (tokens, _WIDTH))
        log_decay = -(draw(tokens, few.value_heads) - 4).exp().to(precise)
        beta = draw(tokens, few.value_heads).sigmoid().to(precise)
        dout = draw(tokens, few.value_heads, few.value_dim).to(workload.dtype)
        results = []
        with torch.enable_grad():
            for *inputs, of_out in zip(
                *(t.double().split(self.lengths) for t in (qkv, log_decay, beta, dout)), strict=True
            ):
                leaves = [each.detach().requires_grad_() for each in inputs]
                out = unsplit_mixing(leaves[0], leaves[1], leaves[2], taps.double().T, few)
                results.append((out.detach(), *torch.autograd.grad(out, leaves, of_out)))
        out, dqkv, *others = (torch.cat(parts) for parts in zip(*results, strict=True))
        self._exact = [for_all_heads(out), for_all_channels(dqkv), *map(for_all_heads, others)]
        self._inputs = [for_all_channels(qkv), *map(for_all_heads, (log_decay, beta, dout))]
        self._taps = for_all_channels(taps).T[:, None].contiguous().to(workload.device)
        self.limits = [limit_for(workload.dtype)] * len(RESULT_NAMES)

    def errors(self, group: GroupView, kernel: DeltaKernel) -> list[float]:
        """Of this member's rows of each result. All members call it. Padding and the tail hold NaN."""
        layout = PackLayout(self.lengths, group.size(), group.rank(), multiple=4)
        source = torch.from_numpy(layout.source())
        unreal = torch.nonzero(source < 0)[:, 0]
        *leaves, dout = (
            each[source].index_fill(0, unreal, torch.nan).to(self._workload.device) for each in self._inputs
        )

        def convolve(strip: Tensor) -> Tensor:
            return silu(conv1d(strip, self._taps, padding=_WIDTH - 1, groups=len(self._taps)))

        with torch.enable_grad():
            qkv, log_decay, beta = (each.requires_grad_() for each in leaves)
            out = mix_tokens(qkv, log_decay, beta, convolve, DeltaPack(layout, group, _WIDTH - 1), kernel=kernel)
            results = out, *torch.autograd.grad(out, leaves, dout)
        return [
            worst_row(result, exact[source].index_fill(0, unreal, 0), exact)
            for result, exact in zip(results, self._exact, strict=True)
        ]

    def faults(self, errors: Sequence[float]) -> list[str]:
        """A phrase for each result whose error is over the limit."""
        return [
            f"{name} is off by {error:.1e} (limit {limit:.1e})"
            for name, error, limit in zip(RESULT_NAMES, errors, self.limits, strict=True)
            if error > limit
        ]
