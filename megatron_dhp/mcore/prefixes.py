"""Which models can share a prefix between samples, and a check that no loss falls on shared rows."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from megatron.core.models.gpt import GPTModel
from torch import Tensor, nn

from megatron_dhp.config.dhp import flag_and_key
from megatron_dhp.config.unsupported import balance_losses
from megatron_dhp.errors import DHPError
from megatron_dhp.mcore.attention import DHPAttention
from megatron_dhp.mcore.delta_net import delta_nets_in
from megatron_dhp.mcore.device_batch import running_batch
from megatron_dhp.mcore.patching import is_megatrons
from megatron_dhp.mcore.recompute import foreign_code_in_layers
from megatron_dhp.runtime.device import upload

_RANDOM_OR_COUNTED = {  # by setting, for a model with experts
    "moe_z_loss_coeff": "the experts' z-loss counts every row",
    "moe_router_enable_expert_bias": "the experts' bias counts every row",
    "moe_input_jitter_eps": "the routers' jitter is drawn for every row",
    "moe_router_force_load_balancing": "experts are drawn for every row",
    "moe_router_force_biased": "experts are drawn for every row",
}


def why_not_shareable(model: GPTModel, chunks: Sequence[nn.Module]) -> str | None:
    """What would make results differ if a prefix ran once. `chunks` hold `model`, and its encoder if it has one."""
    config, modules = model.config, [module for chunk in chunks for module in chunk.modules()]
    if delta_nets_in([model]):
        return "the model has gated delta nets"
    if any(isinstance(module, DHPAttention) and module.window for module in modules):
        return "the model has layers with a sliding window"
    if config.mtp_num_layers:
        return "multi-token prediction lets a prompt's last rows see the answer"
    if config.hidden_dropout or any(isinstance(module, nn.Dropout) and module.p for module in modules):
        return "dropout draws a mask for each sample"
    if config.num_moe_experts:
        own_weight: float = getattr(model, "_balance_weight", 0.0)  # of transformers' balance loss, in our models
        if balance_losses(config) or own_weight:
            return "the experts' balance loss counts every row"
        if reason := next((why for name, why in _RANDOM_OR_COUNTED.items() if getattr(config, name, None)), None):
            return reason
    for layer in model.decoder.layers:
        if not all(map(is_megatrons, (*layer._forward_pre_hooks.values(), *layer._forward_hooks.values()))):
            return f"a hook reads layer {layer.layer_number}"
    return foreign_code_in_layers(model)


def guard_shared_rows(language_models: Sequence[GPTModel]) -> None:
    """A script's loss on a shared row would count once for its whole family. Whatever its cause, backward shows it."""
    for model in language_models:
        if model.post_process:
            model.decoder.register_forward_hook(partial(_watch, model))


def _watch(model: GPTModel, decoder: nn.Module, args: object, hidden: object) -> None:
    batch = running_batch()
    if batch is None or not batch.on_host.layout.follows or not (isinstance(hidden, Tensor) and hidden.requires_grad):
        return
    layout, tp = batch.on_host.layout, model.pg_collection.tp
    shared: np.ndarray = np.zeros(layout.rows, bool)
    of_pieces = np.repeat(np.isin(np.arange(len(layout.lengths)), layout.prefixes), layout.local_lengths)
    shared[: len(of_pieces)] = of_pieces
    if model.config.sequence_parallel:
        shared = np.split(shared, tp.size())[tp.rank()]
    hidden.register_hook(partial(_refuse_loss_on, upload(shared, hidden.device)))


def _refuse_loss_on(shared: Tensor, gradient: Tensor) -> None:
    by_row = gradient.flatten(1)
    # NaN compares false: it is what an overflow makes of a zero, and the optimizer skips that step.
    if (shared & ((by_row.amax(1) > 0) | (by_row.amin(1) < 0))).any():
        raise DHPError(
            "the loss falls on rows that the loader's loss_mask left out, and that samples share as their prefix: "
            f"supervise those rows in the loader, or set {flag_and_key('share_prefixes')} to off."
        )
