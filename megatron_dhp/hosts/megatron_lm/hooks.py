"""Every change that `install()` makes to Megatron-LM. Without `--dhp` they only check the configuration."""

from megatron_dhp.hosts.megatron_lm import (
    accounting,
    batches,
    loaders,
    loop,
    models,
    recipes,
    startup,
    torch_adam,
    warm_up,
)
from megatron_dhp.hosts.megatron_lm.state import PlugIns, end_session, plug_ins
from megatron_dhp.mcore import mindspeed
from megatron_dhp.mcore.patching import Hook, Patches

_ARGUMENTS, _TRAINING = "megatron.training.arguments", "megatron.training.training"
_STATE, _UTILS = "megatron.core.parallel_state", "megatron.core.utils"
_CUT = "a planned micro-batch is already cut for its group"
_SHARED = "a planned micro-batch is already on every TP rank"
_AVERAGED = "averages MoE losses over the plan's micro-batches"

HOOKS = (
    Hook(f"{_ARGUMENTS}:add_megatron_arguments", startup.add_arguments, "adds the --dhp flags"),
    Hook(f"{_ARGUMENTS}:parse_args", recipes.parse_arguments, "reads --dhp-config files"),
    Hook(f"{_ARGUMENTS}:validate_args", startup.validate_arguments, "applies our rules before Megatron's"),
    Hook(
        "megatron.core.transformer.transformer_config:TransformerConfig.__post_init__",
        startup.refuse_missing_hierarchy,
        "catches a2a+p2p without sizes in a config that was built in code",
    ),
    Hook(
        f"{_TRAINING}:pretrain",
        loop.pretrain,
        "ends the read-ahead",
        ("process_non_loss_data_func", "non_loss_data_func"),
    ),
    Hook(f"{_TRAINING}:initialize_megatron", startup.initialize, "lets --dhp-cpu be read", ("allow_no_cuda",)),
    Hook("megatron.training.initialize:_initialize_distributed", startup.join_ranks, "checks for a device"),
    Hook(f"{_STATE}:initialize_model_parallel", startup.form_pool, "creates DHP's communicators after Megatron's"),
    Hook(f"{_STATE}:destroy_model_parallel", startup.leave_pool, "ends the data workers"),
    Hook(
        f"{_TRAINING}:build_pretraining_data_loader",
        loop.build_loader,
        "puts places in the data where the sampler put samples",
        ("dataset", "consumed_samples"),
    ),
    Hook(
        f"{_TRAINING}:build_train_valid_test_data_iterators", loaders.build_iterators, "reads a script's loaders ahead"
    ),
    Hook(
        "megatron.training.checkpointing:maybe_save_dataloader_state",
        loaders.save_loader_state,
        "saves a loader as it was before the read-ahead",
    ),
    Hook(
        "megatron.core.transformer.attention:Attention.__init__",
        models.build_attention,
        "puts DHP's attention into stock layers",
        ("config", "submodules", "layer_number", "attn_mask_type", "attention_type"),
    ),
    Hook(
        "megatron.core.models.multimodal.llava_model:LLaVAModel.__init__",
        models.refuse_llava,
        "it has static context parallelism built in",
        optional=True,
    ),
    # The batch helpers have moved between versions. A model that gets another shape than planned raises.
    Hook(f"{_UTILS}:get_batch_on_this_tp_rank", batches.share_over_tp, _SHARED, optional=True),
    Hook("megatron.training.utils:get_batch_on_this_tp_rank", batches.share_over_tp, _SHARED, optional=True),
    Hook(f"{_UTILS}:get_batch_on_this_cp_rank", batches.leave_as_cut, _CUT, ("batch",)),
    Hook(f"{_UTILS}:flatten_batch_for_packed_sequences", batches.leave_as_cut, _CUT, ("batch",), optional=True),
    Hook(f"{_UTILS}:get_thd_batch_on_this_cp_rank", batches.leave_pack_as_cut, _CUT, ("batch",), optional=True),
    Hook(f"{_TRAINING}:get_forward_backward_func", loop.get_schedule, "runs a plan's micro-batches"),
    Hook(f"{_TRAINING}:train", loop.train, "probes the model before step 1", ("model",)),
    Hook(f"{_TRAINING}:train_step", loop.train_step, "fails if a step went round the plan"),
    Hook(f"{_TRAINING}:dummy_train_step", loop.skip_step, "passes over a skipped step's samples", ("data_iterator",)),
    Hook(
        f"{_TRAINING}:training_log",
        accounting.log_step,
        "logs groups and times",
        ("loss_dict", "iteration", "grad_norm"),
    ),
    Hook(
        f"{_TRAINING}:num_floating_point_operations",
        accounting.count_operations,
        "counts the step's real tokens",
        ("batch_size",),
    ),
    Hook(f"{_TRAINING}:track_moe_metrics", accounting.average_expert_losses, _AVERAGED, ("loss_scale",), optional=True),
    Hook(
        "megatron.core.transformer.moe.moe_logging:MoEMetricsTracker.report",
        accounting.average_expert_losses,
        _AVERAGED,
        ("loss_scale",),
        optional=True,
    ),
    *torch_adam.HOOKS,
    *warm_up.HOOKS,
)
_patches = Patches("Megatron-LM")


def install() -> None:
    _patches.apply(HOOKS)
    mindspeed.stay_on_top(_patches, HOOKS)


def uninstall() -> None:
    end_session()
    vars(plug_ins).update(vars(PlugIns()))
    _patches.undo()
