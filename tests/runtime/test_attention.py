"""What attention promises besides its values."""

import copy

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from megatron_dhp import DHPError
from megatron_dhp.runtime.attention import AttentionPack, packed_attention
from megatron_dhp.runtime.kernels import select_kernel
from megatron_dhp.runtime.layout import PackLayout
from megatron_dhp.tools.verify.parity import shard
from megatron_dhp.tools.verify.stand_ins import cut_off_pool, on_threads
from tests.runtime.cases import ACCELERATOR, CPU, MANY_SHORT, needs_cuda, reference_for
from tests.runtime.doubles import ADAPTERS, doubled_kernel

EVERYWHERE = [(CPU, torch.float32)] + [(ACCELERATOR, d) for d in (torch.float32, torch.bfloat16) if ACCELERATOR]


def lone_member(lengths, a2a=1, ring=1, device=CPU, dtype=torch.float32, multiple=1, **selection):
    """The middle member of a group that hears only itself: its inputs, pack and kernel."""
    size = a2a * ring
    layout = PackLayout(lengths, size, size // 2, multiple)
    pack = AttentionPack(layout, cut_off_pool(size // 2, size, device).view(range(size), a2a))
    qkv = [torch.randn(layout.rows, n, 16, dtype=dtype, device=device, requires_grad=True) for n in (8, 4, 4)]
    return qkv, pack, select_kernel(device=device, dtype=dtype, head_dim=16, **selection)


@pytest.mark.parametrize(("device", "dtype"), EVERYWHERE, ids=str)
@pytest.mark.parametrize("reentrant", [None, True, False], ids=["kept", "reentrant", "recomputed"])
def test_backward_after_other_groups_were_used(device, dtype, reentrant):
    """Groups of 2, 1, 3 and 1, with q, k and v cut from one projection, and every backward after every forward."""
    kernel = select_kernel(device=device, dtype=dtype, head_dim=16)
    micro_batches = [[(0, 1), (2,)], [(0,), (1,), (2,)], [(0, 1, 2)], [(0,), (1, 2)]]

    def member(pool):
        pending = []
        for groups in micro_batches:
            ranks = next(ranks for ranks in groups if pool.rank in ranks)
            group = pool.view(ranks, a2a=2 if ranks == (1, 2) else 1)
            reference = reference_for((12 * len(ranks),), dtype, device)
            layout = PackLayout(reference.lengths, group.size(), group.rank())
            *qkv, dout = shard(reference.inputs, layout)
            fused = torch.cat(qkv, dim=1).requires_grad_()

            def layer(fused, pack=AttentionPack(layout, group), scale=reference.scale):  # noqa: B008
                return packed_attention(*fused.split([8, 4, 4], dim=1), pack, scale=scale, kernel=kernel)

            out = layer(fused) if reentrant is None else checkpoint(layer, fused, use_reentrant=reentrant)
            pending.append((reference, layout, fused, out, dout))
        faults = []
        for reference, layout, fused, out, dout in pending:
            out.backward(dout)
            results = [out, *fused.grad.split([8, 4, 4], dim=1)]
            faults += reference.faults(reference.errors(results, torch.from_numpy(layout.source())))
        return faults

    assert on_threads(member, 3, device) == [[], [], []]


@pytest.mark.parametrize(("device", "dtype"), EVERYWHERE, ids=str)
@pytest.mark.parametrize("ring", [1, 3])
def test_any_strides_and_inputs_left_alone(device, dtype, ring):
    qkv, pack, kernel = lone_member([30, 12], ring=ring, device=device, dtype=dtype)
    expected = packed_attention(*qkv, pack, kernel=kernel)
    gradients = torch.autograd.grad(expected, qkv, torch.ones_like(expected))
    q, k, v = (tensor.detach().clone() for tensor in qkv)
    shifted = torch.cat([v.new_zeros(1), v.flatten()])[1:].view(v.shape)
    awkward = [
        t.requires_grad_() for t in (q.mT.contiguous().mT, k.transpose(0, 1).contiguous().transpose(0, 1), shifted)
    ]
    out = packed_attention(*awkward, pack, kernel=kernel)
    torch.testing.assert_close([out, *torch.autograd.grad(out.sum(), awkward)], [expected, *gradients])
    assert all(map(torch.equal, awkward, qkv))


@pytest.mark.parametrize("adapter", ["cpu", *ADAPTERS])
@pytest.mark.parametrize(("a2a", "ring"), [(1, 1), (1, 3), (2, 1), (2, 2)])
def test_padding_contributes_nothing_whatever_it_holds(monkeypatch, adapter, a2a, ring):
    """Every bit of every result is as with zeros there. Some members hold no real row of the short samples."""
    lengths, dtype = (7, 1, 2, 3, 4, 401), torch.float16
    if adapter == "cpu":
        kernel = select_kernel(device=CPU, dtype=dtype, head_dim=16)
    else:
        kernel = doubled_kernel(monkeypatch, adapter, dtype, 16).for_small_blocks()
    inputs = reference_for(lengths, dtype, CPU, heads=4, kv_heads=2).inputs

    def member(pool):
        layout = PackLayout(lengths, pool.size, pool.rank, multiple=64)
        pack, padding = AttentionPack(layout, pool.view(range(pool.size), a2a)), torch.from_numpy(layout.source() < 0)
        # NaN, both infinities and the largest number, side by side in every row.
        poison = torch.tensor([torch.nan, torch.inf, -torch.inf, torch.finfo(dtype).max], dtype=dtype).repeat(4)
        results = []
        for filler in (torch.zeros_like(poison), poison):
            *qkv, dout = (filler.where(padding[:, None, None], t).requires_grad_() for t in shard(inputs, layout))
            out = packed_attention(*qkv, pack, kernel=kernel)
            results.append([out, *torch.autograd.grad(out, qkv, dout)])
        clean, poisoned = results
        return all(map(torch.equal, clean, poisoned)) and not any(each[padding].any() for each in poisoned[1:])

    assert all(on_threads(member, a2a * ring, CPU))


def test_only_local_rows_are_kept_for_backward():
    qkv, pack, kernel = lone_member([512], ring=4)
    out = packed_attention(*qkv, pack, kernel=kernel)
    storages = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in out.grad_fn.saved_tensors}
    assert sum(storages.values()) == sum(tensor.nbytes for tensor in (*qkv, out)) + 128 * 8 * 4
    assert copy.deepcopy(pack) is pack


def test_each_ring_step_is_one_call_under_a_transfer_and_skips_masked_work(monkeypatch):
    qkv, pack, kernel = lone_member([64, 32], ring=4)
    events, exchange = [], type(pack.group).exchange

    def noting_exchange(self, sends, receives):
        events.append("start")
        transfer = exchange(self, sends, receives)
        transfer.wait = lambda: events.append("wait")
        return transfer

    def noting_forward(q, k, v, block, scale, forward=kernel.forward):
        events.append(int((block.q_lengths * block.k_lengths).sum()) // (2 if block.causal else 1))
        return forward(q, k, v, block, scale)

    monkeypatch.setattr(type(pack.group), "exchange", noting_exchange)
    monkeypatch.setattr(kernel, "forward", noting_forward)
    packed_attention(*qkv, pack, kernel=kernel)
    scores = (64**2 + 32**2) // 2 // 4 // 4
    assert events == ["start", scores, "wait"] * 3 + [scores]


def test_short_samples_share_calls_on_the_cpu(monkeypatch):
    qkv, pack, kernel = lone_member(MANY_SHORT * 25)
    calls, dense_forward = [], kernel._dense_forward
    monkeypatch.setattr(kernel, "_dense_forward", lambda *args: calls.append(1) or dense_forward(*args))
    packed_attention(*qkv, pack, kernel=kernel)
    assert len(calls) <= 7


@needs_cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(("a2a", "ring"), [(1, 1), (2, 3)])
def test_the_host_never_waits_for_the_gpu(dtype, a2a, ring):
    lone_member([8], device=ACCELERATOR, dtype=dtype)  # the kernel's trial does read its results
    torch.cuda.set_sync_debug_mode("error")
    try:
        qkv, pack, kernel = lone_member((*MANY_SHORT, 40_000), a2a, ring, ACCELERATOR, dtype, multiple=64)
        packed_attention(*qkv, pack, kernel=kernel).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert qkv[0].grad.isfinite().all()


@pytest.mark.parametrize(("device", "dtype"), EVERYWHERE, ids=str)
def test_deterministic_kernels_repeat_every_bit(device, dtype):
    lengths = [200 if device == CPU else 9000, 77]
    qkv, pack, kernel = lone_member(lengths, ring=3, device=device, dtype=dtype, deterministic=True)
    first, second = (torch.autograd.grad(packed_attention(*qkv, pack, kernel=kernel).square().sum(), qkv) for _ in "12")
    assert all(map(torch.equal, first, second))
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda q, k, v: (q[1:], k, v), r"q \[3, 8, 16\].*need q \[4, heads, 16\]"),
        (lambda q, k, v: (q[:, None], k, v), r"q \[4, 1, 8, 16\]"),
        (lambda q, k, v: (q[:, :7], k, v), "kv_heads dividing heads"),
        (lambda q, k, v: (q, k, v[..., :8]), r"v \[4, 4, 8\]"),
        (lambda q, k, v: (q, k.half(), v), "torch.float16"),
        (lambda q, k, v: (q, k, v), "a2a size 3 .* does not divide this rank's 4 KV heads"),
    ],
)
def test_bad_inputs_are_named(spoil, message):
    qkv, pack, kernel = lone_member([24], a2a=3, ring=2)
    if "float16" in message:
        qkv, pack, kernel = lone_member([24], ring=6)
    with pytest.raises(DHPError, match=message):
        packed_attention(*spoil(*qkv), pack, kernel=kernel)


def test_a_layout_for_another_member_is_refused():
    with pytest.raises(DHPError, match="member 0 of 2, but this rank is member 1"):
        AttentionPack(PackLayout([8], 2, 0), cut_off_pool(1, 2, CPU).view([0, 1]))
