"""Transfers pair up and cannot deadlock, over random plans with pipeline stages and overlapped gradient reduction."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from megatron_dhp.runtime.attention import AttentionPack, packed_attention
from megatron_dhp.runtime.groups import RankPool
from megatron_dhp.runtime.kernels import select_kernel
from megatron_dhp.runtime.layout import PackLayout
from tests.ranks import run
from tests.runtime.jobs import TIMEOUT, join, on_each_device_type, own_view, random_groups, skip_without_devices
from tests.runtime.traffic import Message, Operation, problems, record

POOL = 4


class Stage:
    """Two attention layers, the second recomputed. Each one's gradient is reduced as soon as it is complete."""

    def __init__(self, device, gradient_group):
        self.weights = [torch.ones(16, device=device, requires_grad=True) for _ in range(2)]
        self.kernel = select_kernel(device=device, dtype=torch.float32, head_dim=16)
        self.reducing, self.reductions = False, []

        def reduce(weight):
            if self.reducing:
                self.reductions.append(dist.all_reduce(weight.grad, group=gradient_group, async_op=True))

        for weight in self.weights:
            weight.register_post_accumulate_grad_hook(reduce)

    def __call__(self, rows, pack):
        def layer(rows, weight):
            return packed_attention(rows * weight, rows, rows, pack, kernel=self.kernel)

        return checkpoint(layer, layer(rows, self.weights[0]), self.weights[1], use_reentrant=False)

    def backward(self, out, gradient, *, last):
        self.reducing = last
        out.backward(gradient)
        while self.reductions:
            self.reductions.pop().wait()


def one_forward_one_backward(stage, packs, pipeline, device):
    """Megatron's schedule for two stages: the first runs one micro-batch ahead."""
    first = dist.get_rank() < POOL
    peer = (dist.get_rank() + POOL) % (2 * POOL)

    def swap(outgoing, pack):
        incoming = pack and torch.empty(pack.layout.rows, 4, 16, device=device)
        ends = [(dist.isend, outgoing), (dist.irecv, incoming)]
        operations = [dist.P2POp(call, t.detach(), peer, pipeline) for call, t in ends if t is not None]
        for work in dist.batch_isend_irecv(operations):
            work.wait()
        return incoming

    def start(pack):
        return pack and stage(torch.randn(pack.layout.rows, 4, 16, device=device), pack)

    if first:
        out = start(packs[0])
        swap(out, None)
    else:
        rows = swap(None, packs[0])
    for pack, following in zip(packs, [*packs[1:], None], strict=True):
        if first:
            next_out = start(following)
            stage.backward(out, swap(next_out, pack), last=following is None)
            out = next_out
        else:
            out = stage(rows.requires_grad_(), pack)
            stage.backward(out, torch.ones_like(out), last=following is None)
            rows = swap(rows.grad, following)


def train(device_type, steps):
    device, random = join(device_type), np.random.default_rng(1)
    pools = [list(range(POOL)), list(range(POOL, 2 * POOL))]
    with record() as log:
        pool = RankPool.create(pools, device=device, timeout=TIMEOUT, node_name=f"node{dist.get_rank() // 3}")
        gradient_group, _ = dist.new_subgroups_by_enumeration(pools, TIMEOUT)
        pipeline, _ = dist.new_subgroups_by_enumeration([[rank, rank + POOL] for rank in range(POOL)], TIMEOUT)
        stage = Stage(device, gradient_group)
        for _ in range(steps):
            packs = []
            for _ in range(random.integers(1, 5)):
                group, lengths = own_view(pool, random_groups(random, POOL)), random.integers(1, 30, (POOL, 3))
                layout = PackLayout(lengths[group.ranks[0]], group.size(), group.rank())
                packs.append(AttentionPack(layout, group, one_exchange=bool(random.integers(2))))
            one_forward_one_backward(stage, packs, pipeline, device)
            for weight in stage.weights:
                assert weight.grad.isfinite().all()
                weight.grad = None
    return log


@on_each_device_type
def test_random_plans_with_pipeline_and_gradient_overlap(device_type):
    skip_without_devices(device_type, 2 * POOL)
    logs = run(train, 2 * POOL, device_type, 12 if device_type == "cpu" else 8)
    assert min(sum(operation.ours and operation.kind == "batch" for operation in log) for log in logs) > 50
    assert problems(logs) == []
    assert problems(logs, one_stream=True) == []


def faults_that_gloo_forgives():
    join("cpu")
    rank, peer, logs = dist.get_rank(), 1 - dist.get_rank(), []

    def send():
        return dist.isend(torch.ones(1), peer)

    def receive():
        return dist.irecv(torch.ones(1), peer)

    def reduce():
        return dist.all_reduce(torch.ones(1), async_op=True)

    def swap():
        return dist.batch_isend_irecv([dist.P2POp(call, torch.ones(1), peer) for call in (dist.isend, dist.irecv)])

    for start in (lambda: [send(), receive()], lambda: [reduce(), *swap()] if rank else [*swap(), reduce()]):
        with record() as log:
            for work in start():
                work.wait()
        logs.append(log)
    return logs


def test_the_checker_catches_what_gloo_forgives():
    """Both ranks send first; then a ring step and a reduction are issued in different orders on one communicator."""
    for logs in zip(*run(faults_that_gloo_forgives, 2), strict=True):
        assert [text[:31] for text in problems(logs)] == [f"deadlock: rank {rank} at operation 0" for rank in (0, 1)]


def batch(*messages, on="a", **options):
    return Operation(on, (0, 1), "batch", [Message(*message) for message in messages], **options)


def test_order_across_communicators_matters_after_a_wait_or_on_one_stream():
    def crossed(after):
        return [
            [batch((0, 1, 4), on=first), batch((0, 1, 4), on=second, after=after)] for first, second in ("ab", "ba")
        ]

    assert problems(crossed([])) == []
    assert len(problems(crossed([]), one_stream=True)) == len(problems(crossed([0]))) == 2


@pytest.mark.parametrize(
    ("logs", "message"),
    [
        ([[batch((0, 1, 4))], [batch((0, 1, 5))]], "number 0 differs"),
        ([[batch((0, 1, 4))], []], "the counts differ"),
        ([[batch((0, 1, 4), (0, 1, 4), ours=True)]] * 2, "two messages for one peer"),
        ([[batch((0, 1, 0), ours=True)]] * 2, "empty"),
        ([[batch((0, 1, 4), ours=True)]] * 2, "before any collective"),
    ],
)
def test_the_checker_names_broken_rules(logs, message):
    assert any(message in text for text in problems(logs))
