"""The keys that a recipe may hold under Megatron-LM: Bridge's name, the type, and Megatron-LM's argument."""

import difflib
from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated, Literal

from megatron_dhp.config.dhp import DHPConfig
from megatron_dhp.config.fine_tuning import FineTuningSettings
from megatron_dhp.config.lora import LoRASettings
from megatron_dhp.config.unsupported import UNSUPPORTED
from megatron_dhp.config.values import Amount, Annotation, Between, Switch, Whole, brief, field_kinds
from megatron_dhp.data.settings import DataSettings
from megatron_dhp.errors import DHPError
from megatron_dhp.recipes.files import Setting

PRECISIONS = {"bf16_mixed": "bf16", "fp16_mixed": "fp16", "fp32": None}

_Large = Annotated[int, Between(0, 2**53)]
_Blend = str | list[str | Amount]  # paths, each after its weight or all without
_KEYS_BY_TYPE: dict[str, dict[Annotation, str]] = {
    "model": {
        Whole: """
            tensor_model_parallel_size pipeline_model_parallel_size virtual_pipeline_model_parallel_size
            context_parallel_size expert_model_parallel_size expert_tensor_parallel_size
            num_layers_in_first_pipeline_stage num_layers_in_last_pipeline_stage seq_length recompute_num_layers
            num_layers hidden_size ffn_hidden_size num_attention_heads num_query_groups kv_channels vocab_size
            make_vocab_size_divisible_by num_moe_experts moe_router_topk moe_ffn_hidden_size
            moe_shared_expert_intermediate_size""",
        Amount: """
            hidden_dropout attention_dropout layernorm_epsilon init_method_std rotary_percent rope_scaling_factor
            moe_aux_loss_coeff moe_z_loss_coeff""",
        Switch: """
            sequence_parallel calculate_per_token_loss gated_linear_unit add_bias_linear add_qkv_bias qk_layernorm
            share_embeddings_and_output_weights rope_scaling attention_softmax_in_fp32 apply_rope_fusion
            masked_softmax_fusion bias_dropout_fusion gradient_accumulation_fusion cross_entropy_loss_fusion
            moe_grouped_gemm moe_permute_fusion moe_router_pre_softmax use_cpu_initialization
            account_for_embedding_in_pipeline_split account_for_loss_in_pipeline_split
            freeze_language_model freeze_vision_model freeze_vision_projection""",
        str: """
            hf_model_id normalization position_embedding_type transformer_impl pipeline_model_parallel_layout
            moe_token_dispatcher_type moe_router_load_balancing_type moe_router_dtype attention_backend""",
        str | list[str]: "cp_comm_type",
        list[Whole]: "hierarchical_context_parallel_sizes",
        _Large: "rotary_base",
        list[str]: "recompute_modules",
        Literal["gelu", "silu"]: "activation_func",
        Literal["full", "selective"]: "recompute_granularity",
        Literal["uniform", "block"]: "recompute_method",
    },
    "train": {
        Whole: """
            global_batch_size micro_batch_size train_iters exit_interval exit_duration_in_mins
            manual_gc_interval empty_unused_memory_level""",
        Switch: "manual_gc exit_signal_handler",
        _Large: "train_samples",
        str: "step_batch_size_schedule",
        list[Whole]: "iterations_to_skip",
    },
    "validation": {
        Whole: "eval_iters eval_interval eval_global_batch_size eval_micro_batch_size",
        Switch: "skip_train",
    },
    "optimizer": {
        Amount: "lr min_lr weight_decay clip_grad adam_beta1 adam_beta2 adam_eps loss_scale initial_loss_scale",
        Switch: "use_distributed_optimizer use_precision_aware_optimizer optimizer_cpu_offload",
        str: "optimizer",
    },
    "scheduler": {
        Whole: "lr_decay_iters lr_warmup_iters lr_wsd_decay_iters",
        _Large: "lr_decay_samples lr_warmup_samples",
        Amount: "lr_warmup_fraction lr_warmup_init start_weight_decay end_weight_decay",
        Switch: "override_opt_param_scheduler use_checkpoint_opt_param_scheduler",
        str: "lr_decay_style lr_wsd_decay_style weight_decay_incr_style",
    },
    "ddp": {Switch: "use_distributed_optimizer overlap_grad_reduce overlap_param_gather", _Large: "bucket_size"},
    "dataset": {Whole: "seq_length num_workers", str: "split dataloader_type", _Blend: "data_path"},
    "tokenizer": {str: "tokenizer_type tokenizer_model vocab_file merge_file", Whole: "vocab_size"},
    "checkpoint": {
        str: "save load pretrained_checkpoint ckpt_format",
        Whole: "save_interval ckpt_step",
        Switch: "finetune async_save load_optim load_rng save_optim save_rng",
    },
    "logger": {
        Whole: "log_interval tensorboard_log_interval timing_log_level",
        Switch: "log_throughput log_params_norm log_timers_to_tensorboard log_memory_to_tensorboard",
        str: "tensorboard_dir wandb_project wandb_exp_name wandb_entity wandb_save_dir",
    },
    "dist": {Whole: "distributed_timeout_minutes", str: "distributed_backend", Switch: "use_tp_pp_dp_mapping"},
    "rng": {_Large: "seed"},
    "rerun_state_machine": {str: "rerun_mode", Switch: "check_for_nan_in_loss check_for_spiky_loss"},
    # Only our pretrain_vlm.py has these, and the fields of DataSettings, FineTuningSettings and LoRASettings.
    "vlm": {Switch: "random_init recompute_encoder", _Blend: "train_data_path valid_data_path"},
}
_ARGUMENT_OF = {
    "model.virtual_pipeline_model_parallel_size": "num_virtual_stages_per_pipeline_rank",
    "model.num_layers_in_first_pipeline_stage": "decoder_first_pipeline_num_layers",
    "model.num_layers_in_last_pipeline_stage": "decoder_last_pipeline_num_layers",
    "model.num_moe_experts": "num_experts",
    "model.gated_linear_unit": "swiglu",
    "model.activation_func": "swiglu",
    "model.rope_scaling": "use_rope_scaling",
    "model.hf_model_id": "hf_model",
    "model.freeze_vision_model": "freeze_encoder",
    "model.freeze_vision_projection": "freeze_projector",
    "ddp.bucket_size": "ddp_bucket_size",
    "rerun_state_machine.check_for_nan_in_loss": "check_for_nan_in_loss_and_grad",
}
_OPPOSITE_OF = {
    "model.share_embeddings_and_output_weights": "untie_embeddings_and_output_weights",
    **{f"checkpoint.{name}": f"no_{name}" for name in ("load_optim", "load_rng", "save_optim", "save_rng")},
}
_SECTION_OF_UNSUPPORTED = {  # the others are in `model`
    "use_torch_fsdp2": "dist",
    "use_megatron_fsdp": "ddp",
    "full_validation": "validation",
    "multiple_validation_sets": "validation",
}


@dataclass(frozen=True)
class Key:
    """What a recipe's key takes, and where its value goes under Megatron-LM."""

    kind: Annotation
    argument: str  # in Megatron-LM's namespace
    opposite: bool = False  # the argument is true where the key is false


def known_keys() -> dict[str, Key]:
    """Every key, by its whole name. Outside `dhp` each also takes null, which withdraws an earlier recipe's value."""
    by_flag_type: dict[type, Annotation] = {bool: Switch, int: Whole, float: Amount}
    kinds = {
        f"{_SECTION_OF_UNSUPPORTED.get(feature.name, 'model')}.{feature.name}": by_flag_type.get(feature.kind, object)
        for feature in UNSUPPORTED
    }
    for section, by_type in _KEYS_BY_TYPE.items():
        kinds |= {f"{section}.{name}": kind for kind, names in by_type.items() for name in names.split()}
    for settings in (DataSettings, FineTuningSettings):
        kinds |= {f"vlm.{name}": kind for name, kind in field_kinds(settings).items()}
    kinds["model.linear_attention_freq"] = kinds["model.window_attn_skip_freq"] = Whole | list[Whole]
    kinds |= {f"vlm.{LoRASettings.argument(name)}": kind for name, kind in field_kinds(LoRASettings).items()}
    kinds["mixed_precision"] = Literal[tuple(PRECISIONS)]
    arguments = _ARGUMENT_OF | _OPPOSITE_OF
    return {f"dhp.{name}": Key(kind, DHPConfig.argument(name)) for name, kind in field_kinds(DHPConfig).items()} | {
        key: Key(kind | None, arguments.get(key, key.rpartition(".")[2]), key in _OPPOSITE_OF)
        for key, kind in kinds.items()
    }


def unknown_key(setting: Setting, known: Collection[str], otherwise: str = "") -> DHPError:
    """The error for a key that is not among the whole keys `known`, with the likeliest one meant."""
    key = setting.key
    if inside := [name for name in known if name.startswith(f"{key}.")]:
        return DHPError(f"{setting.place}: {key} is a section, not {brief(setting.value)}: give keys like {inside[0]}")
    section, _, name = key.lower().replace("-", "_").rpartition(".")
    elsewhere = [other for other in known if other.rpartition(".")[2] == name]
    siblings = [other.rpartition(".")[2] for other in known if other.rpartition(".")[0] == section]
    nearest = (
        difflib.get_close_matches(key, elsewhere, n=1, cutoff=0)
        or [f"{section}.{match}".lstrip(".") for match in difflib.get_close_matches(name, siblings, n=1)]
        or difflib.get_close_matches(key.lower()[:200], known, n=1, cutoff=0)
    )
    return DHPError(f"{setting.place}: unknown key {key:.200}; the nearest is {nearest[0]}{otherwise}")
