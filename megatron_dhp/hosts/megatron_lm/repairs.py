"""Parts of Megatron-LM that would end a run: its warm-up on a whole sample, and resuming torch's Adam.

The distributed optimizer falls back to torch's Adam where there is neither Transformer Engine nor Apex.
"""

import importlib.util
import inspect
from collections.abc import Callable
from pathlib import Path

import torch
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from torch import Tensor

from megatron_dhp.hosts.run import TrainingRun


def skip(run: TrainingRun, original: Callable[..., None], *args: object, **kwargs: object) -> None:
    return None


def compile_helpers_if_there_are_sources(run: TrainingRun, original: Callable[[], None]) -> None:
    has_makefile = Path(inspect.getfile(inspect.unwrap(original))).with_name("Makefile").exists()
    if has_makefile or not importlib.util.find_spec("megatron.core.datasets.helpers_cpp"):
        original()


def create_adam_state(run: TrainingRun, original: Callable[..., object], optimizer: DistributedOptimizer) -> object:
    """Makes the state that torch would make at the first step, since loading starts by asking for it."""
    if _is_torch_adam(optimizer) and not optimizer.optimizer.state:
        for parameter in (p for group in optimizer.optimizer.param_groups for p in group["params"]):
            moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            optimizer.optimizer.state[parameter] = {"step": torch.tensor(0.0), **moments}
    return original(optimizer)


def separate_step_counters(
    run: TrainingRun, original: Callable[..., None], optimizer: DistributedOptimizer, *args: object, **kwargs: object
) -> None:
    """Gives each parameter a counter. Megatron loads one for all, which each of them would then advance."""
    original(optimizer, *args, **kwargs)
    if _is_torch_adam(optimizer):
        for state in optimizer.optimizer.state.values():
            state["step"] = state["step"].clone()


def keep_counter_whole(
    run: TrainingRun,
    original: Callable[..., dict[str, Tensor]],
    optimizer: DistributedOptimizer,
    *args: object,
    **kwargs: object,
) -> dict[str, Tensor]:
    """Takes the counter out of the shards, where it would be cut like a parameter. The parameter groups save it."""
    tensors = original(optimizer, *args, **kwargs)
    return {name: value for name, value in tensors.items() if name != "step"} if _is_torch_adam(optimizer) else tensors


def leave_counter(
    run: TrainingRun,
    original: Callable[..., None],
    optimizer: DistributedOptimizer,
    parameter: Tensor,
    tensors: dict[str, Tensor],
) -> None:
    """Before 0.21 Megatron looks for the counter among the shards. It passes over what is no tensor."""
    original(optimizer, parameter, {"step": None, **tensors} if _is_torch_adam(optimizer) else tensors)


def _is_torch_adam(optimizer: DistributedOptimizer) -> bool:
    return type(optimizer.optimizer) in (torch.optim.Adam, torch.optim.AdamW)
