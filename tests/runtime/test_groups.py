"""Pools and views on real ranks."""

import gc
import os
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _world

from megatron_dhp import DHPError
from megatron_dhp.runtime import transport
from megatron_dhp.runtime.groups import RankPool
from megatron_dhp.runtime.kernels import select_kernel
from megatron_dhp.tools.verify.parity import attention_errors
from megatron_dhp.tools.verify.stand_ins import cut_off_pool, on_threads
from tests.ranks import run
from tests.runtime import traffic
from tests.runtime.cases import CPU, reference_for
from tests.runtime.jobs import TIMEOUT, join, on_each_device_type, own_view, random_groups, skip_without_devices


def check_collectives(group):
    """Every member can work out what every other holds, and so what each collective must give."""
    size, index, device = group.size(), group.rank(), group.device
    members = [group.pool.global_ranks[rank] for rank in group.ranks]
    assert isinstance(group, dist.ProcessGroup) and members[index] == dist.get_rank()
    assert (dist.get_rank(group), dist.get_world_size(group)) == (index, size)
    assert dist.get_process_group_ranks(group) == members
    held = torch.stack([torch.arange(size * 6.0, device=device).view(-1, 3) % 5 + rank for rank in members])
    own = held[index]

    reductions = {"SUM": held.sum(0), "MAX": held.amax(0), "MIN": held.amin(0), "AVG": held.mean(0)}
    for name, expected in reductions.items():
        strided = own.T.contiguous().T
        dist.all_reduce(strided, getattr(dist.ReduceOp, name), group=group)
        torch.testing.assert_close(strided, expected)
    for tensor in (torch.tensor(1), torch.ones(40_001, dtype=torch.bfloat16), torch.ones(0)):
        tensor = tensor.to(device)
        dist.all_reduce(tensor, group=group, async_op=True).wait()
        assert (tensor == size).all()

    parts, joined = [torch.empty_like(own) for _ in members], torch.empty_like(held).flatten(0, 1)
    dist.all_gather(parts, own.clone().requires_grad_(), group=group)
    dist.all_gather_into_tensor(joined, own, group=group)
    assert torch.stack(parts).equal(held) and joined.equal(held.flatten(0, 1))

    share = torch.empty(2, 3, device=device)
    dist.reduce_scatter_tensor(share, own, group=group)
    assert share.equal(held.sum(0)[2 * index : 2 * index + 2])

    copy = own.clone()
    dist.broadcast(copy, members[-1], group=group)
    assert copy.equal(held[-1])

    dist.all_to_all_single(copy, own, group=group)
    assert copy.equal(held[:, 2 * index : 2 * index + 2].flatten(0, 1))
    # Member i sends (i + j) % 3 values to member j, so some messages are empty.
    counts = [(index + peer) % 3 for peer in range(size)]
    received = torch.empty(sum(counts), device=device)
    dist.all_to_all_single(received, torch.full_like(received, index), counts, counts, group=group)
    assert received.tolist() == [peer for peer, count in enumerate(counts) for _ in range(count)]

    names = [None] * size
    dist.all_gather_object(names, f"rank {dist.get_rank()}", group=group)
    assert names == [f"rank {rank}" for rank in members]
    dist.barrier(group=group)


def seven_ranks_on_two_nodes(device_type):
    device = join(device_type)
    dtype = torch.float32 if device_type == "cpu" else torch.bfloat16
    kernel = select_kernel(device=device, dtype=dtype, head_dim=16)
    plans = [
        [([0, 1, 2, 3], 1), ([4, 5], 2), ([6], 1)],
        [([0, 1, 2, 3, 4], 1), ([5], 1), ([6], 1)],
        [([0, 1, 2], 1), ([3, 4, 5], 1), ([6], 1)],
        [([0, 1, 2], 1), ([3, 4, 5, 6], 4)],
        [([0], 1), ([1, 2, 3, 4, 5, 6], 2)],
        [([6, 0, 3, 1], 2), ([5, 2, 4], 1)],
    ]
    with traffic.record() as log:
        pool = RankPool.create([range(7)], device=device, timeout=TIMEOUT, node_name=f"node{dist.get_rank() // 4}")
        communicators = len(_world.pg_map)
        for groups in plans:
            group = own_view(pool, groups)
            check_collectives(group)
            for lengths in ((24, 36), (7,), (2,), (130, 1, 65)):
                reference = reference_for(lengths, dtype, device)
                assert reference.faults(attention_errors(reference, group, kernel)) == []
        # Within a node, a group stays off the pool-wide communicator.
        own_view(pool, [([0, 1, 2, 3], 1), ([4, 5, 6], 1)]).barrier()
        assert len(log[-1].members) < 7
    assert len(_world.pg_map) == communicators == 3
    return pool.node_of, log


@on_each_device_type
def test_attention_and_collectives_reach_exactly_the_planned_members(device_type):
    skip_without_devices(device_type, 7)
    nodes, logs = zip(*run(seven_ranks_on_two_nodes, 7, device_type), strict=True)
    assert set(nodes) == {(0, 0, 0, 0, 1, 1, 1)}
    assert traffic.problems(logs, one_stream=True) == []


def two_strided_pools():
    device = join("cpu")
    with pytest.raises(DHPError, match="ranks 0 and 3 were given different pools"):
        RankPool.create([[0, 1], [2, 3]] if dist.get_rank() < 3 else [[0, 2], [1, 3]], device=device)
    for pools in ([[0, 1, 2]], [[0, 1], [1, 2, 3]], [[1, 0], [2, 3]]):
        with pytest.raises(DHPError, match="each of the job's 4 ranks once"):
            RankPool.create(pools, device=device)
    alone = RankPool.create([[0], [1], [2], [3]], device=device)
    check_collectives(alone.view([0]))
    assert len(_world.pg_map) == 1

    pool = RankPool.create([[0, 2], [1, 3]], device=device)
    assert (pool.size, pool.rank, pool.node_of) == (2, dist.get_rank() // 2, (0, 0))
    check_collectives(pool.view([0, 1]))

    os.environ["MEGATRON_DHP_P2P"] = "pairwise"
    with traffic.record() as log:
        check_collectives(RankPool.create([range(4)], device=device).view(range(4)))
    return log


def test_several_pools_and_pairwise_transfers():
    logs = run(two_strided_pools, 4)
    assert {operation.kind for operation in logs[0] if operation.messages} == {"send", "recv"}
    assert traffic.problems(logs, one_stream=True) == []


def a_thousand_plans():
    pool = RankPool.create([range(6)], device=join("cpu"))
    held, random = pool.view([5, 4, 3, 2, 1, 0]), np.random.default_rng(0)
    for _ in range(1000):
        groups = random_groups(random, 6)
        total = torch.tensor(1 << pool.rank)
        dist.all_reduce(total, group=own_view(pool, groups))
        assert total == next(sum(1 << rank for rank in ranks) for ranks, _ in groups if pool.rank in ranks)
    for _ in range(500):
        pool.view(random.permutation(6), 2).levels()
    gc.collect()
    assert pool.view([5, 4, 3, 2, 1, 0]) is held
    check_collectives(held)
    counts = len(_world.pg_map), len(_world.pg_group_ranks)
    dist.destroy_process_group()
    return counts


def test_a_thousand_plans_make_no_communicator_and_leave_few_views():
    for communicators, registered in run(a_thousand_plans, 6):
        assert communicators == 2 and registered < 150


def test_levels_are_consecutive_sets_and_strided_rings():
    group = cut_off_pool(4, 8, CPU).view([1, 2, 3, 4, 5, 6], 2)
    assert (group.size(), group.rank(), group.a2a, group.ring) == (6, 3, 2, 3)
    assert [level.ranks for level in group.levels()] == [(3, 4), (2, 4, 6)]
    assert [level.size() for level in cut_off_pool(0, 1, CPU).view([0]).levels()] == [1, 1]


def test_members_get_the_same_bits_from_a_sum():
    def member(pool):
        values = torch.randn(50, generator=torch.Generator().manual_seed(pool.rank)) * 10**pool.rank
        pool.view(range(5)).allreduce([values])
        return values

    first, *others = on_threads(member, 5, CPU)
    assert all(first.equal(other) for other in others)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda pool: pool.view([1, 2]), "pool rank 0 is not in group"),
        (lambda pool: pool.view([0, 0]), "distinct ranks"),
        (lambda pool: pool.view([0, 4]), "from 0 to 3"),
        (lambda pool: pool.view([0, 1, 2], 2), "a2a size 2 does not divide"),
        (lambda pool: pool.view([0, 3]).exchange({3: torch.ones(1)}, {}), "has no member 3"),
        (lambda pool: pool.view([0, 1]).exchange({}, {1: torch.ones(2, 2).T}), "contiguous"),
        (lambda pool: pool.view([0, 1]).exchange({0: torch.ones(2)}, {}), "sends to itself"),
        (lambda pool: pool.view([0, 1]).exchange({1: torch.ones(2, device="meta")}, {}), "carries cpu tensors"),
        (lambda pool: dist.all_gather_into_tensor(torch.ones(3), torch.ones(2), pool.view([0, 1])), "not 2 parts"),
        (lambda pool: dist.all_to_all_single(torch.ones(3), torch.ones(3), group=pool.view([0, 1])), "3 rows"),
        (lambda pool: dist.reduce(torch.ones(1), group=pool.view([0, 1]), group_dst=0), "has no reduce"),
        (lambda pool: RankPool.create([[0]], device=CPU), "init_process_group"),
    ],
)
def test_misuse_is_named(misuse, message):
    with pytest.raises(DHPError, match=message):
        misuse(cut_off_pool(0, 4, CPU))


def test_hccl_buffer_size_reaches_torch_npu(monkeypatch):
    c10d = SimpleNamespace(ProcessGroupHCCL=SimpleNamespace(Options=SimpleNamespace))
    monkeypatch.setitem(sys.modules, "torch_npu", SimpleNamespace(_C=SimpleNamespace(_distributed_c10d=c10d)))
    assert transport._options("hccl") is None
    monkeypatch.setenv("MEGATRON_DHP_HCCL_BUFFER_MB", "64")
    assert transport._options("hccl").hccl_config == {"hccl_buffer_size": 64}
    monkeypatch.setenv("MEGATRON_DHP_HCCL_BUFFER_MB", "64MB")
    with pytest.raises(DHPError, match="'64MB' is no size"):
        transport._options("hccl")


@pytest.mark.skipif(not dist.is_nccl_available(), reason="torch was built without NCCL")
def test_nccl_accepts_our_options():
    options = transport._options("nccl", few_peers=True)
    assert options.is_high_priority_stream and getattr(options.config, "max_p2p_peers", 8) == 8
