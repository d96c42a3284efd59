"""The flags of fine-tuning, and the values that they and the checkpoint's config give to Megatron's."""

import argparse
import importlib.util
import math

from megatron_dhp.config.dhp import DHPConfig
from megatron_dhp.config.fine_tuning import add_fine_tuning_arguments
from megatron_dhp.config.lora import add_lora_arguments, lora_settings
from megatron_dhp.config.refusals import Spelling
from megatron_dhp.config.rules import (
    freezing_refusals,
    idle_planner_settings,
    own_memory_setting,
    sharing_refusals,
    static_a2a_size,
    transformer_engine_version,
    validate,
)
from megatron_dhp.data.settings import add_data_arguments
from megatron_dhp.errors import DHPError
from megatron_dhp.models.adapter import LoRA, choose_adapters
from megatron_dhp.models.description import ModelDescription
from megatron_dhp.models.sources import StoredWeights
from megatron_dhp.models.tower import Tuning
from megatron_dhp.models.weights import require_known_tensors
from megatron_dhp.planner.builder import Parallelism
from megatron_dhp.runtime.device import accelerator

_APEX_FUSION = "fused_weight_gradient_mlp_cuda"  # Megatron's output layer needs it, even beside Transformer Engine
_WITHOUT_TRANSFORMER_ENGINE = {
    "transformer_impl": "local",
    "apply_rope_fusion": False,
    "no_persist_layer_norm": True,
    "masked_softmax_fusion": False,
}
# Megatron's arguments that would make another model than the checkpoint's, or that our model would pass over.
_FIXED_BY_THE_CHECKPOINT = (
    *("no_rope_freq", "use_rope_scaling", "rotary_seq_len_interpolation_factor", "rope_type", "mrope_section"),
    *("layernorm_zero_centered_gamma", "apply_residual_connection_post_layernorm", "qk_l2_norm", "use_mup"),
    *("attention_output_gate", "squared_relu", "quick_geglu", "glu_linear_offset", "activation_func_clamp_value"),
    *("activation_func_tanh_clamp_scale", "apply_query_key_layer_scaling", "softmax_scale", "spec"),
    *("heterogeneous_layers_config_path", "init_model_with_meta_device", "fp32_residual_connection"),
    *("moe_router_score_function", "moe_router_topk_scaling_factor", "moe_router_enable_expert_bias"),
    *("moe_router_num_groups", "moe_router_group_topk", "moe_router_force_load_balancing", "moe_router_force_biased"),
    *("moe_apply_probs_on_input", "moe_latent_size", "moe_num_hash_layers", "moe_shortcut_connection"),
    *("moe_single_grouped_weight", "moe_mlp_glu_interleave_size", "moe_shared_expert_glu_interleave_size"),
    *("linear_attention_freq", "experimental_attention_variant"),
    *("window_size", "softmax_type", "attn_logit_softcapping"),
)


def add_vlm_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    group = parser.add_argument_group("the model to fine-tune")
    group.add_argument("--hf-model", metavar="NAME_OR_DIR", help="the Hugging Face checkpoint to start from")
    group.add_argument("--random-init", action="store_true", help="take the checkpoint's config, not its weights")
    group.add_argument("--freeze-encoder", action="store_true", help="do not train the vision encoder")
    group.add_argument("--freeze-projector", action="store_true", help="do not train the projector or the mergers")
    group.add_argument("--freeze-language-model", action="store_true", help="do not train the language model")
    group.add_argument("--recompute-encoder", action="store_true", help="recompute the encoder's blocks in backward")
    group.add_argument(
        "--restart-data",
        action="store_true",
        help="let a resumed run have other data, another --seed or another --split, and start them from the beginning",
    )
    group.add_argument("--verbose", action="store_true", help="show all of Megatron's output, in place of the log")
    parser.set_defaults(
        gradient_accumulation_fusion=importlib.util.find_spec(_APEX_FUSION) is not None,
        micro_batch_size=1,
        attention_dropout=0.0,
        hidden_dropout=0.0,
        moe_aux_loss_coeff=None,  # the checkpoint's
        moe_token_dispatcher_type="alltoall",
        moe_grouped_gemm=transformer_engine_version() is not None,
        eval_iters=None,
        log_interval=None,  # 1, in the log alone
        save_interval=1000,  # and at the end; megatron-core 0.17 refuses --save without one
        **(_WITHOUT_TRANSFORMER_ENGINE if transformer_engine_version() is None else {}),
    )
    return add_data_arguments(add_lora_arguments(add_fine_tuning_arguments(parser)))


def lora_of(args: argparse.Namespace, description: ModelDescription, stored: StoredWeights | None) -> LoRA | None:
    settings = lora_settings(args, has_encoder=description.encoder is not None)
    if settings.rank is None:
        return None
    args.dist_ckpt_optim_fully_reshardable = True  # it costs little for adapters, and allows any TP and PP on resume
    return choose_adapters(settings, description, stored.fingerprint() if stored else None)


def tuning_of(args: argparse.Namespace, description: ModelDescription, lora: LoRA | None) -> Tuning:
    Spelling.of_arguments(args).refuse(freezing_refusals(args, has_encoder=description.encoder is not None))
    return Tuning(
        freeze_encoder=not lora.train_encoder if lora else args.freeze_encoder,
        freeze_projector=not lora.train_projector if lora else args.freeze_projector,
        freeze_language=lora is not None or args.freeze_language_model,
        recompute_encoder=args.recompute_encoder,
    )


def open_model(args: argparse.Namespace) -> tuple[ModelDescription, StoredWeights | None]:
    if args.hf_model is None:
        validate(args, DHPConfig.from_arguments(args), world_size=args.world_size)
        raise DHPError("--hf-model is missing: name a Hugging Face checkpoint, as a folder or a hub name.")
    description = ModelDescription.load(args.hf_model)
    require_known_tensors(description)
    stored = None if args.random_init else StoredWeights(description)
    if description.tied and (args.untie_embeddings_and_output_weights or (stored and stored.has_own_head())):
        description = description.with_tied_embeddings(False)
    return description, stored


def set_model_arguments(
    args: argparse.Namespace, parser: argparse.ArgumentParser, description: ModelDescription
) -> None:
    """Give Megatron the checkpoint's dimensions. A flag that contradicts them is an error."""
    fixed = {name: parser.get_default(name) for name in _FIXED_BY_THE_CHECKPOINT if hasattr(args, name)}
    for name, value in (fixed | description.megatron_arguments()).items():
        given = getattr(args, name, None)
        if given not in (value, parser.get_default(name)):
            flag = next(action.option_strings[0] for action in parser._actions if action.dest == name)
            raise DHPError(f"{flag} sets {name} to {given}, but {args.hf_model} needs {value}: drop it, or its recipe.")
        setattr(args, name, value)
    text = description.text
    multiple = args.make_vocab_size_divisible_by * args.tensor_model_parallel_size
    args.padded_vocab_size = text.vocab_size + -text.vocab_size % max(1, multiple)
    args.tokenizer_type = "NullTokenizer"  # the data path has the checkpoint's own
    args.max_position_embeddings = max(text.max_position_embeddings, args.seq_length or 0)
    if (longest := description.longest_sample) and (args.seq_length or 0) > longest:
        raise DHPError(
            f"--seq-length {args.seq_length} is over the {longest} positions of {args.hf_model}, past which its "
            "dynamic rotary scaling is not supported: lower it."
        )


def set_expert_arguments(args: argparse.Namespace, description: ModelDescription) -> float:
    """Return the weight of transformers' balance loss, which takes the place of Megatron's `aux_loss`."""
    if args.moe_aux_loss_coeff is None:
        is_balanced = description.sparse_layers and args.objective != "dpo"
        args.moe_aux_loss_coeff = description.text.router_aux_loss_coef if is_balanced else 0.0
    if not description.sparse_layers:
        return 0.0
    args.sequence_parallel |= args.tensor_model_parallel_size > 1  # Megatron's experts need it under TP
    args.moe_grouped_gemm &= args.transformer_impl != "local"
    if args.moe_router_load_balancing_type not in ("aux_loss", ["aux_loss"]):
        return 0.0
    weights = args.moe_aux_loss_coeff if isinstance(args.moe_aux_loss_coeff, list) else [args.moe_aux_loss_coeff]
    if len(weights) > 1 or not 0 <= weights[0] < math.inf:
        raise DHPError(f"--moe-aux-loss-coeff is {' '.join(map(str, weights))}: give one number, 0 or more.")
    args.moe_router_load_balancing_type = "none"
    return weights[0]


def set_parallel_arguments(args: argparse.Namespace) -> int:
    """Choose the device and the static or planned groups, and return the longest sample that may be trained on."""
    longest = args.seq_length or args.max_position_embeddings
    args.dhp_cpu = args.dhp_cpu or accelerator() == "cpu"
    given = DHPConfig.from_arguments(args)
    # The model always runs on DHP's attention, so the rules of --dhp hold and Transformer Engine's do not.
    args.dhp = True
    validate(args, DHPConfig.from_arguments(args), world_size=args.world_size)
    Spelling.of_arguments(args).refuse(
        sharing_refusals(args, args.world_size, has_delta_nets=bool(args.linear_attention_freq))
    )
    Spelling.of_arguments(args).refuse(idle_planner_settings(given))
    if not given.enabled:
        args.dhp_solver, args.dhp_static_degree = "static", args.context_parallel_size
        args.dhp_a2a_size = static_a2a_size(args) or 1
    elif not args.hierarchical_context_parallel_sizes and "a2a" not in args.cp_comm_type:
        _free_batch_from_pool(args)
    args.seq_length = longest + -longest % (2 * args.context_parallel_size)
    args.max_position_embeddings = max(args.max_position_embeddings, args.seq_length)
    return longest


def parallelism_of(args: argparse.Namespace) -> Parallelism:
    """As far as it bears on memory. Which ranks share a node is not known before the groups exist."""
    config, stages = DHPConfig.from_arguments(args), args.pipeline_model_parallel_size
    return Parallelism(
        pools=[range(args.world_size // args.tensor_model_parallel_size // stages)],
        pipeline_stages=stages,
        plans_recompute=config.plans_recompute(own_memory_setting(args) is not None),
        virtual_stages=args.virtual_pipeline_model_parallel_size,
        micro_batches_per_wave=args.microbatch_group_size_per_vp_stage,
        sequence_parallel=args.sequence_parallel,
        fixed_a2a=config.a2a_size,
        static_degree=config.static_degree,
    )


def _free_batch_from_pool(args: argparse.Namespace) -> None:
    """Count ranks as CP until the batch divides by the DP size, as Megatron wants. To DHP, DP x CP is one pool."""
    batches = [size for size in (args.global_batch_size, getattr(args, "eval_global_batch_size", None)) if size]
    if batches and args.micro_batch_size > 0 and not hasattr(args, "context_parallel_algo"):  # MindSpeed acts on CP
        model_ranks = args.tensor_model_parallel_size * args.pipeline_model_parallel_size
        replicas = args.world_size // model_ranks // args.context_parallel_size
        kept = math.gcd(replicas, *(size // args.micro_batch_size for size in batches))
        args.context_parallel_size *= replicas // kept
