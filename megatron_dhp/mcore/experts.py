"""Mixture-of-experts layers under a plan: their routers' losses are those of one rank, and padding has no part in them.

Megatron takes a balance loss over the tokens that share a micro-batch, which a plan would change. Here it is taken over
each sequence that the loader gave, wherever its rows lie, as on one rank with a micro-batch size of 1.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from megatron.core.models.gpt import GPTModel
from megatron.core.num_microbatches_calculator import get_num_microbatches
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor, nn

from megatron_dhp.errors import DHPError
from megatron_dhp.mcore import older_core
from megatron_dhp.mcore.attention import PackSequences, PlannedPack
from megatron_dhp.mcore.layers import blocks_of, layers_of
from megatron_dhp.mcore.patching import Call, Hook, Patches


def prepare_experts(config: TransformerConfig, language_models: Sequence[GPTModel], patches: Patches) -> None:
    """Makes a model's routers, if it has any, follow planned packs."""
    if config.num_moe_experts is None:
        return
    spread = config.expert_model_parallel_size * config.expert_tensor_parallel_size
    if config.moe_token_dispatcher_type == "allgather" and spread > 1:
        raise DHPError(
            "the allgather token dispatcher needs as many tokens on every rank, and a plan gives each its own "
            "number: set moe_token_dispatcher_type to alltoall."
        )
    if config.expert_tensor_parallel_size != config.tensor_model_parallel_size:
        _require_own_reduction(config, language_models)
    patches.apply([*_HOOKS, *older_core.ROUTER_HOOKS])
    for block in (block for model in language_models for block in blocks_of(model)):
        block.register_forward_pre_hook(_mask_padding, with_kwargs=True)
        for layer in layers_of(block):
            for router in (module for module in layer.modules() if isinstance(module, TopKRouter)):
                layer.register_forward_pre_hook(partial(_note_pack, router), with_kwargs=True)
                layer.register_forward_hook(partial(_note_pack_again_in_backward, router))


def _require_own_reduction(config: TransformerConfig, language_models: Sequence[GPTModel]) -> None:
    """Without expert parallelism, older versions sum experts' gradients over the dense layers' replicas."""
    parameters = (entry for model in language_models for entry in model.named_parameters())
    if any(".experts." in name and getattr(parameter, "allreduce", True) for name, parameter in parameters):
        raise DHPError(
            f"expert_tensor_parallel_size is {config.expert_tensor_parallel_size} and tensor_model_parallel_size "
            f"{config.tensor_model_parallel_size}, and this megatron-core would then sum the experts' gradients over "
            "the wrong ranks: make them equal, or set expert_model_parallel_size above 1."
        )


# Megatron hands a router no pack, and recomputes it after later micro-batches have passed through.
_pack_at: WeakKeyDictionary[TopKRouter, PlannedPack] = WeakKeyDictionary()


def _note_pack(router: TopKRouter, layer: nn.Module, args: object, kwargs: dict[str, Any]) -> None:
    if isinstance(pack := kwargs.get("packed_seq_params"), PlannedPack):  # or else the layer's attention refuses
        _pack_at[router] = pack


def _note_pack_again_in_backward(router: TopKRouter, layer: nn.Module, args: object, output: Sequence[Tensor]) -> None:
    pack = _pack_at[router]
    if output[0].requires_grad:
        output[0].register_hook(lambda grad: _pack_at.__setitem__(router, pack))


def _mask_padding(decoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
    """Here and not at the model, which cuts the mask for sequence parallelism on its first stage only."""
    pack = kwargs.get("packed_seq_params")
    if not isinstance(pack, PlannedPack) or pack.padding is None:
        return None
    groups: Any = decoder.pg_collection
    return args, {**kwargs, "padding_mask": _own_rows(pack.padding, decoder.config, groups.tp)[None]}


def _own_rows(column: Tensor, config: TransformerConfig, tp: dist.ProcessGroup) -> Tensor:
    return column.chunk(tp.size())[tp.rank()] if config.sequence_parallel else column


def _balance(
    kind: str,
    name: str,
    original: Callable[..., Tensor],
    router: TopKRouter,
    probs: Tensor,
    scores: Tensor,
    chosen: Tensor,
    *args: object,
    **kwargs: object,
) -> Tensor:
    """The Switch Transformer's loss: each row's scores, weighted by how often its sequence chose each expert."""
    if router not in _pack_at or not (weight := router.get_aux_loss_coeff(kind)):
        return original(router, probs, scores, chosen, *args, **kwargs)
    sequences, of_row = _sequences_at(router)
    experts = scores.shape[1]
    counts = torch.zeros(len(sequences.tokens), experts, dtype=torch.int32, device=scores.device)
    counts.index_add_(0, of_row, chosen.int())
    for group in (_pack_at[router].cp_group, *([router.tp_group] if router.config.sequence_parallel else [])):
        if group.size() > 1:
            dist.all_reduce(counts, group=group)
    load = counts * (experts / router.topk) / sequences.tokens[:, None]
    return _attach(router, probs, name, weight / _repeats(router), (scores.float() * load[of_row]).sum(dim=1))


def _route(
    original: Callable[..., tuple[Tensor, Tensor]], router: TopKRouter, logits: Tensor, *args: object, **kwargs: object
) -> tuple[Tensor, Tensor]:
    probs, chosen = original(router, logits, *args, **kwargs)
    if router in _pack_at and (balance := _pack_at[router].balance):
        probs = balance.attach(probs, logits, router.topk, _sequences_at(router)[1])
    return probs, chosen


def _z_loss(
    original: Callable[..., Tensor], router: TopKRouter, logits: Tensor, *args: object, **kwargs: object
) -> Tensor:
    weight = router.config.moe_z_loss_coeff
    if router not in _pack_at or weight is None or not (router.training and torch.is_grad_enabled()):
        return original(router, logits, *args, **kwargs)
    return _attach(router, logits, "z_loss", weight, logits.float().logsumexp(dim=1).square())


def _repeats(router: TopKRouter) -> int:
    """How often one pass runs it. Megatron divides a balance loss by that, and of the z-loss only what it logs."""
    repeated = getattr(router, "is_mtp_layer", False) and router.config.mtp_use_repeated_layer
    return router.config.mtp_num_layers if repeated else 1


def _sequences_at(router: TopKRouter) -> tuple[PackSequences, Tensor]:
    """The pack's sequences, and that of each row which reaches this router."""
    if (sequences := _pack_at[router].sequences) is None:
        raise RuntimeError("a router was run on a pack that no step made")
    return sequences, _own_rows(sequences.of_row, router.config, router.tp_group)


def _attach(router: TopKRouter, carrier: Tensor, name: str, weight: float, by_row: Tensor) -> Tensor:
    """Has backward through `carrier` take in these rows' losses, and logs their mean over the step's sequences."""
    sequences, of_row = _sequences_at(router)
    by_row, config, layer = by_row.masked_fill(of_row == 0, 0), router.config, router.layer_number
    if getattr(router, "is_mtp_layer", False):  # it is logged after the decoder's
        layer = router._get_metric_layer_number()
    # The log sums over `tp_cp_group`, and then takes the mean over replicas and the micro-batches that the host counts.
    parts = get_num_microbatches() * router.tp_dp_cp_group.size() // router.tp_cp_group.size()
    share = (by_row.detach() / sequences.tokens[of_row]).sum() * (parts / sequences.in_step / _repeats(router))
    older_core.log_router_loss(name, share, layer, config.num_layers + (config.mtp_num_layers or 0), router.tp_cp_group)
    return MoEAuxLossAutoScaler.apply(carrier, weight * by_row.sum())  # divided later by the step's tokens


_ROUTER, _BY_PLAN = f"{TopKRouter.__module__}:TopKRouter", "it would depend on the plan"
_BALANCE = ("probs", "scores_for_aux_loss", "routing_map")
_HOOKS = (
    Hook(f"{_ROUTER}._apply_aux_loss", partial(_balance, "aux_loss", "load_balancing_loss"), _BY_PLAN, _BALANCE),
    Hook(
        f"{_ROUTER}._apply_seq_aux_loss",
        partial(_balance, "seq_aux_loss", "seq_load_balancing_loss"),
        _BY_PLAN,
        _BALANCE,
    ),
    Hook(f"{_ROUTER}.routing", _route, "it has no balance loss over all layers", ("logits",)),
    Hook(f"{_ROUTER}.apply_z_loss", _z_loss, "it would log an idle rank's loss as 0", ("logits",)),
)
