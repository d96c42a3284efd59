"""What a rank's device has left for activations."""

from typing import Protocol

import torch

from megatron_dhp.engine.communicators import Communicators
from megatron_dhp.engine.model import HostModel
from megatron_dhp.planner.memory import DeviceMemory, adam_bytes


class Allocator(Protocol):
    """The memory functions of `torch.cuda` and `torch.npu`."""

    def mem_get_info(self, device: torch.device) -> tuple[int, int]: ...
    def memory_reserved(self, device: torch.device) -> int: ...
    def memory_allocated(self, device: torch.device) -> int: ...
    def max_memory_allocated(self, device: torch.device) -> int: ...
    def reset_peak_memory_stats(self, device: torch.device) -> None: ...
    def empty_cache(self) -> None: ...


def allocator_of(device: torch.device) -> Allocator | None:
    """None on a CPU, where memory sets no limit."""
    return None if device.type == "cpu" else getattr(torch, device.type)


def least_memory(model: HostModel, communicators: Communicators) -> DeviceMemory | None:
    """That of the job's device with least. None on a CPU."""
    device = communicators.device
    if (allocator := allocator_of(device)) is None:
        return None
    capacity = capacity_bytes(allocator, device)
    free = capacity - allocator.memory_allocated(device) - optimizer_bytes_to_come(model, communicators.pool.size)
    return DeviceMemory(*map(min, zip(*communicators.gather((capacity, free)), strict=True)))


def capacity_bytes(allocator: Allocator, device: torch.device) -> int:
    """All that this process's tensors can take, those that exist included."""
    return allocator.mem_get_info(device)[0] + allocator.memory_reserved(device)


def optimizer_bytes_to_come(model: HostModel, pool_size: int) -> float:
    """What Adam's state has yet to take on this rank's device. After a resume it exists already."""
    parameters = [p for chunk in model.chunks for p in chunk.parameters() if p.requires_grad]
    shards = expert_shards = 1.0
    if model.ddp_config is not None and model.ddp_config.use_distributed_optimizer:
        shards = pool_size / model.ddp_config.num_distributed_optimizer_instances
        expert_shards = max(1, shards / model.config.expert_model_parallel_size)
    needed = sum(adam_bytes(p.numel(), shards if getattr(p, "allreduce", True) else expert_shards) for p in parameters)
    optimizers = getattr(model.optimizer, "chained_optimizers", [model.optimizer])
    held = sum(
        state[name].nbytes
        for each in optimizers
        for state in getattr(getattr(each, "optimizer", None), "state", {}).values()
        for name in ("exp_avg", "exp_avg_sq")
        if name in state and state[name].device == parameters[0].device
    )
    return max(0, needed - held) + model.promised_bytes
