"""Log-probabilities and entropies of supervised rows, in chunks, for losses that are known only afterwards.

Backward forms each chunk's logits again. It needs no other rank, as each row's normaliser and entropy are kept.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core.models.gpt import GPTModel
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_dhp.planner.memory import head_chunk_rows

_NO_WORD = -1e30  # a logit without probability, whose product with that is still 0
_VOCABULARY_PARTS = 8  # a 16-bit product is added to the fp32 gradient in parts, to need no second copy of it


class ValueRequest(NamedTuple):
    """The supervised rows of one micro-batch."""

    rows: Tensor
    labels: Tensor
    temperatures: Tensor
    words: int  # the vocabulary without the rows that pad it
    entropy: bool
    needs_gradient: bool  # overlapped reduction waits for the weight's, also where no row is supervised


_request: ContextVar[ValueRequest | None] = ContextVar("request", default=None)


@contextlib.contextmanager
def asking_for(request: ValueRequest) -> Iterator[None]:
    """Inside, the supervised head answers with these rows' values in place of every row's loss."""
    token = _request.set(request)
    try:
        yield
    finally:
        _request.reset(token)


def requested_values() -> ValueRequest | None:
    return _request.get()


def values_of_hidden(model: GPTModel, hidden: Tensor, weight: Tensor, request: ValueRequest) -> Tensor:
    """fp32 [2, rows]: log-probabilities, and entropies or zeros. Every TP rank has all rows of `hidden`."""
    return _Values.apply(hidden, weight, model._scale_logits, model.output_layer.tp_group, request)


def values_of_logits(logits: Tensor, tp: dist.ProcessGroup | None, request: ValueRequest) -> Tensor:
    """Likewise from an output layer of the model's own. `tp` shares the vocabulary, if anything does."""
    return _Values.apply(logits, None, lambda scaled: scaled, tp, request)


class _Values(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        weight: Tensor | None,
        scale: Callable[[Tensor], Tensor],
        tp: dist.ProcessGroup | None,
        request: ValueRequest,
    ) -> Tensor:
        ctx.chunks = chunks = partial(_chunks, scale=scale, tp=tp, request=request)
        ctx.request, ctx.scale = request, scale
        # Over this rank's words: the log of the sum of exponentials, the label's logit, and the mean logit.
        own = torch.zeros(3, len(inputs), dtype=torch.float32, device=inputs.device)
        for part, logits, labels, is_ours in chunks(inputs, weight):
            own[0, part] = logits.logsumexp(dim=1)
            own[1, part] = logits.gather(1, labels)[:, 0] * is_ours
            if request.entropy:
                own[2, part] = logits.softmax(dim=1).mul_(logits).sum(dim=1)
        shares = own[None]
        if tp is not None and tp.size() > 1 and len(inputs):
            shares = own.new_empty(tp.size(), *own.shape)
            dist.all_gather(list(shares), own, group=tp)
        normaliser = shares[:, 0].logsumexp(dim=0)
        mean = (shares[:, 0].softmax(dim=0) * shares[:, 2]).sum(dim=0)
        ctx.save_for_backward(inputs, weight, normaliser, mean)
        return torch.stack([shares[:, 1].sum(dim=0) - normaliser, (normaliser - mean) * request.entropy])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_values: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight, normaliser, mean), request = ctx.saved_tensors, ctx.request
        of_inputs, total = torch.zeros_like(inputs), None
        slopes = of_values * (ctx.scale(torch.ones_like(request.temperatures)) / request.temperatures)
        for part, logits, labels, is_ours in ctx.chunks(inputs, weight):
            of_label, of_entropy = slopes[:, part, None]
            found = (logits - normaliser[part, None]).exp_()
            if request.entropy:
                found = logits.sub_(mean[part, None]).mul_(found).mul_(-of_entropy).addcmul_(found, -of_label)
            else:
                found.mul_(-of_label)
            del logits
            found = found.scatter_add_(1, labels, of_label * is_ours[:, None]).to(inputs.dtype)
            if weight is None:
                of_inputs[part] = found
                continue
            torch.mm(found, weight, out=of_inputs[part])
            if ctx.needs_input_grad[1]:
                total = add_product(total, found.T, inputs[part], more_follow=part.stop < len(inputs))
        if total is None and ctx.needs_input_grad[1] and request.needs_gradient:
            total = torch.zeros_like(weight)
        return of_inputs, None if total is None else total.to(weight.dtype), None, None, None


def _chunks(
    inputs: Tensor,
    weight: Tensor | None,
    scale: Callable[[Tensor], Tensor],
    tp: dist.ProcessGroup | None,
    request: ValueRequest,
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """Some rows, their tempered logits in fp32, their labels' columns, and whether those are on this rank."""
    width = inputs.shape[1] if weight is None else len(weight)
    first = 0 if tp is None else tp.rank() * width
    size = max(1, head_chunk_rows(width, inputs.shape[1]) // 2)  # twice as many copies as a plain loss has
    for start in range(0, len(inputs), size):
        part = slice(start, start + size)
        logits = scale(inputs[part] if weight is None else inputs[part] @ weight.T).float()
        logits = logits / request.temperatures[part, None]
        logits[:, max(0, request.words - first) :] = _NO_WORD
        columns = request.labels[part] - first
        yield part, logits, columns.clamp(0, width - 1)[:, None], (columns >= 0) & (columns < width)


def add_product(total: Tensor | None, left: Tensor, right: Tensor, *, more_follow: bool) -> Tensor:
    """A sum over chunks, in at least fp32 if it has several terms."""
    if total is None:
        if not more_follow or left.itemsize >= 4:
            return left @ right
        total = torch.zeros(len(left), right.shape[1], dtype=torch.float32, device=left.device)
    if total.dtype == left.dtype:
        return total.addmm_(left, right)
    for some_total, some_left in zip(total.chunk(_VOCABULARY_PARTS), left.chunk(_VOCABULARY_PARTS), strict=True):
        some_total.add_(some_left @ right)
    return total
