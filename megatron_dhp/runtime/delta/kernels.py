"""What a gated delta net asks of a kernel, and the kernels."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from megatron_dhp.runtime.delta.chunked import Runs, chunked_delta_rule
from megatron_dhp.runtime.kernels.base import UnfitError
from megatron_dhp.runtime.kernels.vendor import VendorFunction, load

_FLA_MOST_KEY_DIM = 256
_FLA_MOST_STATES = 65535  # its older releases put runs x heads on an axis of the CUDA grid that takes no more


@dataclass(frozen=True, kw_only=True)
class DeltaHeads:
    """The heads of one TP rank. Each key head serves as many value heads as the next."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int

    @property
    def sections(self) -> list[int]:
        """The channels of q, k and v."""
        return [self.key_heads * self.key_dim] * 2 + [self.value_heads * self.value_dim]


@dataclass(frozen=True, kw_only=True)
class DeltaWorkload:
    """What a kernel is chosen for."""

    device: torch.device
    dtype: torch.dtype
    heads: DeltaHeads
    deterministic: bool = False


class DeltaKernel(ABC):
    """The gated delta rule on runs of rows. Making one raises `UnfitError` if it cannot serve the workload."""

    name: ClassVar[str]

    def __init__(self, workload: DeltaWorkload) -> None:
        self.workload = workload

    @abstractmethod
    def run(
        self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, initial: Tensor | None, runs: Runs
    ) -> tuple[Tensor, Tensor | None]:
        """The output [T, H, V] and each run's last state [runs, H, K, V] in at least fp32, both with gradients.

        It takes q and k [T, H, K], v [T, H, V], `log_decay` and `beta` [T, H], and each run's first state. With
        None for that, runs start from zeros and their last states may be left out.
        Each row does `S *= exp(log_decay); S += beta * outer(k, v - k @ S)`, and gives `q @ S / sqrt(K)`.
        """


class TorchDeltaKernel(DeltaKernel):
    """Runs anywhere. It keeps only its inputs, as a state for every tile would outweigh the rest of the layer."""

    name = "torch"

    def run(
        self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, initial: Tensor | None, runs: Runs
    ) -> tuple[Tensor, Tensor | None]:
        inputs = (q, k, v, log_decay, beta, initial, runs)
        return checkpoint(chunked_delta_rule, *inputs, use_reentrant=False, preserve_rng_state=False)


class FlaDeltaKernel(TorchDeltaKernel):
    """flash-linear-attention's `chunk_gated_delta_rule`."""

    name = "flash-linear-attention"
    device_type: ClassVar[str] = "cuda"

    def __init__(self, workload: DeltaWorkload) -> None:
        super().__init__(workload)
        if workload.device.type != self.device_type:
            raise UnfitError(f"runs on {self.device_type} only")
        if workload.dtype.itemsize != 2:
            raise UnfitError("takes only bfloat16 and float16, as it rounds the products of float32")
        if workload.heads.key_dim > _FLA_MOST_KEY_DIM:
            raise UnfitError(f"needs a key head size of at most {_FLA_MOST_KEY_DIM}")
        if workload.deterministic:
            raise UnfitError("is not deterministic")
        self._rule = VendorFunction(load("fla.ops.gated_delta_rule", "its package").chunk_gated_delta_rule)

    def run(
        self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, initial: Tensor | None, runs: Runs
    ) -> tuple[Tensor, Tensor | None]:
        if len(runs.lengths) * v.shape[1] > _FLA_MOST_STATES:
            return super().run(q, k, v, log_decay, beta, initial, runs)
        out, final = self._rule(
            q=q[None],
            k=k[None],
            v=v[None],
            g=log_decay[None],
            beta=beta[None],
            scale=k.shape[2] ** -0.5,
            initial_state=initial,
            output_final_state=initial is not None,
            cu_seqlens=runs.offsets,
        )
        return out[0], final
