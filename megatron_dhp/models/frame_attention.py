"""The attention of vision encoders: full within each frame, in one variable-length call for frames of any sizes.

Left to itself, torch gives an encoder's attention to cuDNN on sm90 and sm100, which builds a plan for every new shape.
A rank meets new shapes at every step, since the count and the sizes of its frames follow the plan.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad

from megatron_dhp.errors import DHPError
from megatron_dhp.runtime.kernels.base import Block, BlockKernel, Workload
from megatron_dhp.runtime.kernels.cudnn import TorchCudnnKernel
from megatron_dhp.runtime.kernels.select import FASTEST_FIRST, select_kernel
from megatron_dhp.runtime.kernels.transformer_engine import TransformerEngineKernel

_IMPLEMENTATION = "megatron_dhp"  # our name in transformers' table of attention functions
_HEAD_MULTIPLE = 8  # fused kernels take no other head sizes
_ON_CUDNN = (TransformerEngineKernel, TorchCudnnKernel)


@cache
def frame_kernel(workload: Workload, first_choice: str | None = None) -> BlockKernel:
    """The kernel of this name or else the fastest one, of those that fit and do not run on cuDNN."""
    kinds = [kind for kind in FASTEST_FIRST if kind.device_type == workload.device.type and kind not in _ON_CUDNN]
    for kind in sorted(kinds, key=lambda kind: kind.name != first_choice):
        with suppress(DHPError):
            return select_kernel(
                kind.name,
                device=workload.device,
                dtype=workload.dtype,
                head_dim=workload.head_dim + -workload.head_dim % _HEAD_MULTIPLE,
                deterministic=workload.deterministic,
            )
    raise DHPError(
        f"no attention kernel runs the vision encoder's heads of size {workload.head_dim} in {workload.dtype} on "
        f"{workload.device}: use another precision"
    )


def frames_of(patches: Sequence[int], device: torch.device) -> Block:
    """Frames that lie one after another and have these numbers of patches. All layers can share the result."""
    lengths = np.array(patches, np.int64)
    return Block(lengths, lengths, causal=False, device=device)


def attend_within_frames(q: Tensor, k: Tensor, v: Tensor, frames: Block, kernel: BlockKernel, scale: float) -> Tensor:
    """For q, k and v [patches, heads, dim]."""
    width = q.shape[2]
    if spare := kernel.workload.head_dim - width:
        q, k, v = (pad(tensor, (0, spare)) for tensor in (q, k, v))
    q, k, v = (tensor if tensor.stride(2) == 1 else tensor.contiguous() for tensor in (q, k, v))
    out = _Attention.apply(q, k, v, frames, kernel, scale)
    return out[..., :width] if spare else out


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, frames: Block, kernel: BlockKernel, scale: float) -> Tensor:
        out, lse = (tensor.contiguous() for tensor in kernel.forward(q, k, v, frames, scale))
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.call = frames, kernel, scale
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        frames, kernel, scale = ctx.call
        return *kernel.backward(dout.contiguous(), *ctx.saved_tensors, frames, scale), None, None, None


def use_kernel(tower: nn.Module, kernel: BlockKernel) -> None:
    """Have transformers' modules in this tower attend on `kernel`, which they then hold as `frame_kernel`.

    It is their own setting and no context, so it also holds when backward recomputes them.
    """
    from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

    AttentionInterface.register(_IMPLEMENTATION, _attend_within_tiles)
    AttentionMaskInterface.register(_IMPLEMENTATION, AttentionMaskInterface()["sdpa"])  # or masks would be dropped
    for module in tower.modules():
        if isinstance(config := getattr(module, "config", None), PreTrainedConfig):
            config._attn_implementation = _IMPLEMENTATION
            module.frame_kernel = kernel  # type: ignore[assignment]


def _attend_within_tiles(
    module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None = None, **options: Any
) -> tuple[Tensor, None]:
    """An attention function as transformers has them: [tiles, heads, patches, dim] to [tiles, patches, heads, dim]."""
    tiles, _, patches, width = q.shape
    kernel = module.frame_kernel
    is_causal = options.get("is_causal", getattr(module, "is_causal", True))
    fits = q.shape == k.shape == v.shape and width <= kernel.workload.head_dim
    if attention_mask is not None or options.get("dropout") or is_causal or not fits:  # beyond our kernels
        from transformers.integrations.sdpa_attention import sdpa_attention_forward

        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            return sdpa_attention_forward(module, q, k, v, attention_mask, **options)
    q, k, v = (tensor.transpose(1, 2).flatten(0, 1) for tensor in (q, k, v))
    out = attend_within_frames(q, k, v, _tiles(tiles, patches, q.device), kernel, options.get("scaling") or width**-0.5)
    return out.unflatten(0, (tiles, patches)), None


@lru_cache(64)
def _tiles(count: int, patches: int, device: torch.device) -> Block:
    return frames_of([patches] * count, device)
