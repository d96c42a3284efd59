"""Poses a run's planning problem from its model, its layout and its devices."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NoReturn

import torch.distributed as dist

from megatron_dhp.config.rules import kv_heads_per_rank
from megatron_dhp.engine import profiles, sizing
from megatron_dhp.engine.drift import Drift
from megatron_dhp.errors import DHPError
from megatron_dhp.planner import ModelShape, Problem, estimate_cost, match_device

if TYPE_CHECKING:
    from megatron_dhp.engine.session import Session

_UNLIMITED = 1 << 30


def pose_problem(
    session: "Session",
    model: Sequence[Any],
    config: Any,
    shape: ModelShape,
    forward_step: Callable[..., Any] | None = None,
) -> tuple[Problem, list[str]]:
    """The problem, and lines for the log. Calibration calls the model through `forward_step`, or as a `GPTModel`.

    All pools must make one plan, so whatever a rank sees for itself is merged over the job.
    """
    name, placements = sizing.device_name(session.device), session.pool.node_of
    names, all_placements = zip(*session.agreement.gather((name, placements)), strict=True)
    entry, recognised = match_device(names[0])
    nodes: dict[tuple[int, ...], int] = {}
    overlap = getattr(model[0], "ddp_config", None)
    chunks = config.virtual_pipeline_model_parallel_size
    problem = Problem(
        ranks=session.pool.size,
        node_of=tuple(nodes.setdefault(key, len(nodes)) for key in zip(*set(all_placements), strict=True)),
        max_tokens_per_rank=session.config.max_tokens_per_rank or _UNLIMITED,
        kv_heads=kv_heads_per_rank(config) or 1,
        cost=estimate_cost(shape, entry),
        pipeline_stages=config.pipeline_model_parallel_size,
        virtual_stages=chunks or 1,
        micro_batch_multiple=config.microbatch_group_size_per_vp_stage if chunks else 1,
        lock_step=config.num_moe_experts is not None,
        sync_ends=overlap is not None and bool(overlap.overlap_grad_reduce or overlap.overlap_param_gather),
        pack_multiple=config.tensor_model_parallel_size if config.sequence_parallel else 1,
        max_a2a=(config.hierarchical_context_parallel_sizes or [None])[0],
        fixed_a2a=session.config.a2a_size,
        static_degree=session.config.static_degree,
    )
    if session.config.calibrates or session.config.profile:
        return _with_profile(session, model, forward_step, problem, shape, names[0])
    problem, budget_line = _with_budget(session, problem, model, shape)
    guess = "" if recognised else f", which stands in for {names[0]}"
    return problem, [
        budget_line,
        f"costs: not measured; estimated from the model's dimensions and the device table's {entry}{guess}",
    ]


def _with_profile(
    session: "Session",
    model: Sequence[Any],
    forward_step: Callable[..., Any] | None,
    problem: Problem,
    shape: ModelShape,
    device: str,
) -> tuple[Problem, list[str]]:
    given = session.config.max_tokens_per_rank
    lines: list[str] = []
    from_memory = given is None and sizing.memory_backend(session.device) is not None
    if not from_memory:
        problem, *lines = _with_budget(session, problem, model, shape)
    profile = profiles.obtain_profile(session, model, forward_step, problem, shape, device)
    measured = profiles.measured_budget(session, profile)
    problem = profiles.with_measured_costs(problem, profile, with_memory=from_memory and measured is not None)
    if from_memory and measured:
        problem = replace(problem, max_tokens_per_rank=measured)
        charge = f"; a patch counts as {problem.cost.tokens_per_patch:.2f} tokens" if shape.vision else ""
        lines = [f"token budget: {measured} a rank, from measured memory{charge}"]
    elif from_memory:
        problem, *lines = _with_budget(session, problem, model, shape)
    elif given and measured is not None and given > measured:
        lines.append(f"warning: by measured memory only {measured} tokens a rank are safe, so memory may run out")
    lines += profiles.describe_profile(session, profile)
    session.log.drift = Drift(measured=True)
    if session.config.calibrate_only:
        _end_job(session, lines)
    return problem, lines


def _end_job(session: "Session", lines: Sequence[str]) -> NoReturn:
    session.log.say(*lines)
    session.close()
    session.agreement.gather(None)  # no rank leaves while another still talks
    dist.destroy_process_group()
    raise SystemExit(0)


def _with_budget(session: "Session", problem: Problem, model: Sequence[Any], shape: ModelShape) -> tuple[Problem, str]:
    budget, origin = session.agreement.together(lambda: _budget(session, problem, model, shape))
    problem = replace(problem, max_tokens_per_rank=min(session.agreement.gather(budget)))
    return problem, f"token budget: {problem.max_tokens_per_rank} a rank, {origin}"


def _budget(session: "Session", problem: Problem, model: Sequence[Any], shape: ModelShape) -> tuple[int, str]:
    if session.config.max_tokens_per_rank is not None:
        return session.config.max_tokens_per_rank, "as given"
    if sizing.memory_backend(session.device) is not None:
        budget = sizing.budget_from_memory(shape, model, session.device, session.pool.size, session.optimizer)
        return budget, "estimated from free memory"
    degree = problem.static_degree or sizing.degree_of_longest(problem)
    known = [size.tolist() for size, _ in session.largest_samples(problem, degree)]
    if session.longest_sample is not None and not known:
        known = [[session.longest_sample]]
    if not known:
        raise DHPError("on a CPU, data of unknown sizes gives no token budget: give --dhp-max-tokens-per-rank.")
    return max(problem.load([size], degree) for size in known), "from the pool and the longest sample"
