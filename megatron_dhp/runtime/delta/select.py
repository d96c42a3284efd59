"""Chooses the fastest kernel for the gated delta rule that is installed, fits and passes a trial."""

import functools
import logging
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from megatron_dhp.errors import DHPError
from megatron_dhp.runtime.delta.chunked import Runs
from megatron_dhp.runtime.delta.kernels import DeltaKernel, DeltaWorkload, FlaDeltaKernel, TorchDeltaKernel
from megatron_dhp.runtime.delta.reference import limit_for, recurrence, worst_row
from megatron_dhp.runtime.kernels.base import UnfitError

logger = logging.getLogger(__name__)

_TRIAL_RUNS = (3, 70, 1)  # within a tile and across two
_TRIAL_HEADS = 2  # with inputs of their own; the others repeat them
_RESULTS = ("dq", "dk", "dv", "ddecay", "dbeta", "out", "the last state")


class DeltaChoice(NamedTuple):
    kernel: DeltaKernel
    passed_over: str  # why no faster one is used, if there is one

    def __str__(self) -> str:
        return self.kernel.name + (f" ({self.passed_over})" if self.passed_over else "")


@functools.cache
def select_delta_kernel(workload: DeltaWorkload, *, only_torch: bool = False) -> DeltaChoice:
    """Equal requests share one kernel and one trial."""
    reasons: list[str] = []
    for kind in (TorchDeltaKernel,) if only_torch else (FlaDeltaKernel, TorchDeltaKernel):
        try:
            return DeltaChoice(_proven(kind(workload)), "; ".join(reasons))
        except UnfitError as reason:
            reasons.append(f"{kind.name} {reason}")
    raise DHPError(
        f"no kernel can run gated delta net layers in {workload.dtype} on {workload.device}: {'; '.join(reasons)}; "
        "use another precision or release of torch"
    )


def _proven(kernel: DeltaKernel) -> DeltaKernel:
    try:
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(kernel.workload.device.type, enabled=False),
        ):
            faults = [*_trial_faults(kernel, in_group=False), *_trial_faults(kernel, in_group=True)]
    except UnfitError:
        raise
    except Exception as error:  # a release that we do not know, or one that refuses this device's compiler
        faults = [f"{type(error).__name__}: {error}"]
    if faults:
        logger.warning("delta rule kernel %s failed its trial and is not used: %s", kernel.name, ", ".join(faults))
        raise UnfitError(f"failed its trial ({', '.join(faults)})")
    return kernel


def _trial_faults(kernel: DeltaKernel, *, in_group: bool) -> list[str]:
    """What differs from the recurrence. In a group values are wider, states are given, and the last ones are used."""
    workload, heads, generator = kernel.workload, kernel.workload.heads, torch.Generator().manual_seed(0)
    width, precise = heads.value_dim + in_group * heads.key_dim, torch.promote_types(workload.dtype, torch.float32)

    def draw(rows: int, *shape: int) -> Tensor:
        return torch.randn(rows, _TRIAL_HEADS, *shape, generator=generator, device="cpu")

    def for_all_heads(tensor: Tensor) -> Tensor:
        return tensor.detach()[:, torch.arange(heads.value_heads, device="cpu") % _TRIAL_HEADS]

    tokens = sum(_TRIAL_RUNS)
    q, k = (normalize(draw(tokens, heads.key_dim), dim=2).to(workload.dtype) for _ in range(2))
    v, dout = (draw(tokens, width).to(workload.dtype) for _ in range(2))
    inputs = [q, k, v, -(draw(tokens) - 4).exp().to(precise), draw(tokens).sigmoid().to(precise)]
    first, dlast = (draw(len(_TRIAL_RUNS), heads.key_dim, width).to(precise) * in_group for _ in range(2))

    leaves = [each.double().detach().requires_grad_() for each in inputs]
    by_run = zip(*(each.split(list(_TRIAL_RUNS)) for each in leaves), first.double(), strict=True)
    outs, lasts = zip(*(recurrence(*run) for run in by_run), strict=True)
    exact = [torch.cat(outs), torch.stack(lasts)]
    exact = [*torch.autograd.grad(exact, leaves, [dout.double(), dlast.double()]), *exact]

    *leaves, first, dout, dlast = (for_all_heads(each).to(workload.device) for each in (*inputs, first, dout, dlast))
    q, k, v, log_decay, beta = (each.requires_grad_() for each in leaves)
    runs = Runs(np.array(_TRIAL_RUNS), workload.device)
    out, last = kernel.run(q, k, v, log_decay, beta, first if in_group else None, runs)
    found = [out, last] if in_group and last is not None else [out]
    found = [*torch.autograd.grad(found, leaves, [dout, dlast][: len(found)]), *found]
    exact = exact[: len(_RESULTS) - (not in_group)]
    errors = [worst_row(ours, *[for_all_heads(theirs)] * 2) for ours, theirs in zip(found, exact, strict=True)]
    limit = limit_for(workload.dtype)
    return [f"{name} is off by {error:.1e}" for name, error in zip(_RESULTS, errors, strict=False) if error > limit]
