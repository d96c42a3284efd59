"""What the attention schedule asks of a kernel."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Self

from megatron_dhp.runtime.device import upload
from megatron_dhp.runtime.layout import Indices

T = TypeVar("T")

Gradients = tuple[Tensor, Tensor, Tensor]

MOST_SEGMENT_ROWS = 1_000_000  # what every kernel takes; Ascend's takes no more


class Block:
    """One kernel call: query segment i attends to key segment i. None is empty.

    Causal ones are square, unless they have a `window`. Then further keys may come first: the last query goes with
    the last key, and each query sees `window` keys, up to its own.
    """

    def __init__(
        self, q_lengths: Indices, k_lengths: Indices, *, causal: bool, device: torch.device, window: int | None = None
    ) -> None:
        self.window = window
        self.q_lengths, self.k_lengths, self.causal, self.device = q_lengths, k_lengths, causal, device
        # Upper bounds. At 1, FlashAttention 2 takes a decoding path that returns the log-sum-exp in another order.
        self.max_q, self.max_k = max(2, int(q_lengths.max())), max(2, int(k_lengths.max()))
        self.q_offsets = self._offsets(q_lengths)
        self.k_offsets = self.q_offsets if causal and not window else self._offsets(k_lengths)
        self._derived: dict[object, Any] = {}

    def _offsets(self, lengths: Indices) -> Tensor:
        return upload(np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32), self.device)

    def derived(self, build: Callable[..., T], *arguments: int) -> T:
        """`build(self, *arguments)`, computed once for all layers: the indices that only one kernel needs."""
        key = (build, *arguments)
        if key not in self._derived:
            self._derived[key] = build(self, *arguments)
        return self._derived[key]


@dataclass(frozen=True, kw_only=True)
class Workload:
    """What a kernel is chosen for."""

    device: torch.device
    dtype: torch.dtype
    head_dim: int
    deterministic: bool = False
    windows: bool = False  # some blocks have one
    softcap: float | None = None  # in all blocks, a scaled score s becomes softcap * tanh(s / softcap)

    @property
    def capability(self) -> tuple[int, int]:
        """The compute capability of a CUDA device."""
        return torch.cuda.get_device_capability(self.device)

    @property
    def cudnn_version(self) -> int:
        return torch.backends.cudnn.version() or 0


class UnfitError(Exception):
    """A kernel cannot serve a workload. The message completes "the kernel ..."."""


class BlockKernel(ABC):
    """Attention on one block, with q [Tq, H, D] and k, v [Tk, Hkv, D], dense in the last dimension.

    Making one raises `UnfitError` if it cannot serve the workload.
    """

    name: ClassVar[str]
    device_type: ClassVar[str]
    dtypes: ClassVar[tuple[torch.dtype, ...]]
    caps_scores: ClassVar[bool] = False

    def __init__(self, workload: Workload) -> None:
        if workload.device.type != self.device_type:
            raise UnfitError(f"runs on {self.device_type} only")
        if workload.dtype not in self.dtypes:
            raise UnfitError(f"takes only {', '.join(str(dtype).removeprefix('torch.') for dtype in self.dtypes)}")
        if workload.softcap and not self.caps_scores:
            raise UnfitError("has no soft cap")
        self.workload = workload

    def _require_head_dim(self, *, multiple: int, most: int) -> None:
        if self.workload.head_dim % multiple or self.workload.head_dim > most:
            raise UnfitError(f"needs a head size that is a multiple of {multiple} and at most {most}")

    @property
    def preferred(self) -> bool:
        """Whether "auto" may choose it on this device."""
        return True

    def for_small_blocks(self) -> Self:
        """A kernel that treats small blocks as this one treats large ones, so that quick checks reach that code."""
        return self

    @property
    def deterministic(self) -> bool:
        return self.workload.deterministic or torch.are_deterministic_algorithms_enabled()

    @contextlib.contextmanager
    def _torch_determinism(self) -> Iterator[None]:
        """torch's and torch_npu's kernels take this from a global setting, and ignore it in the warn-only mode."""
        enabled = torch.are_deterministic_algorithms_enabled()
        warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
        switch = self.workload.deterministic and (warn_only or not enabled)
        if switch:
            torch.use_deterministic_algorithms(True)
        try:
            yield
        finally:
            if switch:
                torch.use_deterministic_algorithms(enabled, warn_only=warn_only)

    @abstractmethod
    def forward(self, q: Tensor, k: Tensor, v: Tensor, block: Block, scale: float) -> tuple[Tensor, Tensor]:
        """The output [Tq, H, D] and the log-sum-exp of the scaled scores [H, Tq], in at least fp32."""

    @abstractmethod
    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, block: Block, scale: float
    ) -> Gradients:
        """This block's share of dq, dk and dv, given the contiguous `out` and `lse` merged over all blocks."""
