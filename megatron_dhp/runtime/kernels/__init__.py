"""Block kernels: the one part of attention that differs between devices. torch is loaded on first use."""

import importlib
from typing import TYPE_CHECKING, Any

from megatron_dhp.config.dhp import KERNEL_NAMES

if TYPE_CHECKING:
    from megatron_dhp.runtime.kernels.base import BlockKernel
    from megatron_dhp.runtime.kernels.select import select_kernel

__all__ = ["KERNEL_NAMES", "BlockKernel", "select_kernel"]
_HOMES = {"BlockKernel": "base", "select_kernel": "select"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
