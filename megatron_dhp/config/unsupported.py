"""Megatron features that DHP cannot honour. Each is refused at start-up, since it would train wrongly or hang."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from megatron_dhp.config.refusals import Refusal, flag


@dataclass(frozen=True)
class Unsupported:
    name: str  # in Megatron's arguments or its TransformerConfig
    reason: str
    kind: type = bool  # of the flag's value; bool for a switch
    allowed: tuple[str, ...] = ()  # besides whatever is false
    remedy: str = "drop it"
    unless: Callable[[object], bool] = lambda settings: False  # some of its uses work

    @property
    def flag(self) -> str:
        return flag(self.name)


_OWN_PLAN = "Megatron's own dynamic context parallelism would form a second set of groups"
_GRAPHS = "CUDA graphs replay fixed shapes and groups, and DHP changes both every micro-batch"
_MIXING = "its layers mix tokens outside attention and gated delta nets, and would see only a rank's share of a sample"
_OWN_LAYERS = "use only G (gated delta net), * (attention), - (MLP) and E (experts)"
_CHECKPOINTS_LAYERS = "pretrain_vlm.py builds only the layers that transformers' model of {hf_model} has"
_PREDICTION = "that kind of multi-token prediction has not been shown to match under DHP"
_ZIGZAG = "DHP deals tokens in the zigzag layout"
_FSDP = "FSDP gathers parameters in every micro-batch, and has not been shown to match under DHP"
_SCALING = "its scaling factors depend on which tokens share a micro-batch, so gradients would depend on the plan"
_LOGITS = "the attention kernels do not report the largest logit"
_SHARDED_WEIGHTS = "weights in shards above the TP size have not been shown to match under DHP"
_DROPPING = "which tokens an expert drops would depend on the plan"
_WINDOW = "give the number of earlier tokens and 0, such as 127,0"
_SOFTMAXES = ("vanilla", "off-by-one", "learnable")


def _looks_back(settings: object) -> bool:
    size = getattr(settings, "window_size", None)
    if isinstance(size, int) and hasattr(settings, "interleaved_attn_pattern"):  # Bridge's Gemma 3
        return size > 0
    return re.fullmatch(r"[(\[]? *(\d+|-1) *, *0 *[)\]]?", str(size)) is not None  # as typed, or as parsed


def _has_positive_cap(settings: object) -> bool:
    return 0 < getattr(settings, "attn_logit_softcapping", 0) < math.inf


def _layer_pattern(settings: object) -> str | None:
    return getattr(settings, "hybrid_layer_pattern", None) or getattr(settings, "hybrid_override_pattern", None)


def _builds_its_own_model(settings: object) -> bool:
    return not getattr(settings, "hf_model", None)


def _has_known_layers(settings: object) -> bool:
    return set(str(_layer_pattern(settings))) <= set("G*-E|/")


def _predicts_by_known_layers(settings: object) -> bool:
    return set(getattr(settings, "mtp_hybrid_override_pattern", "")) <= set("G*-E")


def _names_its_layers(settings: object) -> bool:
    """A `TransformerConfig` never holds the pattern: there the built layers are checked."""
    return bool(_layer_pattern(settings)) or not hasattr(settings, "hybrid_override_pattern")


UNSUPPORTED = (
    Unsupported("dynamic_context_parallel", _OWN_PLAN),
    Unsupported("hybrid_context_parallel", _OWN_PLAN),
    Unsupported("sequence_packing_scheduler", "DHP packs the samples itself", str),
    Unsupported("cuda_graph_impl", _GRAPHS, str, ("none",)),
    Unsupported("enable_cuda_graph", _GRAPHS),
    Unsupported("external_cuda_graph", _GRAPHS),
    Unsupported("attention_dropout", "the attention kernels have no dropout", float, remedy="set it to 0"),
    Unsupported("window_size", "a sliding window must end at its own token", str, remedy=_WINDOW, unless=_looks_back),
    Unsupported("softmax_type", "it is no known softmax", str, _SOFTMAXES, f"use one of {', '.join(_SOFTMAXES)}"),
    Unsupported("attn_logit_softcapping", "a cap must be a positive number", float, unless=_has_positive_cap),
    Unsupported("qk_clip", _LOGITS),
    Unsupported("log_max_attention_logit", _LOGITS),
    Unsupported("multi_latent_attention", _CHECKPOINTS_LAYERS, unless=_builds_its_own_model),
    Unsupported("attention_cp_layout", _ZIGZAG, str, ("zigzag",)),
    Unsupported("linear_cp_layout", _ZIGZAG, str, ("zigzag",)),
    Unsupported("experimental_attention_variant", _MIXING, str, ("gdn", "gated_delta_net"), "use gdn, or drop it"),
    Unsupported("hybrid_layer_pattern", _MIXING, str, remedy=_OWN_LAYERS, unless=_has_known_layers),
    Unsupported("hybrid_override_pattern", _MIXING, str, remedy=_OWN_LAYERS, unless=_has_known_layers),
    Unsupported("is_hybrid_model", _MIXING, remedy="give {hybrid_layer_pattern}", unless=_names_its_layers),
    Unsupported("moe_shortcut_connection", "layers that run side by side have not been shown to match under DHP"),
    Unsupported("mtp_num_layers", _CHECKPOINTS_LAYERS, int, unless=_builds_its_own_model),
    Unsupported("mtp_hsm", "the states that it draws for a token would depend on the plan"),
    Unsupported("mtp_kl_loss_weight", _PREDICTION, float, remedy="set it to 0"),
    Unsupported("mtp_detach_heads", _PREDICTION),
    Unsupported("freeze_base_model_for_mtp", _PREDICTION),
    Unsupported("mtp_hybrid_override_pattern", _MIXING, str, remedy=_OWN_LAYERS, unless=_predicts_by_known_layers),
    Unsupported("enable_mhc_connections", "several residual streams have not been shown to match under DHP"),
    Unsupported("use_torch_fsdp2", _FSDP),
    Unsupported("use_megatron_fsdp", _FSDP),
    Unsupported("fp8", _SCALING, str),
    Unsupported("fp4", _SCALING, str),
    Unsupported("tp_comm_overlap", "its buffers have the size of a static sequence"),
    Unsupported("defer_embedding_wgrad_compute", "it needs micro-batches of one size"),
    Unsupported("overlap_moe_expert_parallel_comm", "its schedule runs two micro-batches inside one forward step"),
    Unsupported("moe_expert_capacity_factor", _DROPPING, float),
    Unsupported("moe_expert_rank_capacity_factor", _DROPPING, float),
    Unsupported("full_validation", "its count of batches assumes static ranks", remedy="use {eval_iters}"),
    Unsupported("multiple_validation_sets", "it needs {full_validation}", remedy="blend the sets into one"),
)

_CACHED_LOGITS = "the stored logits follow Megatron's static micro-batches"
UNSUPPORTED_IN_SCRIPTS = (  # Megatron-LM's alone; recipes have no key for them
    Unsupported("use_legacy_models", "their attention cannot be replaced"),
    Unsupported("perform_rl_step", "reinforcement learning builds its own batches"),
    Unsupported("inprocess_restart", "DHP's groups and threads are not rebuilt in a running process"),
    Unsupported("logits_load_dir", _CACHED_LOGITS, str),
    Unsupported("logits_save_dir", _CACHED_LOGITS, str),
    Unsupported("export_kd_teacher_load", "a teacher's layers have not been shown to match under DHP", str),
)

_ROUTING = "a token's experts would depend on which tokens share its micro-batch"
UNSUPPORTED_CHOICES = {  # of a model with experts: (setting, choice) -> (reason, remedy)
    ("moe_router_load_balancing_type", "sinkhorn"): (_ROUTING, "use aux_loss or none"),
    ("moe_router_load_balancing_type", "quantile_balancing"): (_ROUTING, "use aux_loss or none"),
    ("moe_token_dispatcher_type", "flex"): ("its kernels have not been shown to take uneven packs", "use alltoall"),
}


def unsupported(setting: str, value: object, reason: str, remedy: str = "drop it") -> Refusal:
    return Refusal(setting, value, f"which cannot be used with {{dhp}}, as {reason}", remedy)


def balance_losses(settings: object) -> list[str]:
    """The kinds of the experts' balance loss that have a weight."""
    kinds = getattr(settings, "moe_router_load_balancing_type", None) or "aux_loss"
    weights = getattr(settings, "moe_aux_loss_coeff", None)
    pairs = zip(*(each if isinstance(each, list) else [each] for each in (kinds, weights)), strict=False)
    return [kind for kind, weight in pairs if weight and kind.endswith("aux_loss") and _has_experts(settings)]


def unsupported_features(settings: object) -> Iterator[Refusal]:
    yield from _sharded_weights(settings)
    yield from _coupled_balance_losses(settings)
    yield from _mask_that_prediction_ignores(settings)
    yield from _mask_that_delta_nets_ignore(settings)
    if _has_experts(settings):
        for (name, choice), (reason, remedy) in UNSUPPORTED_CHOICES.items():
            value = getattr(settings, name, None)
            if choice in (value if isinstance(value, list) else [value]):
                yield unsupported(name, choice, reason, remedy)
    for feature in (*UNSUPPORTED, *UNSUPPORTED_IN_SCRIPTS):
        value = getattr(settings, feature.name, None)
        if value and value not in feature.allowed and not feature.unless(settings):
            yield unsupported(feature.name, value, feature.reason, feature.remedy)


def _has_experts(settings: object) -> bool:
    return bool(getattr(settings, "num_experts", None) or getattr(settings, "num_moe_experts", None))


def _coupled_balance_losses(settings: object) -> Iterator[Refusal]:
    if "global_aux_loss" in balance_losses(settings):
        reason = "it follows the order of micro-batches, which a plan changes"
        yield unsupported("moe_router_load_balancing_type", "global_aux_loss", reason, "use aux_loss or seq_aux_loss")
    elif balance_losses(settings) and (size := getattr(settings, "micro_batch_size", None) or 1) > 1:
        reason = "{moe_aux_loss_coeff} would couple sequences that a plan puts apart"
        yield unsupported("micro_batch_size", size, reason, "set it to 1; DHP packs samples by itself")


def _mask_that_prediction_ignores(settings: object) -> Iterator[Refusal]:
    predicts = getattr(settings, "mtp_num_layers", None) or "/" in str(_layer_pattern(settings)).rstrip("/")
    if predicts and getattr(settings, "reset_attention_mask", False):
        reason = "Megatron's multi-token prediction ignores that mask, and DHP would keep documents apart in it"
        yield unsupported("reset_attention_mask", True, reason, "drop it, or give packed samples")


def _mask_that_delta_nets_ignore(settings: object) -> Iterator[Refusal]:
    variant = getattr(settings, "experimental_attention_variant", None)
    if getattr(settings, "reset_attention_mask", False) and (variant or "G" in str(_layer_pattern(settings))):
        reason = "Megatron's gated delta nets ignore that mask, and DHP would keep documents apart in them"
        yield unsupported("reset_attention_mask", True, reason, "drop it, or give packed samples")


def _sharded_weights(settings: object) -> Iterator[Refusal]:
    ranks = getattr(settings, "tensor_model_parallel_size", None) or 1
    shards = getattr(settings, "tensor_parallel_num_weight_shards", None) or 1
    shards = max(shards, ranks * (getattr(settings, "gtp_weight_remat_size", None) or 1))  # as Megatron derives it
    if shards > ranks > 0:
        yield unsupported("tensor_parallel_num_weight_shards", shards, _SHARDED_WEIGHTS)
