"""cuDNN's fused attention, through Transformer Engine's low-level functions. Its own CP is never entered."""

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from megatron_dhp.runtime.kernels.base import Block, BlockKernel, Gradients, UnfitError, Workload
from megatron_dhp.runtime.kernels.vendor import VendorFunction, load

_PACKAGE = "Transformer Engine 2"
# Before 2.15 these follow from `qkv_layout`.
_FORMATS = {"o_format": "thd", "do_format": "thd", "dqkv_layout": "thd_thd_thd"}


class TransformerEngineKernel(BlockKernel):
    name = "te"
    device_type = "cuda"
    dtypes = (torch.bfloat16, torch.float16)

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        self._require_head_dim(multiple=8, most=256)
        fused = load("transformer_engine.pytorch.cpp_extensions.fused_attn", _PACKAGE)
        self._require_cudnn(load("transformer_engine.pytorch.utils", _PACKAGE).get_cudnn_version())
        self._forward = VendorFunction(fused.fused_attn_fwd, implied=_FORMATS)
        self._backward = VendorFunction(fused.fused_attn_bwd, implied=_FORMATS)
        self._backend = fused.FusedAttnBackend["F16_arbitrary_seqlen"]
        self._te_dtypes = load("transformer_engine.pytorch.constants", _PACKAGE).TE_DType

    def _require_cudnn(self, cudnn: tuple[int, int, int]) -> None:
        """Refuses the versions of cuDNN whose faults a small trial need not show."""
        major = self.workload.capability[0]
        # Otherwise the log-sum-exp is padded to the longest sample instead of packed.
        if cudnn < (9, 6, 0) or major == 12:
            raise UnfitError("needs cuDNN 9.6 or newer, and a GPU other than sm120")
        # Its packed backward with grouped queries reads a workspace that nothing cleared (TransformerEngine #2186).
        if major == 9 and cudnn < (9, 18, 0):
            raise UnfitError("needs cuDNN 9.18 or newer on Hopper, where older ones can give wrong gradients")
        if not self.workload.deterministic:
            return
        # The linear workspace also takes a recent cuDNN frontend, which is compiled in (cudnn-frontend PR 398).
        if major < 9 or cudnn < (9, 25, 0) or TorchVersion(load("transformer_engine", _PACKAGE).__version__) < "2.18":
            raise UnfitError(
                "is deterministic, without a workspace quadratic in the length, only from Hopper, cuDNN 9.25 and "
                "Transformer Engine 2.18 on"
            )

    @property
    def preferred(self) -> bool:
        return self.workload.capability >= (9, 0)

    def _arguments(self, q: Tensor, k: Tensor, v: Tensor, block: Block, scale: float) -> dict[str, object]:
        mask: dict[str, object] = {"attn_mask_type": "padding_causal" if block.causal else "padding"}
        if block.window:
            mask = {"attn_mask_type": "padding_causal_bottom_right", "window_size": (block.window - 1, 0)}
        return {
            # Strides are derived from the layout's name, not read from the tensors.
            "q": q.contiguous(),
            "k": k.contiguous(),
            "v": v.contiguous(),
            "qkv_layout": "thd_thd_thd",
            "o_format": "thd",
            "max_seqlen_q": block.max_q,
            "max_seqlen_kv": block.max_k,
            "cu_seqlens_q": block.q_offsets,
            "cu_seqlens_kv": block.k_offsets,
            "cu_seqlens_q_padded": block.q_offsets,
            "cu_seqlens_kv_padded": block.k_offsets,
            **mask,
            "attn_scale": scale,
            "fake_dtype": q.dtype,
            "fused_attention_backend": self._backend,
        }

    def forward(self, q: Tensor, k: Tensor, v: Tensor, block: Block, scale: float) -> tuple[Tensor, Tensor]:
        out, (lse, *_) = self._forward(is_training=True, **self._arguments(q, k, v, block, scale))
        return out, lse.squeeze(-1).T

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, block: Block, scale: float
    ) -> Gradients:
        generator_state = q.new_zeros(2, dtype=torch.int64)
        # From 2.15 on it follows from `fake_dtype`.
        dtype = {"dqkv_dtype": self._te_dtypes[q.dtype]} if self._backward.takes("dqkv_dtype") else {}
        dq, dk, dv, *_ = self._backward(
            o=out,
            d_o=dout,
            aux_ctx_tensors=[lse.T.contiguous().unsqueeze(-1), generator_state],
            do_format="thd",
            dqkv_layout="thd_thd_thd",
            deterministic=self.deterministic,
            **dtype,
            **self._arguments(q, k, v, block, scale),
        )
        return dq, dk, dv
