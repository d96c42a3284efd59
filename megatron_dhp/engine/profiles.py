"""A run's cost profile: measured now or read from a file."""

import os

import torch
import torch.distributed as dist

from megatron_dhp.config.dhp import DHPConfig
from megatron_dhp.engine.calibration.run import calibrate
from megatron_dhp.engine.communicators import Communicators
from megatron_dhp.engine.model import HostModel
from megatron_dhp.planner import ModelShape, Problem
from megatron_dhp.planner.profile import Profile, check_destination
from megatron_dhp.runtime.kernels import BlockKernel

_CONFIG_KEYS = (
    *("tensor_model_parallel_size", "pipeline_model_parallel_size", "virtual_pipeline_model_parallel_size"),
    *("expert_model_parallel_size", "sequence_parallel", "transformer_impl"),
    *("recompute_granularity", "recompute_method", "recompute_num_layers", "recompute_modules"),
)
_DDP_KEYS = ("use_distributed_optimizer", "overlap_grad_reduce", "grad_reduce_in_fp32")
_MUCH_NOISE = _MUCH_ERROR = 0.05


def device_name(job: Communicators) -> str:
    """That of the job's first device, so that all ranks take the same costs."""
    device = job.device
    return job.gather("cpu" if device.type == "cpu" else getattr(torch, device.type).get_device_name(device))[0]


def obtain_profile(
    config: DHPConfig, job: Communicators, model: HostModel, kernel: BlockKernel, problem: Problem, device: str
) -> Profile:
    """Calibrates, or reads the profile's file. Only rank 0 touches it, so the nodes need share no disk."""
    path = os.path.expanduser(config.profile) if config.profile and dist.get_rank() == 0 else None
    blank = Profile(shape=model.shape, cost=problem.cost, device=device, layout=_layout(job, model, kernel, problem))
    if config.profile and not config.calibrates:
        profile = job.gather(job.together(lambda: Profile.load(path) if path else blank))[0]
        profile.check_matches(blank, config.profile)
        return profile.for_split_of(blank)
    job.together(lambda: check_destination(path) if path else None)
    profile = calibrate(job, model, kernel, problem, blank, needs_budget=config.max_tokens_per_rank is None)
    job.together(lambda: profile.save(path) if path else None)
    return profile


def describe_profile(config: DHPConfig, profile: Profile, shape: ModelShape) -> list[str]:
    """Lines for the log."""
    quality = profile.quality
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
    if profile.shape.full_logits and not shape.full_logits:
        lines.append(
            "costs: the profile was measured with logits for every row, so it predicts too much time and memory, and "
            "plans use no one exchange: calibrate again to gain from both"
        )
    if "seconds_per_patch" in quality.get("estimated", ()):
        lines.append("costs: no frame was timed, so the vision encoder's cost is scaled from its dimensions")
    return lines


def _layout(job: Communicators, model: HostModel, kernel: BlockKernel, problem: Problem) -> dict[str, object]:
    """What a run must share with the one that was measured, beyond the model's shape and the device."""
    parameters = [parameter for chunk in model.chunks for parameter in chunk.parameters()]
    counts = sum(p.numel() for p in parameters), sum(p.numel() for p in parameters if p.requires_grad)
    by_stage = dict(job.gather((model.groups.pp.rank(), counts)))
    return {
        **{key: getattr(model.config, key, None) for key in _CONFIG_KEYS},
        **{key: getattr(model.ddp_config, key, None) for key in _DDP_KEYS},
        "pool_ranks": problem.ranks,
        "nodes": len(set(problem.node_of)),
        "attention_kernel": job.gather(kernel.name)[0],
        "parameters_by_stage": [by_stage[stage][0] for stage in sorted(by_stage)],
        "trained_parameters_by_stage": [by_stage[stage][1] for stage in sorted(by_stage)],
    }
