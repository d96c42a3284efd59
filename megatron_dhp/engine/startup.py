"""Builds a model's engine: checks the model, poses the planning problem, proves the attention and opens the data."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NoReturn

from megatron_dhp.batch.steps import NamedSize, StepPlanner, StepSource
from megatron_dhp.config.dhp import DHPConfig, flag_and_key
from megatron_dhp.config.rules import own_memory_setting, validate
from megatron_dhp.config.unsupported import balance_losses
from megatron_dhp.engine import profiles
from megatron_dhp.engine.communicators import Communicators
from megatron_dhp.engine.console import describe_problem, say
from megatron_dhp.engine.memory import least_memory
from megatron_dhp.engine.model import HostModel, language_model_of, with_hybrid_pattern
from megatron_dhp.engine.probe import attention_modules, probe_attention, probe_delta_nets
from megatron_dhp.engine.savings import prepare_savings
from megatron_dhp.engine.step import Engine
from megatron_dhp.engine.step_log import StepLog, check_step_log
from megatron_dhp.errors import DHPError
from megatron_dhp.mcore.attention import DHPAttention, softcap_of
from megatron_dhp.mcore.delta_net import delta_nets_in
from megatron_dhp.mcore.experts import prepare_experts
from megatron_dhp.mcore.hybrid import prepare_hybrids
from megatron_dhp.mcore.latent import key_width, prepare_latent_attention
from megatron_dhp.mcore.layers import blocks_of
from megatron_dhp.mcore.mtp import prepare_prediction
from megatron_dhp.mcore.patching import Patches
from megatron_dhp.mcore.rotary import rotate_by_row
from megatron_dhp.planner import CostModel, ModelShape, Problem, SizeTable, builder, check_fit, match_device
from megatron_dhp.planner.builder import BudgetOrigin, Parallelism, build_problem
from megatron_dhp.planner.devices import describe_estimate
from megatron_dhp.planner.memory import DeviceMemory
from megatron_dhp.planner.shapes import FULL, WINDOWED
from megatron_dhp.runtime.device import leave_job
from megatron_dhp.runtime.kernels import BlockKernel, select_kernel


@dataclass(frozen=True)
class TrainingData:
    sources: Mapping[str, StepSource]  # by split
    longest_sample: int | None = None  # in tokens, for sources that know no sizes beforehand

    def largest_samples(self, problem: Problem, degree: int) -> list[NamedSize]:
        """Of each source that knows its sizes, the sample that loads a group of `degree` ranks most."""
        return list(filter(None, (source.largest(problem, degree) for source in self.sources.values())))


def start_engine(
    config: DHPConfig,
    communicators: Communicators,
    model: HostModel,
    data: TrainingData,
    adjust_cost: Callable[[CostModel], CostModel] | None = None,
) -> Engine:
    """Every rank of the job calls it, and a fault on one is raised on all. `adjust_cost` is the user's say in costs."""
    pool, patches = communicators.pool, Patches("Megatron")
    communicators.together(lambda: check_step_log(config.step_log))
    kernel, modules = communicators.together(lambda: _prepare_model(config, communicators, model, patches))
    delta_nets = delta_nets_in(model.chunks)
    chosen = communicators.gather(communicators.together(lambda: {str(net.choose_kernel()) for net in delta_nets}))
    config, model, saved, shares = prepare_savings(config, communicators, model, patches)
    model = replace(model, shape=_shape_as_built(communicators, model))
    problem, notes = _pose_problem(config, communicators, model, data, kernel)
    if config.calibrate_only:
        _end_job(communicators, notes)
    if adjust_cost is not None:
        problem, notes = replace(problem, cost=adjust_cost(problem.cost)), [*notes, "costs: adjusted by the script"]
    fault = probe_attention(modules, model.config, problem, pool, kernel)
    communicators.raise_first_failure(probe_delta_nets(delta_nets, problem, pool) or fault)
    whole = bool(balance_losses(model.config))
    planner = StepPlanner(
        problem, config.solver, model.position(pool.rank), keeps_sequences_whole=whole, shares_prefixes=shares
    )
    communicators.together(lambda: _open_sources(data, planner))
    measured = bool(config.calibrates or config.profile)
    log = communicators.together(lambda: StepLog(config.step_log, costs_are_measured=measured))
    say(
        *describe_problem(problem, pool.global_ranks, config.solver),
        *notes,
        *saved,
        *(
            ["experts: the balance loss is taken over each sequence, whose documents stay in one group"]
            if whole
            else []
        ),
        f"attention kernel: {kernel.name}",
        *(f"gated delta net kernel: {choice}" for choice in sorted(set().union(*chosen))),
        "probe: in every layer, a token on one rank reaches the outputs on the others"
        if pool.size > 1
        else "probe: every layer's attention is causal; the pool has no other rank to reach",
    )
    return Engine(
        communicators=communicators,
        planner=planner,
        shape=model.shape,
        kernel=kernel,
        sources=data.sources,
        log=log,
        patches=patches,
        prediction_depth=model.config.mtp_num_layers or 0,
    )


def _prepare_model(
    config: DHPConfig, communicators: Communicators, model: HostModel, patches: Patches
) -> tuple[BlockKernel, list[DHPAttention]]:
    """Makes the model follow planned packs. Returns the attention kernel for it, and its layers' attention."""
    validate(model.config, replace(config, enabled=True))  # a config built in code has met no flag's check
    if not model.config.calculate_per_token_loss:
        raise DHPError(
            "the model's config has calculate_per_token_loss=False, so a token's weight would depend on the "
            "plan: set it to True."
        )
    model.config.variable_seq_lengths = True  # pipeline stages then exchange each micro-batch's shape
    kernel = select_kernel(
        config.kernel,
        device=communicators.device,
        dtype=model.config.params_dtype,
        head_dim=key_width(model.config),
        deterministic=model.config.deterministic_mode,
        windows=bool(model.config.window_size),
        softcap=softcap_of(model.config),
    )
    language_models = list(map(language_model_of, model.chunks))
    prepare_hybrids(language_models, patches)
    rotate_by_row(language_models, patches)
    prepare_latent_attention(language_models, patches)
    prepare_prediction(language_models, patches)
    prepare_experts(model.config, language_models, patches)
    return kernel, attention_modules([block for each in language_models for block in blocks_of(each)])


def _pose_problem(
    config: DHPConfig, communicators: Communicators, model: HostModel, data: TrainingData, kernel: BlockKernel
) -> tuple[Problem, list[str]]:
    """The problem, and lines for the log. All pools must make one plan, so what ranks see is merged over the job."""
    device, shape, given = profiles.device_name(communicators), model.shape, config.max_tokens_per_rank
    entry = match_device(device)[0]
    parallelism, memory = _parallelism(config, communicators, model), least_memory(model, communicators)
    has_profile = config.calibrates or config.profile
    # A profile may bring a budget where the estimate finds no room, so memory is asked only once that is known.
    budget = builder.choose_budget(shape, parallelism, given=given, memory=None if has_profile else memory)
    if memory is None and given is None:
        budget = communicators.gather(_budget_for_longest(build_problem(shape, parallelism, entry, budget), data))[0]
    problem, profile = build_problem(shape, parallelism, entry, budget), None
    if has_profile:
        profile = profiles.obtain_profile(config, communicators, model, kernel, problem, device)
        if memory is not None:
            if config.calibrates:  # what calibration took for workspaces and communicators is in its figures
                memory = DeviceMemory(profile.memory["capacity_bytes"], memory.free_bytes)
            budget = builder.choose_budget(shape, parallelism, given=given, memory=memory, profile=profile)
        problem = build_problem(shape, parallelism, entry, budget, profile)
    lines = [f"token budget: {budget.tokens} a rank, {budget.origin.value}"]
    if profile is None:
        return _with_logits_priced(problem, shape), [*lines, *describe_estimate(device)]
    if budget.origin is BudgetOrigin.MEASURED and shape.vision:
        lines[0] += f"; a patch counts as {problem.cost.tokens_per_patch:.2f} tokens"
    if given and memory and (safe := builder.measured_budget(shape, profile, memory)) is not None and given > safe:
        lines.append(f"warning: by measured memory only {safe} tokens a rank are safe, so memory may run out")
    return problem, [*lines, *profiles.describe_profile(config, profile, shape)]


def _shape_as_built(communicators: Communicators, model: HostModel) -> ModelShape:
    """The model's shape, with what only its modules show."""
    chunks = [language_model_of(chunk).decoder.layers for chunk in model.chunks]
    shape = model.shape
    if pattern := getattr(language_model_of(model.chunks[0]), "hybrid_layer_pattern", None):
        shape = with_hybrid_pattern(shape, model.config, pattern)
    built = (layer for layers in chunks for layer in layers)
    attending = [layer for layer in built if shape.kind_of(layer.layer_number - 1).mixer in (FULL, WINDOWED)]
    # A fused projection holds the weight of the norm before it.
    projections = [getattr(layer.self_attention, "linear_qkv", None) for layer in attending]
    fused = all(communicators.gather(all(hasattr(each, "layer_norm_weight") for each in projections)))
    spared = 0
    if model.shape.recompute and model.config.recompute_method == "block":
        spared = sum(max(0, len(layers) - model.config.recompute_num_layers) for layers in chunks)
    return replace(shape, fused_layers=fused, spared_layers=sum(_by_stage(communicators, model, spared)))


def _by_stage(communicators: Communicators, model: HostModel, count: int) -> list[int]:
    return [count for _, count in sorted(dict(communicators.gather((model.groups.pp.rank(), count))).items())]


def _with_logits_priced(problem: Problem, shape: ModelShape) -> Problem:
    """An output layer that is not ours works on every row, supervised or not."""
    if not shape.full_logits:
        return problem
    per_token = problem.cost.seconds_per_token + problem.cost.seconds_per_supervised_token
    return replace(problem, cost=replace(problem.cost, seconds_per_token=per_token, seconds_per_supervised_token=0.0))


def _parallelism(config: DHPConfig, communicators: Communicators, model: HostModel) -> Parallelism:
    ddp, layers = model.ddp_config, sum(len(language_model_of(chunk).decoder.layers) for chunk in model.chunks)
    return Parallelism(
        pools=sorted(set(communicators.gather(tuple(communicators.pool.node_of)))),
        pipeline_stages=model.config.pipeline_model_parallel_size,
        stage_layers=_by_stage(communicators, model, layers),
        plans_recompute=config.plans_recompute(own_memory_setting(model.config) is not None),
        virtual_stages=model.config.virtual_pipeline_model_parallel_size,
        micro_batches_per_wave=model.config.microbatch_group_size_per_vp_stage,
        sequence_parallel=model.config.sequence_parallel,
        overlaps_data_parallel=ddp is not None and bool(ddp.overlap_grad_reduce or ddp.overlap_param_gather),
        max_a2a=(model.config.hierarchical_context_parallel_sizes or [None])[0],
        fixed_a2a=config.a2a_size,
        static_degree=config.static_degree,
    )


def _budget_for_longest(problem: Problem, data: TrainingData) -> builder.TokenBudget:
    """The budget on a CPU, where memory sets none."""
    sizes = [each.size for each in data.largest_samples(problem, builder.degree_of_longest(problem))]
    if not sizes and data.longest_sample is None:
        setting = flag_and_key("max_tokens_per_rank")
        raise DHPError(f"on a CPU, data of unknown sizes gives no token budget: give {setting}.")
    return builder.budget_for_longest(problem, sizes or [(data.longest_sample or 0,)])


def _open_sources(data: TrainingData, planner: StepPlanner) -> None:
    problem = planner.problem
    for size, name in data.largest_samples(problem, problem.static_degree or problem.degrees()[-1]):
        check_fit(problem, SizeTable.of([size]), planner.solver, [name])
    for source in data.sources.values():
        source.open(planner)


def _end_job(communicators: Communicators, lines: list[str]) -> NoReturn:
    say(*lines)
    communicators.close()
    leave_job()
    raise SystemExit(0)
