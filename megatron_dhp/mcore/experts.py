"""Mixture-of-experts layers under a plan: padding stays out of their statistics, and no static group enters them."""

from collections.abc import Sequence
from typing import Any

from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.router import TopKRouter

from megatron_dhp.errors import DHPError
from megatron_dhp.mcore import older_core
from megatron_dhp.mcore.attention import PlannedPack
from megatron_dhp.mcore.patching import Patches

_BALANCING_LOSSES = ("aux_loss", "seq_aux_loss", "global_aux_loss")


def prepare_experts(config: TransformerConfig, language_models: Sequence[GPTModel], patches: Patches) -> None:
    """Makes a model's routers, if it has any, count the real tokens of planned packs."""
    if config.num_moe_experts is None:
        return
    spread = config.expert_model_parallel_size * config.expert_tensor_parallel_size
    if config.moe_token_dispatcher_type == "allgather" and spread > 1:
        raise DHPError(
            "the allgather token dispatcher needs as many tokens on every rank, and a plan gives each its own "
            "number: set moe_token_dispatcher_type to alltoall."
        )
    patches.apply(older_core.ROUTER_HOOKS)
    for model in language_models:
        model.decoder.register_forward_pre_hook(_mask_padding, with_kwargs=True)
        for router in model.modules():
            if isinstance(router, TopKRouter):
                # Static CP peers hold unrelated packs now.
                router.tp_cp_group = router.tp_group


def expert_warnings(config: TransformerConfig) -> list[str]:
    kinds, weights = (
        _listed(getattr(config, f"moe_{name}")) for name in ("router_load_balancing_type", "aux_loss_coeff")
    )
    used = [kind for kind, weight in zip(kinds, weights, strict=False) if kind in _BALANCING_LOSSES and weight]
    if config.num_moe_experts is None or not used:
        return []
    return [
        f"warning: the MoE auxiliary loss ({', '.join(used)}) balances the tokens that share a micro-batch, so it "
        "depends on the plan, and gradients differ from those without DHP. With --moe-aux-loss-coeff 0 they match."
    ]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _mask_padding(decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Here and not at the model, which cuts the mask for sequence parallelism on its first stage only."""
    params = kwargs.get("packed_seq_params")
    if not isinstance(params, PlannedPack) or params.padding is None:
        return None
    mask, tp = params.padding, decoder.pg_collection.tp
    if decoder.config.sequence_parallel:
        mask = mask.chunk(tp.size())[tp.rank()]
    return args, {**kwargs, "padding_mask": mask[None]}
