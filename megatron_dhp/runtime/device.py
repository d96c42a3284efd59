"""The little that differs between CUDA, Ascend and the CPU outside the kernels."""

import importlib
import importlib.util

import numpy as np
import torch
import torch.distributed as dist

from megatron_dhp.errors import DHPError

_BACKENDS = {"cuda": "nccl", "npu": "hccl", "cpu": "gloo"}


def accelerator() -> str:
    """The device type to train on: "npu", "cuda" or "cpu"."""
    # Ascend comes first, as its adaptors make torch.cuda answer for the NPU.
    if importlib.util.find_spec("torch_npu") and importlib.import_module("torch_npu").npu.is_available():
        return "npu"
    # The compiled count is asked as well, as a CPU run patches torch.cuda for Megatron.
    if torch.cuda.is_available() and getattr(torch._C, "_cuda_getDeviceCount", int)() > 0:
        return "cuda"
    return "cpu"


def backend_for(device_type: str) -> str:
    """The torch.distributed backend that carries tensors of this device type."""
    if device_type not in _BACKENDS:
        raise DHPError(f"device type {device_type!r} is not supported; use one of {', '.join(_BACKENDS)}")
    return _BACKENDS[device_type]


def leave_job() -> None:
    """Ends torch.distributed on all ranks together, since torchrun stops every rank as soon as one fails."""
    dist.barrier()
    # torch 2.7 joins a gloo group's threads while it holds the interpreter's lock, for which one of them may be
    # waiting to free a tensor. Only a backend that outlives its group is destroyed without that lock.
    world = dist.distributed_c10d._get_default_group()
    backends = [world._get_backend(device) for device in world._device_types]
    del world
    dist.destroy_process_group()
    del backends


def synchronize(device: torch.device) -> None:
    """Wait until the device has finished all queued work."""
    if device.type in ("cuda", "npu"):
        getattr(torch, device.type).synchronize(device)


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Copy an array to the device without making the host wait for queued kernels."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    if device.type in ("cuda", "npu") and getattr(torch, device.type).is_initialized():
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
