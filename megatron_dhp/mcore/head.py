"""The output layer and its loss, on supervised rows only and in chunks, so that no logits are kept.

A chunk forms its gradients while its logits exist, for the weights that the loss function is expected to give its rows:
the loss mask, times the loss scale. Backward checks that it did. If not, the chunks run again with the true weights.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from megatron.core import tensor_parallel
from megatron.core.models.gpt import GPTModel
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_dhp.errors import DHPError
from megatron_dhp.mcore.device_batch import DeviceBatch, running_batch
from megatron_dhp.mcore.patching import Patches, is_megatrons
from megatron_dhp.mcore.token_values import add_product, requested_values, values_of_hidden
from megatron_dhp.planner.memory import head_chunk_rows
from megatron_dhp.runtime.device import upload


def use_supervised_head(language_models: Sequence[GPTModel], patches: Patches) -> None:
    """Makes these models skip the logits of unsupervised rows whenever a planned micro-batch asks them for losses."""
    for model in language_models:
        if model.post_process:
            name = "_postprocess" if hasattr(model, "_postprocess") else "forward"  # the latter in a `HybridModel`
            ending = _hand_in_losses if name == "forward" or model.config.mtp_num_layers else _postprocess
            patches.set(model, name, partial(ending, SupervisedHead(model), getattr(model, name)))


def why_full_logits(model: GPTModel) -> str | None:
    """What makes the model's losses other than the cross entropy of a plain product, if anything does."""
    if not model.post_process:
        return None
    layer = model.output_layer
    if type(layer) is not tensor_parallel.ColumnParallelLinear or layer.bias is not None or "forward" in vars(layer):
        return f"its output layer is a {type(layer).__name__} of its own"
    if layer._forward_hooks:
        return "a hook reads its logits"
    if not all(map(is_megatrons, layer._forward_pre_hooks.values())):
        return "a hook reads its output layer's input"
    if layer.gather_output and layer.tp_group.size() > 1:
        return "it gathers its logits over TP"
    if model.config.enable_autocast or getattr(layer, "output_dtype", None) not in (None, model.config.params_dtype):
        return "its logits have another type than its weights"
    ending = "_postprocess" if hasattr(model, "_postprocess") else "forward"
    for name, method in (
        (ending, getattr(type(model), ending)),
        ("_postprocess", vars(model).get("_postprocess", _postprocess)),  # on this model alone
        ("its loss", model.compute_language_model_loss),
    ):
        if not is_megatrons(method):
            return f"the script has replaced {name}"
    return None


def _postprocess(head: "SupervisedHead", original: Callable[..., Tensor], *args: object, **given: Any) -> Tensor:
    if args or (batch := _batch_that_wants_losses(head.model, given)) is None:
        return original(*args, **given)
    return head.losses(given["hidden_states"], given["labels"], given.get("loss_mask"), batch)


def _hand_in_losses(head: "SupervisedHead", original: Callable[..., Tensor], *args: object, **given: Any) -> Tensor:
    """For a method that does more than the output layer, but takes that from its caller."""
    if (batch := _batch_that_wants_losses(head.model, given)) is None:
        return original(*args, **given)

    def losses(*, hidden_states: Tensor, labels: Tensor, loss_mask: Tensor | None, **unused: object) -> Tensor:
        return head.losses(hidden_states, labels, loss_mask, batch)

    return original(*args, **{**given, "output_processor": losses})


def _batch_that_wants_losses(model: GPTModel, given: dict[str, Any]) -> DeviceBatch | None:
    batch, labels = running_batch(), given.get("labels")
    if batch is None or labels is None or given.get("output_processor") or given.get("runtime_gather_output"):
        return None
    return None if labels.shape != (1, batch.rows) or why_full_logits(model) else batch


class _Gradients(NamedTuple):
    hidden: Tensor | None
    weight: Tensor | None


class _Targets(NamedTuple):
    """The supervised rows of one micro-batch."""

    rows: Tensor  # their places among this rank's rows
    labels: Tensor
    weights: Tensor  # their values in the loss mask
    of_rows: int  # how many rows the rank has
    needs_gradient: bool  # overlapped reduction waits for the weight's, also where no row is supervised


class SupervisedHead:
    """Stands in for a model's output layer and loss. All ranks of a TP group make the same calls on it."""

    def __init__(self, model: GPTModel) -> None:
        self.model = model
        # What backward last showed of the loss function. Results do not depend on it, only the work does.
        self.loss_scale: Tensor | float = 1.0
        self.follows_mask = True

    def losses(self, hidden: Tensor, labels: Tensor, loss_mask: Tensor | None, batch: DeviceBatch) -> Tensor:
        """[1, rows], zero where nothing is supervised, from the decoder's output [rows or a TP share, 1, hidden]."""
        supervised, mask = batch.supervised_rows(loss_mask)
        if (request := requested_values()) is not None:
            hidden = self._gather(hidden[:, 0], supervised, request.rows)
            return values_of_hidden(self.model, hidden, self._current_weight(hidden), request)
        return self.losses_at(supervised, hidden, labels, mask, batch)

    def losses_at(
        self, supervised: np.ndarray, hidden: Tensor, labels: Tensor, mask: Tensor, batch: DeviceBatch
    ) -> Tensor:
        """Likewise on these rows, whose losses backward is expected to weigh by `mask`."""
        rows = upload(supervised, hidden.device)
        targets = _Targets(rows, labels[0, rows], mask[0, rows].float(), batch.rows, batch.uses_all_parameters)
        hidden = self._gather(hidden[:, 0], supervised, rows)
        return _ChunkedLosses.apply(hidden, self._current_weight(hidden), self, targets, torch.is_grad_enabled())

    def _gather(self, hidden: Tensor, supervised: np.ndarray, rows: Tensor) -> Tensor:
        """The supervised rows, on every TP rank. Their gradient is summed over the vocabulary's shares."""
        layer = self.model.output_layer
        tp = layer.tp_group
        if tp.size() == 1 or not len(rows):
            return hidden.index_select(0, rows)
        if layer.sequence_parallel:
            first = tp.rank() * len(hidden)
            begin, end = np.searchsorted(supervised, [first, first + len(hidden)]).tolist()
            own = torch.nn.functional.pad(
                hidden.index_select(0, rows[begin:end] - first), (0, 0, begin, len(rows) - end)
            )
            hidden = tensor_parallel.reduce_from_tensor_model_parallel_region(own, tp)
        else:
            hidden = hidden.index_select(0, rows)
        return tensor_parallel.copy_to_tensor_model_parallel_region(hidden, tp)

    def _current_weight(self, hidden: Tensor) -> Tensor:
        """Under --overlap-param-gather a weight is stale until its module is called, so that is, with nothing to do."""
        model, layer = self.model, self.model.output_layer
        weight = (
            model.shared_embedding_or_output_weight() if model.share_embeddings_and_output_weights else layer.weight
        )
        layer.forward = lambda *args, **kwargs: None
        try:
            layer(hidden, weight=weight)
        finally:
            del layer.forward
        return weight

    def run_chunks(
        self, hidden: Tensor, weight: Tensor, labels: Tensor, row_weights: Tensor | None, wanted: Sequence[bool]
    ) -> tuple[Tensor, _Gradients]:
        """Each row's loss; and, given `row_weights`, the `wanted` gradients of the losses' weighted sum."""
        size = head_chunk_rows(*weight.shape)
        wants_hidden, wants_weight = (row_weights is not None and each for each in wanted)
        losses, total = [], None
        of_hidden = torch.empty_like(hidden) if wants_hidden else None
        for first in range(0, len(hidden), size):
            part = slice(first, first + size)
            weights = row_weights[part] if row_weights is not None and any(wanted) else None
            loss, of_logits = self._cross_entropy(hidden[part] @ weight.T, labels[part], weights)
            losses.append(loss)
            if of_logits is not None and of_hidden is not None:
                torch.mm(of_logits, weight, out=of_hidden[part])
            if of_logits is not None and wants_weight:
                total = add_product(total, of_logits.T, hidden[part], more_follow=first + size < len(hidden))
            del of_logits
        return torch.cat(losses), _Gradients(of_hidden, None if total is None else total.to(weight.dtype))

    def _cross_entropy(self, logits: Tensor, labels: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """By the model's own function, which is fused where the job asks for that."""
        with torch.set_grad_enabled(weights is not None):
            logits.requires_grad_(weights is not None)
            scaled = self.model._scale_logits(logits[:, None])
            losses = self.model.compute_language_model_loss(labels[None], scaled)[0]
        if weights is None:
            return losses, None
        return losses.detach(), torch.autograd.grad(losses, logits, weights.to(losses.dtype))[0]


class _ChunkedLosses(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, head: SupervisedHead, targets: _Targets, trains: bool
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        ctx.head, ctx.targets, ctx.formed = head, targets, None
        ctx.main_grad = getattr(weight, "main_grad", None)
        ctx.expected = targets.weights * head.loss_scale
        losses = torch.zeros(1, targets.of_rows, dtype=torch.float32, device=hidden.device)
        if len(hidden):
            ahead = trains and head.follows_mask
            own, gradients = head.run_chunks(
                hidden, weight.detach(), targets.labels, ctx.expected if ahead else None, ctx.needs_input_grad[:2]
            )
            losses[0, targets.rows] = own.float()
            ctx.formed = gradients if ahead else None
        return losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_losses: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, weight), head, targets = ctx.saved_tensors, ctx.head, ctx.targets
        gradients, ctx.formed = ctx.formed, None
        row_weights, elsewhere = of_losses[0, targets.rows], of_losses[0].index_fill(0, targets.rows, 0)
        # The one read from the device. NaN, as from dividing an empty mask by its sum, is no weight.
        as_expected, stray = torch.stack([(row_weights == ctx.expected).all(), (elsewhere.abs() > 0).any()]).tolist()
        if stray:
            raise DHPError(
                "the loss function gives weight to tokens whose loss_mask is 0, and DHP computes no loss for those. "
                "Put your mask into the batch's loss_mask, or pass it to the model as loss_mask."
            )
        if not len(hidden):
            needed = targets.needs_gradient and ctx.needs_input_grad[1]
            return torch.zeros_like(hidden), torch.zeros_like(weight) if needed else None, None, None, None
        if not as_expected:
            gradients, head.loss_scale = None, row_weights[0] / targets.weights[0]
        head.follows_mask = as_expected
        if gradients is None:
            _, gradients = head.run_chunks(
                hidden, weight.detach(), targets.labels, row_weights, ctx.needs_input_grad[:2]
            )
        of_hidden, of_weight = gradients
        fused = head.model.output_layer.gradient_accumulation_fusion
        if fused and ctx.main_grad is not None and of_weight is not None:
            # Once the layer itself has run in a step, as for logits, Megatron drops what autograd brings this weight.
            ctx.main_grad.add_(of_weight)
            of_weight = of_weight.zero_() if targets.needs_gradient else None
        return of_hidden, of_weight, None, None, None
