"""Every change that DHP makes to Megatron-Bridge. Without `dhp.enabled` they only check, or add what Bridge refuses."""

from functools import partial

from megatron.bridge.models.conversion.param_mapping import AutoMapping
from megatron.bridge.utils.instantiate_utils import register_allowed_target_prefix

from megatron_dhp.hosts import handlers
from megatron_dhp.hosts.bridge import loaders, loop, overrides, qwen3_vl, rules
from megatron_dhp.hosts.bridge.run import BridgeRun, add_hierarchy
from megatron_dhp.hosts.run import Host
from megatron_dhp.mcore.attention import DHPAttention
from megatron_dhp.mcore.patching import Hook
from megatron_dhp.mcore.stock_layers import layer_hooks

HOST = Host[BridgeRun]("Megatron-Bridge")
during_run, in_forward_step = HOST.during_run, HOST.in_forward_step

_TRAINING, _QWEN = "megatron.bridge.training", "megatron.bridge.models.qwen_vl"

HOOKS = (
    Hook(f"{_TRAINING}.utils.omegaconf_utils:_apply_overrides", overrides.refuse_unknown_keys, "checks the dhp keys"),
    Hook(
        f"{_TRAINING}.model_load_save:build_and_load_model",
        rules.refuse_cleared_hierarchy,
        "catches a2a+p2p whose sizes were cleared",
        ("checkpoint_path", "model_cfg"),
    ),
    Hook(f"{_TRAINING}.pretrain:_pretrain", partial(loop.end_failed_run, HOST), "ends the read-ahead after a failure"),
    Hook(f"{_TRAINING}.pretrain:_finish_train", partial(loop.end_run, HOST), "ends the read-ahead"),
    Hook(
        f"{_TRAINING}.setup:initialize_megatron", partial(loop.begin_run, HOST), "creates DHP's communicators", ("cfg",)
    ),
    Hook(
        f"{_TRAINING}.initialize:_create_pg_collection",
        add_hierarchy,
        "gives decentralized groups a hierarchy",
        ("model_config",),
    ),
    *layer_hooks(lambda: HOST.run is not None),
    Hook(f"{_TRAINING}.setup:_build_distributed_model", during_run(loop.build_model), "checks the built model"),
    Hook(
        f"{_TRAINING}.setup:setup_data_iterators",
        during_run(loaders.build_iterators),
        "reads the loaders a step ahead",
        ("cfg", "train_state"),
    ),
    Hook(
        "megatron.bridge.data.batch_utils:prepare_finetuning_batch",
        during_run(loaders.keep_ranges),
        "leaves the splitting of a global batch to the plan",
        ("data_iterator", "default_seq_length"),
    ),
    Hook(f"{_TRAINING}.train:_dummy_train_step", during_run(loop.skip_step), "passes over a skipped step's samples"),
    Hook(
        f"{_TRAINING}.train:get_forward_backward_func",
        during_run(handlers.get_schedule),
        "runs a plan, also in evaluation",
    ),
    Hook(
        f"{_TRAINING}.train:train",
        partial(loop.train, HOST),
        "builds the engine before step 1",
        ("forward_step_func", "model", "global_state"),
    ),
    Hook(
        f"{_TRAINING}.train:train_step",
        during_run(loop.train_step),
        "counts and logs a planned step",
        ("global_state",),
    ),
    Hook(
        "megatron.core.rerun_state_machine:RerunStateMachine.should_checkpoint_and_exit",
        during_run(handlers.judge_step),
        "names the samples of a step whose loss is not finite",
    ),
    Hook(f"{_TRAINING}.gpt_step:get_batch", in_forward_step(loop.gpt_batch), "it would cut the batch again"),
    Hook(f"{_TRAINING}.vlm_step:get_batch", in_forward_step(loop.vlm_batch), "it would drop the planned group"),
    Hook(
        f"{_QWEN}.qwen3_vl_step:_forward_step_common",
        in_forward_step(loop.qwen3_vl_step),
        "it pads and cuts by the static group",
        ("state", "model", "loss_function_factory"),
    ),
    Hook(
        f"{_QWEN}.modelling_qwen3_vl.model:Qwen3VLModel.forward",
        in_forward_step(qwen3_vl.forward),
        "it reads the static group",
        ("input_ids", "labels", "loss_mask", "runtime_gather_output"),
    ),
    Hook(
        f"{_QWEN}.modelling_qwen3_vl.transformer_block:Qwen3VLVisionTransformerBlock._checkpointed_forward",
        in_forward_step(qwen3_vl.recompute_tower),
        "it gives the deepstack mergers no gradient",
        ("hidden_states", "attention_mask", "rotary_pos_emb", "packed_seq_params"),
    ),
)


def install() -> None:
    HOST.patches.apply(HOOKS)
    register_allowed_target_prefix(f"{__package__}.container.")  # lets Bridge rebuild a saved config
    AutoMapping.register_module_type(DHPAttention.__name__, "column")  # and convert sinks from and to transformers


def uninstall() -> None:
    HOST.end()
    HOST.patches.undo()
