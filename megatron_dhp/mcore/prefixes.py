"""Which models can share a prefix between samples, and checks that no loss falls on what is shared."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import cast

import numpy as np
from megatron.core.models.gpt import GPTModel
from torch import Tensor, nn
from torch.autograd.graph import Node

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
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)
_DROPOUT_RATES = ("hidden_dropout", "dropout", "drop_prob")  # in Megatron's layers, torch's attention, timm's DropPath
_DECODER_OUTPUT = "megatron_dhp.decoder_output"  # marks a node of the graph


def why_not_shareable(model: GPTModel, chunks: Sequence[nn.Module]) -> str | None:
    """What would make results differ if a prefix ran once. `chunks` hold `model`, and its encoder if it has one."""
    config, modules = model.config, [module for chunk in chunks for module in chunk.modules()]
    if delta_nets_in([model]):
        return "the model has gated delta nets"
    if any(isinstance(module, DHPAttention) and module.window for module in modules):
        return "the model has layers with a sliding window"
    if config.mtp_num_layers:
        return "multi-token prediction lets a prompt's last rows see the answer"
    if config.hidden_dropout or any(map(_drops, modules)):
        return "dropout draws a mask for each sample"
    if config.num_moe_experts:
        own_weight: float = getattr(model, "_balance_weight", 0.0)  # of transformers' balance loss, in our models
        if balance_losses(config) or own_weight:
            return "the experts' balance loss counts every row"
        if reason := next((why for name, why in _RANDOM_OR_COUNTED.items() if getattr(config, name, None)), None):
            return reason
    for layer in model.decoder.layers:
        if _has_scripts_hook(layer):
            return f"a hook reads layer {layer.layer_number}"
    return foreign_code_in_layers(model) or _hook_before_decoder(model, modules)


def _drops(module: nn.Module) -> bool:
    rates = (vars(module).get(name) for name in (("p",) if isinstance(module, _DROPOUTS) else _DROPOUT_RATES))
    return any(isinstance(rate, float) and rate > 0 for rate in rates)


def _has_scripts_hook(module: nn.Module) -> bool:
    return not all(map(is_megatrons, (*module._forward_pre_hooks.values(), *module._forward_hooks.values())))


def _hook_before_decoder(model: GPTModel, modules: Sequence[nn.Module]) -> str | None:
    """Such as one that adds noise to the embeddings."""
    for module in modules:
        is_head = module is getattr(model, "output_layer", None)
        if _has_scripts_hook(module) and not is_head and model.decoder not in module.modules():
            return f"a hook reads the model's {type(module).__name__}"
    return None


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
    if hidden.grad_fn is not None:
        _notes(hidden.grad_fn)[_DECODER_OUTPUT] = True


def _refuse_loss_on(shared: Tensor, gradient: Tensor) -> None:
    by_row = gradient.flatten(1)
    # NaN compares false: it is what an overflow makes of a zero, and the optimizer skips that step.
    if (shared & ((by_row.amax(1) > 0) | (by_row.amin(1) < 0))).any():
        raise DHPError(
            "the loss falls on rows that the loader's loss_mask left out, and that samples share as their prefix: "
            f"supervise those rows in the loader, or set {flag_and_key('share_prefixes')} to off."
        )


def guard_terms_around_decoder(loss: Tensor) -> None:
    """With a prefix, has backward refuse a term on the decoder's inputs, such as an encoder's features."""
    after = list(_graph_below([loss.grad_fn], ends_at_decoder=True))
    if not (outputs := [node for node in after if _DECODER_OUTPUT in _notes(node)]):
        return
    # Nodes are numbered as they are made, and weights come last. Mostly none is older, and the model's graph is spared.
    newest = max(node._sequence_nr() for node in outputs)
    if all(node._sequence_nr() > newest for node in after if node not in outputs):
        return
    before = {node for node in _graph_below(outputs) if node._sequence_nr() < newest}.difference(outputs)
    for node in set(after).difference(before, outputs):
        if places := [place for place, (source, _) in enumerate(node.next_functions) if source in before]:
            node.register_hook(partial(_refuse_term, places))


def _notes(node: Node) -> dict[str, bool]:
    return cast(dict[str, bool], node.metadata)  # torch declares this attribute as a method


def _graph_below(roots: Iterable[Node | None], *, ends_at_decoder: bool = False) -> Iterator[Node]:
    waiting, seen = list(roots), set[Node]()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            yield node
            if not (ends_at_decoder and _DECODER_OUTPUT in _notes(node)):
                waiting += (source for source, _ in node.next_functions)


def _refuse_term(places: Sequence[int], gradients: Sequence[Tensor | None], unused: object) -> None:
    """A term of 0, which only ties an encoder into backward, is none."""
    if any((gradient := gradients[place]) is not None and (gradient.abs() > 0).any() for place in places):
        raise DHPError(
            "the loss has a term on embeddings or an encoder's features, and samples of this step share theirs, so "
            f"it would count once for all of them: set {flag_and_key('share_prefixes')} to off."
        )
