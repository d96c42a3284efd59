"""The parity suite that every kernel runs, and the devices that it runs on."""

import functools
import math

import numpy as np
import pytest
import torch

from megatron_dhp.runtime.device import accelerator
from megatron_dhp.runtime.reference import Reference
from megatron_dhp.tools.verify.parity import attention_errors
from megatron_dhp.tools.verify.stand_ins import on_threads

CPU = torch.device("cpu")
ACCELERATOR = None if accelerator() == "cpu" else torch.device(accelerator(), 0)
needs_accelerator = pytest.mark.skipif(ACCELERATOR is None, reason="needs a GPU or an NPU")
needs_cuda = pytest.mark.skipif(accelerator() != "cuda", reason="needs an NVIDIA GPU")
both_schedules = pytest.mark.parametrize("one_exchange", [False, True], ids=["ring", "exchange"])

MANY_SHORT = tuple(np.random.default_rng(0).integers(1, 40, 40).tolist())

# Sample lengths, a2a, ring, and whether the ring runs as one exchange.
SUITE = {
    "a group of one": ((5, 1, 130, 64, 64), 1, 1),
    "a ring of two": ((129, 3, 300), 1, 2),
    "long and short samples": ((3, 600, 512, 9, 20, 530), 1, 2),
    "7 tokens on 3 ranks": ((7,), 1, 3),
    "2 tokens on 5 ranks": ((2,), 1, 5),
    "one row in every chunk": ((6, 5, 6, 4), 1, 3),
    "samples of one token": ((1, 1, 1), 1, 1),
    "all-to-all": ((24, 37, 2), 4, 1),
    "2 x 3": ((24, 36), 2, 3),
    "many short samples alone": (MANY_SHORT, 1, 1),
    "many short samples on a ring": ((*MANY_SHORT, 260), 1, 3),
    "an exchange of two": ((129, 3, 30), 1, 2, True),
    "an exchange of 2 tokens on 5 ranks": ((2,), 1, 5, True),
    "an exchange with one row in every chunk": ((6, 5, 6, 4), 1, 3, True),
    "an exchange of uneven samples": ((3, 770, *MANY_SHORT[:12], 97), 1, 3, True),
    "2 x an exchange of 3": ((24, 37, 5), 2, 3, True),
}


@functools.lru_cache(maxsize=64)
def reference_for(lengths, dtype, device, heads=8, kv_heads=4, head_dim=16):
    return Reference(lengths, heads=heads, kv_heads=kv_heads, head_dim=head_dim, dtype=dtype, device=device, scale=0.2)


def assert_parity(kernel, lengths, a2a, ring, one_exchange=False, **heads):
    """Run a whole group on the kernel's device, with NaN in the padding, and compare with unsplit attention."""
    workload = kernel.workload
    if workload.device == CPU and a2a == 1 and max(lengths) >= 260:  # the reference is slow there
        heads = heads or {"heads": 4, "kv_heads": 2}
    reference = reference_for(tuple(lengths), workload.dtype, workload.device, head_dim=workload.head_dim, **heads)

    def member(pool):
        return attention_errors(reference, pool.view(range(pool.size), a2a), kernel.for_small_blocks(), one_exchange)

    errors = on_threads(member, math.prod((a2a, ring)), workload.device)
    faults = reference.faults(np.max(errors, axis=0))
    assert not faults, faults
