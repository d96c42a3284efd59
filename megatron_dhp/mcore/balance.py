"""The experts' balance loss as transformers defines it, for each sample of a pack by itself.

It is E x the sum over the E experts of (the share of rows that chose it) x (its mean probability), where both means run
over the rows of all layers together. So a router's gradient depends on the choices of later layers, and of later
pipeline stages. The sums follow the hidden states from stage to stage, and the last stage's answer comes back with
their gradient. Nothing else is sent, but for one small reduction there.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from torch import Tensor
from torch.nn import functional


class BalanceLoss:
    """That of one micro-batch, in one chunk of the model. A sample's loss counts once for each supervised token."""

    def __init__(self, weight: float, *, layers: int, experts: int, of_row: Tensor, tokens: Tensor) -> None:
        """`layers` have a router in the whole model. `of_row` and `tokens` are those of `PackSequences`."""
        self._weight, self._of_row, self._routed_rows = weight, of_row, layers * tokens.float()
        self._sums = torch.zeros(2, len(tokens), experts, device=tokens.device)  # of choices, and of probabilities
        self._slopes: Tensor | None = None  # [sequences, experts]: the loss's derivative by a row's probabilities
        self._is_counting = True  # until the chunk's first pass ends, since layers may be run again

    def attach(self, carrier: Tensor, logits: Tensor, top_k: int, of_row: Tensor) -> Tensor:
        """Counts a router's rows, and has backward through `carrier` take in their part of the loss."""
        probabilities = logits.flatten(0, -2).softmax(dim=1, dtype=torch.float32)
        if self._is_counting:
            seen = probabilities.detach()
            self._sums[0].index_add_(0, of_row, torch.zeros_like(seen).scatter_(1, seen.topk(top_k).indices, 1))
            self._sums[1].index_add_(0, of_row, seen)
        if not probabilities.requires_grad:
            return carrier
        return MoEAuxLossAutoScaler.apply(carrier, _Promised.apply(probabilities, of_row, self))

    def take_from(self, received: Tensor) -> Tensor:
        """What the stage before sent, less the rows that `hand_on` added."""
        return _Received.apply(received, self)

    def hand_on(self, output: Tensor) -> Tensor:
        """A stage's output [rows, 1, hidden], with the sums so far as further rows."""
        self._is_counting = False
        return _HandedOn.apply(output, self)

    def settle(self, loss_mask: Tensor, group: dist.ProcessGroup, tp: dist.ProcessGroup) -> Tensor:
        """On the last stage, before backward. Returns the unweighted loss, summed over this rank's supervised tokens.

        `group` holds the pack, and the ranks of `tp` have routed other rows of this rank's share.
        """
        self._is_counting = False
        supervised = torch.zeros_like(self._routed_rows).index_add_(0, self._of_row, loss_mask.flatten().float())
        if tp.size() > 1:
            dist.all_reduce(self._sums, group=tp)
        totals = torch.cat([*self._sums, supervised[:, None]], dim=1)
        if group.size() > 1:
            dist.all_reduce(totals, group=group)
        experts = self._sums.shape[2]
        totals[0] = 0  # the padding
        choices, probabilities, weights = (totals / self._routed_rows[:, None]).split(experts, dim=1)
        self._slopes = self._weight * experts * choices * weights
        return experts * ((choices * probabilities).sum(dim=1) * supervised).sum()

    def _settled_slopes(self) -> Tensor:
        if self._slopes is None:
            raise RuntimeError("backward reached a router before the balance loss was settled")
        return self._slopes


class _Promised(torch.autograd.Function):
    """Stands for a router's part of the loss, of which only the gradient is needed."""

    @staticmethod
    def forward(ctx: Any, probabilities: Tensor, of_row: Tensor, loss: BalanceLoss) -> Tensor:
        ctx.of_row, ctx.loss = of_row, loss
        return probabilities.new_zeros(())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return (grad * ctx.loss._settled_slopes())[ctx.of_row], None, None


class _HandedOn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, loss: BalanceLoss) -> Tensor:
        ctx.loss = loss
        return _joined(output, loss._sums)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad, (ctx.loss._slopes, _) = _parted(grad, ctx.loss._sums.shape)
        return grad, None


class _Received(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, received: Tensor, loss: BalanceLoss) -> Tensor:
        ctx.loss = loss
        hidden, loss._sums = _parted(received, loss._sums.shape)
        return hidden

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _joined(grad, ctx.loss._settled_slopes().expand_as(ctx.loss._sums)), None


def _joined(rows: Tensor, values: Tensor) -> Tensor:
    """Each byte of the fp32 values goes as a number of its own, which 16 bits hold exactly."""
    digits = values.contiguous().flatten().view(torch.uint8).to(rows.dtype)
    return torch.cat([rows, functional.pad(digits, (0, -len(digits) % rows.shape[-1])).view(-1, *rows.shape[1:])])


def _parted(rows: Tensor, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    count = torch.Size(shape).numel() * torch.float32.itemsize
    first = -count // rows.shape[-1]
    return rows[:first], rows[first:].flatten()[:count].to(torch.uint8).view(torch.float32).view(*shape)
