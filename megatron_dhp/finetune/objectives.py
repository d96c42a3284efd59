"""The forward step and its losses: on the supervised tokens, or DPO's on pairs of a chosen and a rejected answer."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from megatron.core.rerun_state_machine import get_rerun_state_machine
from megatron.training import get_args
from torch import Tensor, nn

from megatron_dhp.engine.model import ModelChunk, language_model_of
from megatron_dhp.mcore.balance import BalanceLoss
from megatron_dhp.mcore.device_batch import DeviceBatch, require_batch
from megatron_dhp.runtime.device import upload

Loss = tuple[Tensor, Tensor, dict[str, Tensor]]  # a sum, what it is to be divided by, and [sum, count] for the log
LossFunction = Callable[[Tensor], Loss]


def token_losses(model: ModelChunk, batch: DeviceBatch, balance: BalanceLoss | None = None) -> Tensor:
    """[1, rows] on the last stage; before it, what the next stage takes."""
    return model(
        batch.tokens,
        batch.position_ids,
        packed_seq_params=batch.pack,
        labels=batch.labels,
        route=batch.route,
        pixels=batch.pixels,
        always_encode=batch.uses_all_parameters,
        balance=balance,
    )


def supervised_step(batches: object, model: ModelChunk) -> tuple[Tensor, LossFunction]:
    batch, unwrapped = require_batch(), language_model_of(model)
    balance = unwrapped.balance_loss(batch.pack)
    output = token_losses(model, batch, balance)
    settle = partial(balance.settle, batch.loss_mask, batch.group, unwrapped.pg_collection.tp) if balance else None
    return output, partial(_supervised_loss, batch.loss_mask, settle)


def _supervised_loss(mask: Tensor, settle_balance: Callable[[], Tensor] | None, losses: Tensor) -> Loss:
    total, count = losses.float().masked_fill(mask == 0, 0).sum(), mask.sum()
    _require_finite(total)
    sums = {"lm loss": total.detach(), **({"load_balancing_loss": settle_balance()} if settle_balance else {})}
    return total, count.int(), {name: torch.stack([value, count]) for name, value in sums.items()}


def sums_by_sample(batch: DeviceBatch, losses: Tensor, samples: int) -> Tensor:
    """[2, samples of the step]: the log-probabilities of this rank's supervised tokens, and their count."""
    mask = batch.loss_mask[0].float()
    values = torch.stack([-losses[0].float().masked_fill(mask == 0, 0), mask])
    of_row = upload(batch.sample_of_row.astype(np.int64) + 1, values.device)  # padding goes to a place of its own
    return values.new_zeros(2, 1 + samples).index_add(1, of_row, values)[:, 1:]


def turn_off_dropout(tower: nn.Module) -> None:
    """That which a checkpoint's config gives it. DPO would take its noise for a difference from the reference."""
    for module in tower.modules():
        for name in ("p",) if isinstance(module, nn.Dropout) else ("dropout", "attention_dropout"):
            if isinstance(getattr(module, name, None), float):
                setattr(module, name, 0.0)


class Preference:
    """DPO's sigmoid loss. A pair is samples 2p and 2p + 1 of a step, and lies in one group."""

    def __init__(self, beta: float) -> None:
        self._beta = beta
        self._reference = np.zeros(0, np.float32)

    def expect(self, reference: np.ndarray) -> None:
        """Takes the reference's log-probability of each sample of the next step. Without one, a pair has no loss."""
        self._reference = reference

    def step(self, batches: object, model: ModelChunk) -> tuple[Tensor, LossFunction]:
        batch = require_batch()
        return token_losses(model, batch), partial(self._loss, batch)

    def _loss(self, batch: DeviceBatch, losses: Tensor) -> Loss:
        """Every member of the group works out its pairs' loss, and passes back the gradient of its own rows."""
        if {number ^ 1 for number in batch.on_host.samples} != set(batch.on_host.samples):
            raise RuntimeError("the plan has parted a pair")
        own = sums_by_sample(batch, losses, len(self._reference))
        whole = own.detach().contiguous().clone()
        if batch.group.size() > 1:
            dist.all_reduce(whole, group=batch.group)
        reference = upload(self._reference, own.device)
        # Other groups' samples have no token here, and nor have those whose media broke.
        counts = ((whole[1] > 0) & reference.isfinite()).view(-1, 2).all(dim=1)
        gains = whole[0] - reference.nan_to_num(0, 0, 0) + (own[0] - own[0].detach())
        chosen, rejected = (self._beta * gains.view(-1, 2)).masked_fill(~counts[:, None], 0).unbind(dim=1)
        margins = chosen - rejected
        of_pairs = torch.nn.functional.softplus(-margins) * counts
        _require_finite(total := of_pairs.sum())
        logged = {"dpo loss": of_pairs, "margin": margins, "accuracy": margins > 0}
        logged |= {"chosen reward": chosen, "rejected reward": rejected}
        once = float(batch.group.rank() == 0)  # Megatron adds up the counts and the reports of all ranks
        count = once * counts.sum()
        reports = {name: torch.stack([once * values.detach().sum(), count]) for name, values in logged.items()}
        return total, count.int(), reports


def _require_finite(loss: Tensor) -> None:
    if get_args().check_for_nan_in_loss_and_grad:
        get_rerun_state_machine().validate_result(
            result=loss,
            rejection_func=lambda loss: ~torch.isfinite(loss),
            message="found NaN or Inf in the local loss",
            tolerance=0.0,
            fatal=True,
        )
