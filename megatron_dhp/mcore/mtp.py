"""Multi-token prediction under a plan, with the gradients that Megatron gives a whole step as one pack on one rank.

Megatron shifts tokens by the static layout, and weighs each depth's loss by counts of the micro-batch. Here a shift
follows the pack's layout and stops at each sample's end, and the counts are those of the step.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import multi_token_prediction as megatron_mtp
from torch import Tensor, nn

from megatron_dhp.errors import DHPError
from megatron_dhp.mcore.attention import PlannedPack
from megatron_dhp.mcore.device_batch import DeviceBatch, require_batch, running_batch
from megatron_dhp.mcore.features import move_rows
from megatron_dhp.mcore.head import SupervisedHead, why_full_logits
from megatron_dhp.mcore.installed import require_core
from megatron_dhp.mcore.patching import Call, Hook, Patches, bind


def prepare_prediction(language_models: Sequence[GPTModel], patches: Patches) -> None:
    """Leaves models without such layers alone."""
    for model in (model for model in language_models if model.config.mtp_num_layers):
        require_core((0, 21), "multi-token prediction")
        if model.mtp_process != model.post_process:
            raise DHPError(
                f"mtp_num_layers is {model.config.mtp_num_layers}, but those layers are not on the stage that has the "
                "loss: build them there, at the end of pipeline_model_parallel_layout, or set it to 0."
            )
        if model.mtp_process:
            losses = partial(_attach_losses, _PredictionHead(model))
            target = f"{megatron_mtp.__name__}:process_mtp_loss"
            patches.apply([_SHIFT_HOOK, Hook(target, losses, "it divides by a micro-batch's counts", _LOSS_PARAMETERS)])
            patches.set(model.mtp, "prepare_cp_layout", partial(_keep_layout, model.mtp.prepare_cp_layout))
            model.mtp.register_forward_pre_hook(_check_inputs, with_kwargs=True)


def _keep_layout(original: Callable[..., Any], *, packed_seq_params: object, **others: object) -> Any:
    """No rows move between layouts. Core would ask a pack for a group of TP x CP to do that."""
    return replace(original(packed_seq_params=None, **others), packed_seq_params=packed_seq_params)


def _check_inputs(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
    if not isinstance(kwargs.get("packed_seq_params"), PlannedPack):
        return None
    for name in ("decoder_input", "mtp_input_mask"):
        if kwargs.get(name) is not None:
            raise DHPError(
                f"the model was given {name}, with which its multi-token prediction would depend on the plan: give "
                "it tokens alone, or set mtp_num_layers to 0."
            )
    return args, {**kwargs, "padding_mask": None}  # routers take theirs from the pack


def _roll(original: Callable[..., object], *args: object, **kwargs: object) -> object:
    given = bind(original, args, kwargs).arguments
    if not isinstance(given["packed_seq_params"], PlannedPack) or given["tensor"] is None:
        return original(*args, **kwargs)
    shifted = _shift(given["tensor"], require_batch(), given["dims"])
    return shifted, shifted.sum() if given["return_sum"] else None


def _shift(values: Tensor, batch: DeviceBatch, axis: int = -1) -> Tensor:
    """Each row gets the next token's value, or zero at its sample's end. Every member of the group calls it."""
    return move_rows(values.movedim(axis, 0), batch.shift_route, batch.rows, batch.group).movedim(0, axis).contiguous()


class _PredictionHead(SupervisedHead):
    """The output layer for all depths. It also counts the rows whose most likely token is the label, for the log."""

    hits: Tensor | None = None

    def losses_and_hits(
        self, hidden: Tensor, labels: Tensor, mask: Tensor, scale: float, batch: DeviceBatch
    ) -> tuple[Tensor, Tensor]:
        """Each row's plain loss, whose weight in backward is to be `mask * scale`."""
        self.hits = hits = torch.zeros((), device=hidden.device)
        try:
            if why_full_logits(self.model) is None:
                return self.losses_at(np.flatnonzero(mask.cpu().numpy()), hidden, labels, mask * scale, batch), hits
            model = self.model
            tied = model.shared_embedding_or_output_weight() if model.share_embeddings_and_output_weights else None
            logits = model._scale_logits(model.output_layer(hidden, weight=tied, runtime_gather_output=False)[0])
            self._count_hits(logits, labels, mask)
            return model.compute_language_model_loss(labels, logits), hits
        finally:
            self.hits = None  # backward may run the chunks again

    def _cross_entropy(self, logits: Tensor, labels: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor | None]:
        self._count_hits(logits[:, None], labels[None], torch.ones_like(labels[None]))
        return super()._cross_entropy(logits, labels, weights)

    def _count_hits(self, logits: Tensor, labels: Tensor, mask: Tensor) -> None:
        if self.hits is not None:
            self.hits += megatron_mtp._compute_mtp_acceptance_counts(logits, labels, mask, self.model.tp_group)[0]


def _attach_losses(head: _PredictionHead, original: Callable[..., Tensor], *args: object, **kwargs: object) -> Tensor:
    """The decoder's output, through which backward takes in the loss of every depth."""
    given, config = bind(original, args, kwargs).arguments, head.model.config
    if (batch := running_batch()) is None or given["output_layer"] is not head.model.output_layer:
        return original(*args, **kwargs)
    hidden, *predictions = given["hidden_states"].chunk(1 + config.mtp_num_layers)
    if given["main_hidden_states"] is not None:
        hidden = given["main_hidden_states"]
    if not given["is_training"]:  # evaluation reports none of them
        return hidden
    labels, mask, sums = given["labels"], given["loss_mask"], batch.step_mask_sums
    if labels is None or mask is None or not batch.is_loaders_mask(mask):
        raise DHPError(
            "multi-token prediction weighs its losses by the whole step's loss mask, as the loader gave it: pass the "
            "model the batch's labels and its unchanged loss_mask, and make any change to the mask in the dataset."
        )
    for depth, prediction in enumerate(predictions):
        labels, mask = _shift(labels, batch), _shift(mask, batch)
        scale = config.mtp_loss_scaling_factor / config.mtp_num_layers * config.mtp_ce_loss_weight
        if sums and not config.mtp_normalize_loss_by_main_tokens:  # the step is later divided by `sums[0]`
            scale *= sums[0] / max(1.0, sums[1 + depth])
        losses, hits = head.losses_and_hits(prediction, labels, mask, scale, batch)
        hidden = megatron_mtp.MTPLossAutoScaler.apply(hidden, losses * (mask * scale))
        if sums:  # calibration's trials belong to no step
            total = (losses.detach() * mask).sum()
            megatron_mtp.MTPLossLoggingHelper.save_metrics_to_tracker(
                config.mtp_ce_loss_weight * total,
                hits,
                mask.count_nonzero(),
                depth,
                config.mtp_num_layers,
                avg_group=given["metric_avg_group"],
                num_tokens=mask.sum(),
                ce_loss=total,
            )
    return hidden


_LOSS_PARAMETERS = (
    *("hidden_states", "main_hidden_states", "labels", "loss_mask"),
    *("output_layer", "is_training", "metric_avg_group"),
)
_SHIFT_HOOK = Hook(
    f"{megatron_mtp.__name__}:roll_tensor",
    _roll,
    "it would take padding for tokens",
    ("tensor", "dims", "packed_seq_params", "return_sum"),
)
