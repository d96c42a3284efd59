"""Block kernels: the one part of attention that differs between devices."""

from megatron_dhp.runtime.kernels.base import BlockKernel
from megatron_dhp.runtime.kernels.select import select_kernel

__all__ = ["BlockKernel", "select_kernel"]
