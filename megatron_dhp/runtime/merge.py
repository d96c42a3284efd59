"""Running sums over the blocks of a ring. The arithmetic is in at least fp32, whatever the totals are stored in."""

import functools
import importlib
import logging
from collections.abc import Callable

import torch
from torch import Tensor

logger = logging.getLogger(__name__)


def wide_type(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def widened(tensor: Tensor) -> Tensor:
    """A contiguous tensor of at least fp32 to accumulate into. It is `tensor` itself where that will do."""
    return tensor.to(wide_type(tensor.dtype)).contiguous()


def merge_(out: Tensor, lse: Tensor, block_out: Tensor, block_lse: Tensor, rows: Tensor | None = None) -> None:
    """Fold attention over further keys into `out` [T, H, D] and `lse` [H, T], or into those `rows` of them."""
    if fold := _fused(out.device):
        fold(out, block_out, rows, lse, block_lse)
    elif rows is not None:
        some_out, some_lse = out.index_select(0, rows), lse.index_select(1, rows)
        merge_(some_out, some_lse, block_out, block_lse)
        out.index_copy_(0, rows, some_out)
        lse.index_copy_(1, rows, some_lse)
    else:
        merged = widened(out).lerp_(block_out.to(wide_type(out.dtype)), torch.sigmoid(block_lse - lse).T.unsqueeze(-1))
        if merged is not out:
            out.copy_(merged)
        lse.copy_(torch.logaddexp(lse, block_lse))


def add_(total: Tensor, part: Tensor, rows: Tensor | None = None) -> None:
    """Add `part` to the contiguous `total` [T, H, D], or to those distinct `rows` of it."""
    if fold := _fused(total.device):
        fold(total, part, rows, None, None)
    elif rows is None:
        total.add_(part)
    else:
        total.index_add_(0, rows, part.to(total.dtype))


@functools.cache
def _fused(device: torch.device) -> Callable[..., None] | None:
    if device.type != "cuda":
        return None
    try:
        fold = importlib.import_module("megatron_dhp.runtime.merge_triton").fold_
        fold(torch.zeros(1, 1, 16, device=device), torch.zeros(1, 1, 16, device=device), None, None, None)
    except Exception as error:  # Triton is missing, or the C compiler that it needs
        logger.warning("ring attention merges its blocks unfused, as Triton cannot run: %s", error)
        return None
    return fold
