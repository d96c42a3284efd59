"""Megatron features that DHP cannot honour. Each is refused at start-up, since it would train wrongly or hang."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Unsupported:
    name: str  # in Megatron's arguments or its TransformerConfig
    reason: str
    kind: Callable[[str], Any] = bool  # of the flag's value; bool for a switch
    allowed: tuple[Any, ...] = ()  # besides whatever is false
    remedy: str = "drop it"
    spelling: str | None = None  # where the flag is not the name

    @property
    def flag(self) -> str:
        return self.spelling or "--" + self.name.replace("_", "-")


_OWN_PLAN = "Megatron's own dynamic context parallelism would form a second set of groups"
_GRAPHS = "CUDA graphs replay fixed shapes and groups, and DHP changes both every micro-batch"
_MIXING = "these layers mix tokens outside attention, so they would see only a rank's share of a sample"
_FSDP = "FSDP gathers parameters in every micro-batch, and has not been shown to match under DHP"
_SCALING = "its scaling factors depend on which tokens share a micro-batch, so gradients would depend on the plan"
_LOGITS = "the attention kernels do not report the largest logit"
_SHARDED_WEIGHTS = "weights sharded over data-parallel ranks have not been shown to match under DHP"
_DROPPING = "which tokens an expert drops would depend on the plan"

UNSUPPORTED = (
    Unsupported("dynamic_context_parallel", _OWN_PLAN),
    Unsupported("hybrid_context_parallel", _OWN_PLAN),
    Unsupported("sequence_packing_scheduler", "DHP packs the samples itself", str),
    Unsupported("cuda_graph_impl", _GRAPHS, str, ("none",)),
    Unsupported("enable_cuda_graph", _GRAPHS),
    Unsupported("external_cuda_graph", _GRAPHS),
    Unsupported("attention_dropout", "the attention kernels have no dropout", float, remedy="set it to 0"),
    Unsupported("window_size", "the attention kernels have no sliding window", str),
    Unsupported("softmax_type", "the attention kernels have only the plain softmax", str, ("vanilla",)),
    Unsupported("attn_logit_softcapping", "the attention kernels do not cap logits", float),
    Unsupported("qk_clip", _LOGITS),
    Unsupported("log_max_attention_logit", _LOGITS),
    Unsupported("multi_latent_attention", "multi-latent attention has a rotary and a value layout of its own"),
    Unsupported("attention_cp_layout", "DHP deals tokens in the zigzag layout", str, ("zigzag",)),
    Unsupported("experimental_attention_variant", _MIXING, str),
    Unsupported("linear_attention_freq", _MIXING, str),
    Unsupported("hybrid_layer_pattern", _MIXING, str),
    Unsupported("hybrid_override_pattern", _MIXING, str),
    Unsupported("is_hybrid_model", _MIXING),
    Unsupported("mtp_num_layers", "multi-token prediction shifts tokens across ranks by the static group", int),
    Unsupported("enable_mhc_connections", "several residual streams have not been shown to match under DHP"),
    Unsupported("use_torch_fsdp2", _FSDP),
    Unsupported("use_megatron_fsdp", _FSDP),
    Unsupported("fp8", _SCALING, str, spelling="--fp8-format"),
    Unsupported("fp4", _SCALING, str, spelling="--fp4-format"),
    Unsupported("tp_comm_overlap", "its buffers have the size of a static sequence"),
    Unsupported("defer_embedding_wgrad_compute", "it needs micro-batches of one size"),
    Unsupported("overlap_moe_expert_parallel_comm", "its schedule runs two micro-batches inside one forward step"),
    Unsupported("moe_expert_capacity_factor", _DROPPING, float),
    Unsupported("moe_expert_rank_capacity_factor", _DROPPING, float),
    Unsupported("full_validation", "its count of batches assumes static ranks", remedy="use --eval-iters"),
    Unsupported("multiple_validation_sets", "it needs --full-validation", remedy="blend the sets into one"),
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

_ROUTING = "a token's experts would depend on which tokens share its micro-batch; use aux_loss or none"
UNSUPPORTED_CHOICES = {
    ("moe_router_load_balancing_type", "sinkhorn"): _ROUTING,
    ("moe_router_load_balancing_type", "quantile_balancing"): _ROUTING,
    ("moe_token_dispatcher_type", "flex"): "its kernels have not been shown to take uneven packs; use alltoall",
}


def unsupported_features(settings: Any) -> Iterator[str]:
    shards = getattr(settings, "tensor_parallel_num_weight_shards", None) or 1
    beyond_tp = shards > (getattr(settings, "tensor_model_parallel_size", None) or 1)
    if beyond_tp or (getattr(settings, "gtp_weight_remat_size", None) or 1) > 1:  # as flags, and as Megatron derives it
        given = "--tensor-parallel-num-weight-shards above the TP size"
        yield f"{given} cannot be used with --dhp: {_SHARDED_WEIGHTS}; drop it."
    for (name, choice), reason in UNSUPPORTED_CHOICES.items():
        value = getattr(settings, name, None)
        experts = getattr(settings, "num_experts", None) or getattr(settings, "num_moe_experts", None)
        if experts and choice in (value if isinstance(value, list) else [value]):
            yield f"--{name.replace('_', '-')} {choice} cannot be used with --dhp: {reason}."
    for feature in (*UNSUPPORTED, *UNSUPPORTED_IN_SCRIPTS):
        value = getattr(settings, feature.name, None)
        if value and value not in feature.allowed:
            given = feature.flag if feature.kind is bool else f"{feature.flag} {value}"
            yield f"{given} cannot be used with --dhp: {feature.reason}; {feature.remedy}."
