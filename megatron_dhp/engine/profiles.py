"""A run's cost profile: measured now or read from a file, and what the run takes from it."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from megatron.core.utils import get_attr_wrapped_model, get_model_config

from megatron_dhp.engine import sizing
from megatron_dhp.planner import ModelShape, Problem
from megatron_dhp.planner.profile import Profile, check_destination

if TYPE_CHECKING:
    from megatron_dhp.engine.session import Session

_CONFIG_KEYS = (
    *("tensor_model_parallel_size", "pipeline_model_parallel_size", "virtual_pipeline_model_parallel_size"),
    *("expert_model_parallel_size", "sequence_parallel", "transformer_impl"),
    *("recompute_granularity", "recompute_method", "recompute_num_layers", "recompute_modules"),
)
_DDP_KEYS = ("use_distributed_optimizer", "overlap_grad_reduce", "grad_reduce_in_fp32")
_MUCH_NOISE = _MUCH_ERROR = 0.05
_NEGLIGIBLE_LOSS = 0.03  # of the room for activations; the budget's margin covers it


def obtain_profile(
    session: "Session",
    model: Sequence[Any],
    forward_step: Callable[..., Any] | None,
    problem: Problem,
    shape: ModelShape,
    device: str,
) -> Profile:
    """Only rank 0 touches the file, so the nodes need share no disk."""
    config, agreement, first = session.config, session.agreement, dist.get_rank() == 0
    path = config.profile and os.path.expanduser(config.profile)
    blank = Profile(shape=shape, cost=problem.cost, device=device, layout=_layout(session, model, problem))
    if path and not config.calibrates:
        profile = agreement.gather(agreement.together(lambda: first and Profile.load(path)))[0]
        profile.check_matches(blank, path)
        return profile
    from megatron_dhp.engine.calibration.run import calibrate  # it imports the session, which imports this module

    agreement.together(lambda: check_destination(path) if first and path else None)
    profile = calibrate(session, model, forward_step, problem, blank)
    agreement.together(lambda: profile.save(path) if first and path else None)
    return profile


def with_measured_costs(problem: Problem, profile: Profile, *, with_memory: bool) -> Problem:
    """The size of a frame is the data's. A given budget keeps its meaning, since samples were chosen by it."""
    kept = ["patches_per_frame", *["tokens_per_patch"] * (not with_memory)]
    return replace(problem, cost=replace(profile.cost, **{name: getattr(problem.cost, name) for name in kept}))


def measured_budget(session: "Session", profile: Profile) -> int | None:
    """The profile's budget, lowered if the device has less to give than it had then."""
    memory, backend = profile.memory, sizing.memory_backend(session.device)
    if backend is None or "max_tokens_per_rank" not in memory:
        return None
    budget, room = memory["max_tokens_per_rank"], memory["room_bytes"]
    if session.config.calibrates:
        return budget
    lost = memory["capacity_bytes"] - min(session.agreement.gather(sizing.capacity_bytes(backend, session.device)))
    if lost > _NEGLIGIBLE_LOSS * room:
        budget = int(budget * (1 - lost / room)) // 64 * 64
    if budget <= 0 and session.config.max_tokens_per_rank is None:
        raise sizing.no_room(room - lost)
    return max(0, budget)


def describe_profile(session: "Session", profile: Profile) -> list[str]:
    config, quality = session.config, profile.quality
    origin = "now" if config.calibrates else "earlier"
    file = f", {'saved to' if config.calibrates else 'read from'} {config.profile}" if config.profile else ""
    lines = [f"costs: measured {origin} on {profile.device}{file}"]
    if "error" in quality and "noise" in quality:
        lines.append(
            f"costs: mean error {quality['error']:.1%} on micro-batches held out of the fit; "
            f"repeats of one micro-batch differ by {quality['noise']:.1%}"
        )
    if quality.get("noise", 0) > _MUCH_NOISE and quality.get("error", 1) > _MUCH_ERROR:
        lines.append("warning: the timings were noisy, so plans may be unbalanced: calibrate again on idle machines")
    if "seconds_per_patch" in quality.get("estimated", ()):
        lines.append("costs: no frame was timed, so the vision encoder's cost is scaled from its dimensions")
    return lines


def _layout(session: "Session", model: Sequence[Any], problem: Problem) -> dict[str, Any]:
    config, ddp = get_model_config(model[0]), getattr(model[0], "ddp_config", None)
    parameters = [parameter for chunk in model for parameter in chunk.parameters()]
    counts = sum(p.numel() for p in parameters), sum(p.numel() for p in parameters if p.requires_grad)
    by_stage = dict(session.agreement.gather((get_attr_wrapped_model(model[0], "pg_collection").pp.rank(), counts)))
    return {
        **{key: getattr(config, key, None) for key in _CONFIG_KEYS},
        **{key: getattr(ddp, key, None) for key in _DDP_KEYS},
        "pool_ranks": problem.ranks,
        "nodes": len(set(problem.node_of)),
        "attention_kernel": session.agreement.gather(session.kernel.name)[0],
        "parameters_by_stage": [by_stage[stage][0] for stage in sorted(by_stage)],
        "trained_parameters_by_stage": [by_stage[stage][1] for stage in sorted(by_stage)],
    }
