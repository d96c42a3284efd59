"""Low-rank adapters beside Megatron's and Transformer Engine's frozen products.

Every TP rank holds an adapter whole, in peft's shapes, and uses the rows or columns that its share of the product has.
So a checkpoint does not depend on the layout, and TP moves only rows that are as wide as the rank.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

_Output = tuple[Tensor, Tensor | None]  # a product, and the bias that is yet to be added


class Adapter(nn.Module):
    """The two matrices of one of transformers' modules: A [rank, inputs] and B [outputs, rank]."""

    def __init__(self, first: Tensor, outputs: int) -> None:
        super().__init__()
        self.A, self.B = nn.Parameter(first), nn.Parameter(first.new_zeros(outputs, len(first)))

    def forward(self) -> tuple[Tensor, Tensor]:
        """Under --overlap-param-gather a weight is stale until its module is called."""
        return self.A, self.B


class Adaptation:
    """Adds `scale` x B A to the products of a model."""

    def __init__(self, config: TransformerConfig, tp: dist.ProcessGroup, scale: float) -> None:
        self.config, self.tp, self.scale = config, tp, scale

    def adapt_columns(self, product: nn.Module, adapters: Sequence[Adapter], rows: Tensor) -> None:
        """For a product whose outputs TP cuts, and which may fuse several modules.

        `rows` says for each of this rank's outputs which row of the adapters' B it has, counted through them all.
        -1 stands for a module without an adapter.
        """
        rows = rows + 1

        def add(product: nn.Module, inputs: tuple[Tensor, ...], output: _Output) -> _Output:
            nonlocal rows
            firsts, seconds = zip(*(adapter() for adapter in adapters), strict=True)
            low = self._first_product(product, inputs[0], torch.cat(firsts))
            if self.config.sequence_parallel:
                low = tensor_parallel.gather_from_sequence_parallel_region(low, group=self.tp)
            else:
                low = tensor_parallel.copy_to_tensor_model_parallel_region(low, self.tp)
            rows = rows.to(low.device)
            second = nn.functional.pad(torch.block_diag(*seconds), (0, 0, 1, 0)).index_select(0, rows)
            return self._add_second_product(output, low, second)

        product.register_forward_hook(add)
        for adapter in adapters:
            self._reduce_over_tp(adapter.A, is_partial=self.config.sequence_parallel)
            self._reduce_over_tp(adapter.B, is_partial=True)

    def adapt_rows(self, product: nn.Module, adapter: Adapter) -> None:
        """For a product whose inputs TP cuts."""

        def add(product: nn.Module, inputs: tuple[Tensor, ...], output: _Output) -> _Output:
            first, second = adapter()
            low = nn.functional.linear(inputs[0], first.chunk(self.tp.size(), dim=1)[self.tp.rank()])
            if self.config.sequence_parallel:
                low = tensor_parallel.reduce_scatter_to_sequence_parallel_region(low, self.tp)
            else:
                low = tensor_parallel.reduce_from_tensor_model_parallel_region(low, self.tp)
            return self._add_second_product(output, low, second)

        product.register_forward_hook(add)
        self._reduce_over_tp(adapter.A, is_partial=True)
        self._reduce_over_tp(adapter.B, is_partial=self.config.sequence_parallel)

    def _first_product(self, product: nn.Module, hidden: Tensor, first: Tensor) -> Tensor:
        """Transformer Engine keeps the RMS norm inside the product. It is folded in here, to keep no normed copy."""
        if (gain := getattr(product, "layer_norm_weight", None)) is None:
            return nn.functional.linear(hidden, first)
        gain = gain.float() + self.config.layernorm_zero_centered_gamma
        length = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True, dtype=torch.float32)
        shrink = torch.rsqrt(length.square() / hidden.shape[-1] + self.config.layernorm_epsilon)
        return (nn.functional.linear(hidden, (first * gain).to(hidden.dtype)) * shrink).to(hidden.dtype)

    def _add_second_product(self, output: _Output, low: Tensor, second: Tensor) -> _Output:
        result, bias = output
        return torch.addmm(result.flatten(0, -2), low.flatten(0, -2), second.T, alpha=self.scale).view_as(result), bias

    def _reduce_over_tp(self, matrix: nn.Parameter, *, is_partial: bool) -> None:
        """All supported versions of Megatron can average over TP. Scaling makes that a sum."""
        matrix.average_gradients_across_tp_domain = True  # type: ignore[attr-defined]
        if is_partial and (size := self.tp.size()) > 1:
            matrix.register_hook(lambda gradient: gradient * size)


def require_gradient_behind(embedding: nn.Module) -> None:
    """Recompute runs no backward pass for a layer whose input needs no gradient, as that of a frozen embedding."""
    embedding.register_forward_hook(lambda module, inputs, hidden: hidden.detach().requires_grad_())
