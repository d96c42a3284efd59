"""What the tests on real ranks share."""

import os
from datetime import timedelta
from itertools import pairwise

import pytest
import torch

from megatron_dhp.tools.verify.run import join_job
from tests.runtime.cases import ACCELERATOR

TIMEOUT = timedelta(seconds=90)
on_each_device_type = pytest.mark.parametrize("device_type", ["cpu", *([ACCELERATOR.type] if ACCELERATOR else [])])


def skip_without_devices(device_type, ranks):
    if device_type == "npu" and torch.npu.device_count() < ranks:
        pytest.skip(f"needs {ranks} NPUs")


def share_gpus():
    """NCCL lets ranks share a GPU if it believes them to be on different hosts."""
    gpus, rank = torch.cuda.device_count(), int(os.environ["RANK"])
    if 0 < gpus < int(os.environ["WORLD_SIZE"]):
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", LOCAL_RANK=str(rank % gpus))


def join(device_type):
    share_gpus()
    return join_job(device_type, TIMEOUT)


def random_groups(random, size, kv_heads=4):
    """One micro-batch of a plan: (ranks, a2a) for groups that cover the pool, not always of neighbours."""
    order = random.permutation(size).tolist() if random.random() < 0.3 else list(range(size))
    cuts = [0, *(cut for cut in range(1, size) if random.random() < 0.35), size]
    return [
        (order[start:end], int(random.choice([a for a in range(1, 5) if (end - start) % a == kv_heads % a == 0])))
        for start, end in pairwise(cuts)
    ]


def own_view(pool, groups):
    return pool.view(*next(group for group in groups if pool.rank in group[0]))
