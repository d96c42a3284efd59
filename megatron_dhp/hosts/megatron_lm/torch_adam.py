"""Lets the distributed optimizer resume where it falls back to torch's Adam, without Transformer Engine or Apex."""

from collections.abc import Callable
from typing import Any

import torch

from megatron_dhp.hosts.megatron_lm.state import current_session
from megatron_dhp.mcore.patching import Hook


def _applies(optimizer: Any) -> bool:
    return current_session() is not None and type(optimizer.optimizer) in (torch.optim.Adam, torch.optim.AdamW)


def _state_dict(original: Callable[..., Any], optimizer: Any) -> Any:
    """Loading starts by asking for the state, which torch makes only at the first step."""
    if _applies(optimizer) and not optimizer.optimizer.state:
        for parameter in (p for group in optimizer.optimizer.param_groups for p in group["params"]):
            moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            optimizer.optimizer.state[parameter] = {"step": torch.tensor(0.0), **moments}
    return original(optimizer)


def _load_state_dict(original: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> None:
    """Megatron gives all parameters one step counter, which each of them would then advance."""
    original(optimizer, *args, **kwargs)
    if _applies(optimizer):
        for state in optimizer.optimizer.state.values():
            state["step"] = state["step"].clone()


def _shards(original: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """The counter is saved with the parameter groups; among the shards it would be cut like a parameter."""
    tensors = original(optimizer, *args, **kwargs)
    return {name: tensor for name, tensor in tensors.items() if name != "step"} if _applies(optimizer) else tensors


_OPTIMIZER, _REASON = "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer", "resumes torch's Adam"
HOOKS = (
    Hook(f"{_OPTIMIZER}.state_dict", _state_dict, _REASON),
    Hook(f"{_OPTIMIZER}.load_state_dict", _load_state_dict, _REASON),
    Hook(f"{_OPTIMIZER}._get_main_param_and_optimizer_states", _shards, _REASON, optional=True),
)
