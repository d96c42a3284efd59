"""What runs inside a rank before the entry point: spies, and stand-ins for hardware."""

import os
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def briefly(ranks_per_node=None):
    """One round of trials. The result holds the problem that this rank trained with."""
    from megatron_dhp.engine.calibration import run
    from megatron_dhp.hosts import run as hosts
    from megatron_dhp.runtime import groups

    run.FEWEST_ROUNDS = run.MOST_ROUNDS = 1
    if ranks_per_node:
        groups._machine_name = lambda: f"node {int(os.environ['RANK']) // ranks_per_node}"
    seen, start = {}, hosts.start_engine

    def record(*args):
        engine = start(*args)
        seen["problem"] = engine.planner.problem
        return engine

    hosts.start_engine = record
    return seen


class Tally(TorchDispatchMode):
    """Counts the bytes of the tensors that are made while it is on, as a device's allocator would."""

    def __init__(self, capacity):
        super().__init__()
        self.capacity, self.live, self.peak = capacity, {}, 0
        self.total = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        given = {t.untyped_storage().data_ptr() for t in tree_leaves((args, kwargs)) if torch.is_tensor(t)}
        for storage in (t.untyped_storage() for t in tree_leaves(result) if torch.is_tensor(t)):
            if (key := storage.data_ptr()) not in given and key not in self.live:
                self.live[key] = storage.nbytes()
                self.total += storage.nbytes()
                weakref.finalize(storage, self._release, key)
        self.peak = max(self.peak, self.total)
        if self.total > self.capacity:
            raise torch.OutOfMemoryError(f"{self.total} bytes on a device of {self.capacity}")
        return result

    def _release(self, key):
        self.total -= self.live.pop(key)


class SmallDevice:
    """The memory functions of `torch.cuda`, for a device with `capacity` bytes left beside the model."""

    def __init__(self, capacity):
        self.capacity = capacity

    def mem_get_info(self, device):
        return self.capacity, self.capacity

    def memory_allocated(self, device):
        return 0

    memory_reserved = memory_allocated

    def empty_cache(self):
        pass

    def reset_peak_memory_stats(self, device):
        self.tally = Tally(self.capacity)

    def max_memory_allocated(self, device):
        return self.tally.peak


def on_a_small_device(capacity):
    """The result also holds the peak of each training step, beside the optimizer's state."""
    from megatron_dhp.engine import memory
    from megatron_dhp.engine import step as steps
    from megatron_dhp.engine.calibration import runner

    seen, device, run = briefly(), SmallDevice(capacity), steps.run_micro_batches
    seen["peaks"], device.tally = [], None
    memory.allocator_of = lambda _: device

    def trial(*args, **kwargs):
        if device.tally is None or device.tally.peak:  # counting is slow, so only what is read is counted
            return run(*args, **kwargs)
        with device.tally:
            return run(*args, **kwargs)

    def step(*args, **kwargs):
        state = 8 * sum(parameter.numel() for chunk in kwargs["model"] for parameter in chunk.parameters())
        with Tally(capacity - state) as tally:
            result = run(*args, **kwargs)
        seen["peaks"].append(tally.peak + state)
        return result

    runner.run_micro_batches, steps.run_micro_batches = trial, step
    return seen
