"""Lets the model run forward and backward, and puts back all that training could notice."""

import contextlib
import random
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from megatron.core.rerun_state_machine import RerunMode, get_rerun_state_machine
from megatron.core.tensor_parallel.random import get_cuda_rng_tracker
from megatron.core.utils import get_model_config

from megatron_dhp.engine.model import ModelChunk
from megatron_dhp.mcore import older_core
from megatron_dhp.mcore.patching import temporarily

# Through these a schedule reduces gradients, gathers parameters, scales the loss and feeds the host's timers.
_CALLBACKS = (
    *("finalize_model_grads_func", "no_sync_func", "grad_sync_func", "param_sync_func"),
    *("grad_scale_func", "timers"),
)


@contextlib.contextmanager
def restoring_state(model: Sequence[ModelChunk], device: torch.device) -> Iterator[None]:
    """Puts back random states, buffers and counters after the block. Gradients are then zero, as before a step."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(_own_randomness(device))
        stack.enter_context(temporarily(get_rerun_state_machine(), mode=RerunMode.DISABLED))
        stack.enter_context(torch.enable_grad())
        for chunk in model:
            stack.enter_context(temporarily(get_model_config(chunk), **dict.fromkeys(_CALLBACKS)))
            stack.enter_context(_kept(chunk))
        yield
    clear_gradients(model)
    if get_model_config(model[0]).num_moe_experts is not None:
        older_core.clear_expert_losses()


@contextlib.contextmanager
def unreduced(model: Sequence[ModelChunk]) -> Iterator[None]:
    """Hides backward passes from overlapped reduction, which would learn from the first one that it sees."""
    with contextlib.ExitStack() as stack:
        for chunk in model:
            stack.enter_context(getattr(chunk, "no_sync", contextlib.nullcontext)())
        yield


def clear_gradients(model: Sequence[ModelChunk]) -> None:
    for chunk in model:
        chunk.zero_grad()
        if hasattr(chunk, "zero_grad_buffer"):
            chunk.zero_grad_buffer()


@contextlib.contextmanager
def _kept(chunk: ModelChunk) -> Iterator[None]:
    """Keeps a chunk's modes and buffers, such as a router's counts, and holds back its gathering of parameters."""
    buffers = [
        (module, name, buffer.to("cpu", copy=True))
        for module in chunk.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    modes = {module: module.training for module in chunk.modules()}
    gathers = bool(getattr(chunk, "remove_forward_pre_hook_handles", None))
    if gathers:
        chunk.disable_forward_pre_hook(param_sync=False)
    chunk.train()
    yield
    for module, training in modes.items():
        module.training = training
    for module, name, before in buffers:
        buffer = getattr(module, name)
        if buffer.shape == before.shape and not torch.equal(buffer.cpu(), before):  # one that has grown is a cache
            buffer.data.copy_(before)
    if gathers:
        chunk.enable_forward_pre_hook()


@contextlib.contextmanager
def _own_randomness(device: torch.device) -> Iterator[None]:
    tracker = get_cuda_rng_tracker()
    states, python, numpy = dict(tracker.get_states()), random.getstate(), np.random.get_state()
    tracker.set_states({n: s.clone_state() if isinstance(s, torch.Generator) else s for n, s in states.items()})
    devices, kind = ([], "cuda") if device.type == "cpu" else ([device], device.type)
    with torch.random.fork_rng(devices, device_type=kind):
        yield
    tracker.set_states(states)
    random.setstate(python)
    np.random.set_state(numpy)
