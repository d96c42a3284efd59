"""Every change that `install()` makes to Megatron-LM. Without `--dhp` they only check the configuration."""

from collections.abc import Callable
from functools import partial

from megatron_dhp.data.loaders.adapters import Adapter
from megatron_dhp.hosts import handlers
from megatron_dhp.hosts.megatron_lm import batches, loaders, loop, recipes, repairs, startup
from megatron_dhp.hosts.megatron_lm.run import MegatronLM, ScriptOptions
from megatron_dhp.mcore import mindspeed, older_core
from megatron_dhp.mcore.patching import Hook
from megatron_dhp.mcore.stock_layers import layer_hooks
from megatron_dhp.planner import CostModel

HOST = MegatronLM()
during_run, in_forward_step = HOST.during_run, HOST.in_forward_step

_ARGUMENTS, _TRAINING = "megatron.training.arguments", "megatron.training.training"
_STATE, _UTILS = "megatron.core.parallel_state", "megatron.core.utils"
_OPTIMIZER = "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer"
_CUT = "a planned micro-batch is already cut for its group"
_SHARED = "a planned micro-batch is already on every TP rank"
_WHOLE_SAMPLE = "it puts --seq-length tokens on one rank, which may be far more than its budget"
_ADAM = "resumes torch's Adam"

_START_UP = (
    Hook(f"{_ARGUMENTS}:add_megatron_arguments", startup.add_arguments, "adds the --dhp flags"),
    Hook(f"{_ARGUMENTS}:parse_args", recipes.parse_arguments, "reads --dhp-config files"),
    Hook(f"{_ARGUMENTS}:validate_args", startup.validate_arguments, "applies our rules before Megatron's"),
    Hook(
        "megatron.core.transformer.transformer_config:TransformerConfig.__post_init__",
        startup.refuse_missing_hierarchy,
        "catches a2a+p2p without sizes in a config that was built in code",
    ),
    Hook("megatron.training.initialize:_initialize_distributed", startup.require_device, "checks for a device"),
    Hook(f"{_STATE}:initialize_model_parallel", partial(startup.begin_run, HOST), "creates DHP's communicators"),
    Hook(f"{_STATE}:destroy_model_parallel", partial(startup.end_run, HOST), "ends the data workers"),
    *layer_hooks(lambda: HOST.run is not None),
    Hook(
        "megatron.core.models.multimodal.llava_model:LLaVAModel.__init__",
        during_run(startup.refuse_llava),
        "it has static context parallelism built in",
        optional=True,
    ),
)
_DATA = (
    Hook(
        f"{_TRAINING}:build_pretraining_data_loader",
        during_run(loaders.build_loader),
        "puts ranges of the data where the sampler put samples",
        ("dataset", "consumed_samples"),
    ),
    Hook(
        f"{_TRAINING}:build_train_valid_test_data_iterators",
        during_run(loaders.build_iterators),
        "reads a script's loaders ahead",
    ),
    Hook(
        "megatron.training.checkpointing:maybe_save_dataloader_state",
        during_run(loaders.save_loader_state),
        "saves a loader as it was before the read-ahead",
    ),
    # The batch helpers have moved between versions. A model that gets another shape than planned raises.
    Hook(f"{_UTILS}:get_batch_on_this_tp_rank", in_forward_step(batches.share_over_tp), _SHARED, optional=True),
    Hook(older_core.TP_BATCH_HELPER, in_forward_step(batches.share_over_tp), _SHARED, optional=True),
    Hook(f"{_UTILS}:get_batch_on_this_cp_rank", in_forward_step(batches.leave_as_cut), _CUT, ("batch",)),
    Hook(
        f"{_UTILS}:flatten_batch_for_packed_sequences",
        in_forward_step(batches.leave_as_cut),
        _CUT,
        ("batch",),
        optional=True,
    ),
    Hook(
        older_core.PACKED_CP_BATCH_HELPER, in_forward_step(batches.leave_pack_as_cut), _CUT, ("batch",), optional=True
    ),
)
_LOOP = (
    Hook(
        f"{_TRAINING}:pretrain",
        partial(loop.pretrain, HOST),
        "ends the read-ahead",
        ("process_non_loss_data_func", "non_loss_data_func"),
    ),
    Hook(f"{_TRAINING}:train", partial(loop.train, HOST), "builds the engine before step 1", ("model",)),
    Hook(f"{_TRAINING}:get_forward_backward_func", during_run(loop.get_schedule), "runs a plan's micro-batches"),
    Hook(f"{_TRAINING}:train_step", during_run(handlers.train_step), "fails if a step went round the plan"),
    Hook(
        f"{_TRAINING}:dummy_train_step",
        during_run(loop.skip_step),
        "passes over a skipped step's samples",
        ("data_iterator",),
    ),
    Hook(
        f"{_TRAINING}:training_log",
        during_run(loop.log_step),
        "logs groups and times",
        ("loss_dict", "iteration", "grad_norm"),
    ),
    Hook(
        f"{_TRAINING}:num_floating_point_operations",
        during_run(loop.count_operations),
        "counts the step's real tokens",
        ("batch_size",),
    ),
    Hook(
        "megatron.core.rerun_state_machine:RerunStateMachine.should_checkpoint_and_exit",
        during_run(handlers.judge_step),
        "names the samples of a step whose loss is not finite",
    ),
)
_REPAIRS = (
    Hook("megatron.training.initialize:_warmup_jit_function", during_run(repairs.skip), _WHOLE_SAMPLE, optional=True),
    Hook(f"{_TRAINING}:warmup_training_kernels", during_run(repairs.skip), _WHOLE_SAMPLE, optional=True),
    Hook(
        "megatron.core.datasets.utils:compile_helpers",
        during_run(repairs.compile_helpers_if_there_are_sources),
        "it fails in a wheel, whose helpers are already built",
        optional=True,
    ),
    Hook(f"{_OPTIMIZER}.state_dict", during_run(repairs.create_adam_state), _ADAM),
    Hook(f"{_OPTIMIZER}.load_state_dict", during_run(repairs.separate_step_counters), _ADAM),
    Hook(
        f"{_OPTIMIZER}._get_main_param_and_optimizer_states",
        during_run(repairs.keep_counter_whole),
        _ADAM,
        optional=True,
    ),
    Hook(f"{_OPTIMIZER}._set_main_param_and_optimizer_states", during_run(repairs.leave_counter), _ADAM, optional=True),
)
HOOKS = (*_START_UP, *_DATA, *_LOOP, *_REPAIRS, *older_core.TRAINING_HOOKS)


def install(adapter: Adapter | None = None, cost: Callable[[CostModel], CostModel] | None = None) -> None:
    HOST.patches.apply(HOOKS)
    mindspeed.stay_on_top(HOST.patches, HOOKS)
    HOST.options = ScriptOptions(adapter or HOST.options.adapter, cost or HOST.options.cost)


def uninstall() -> None:
    HOST.end()
    HOST.options = ScriptOptions()
    HOST.patches.undo()
