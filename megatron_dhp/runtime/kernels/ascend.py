"""Ascend's fused attention in its packed (TND) layout. It needs torch_npu alone."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from megatron_dhp.errors import DHPError
from megatron_dhp.runtime.device import upload
from megatron_dhp.runtime.kernels.base import MOST_SEGMENT_ROWS, Block, BlockKernel, Gradients, Workload
from megatron_dhp.runtime.kernels.vendor import load
from megatron_dhp.runtime.layout import starts_of

# The documented limits of one call are "1K" and "1M"; these are their smaller readings.
_MOST_SEGMENTS = 1000
_MOST_ROWS = MOST_SEGMENT_ROWS
_MASK_SIZE = 2048
_STATISTIC_COPIES = 8
_UNMASKED, _CAUSAL, _BAND = 0, 3, 4


class _Call:
    """Neighbouring segments of a block that one call may take."""

    def __init__(self, block: Block, first: int, end: int) -> None:
        q_lengths, k_lengths = block.q_lengths[first:end], block.k_lengths[first:end]
        self.q_ends, self.k_ends = np.cumsum(q_lengths).tolist(), np.cumsum(k_lengths).tolist()
        q_start, k_start = int(block.q_lengths[:first].sum()), int(block.k_lengths[:first].sum())
        self.queries, self.keys = slice(q_start, q_start + self.q_ends[-1]), slice(k_start, k_start + self.k_ends[-1])
        self._segment_of_row = upload(np.repeat([starts_of(q_lengths), q_lengths], q_lengths, axis=1), block.device)
        self._places: dict[int, Tensor] = {}

    def places(self, heads: int) -> Tensor:
        """Where the statistic of each (head, row) is stored: [heads, length], one segment after another."""
        if heads not in self._places:
            start, length = self._segment_of_row
            head, row = (torch.arange(count, device=start.device) for count in (heads, len(start)))
            self._places[heads] = (start * heads + head[:, None] * length + row - start).flatten()
        return self._places[heads]


def _calls(block: Block) -> list[_Call]:
    rows = np.maximum(block.q_lengths, block.k_lengths)
    calls, first = [], 0
    while first < len(rows):
        count = int(np.searchsorted(np.cumsum(rows[first : first + _MOST_SEGMENTS]), _MOST_ROWS, side="right"))
        if not count:
            raise DHPError(
                f"a sample puts {rows[first]} rows on one NPU, whose attention takes at most {_MOST_ROWS}; "
                "use a longer ring or a smaller a2a size"
            )
        calls.append(_Call(block, first, first + count))
        first += count
    return calls


def _joined(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)


class AscendKernel(BlockKernel):
    name = "npu"
    device_type = "npu"
    dtypes = (torch.bfloat16, torch.float16, torch.float32)

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        self._require_head_dim(multiple=1, most=768)
        self._torch_npu = load("torch_npu", "torch_npu and CANN")
        # This one mask serves every length; without it the causal mode is ignored.
        self._mask = upload(np.triu(np.ones((_MASK_SIZE, _MASK_SIZE), dtype=bool), 1), workload.device)

    def _arguments(self, call: _Call, block: Block) -> dict[str, object]:
        mask = {"atten_mask": self._mask, "next_tockens": 0} if block.causal else {}
        mode = _CAUSAL if block.causal else _UNMASKED
        if block.window:
            mode, mask = _BAND, mask | {"pre_tockens": block.window - 1}
        return {"actual_seq_qlen": call.q_ends, "actual_seq_kvlen": call.k_ends, "sparse_mode": mode, **mask}

    def forward(self, q: Tensor, k: Tensor, v: Tensor, block: Block, scale: float) -> tuple[Tensor, Tensor]:
        heads, outs, lses = q.shape[1], [], []
        for call in block.derived(_calls):
            inputs = (tensor.contiguous() for tensor in (q[call.queries], k[call.keys], v[call.keys]))
            out, maximum, total, *_ = self._torch_npu.npu_fusion_attention(
                *inputs, heads, "TND", scale=scale, **self._arguments(call, block)
            )
            stored = (maximum[..., 0] + total[..., 0].log()).flatten()
            outs.append(out)
            lses.append(stored.index_select(0, call.places(heads)).view(heads, -1))
        return _joined(outs), _joined(lses, dim=1)

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, block: Block, scale: float
    ) -> Gradients:
        heads, results = q.shape[1], []
        for call in block.derived(_calls):
            rows = call.queries
            values = lse[:, rows].flatten()
            stored = torch.empty_like(values).index_copy_(0, call.places(heads), values)
            # The kernel divides exp(score - maximum) by the sum, so the log-sum-exp and 1 stand for the two.
            maximum = stored.view(-1, heads, 1).expand(-1, -1, _STATISTIC_COPIES).contiguous()
            with self._torch_determinism():
                gradients = self._torch_npu.npu_fusion_attention_grad(
                    *(tensor.contiguous() for tensor in (q[rows], k[call.keys], v[call.keys], dout[rows])),
                    heads,
                    "TND",
                    softmax_max=maximum,
                    softmax_sum=torch.ones_like(maximum),
                    attention_in=out[rows],
                    scale_value=scale,
                    **self._arguments(call, block),
                )
            results.append(gradients[:3])
        dq, dk, dv = map(_joined, zip(*results, strict=True))
        return dq, dk, dv
