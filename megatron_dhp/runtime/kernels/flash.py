"""Variable-length flash attention on CUDA: torch's own copy, and the FlashAttention 2 and 3 packages."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from megatron_dhp.runtime.kernels.base import Block, BlockKernel, Gradients, UnfitError, Workload
from megatron_dhp.runtime.kernels.vendor import VendorFunction, load

_FEATURES_OFF = {"dropout_p": 0.0, "softcap": 0.0, "window_size_left": -1, "window_size_right": -1}


def _window(block: Block) -> dict[str, int]:
    """Flash attention aligns the last query with the last key, as a block does."""
    return {"window_size_left": block.window - 1, "window_size_right": 0} if block.window else {}


class _AnyFlashKernel(BlockKernel):
    device_type = "cuda"
    dtypes = (torch.bfloat16, torch.float16)

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        self._require_head_dim(multiple=8, most=256)
        if workload.capability < (8, 0):
            raise UnfitError("needs an Ampere GPU or a newer one")


class TorchFlashKernel(_AnyFlashKernel):
    """The FlashAttention 2 inside torch. It needs no other package."""

    name = "torch-flash"

    def forward(self, q: Tensor, k: Tensor, v: Tensor, block: Block, scale: float) -> tuple[Tensor, Tensor]:
        out, lse, *_ = torch.ops.aten._flash_attention_forward(
            q, k, v, *self._segments(block), False, scale=scale, **_window(block)
        )
        return out, lse

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, block: Block, scale: float
    ) -> Gradients:
        # Only dropout reads the generator's state.
        generator = q.new_empty(2, dtype=torch.uint64), q.new_empty(0)
        with self._torch_determinism():
            return torch.ops.aten._flash_attention_backward(
                dout, q, k, v, out, lse, *self._segments(block), *generator, scale=scale, **_window(block)
            )

    @staticmethod
    def _segments(block: Block) -> tuple[Tensor, Tensor, int, int, float, bool]:
        return block.q_offsets, block.k_offsets, block.max_q, block.max_k, 0.0, block.causal


class _PackageKernel(_AnyFlashKernel):
    """A kernel from the FlashAttention 2 or 3 package, which name their arguments alike."""

    caps_scores = True

    def _bind(self, forward: Callable[..., object], backward: Callable[..., object]) -> None:
        self._forward, self._backward = (
            VendorFunction(function, renamed={"causal": "is_causal"}, implied=_FEATURES_OFF)
            for function in (forward, backward)
        )

    def _arguments(self, block: Block, scale: float) -> dict[str, object]:
        window: Mapping[str, object] = _window(block)
        if window and self._forward.takes("window_size"):  # FlashAttention 3 up to release 2.8.3
            window = {"window_size": tuple(window.values())}
        return {
            "cu_seqlens_q": block.q_offsets,
            "cu_seqlens_k": block.k_offsets,
            "max_seqlen_q": block.max_q,
            "max_seqlen_k": block.max_k,
            "softmax_scale": scale,
            "causal": block.causal,
            **_FEATURES_OFF,
            **window,
            "softcap": self.workload.softcap or 0.0,
        }

    def forward(self, q: Tensor, k: Tensor, v: Tensor, block: Block, scale: float) -> tuple[Tensor, Tensor]:
        out, lse, *_ = self._forward(q=q, k=k, v=v, **self._arguments(block, scale))
        return out, lse

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, block: Block, scale: float
    ) -> Gradients:
        dq, dk, dv = (tensor.new_empty(tensor.shape) for tensor in (q, k, v))
        arguments = self._arguments(block, scale) | {"deterministic": self.deterministic}
        self._backward(dout=dout, q=q, k=k, v=v, out=out, softmax_lse=lse, dq=dq, dk=dk, dv=dv, **arguments)
        return dq, dk, dv


class Flash2Kernel(_PackageKernel):
    name = "flash2"

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        interface = load("flash_attn.flash_attn_interface", "flash-attn 2.7 or newer")
        self._bind(interface._flash_attn_varlen_forward, interface._flash_attn_varlen_backward)


class Flash3Kernel(_PackageKernel):
    name = "flash3"

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        if workload.capability[0] != 9:
            raise UnfitError("needs a Hopper GPU")
        if workload.deterministic and workload.head_dim >= 256:
            raise UnfitError("has no deterministic backward at this head size")
        try:
            interface = load("flash_attn_3.flash_attn_interface", "FlashAttention 3")
        except UnfitError:
            interface = load("flash_attn_interface", "FlashAttention 3")
        self._bind(interface._flash_attn_forward, interface._flash_attn_backward)
