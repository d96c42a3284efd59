"""What attention promises besides its values."""

import copy
import threading

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from megatron_dhp import DHPError
from megatron_dhp.runtime.attention import AttentionPack, KeptAttention, packed_attention
from megatron_dhp.runtime.groups import GroupView, RankPool
from megatron_dhp.runtime.kernels import select_kernel
from megatron_dhp.runtime.layout import PackLayout
from megatron_dhp.tools.verify.parity import shard
from megatron_dhp.tools.verify.stand_ins import cut_off_pool, on_threads
from tests.runtime.cases import ACCELERATOR, CPU, MANY_SHORT, both_schedules, needs_cuda, reference_for
from tests.runtime.doubles import ADAPTERS, doubled_kernel

EVERYWHERE = [(CPU, torch.float32)] + [(ACCELERATOR, d) for d in (torch.float32, torch.bfloat16) if ACCELERATOR]


def lone_member(lengths, a2a=1, ring=1, device=CPU, dtype=torch.float32, multiple=1, one_exchange=None, **selection):
    """The middle member of a group that hears only itself: its inputs, pack and kernel."""
    size = a2a * ring
    layout = PackLayout(lengths, size, size // 2, multiple)
    pack = AttentionPack(layout, cut_off_pool(size // 2, size, device).view(range(size), a2a), one_exchange)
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
@pytest.mark.parametrize(("ring", "one_exchange"), [(1, False), (3, False), (3, True)])
def test_any_strides_and_inputs_left_alone(device, dtype, ring, one_exchange):
    qkv, pack, kernel = lone_member([30, 12], ring=ring, one_exchange=one_exchange, device=device, dtype=dtype)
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


@both_schedules
def test_only_local_rows_are_kept_for_backward(one_exchange):
    qkv, pack, kernel = lone_member([512], ring=4, one_exchange=one_exchange)
    out = packed_attention(*qkv, pack, kernel=kernel)
    storages = {
        t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in out.grad_fn.saved_tensors if t is not None
    }
    assert sum(storages.values()) == sum(tensor.nbytes for tensor in (*qkv, out)) + 128 * 8 * 4
    assert copy.deepcopy(pack) is pack


class Events(threading.local):
    """What a thread's attention does, in order: batches of messages, waits, and kernel calls by their scores."""

    def __init__(self):
        self.order, self.batches = [], []

    def watch(self, monkeypatch, kernel):
        def exchange(group, sends, receives, start=GroupView.exchange):
            transfer = start(group, sends, receives)
            if any(tensor.numel() for tensor in sends.values()):
                self.order.append("start")
                self.batches.append([{peer: t.nbytes for peer, t in ends.items()} for ends in (sends, receives)])
                transfer.wait = lambda wait=transfer.wait: self.order.append("wait") or wait()
            return transfer

        def noting(call):
            def noted(*arguments):
                block = arguments[-2]
                self.order.append(int((block.q_lengths * block.k_lengths).sum()) // (2 if block.causal else 1))
                return call(*arguments)

            return noted

        monkeypatch.setattr(GroupView, "exchange", exchange)
        monkeypatch.setattr(kernel, "forward", noting(kernel.forward))
        monkeypatch.setattr(kernel, "backward", noting(kernel.backward))
        return self

    def of(self, work):
        self.order, self.batches = [], []
        return work(), self.order[:]


def test_each_ring_step_is_one_call_under_one_batch_and_skips_masked_work(monkeypatch):
    qkv, pack, kernel = lone_member([64, 32], ring=4, one_exchange=False)
    events, scores = Events().watch(monkeypatch, kernel), (64**2 + 32**2) // 2 // 4 // 4
    out, forward = events.of(lambda: packed_attention(*qkv, pack, kernel=kernel))
    assert forward == ["start", scores, "wait"] * 3 + [scores]
    assert events.of(out.sum().backward)[1] == ["start", scores, "wait"] * 4 + ["start", "wait"]
    keys = 2 * qkv[1].nbytes
    assert [sends for sends, _ in events.batches] == [{3: count * keys} for count in (1, 1, 2, 1, 1)]


@pytest.mark.parametrize(("size", "member"), [(3, 1), (8, 0), (8, 3), (8, 7), (13, 11)])
def test_one_exchange_is_three_calls_at_most_and_moves_only_the_keys_that_are_needed(monkeypatch, size, member):
    pack = AttentionPack(
        PackLayout([8 * size, 4 * size], size, member), cut_off_pool(member, size, CPU).view(range(size))
    )
    qkv = [torch.randn(12, heads, 16, requires_grad=True) for heads in (4, 2, 2)]
    kernel = select_kernel(device=CPU, dtype=torch.float32, head_dim=16)
    events, scores = Events().watch(monkeypatch, kernel), (8**2 + 4**2) // 2
    calls = ["start", scores, "wait", *(owners * scores for owners in (member, size - 1 - member) if owners)]
    out, forward = events.of(lambda: packed_attention(*qkv, pack, kernel=kernel))
    assert forward == calls and events.of(out.sum().backward)[1] == [*calls, "start", "wait"]
    whole, peers = 2 * qkv[1].nbytes, set(range(size)) - {member}
    sent = {peer: whole if peer < member else whole // 2 for peer in peers}
    received = {peer: whole // 2 if peer < member else whole for peer in peers}
    assert events.batches == [[sent, received], [received, sent]]


def test_one_exchange_rounds_the_sum_of_key_gradients_once(monkeypatch):
    """In bf16, 256 + 1 is 256: a member's own share is 256 here, and each of its peers adds 1."""
    kernel = select_kernel(device=CPU, dtype=torch.bfloat16, head_dim=16)

    def backward(dout, q, k, v, out, lse, block, scale):
        return [torch.full_like(tensor, 256 if block.causal else 1) for tensor in (q, k, v)]

    def member(pool):
        qkv = [torch.ones(2, 1, 16, dtype=torch.bfloat16, requires_grad=True) for _ in range(3)]
        pack = AttentionPack(PackLayout([10], 5, pool.rank), pool.view(range(5)), one_exchange=True)
        return torch.autograd.grad(packed_attention(*qkv, pack, kernel=kernel).sum(), qkv)[1][0, 0, 0].item()

    monkeypatch.setattr(kernel, "backward", backward)
    assert on_threads(member, 5, CPU) == [260] * 5


@pytest.mark.parametrize(
    ("ranks", "a2a", "tokens", "asked", "taken"),
    [
        (range(3), 1, 12, None, True),
        (range(3), 1, 12, False, False),
        (range(2), 1, 12, None, False),
        (range(4), 1, 12, None, False),
        (range(4), 1, 12, True, True),
        ((0, 3, 1, 4, 2, 5), 2, 12, None, True),
        (range(3), 1, 1_500_006, True, False),
    ],
)
def test_which_rings_run_as_one_exchange(ranks, a2a, tokens, asked, taken):
    group = RankPool(range(6), 0, [0, 0, 0, 1, 1, 1], CPU).view(ranks, a2a)
    assert AttentionPack(PackLayout([tokens], group.size(), 0), group, asked).one_exchange is taken


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("a2a", "ring", "one_exchange"), [(1, 1, False), (1, 3, False), (1, 5, True), (2, 1, False), (2, 3, True)]
)
def test_a_second_run_takes_what_was_kept_and_repeats_nothing(monkeypatch, dtype, a2a, ring, one_exchange):
    reference, kernel = reference_for((7, 50, 1), dtype, CPU), select_kernel(device=CPU, dtype=dtype, head_dim=16)
    events = Events().watch(monkeypatch, kernel)

    def member(pool):
        layout = PackLayout(reference.lengths, pool.size, pool.rank, multiple=8)
        pack, source = AttentionPack(layout, pool.view(range(pool.size), a2a), one_exchange), layout.source()

        def run(kept):
            *qkv, dout = (tensor.requires_grad_() for tensor in shard(reference.inputs, layout))
            out, work = events.of(lambda: packed_attention(*qkv, pack, scale=reference.scale, kernel=kernel, kept=kept))
            return [out, *(torch.autograd.grad(out, qkv, dout) if out.requires_grad else ())], work

        kept = KeptAttention()
        with torch.no_grad():
            (first,), first_work = run(kept)
        (second, second_work), (plain, plain_work) = run(kept), run(None)
        assert second_work == [] and first_work == plain_work != []
        assert all(map(torch.equal, [first, *second], [plain[0], *plain])) and not first.requires_grad
        real = torch.from_numpy(source >= 0)
        return reference.faults(reference.errors([each[real] for each in second], torch.from_numpy(source)[real]))

    assert on_threads(member, a2a * ring, CPU) == [[]] * (a2a * ring)


def test_values_may_be_narrower_than_keys():
    (q, k, v), pack, kernel = lone_member([9])
    narrow = v[..., :5]
    out = packed_attention(q, k, narrow, pack, kernel=kernel)
    heads_first = (t.repeat_interleave(8 // t.shape[1], 1).transpose(0, 1) for t in (q, k, narrow))
    expected = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True).transpose(0, 1)
    torch.testing.assert_close(*([o, *torch.autograd.grad(o.square().sum(), (q, k, v))] for o in (out, expected)))


def test_what_was_kept_serves_only_its_own_pack_and_only_unchanged():
    (qkv, pack, kernel), kept = lone_member([8]), KeptAttention()
    with torch.no_grad():
        packed_attention(*qkv, pack, kernel=kernel, kept=kept)
        with pytest.raises(DHPError, match="filled for another pack"):
            packed_attention(*qkv, lone_member([3, 5])[1], kernel=kernel, kept=kept)
        packed_attention(*qkv, pack, kernel=kernel, kept=kept).mul_(2)
    with pytest.raises(DHPError, match="changed in place"):
        packed_attention(*qkv, pack, kernel=kernel, kept=kept)


def test_short_samples_share_calls_on_the_cpu(monkeypatch):
    qkv, pack, kernel = lone_member(MANY_SHORT * 25)
    calls, dense_forward = [], kernel._dense_forward
    monkeypatch.setattr(kernel, "_dense_forward", lambda *args: calls.append(1) or dense_forward(*args))
    packed_attention(*qkv, pack, kernel=kernel)
    assert len(calls) <= 7


@needs_cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(("a2a", "ring"), [(1, 1), (2, 3)])
@both_schedules
def test_the_host_never_waits_for_the_gpu(dtype, a2a, ring, one_exchange):
    lone_member([8], device=ACCELERATOR, dtype=dtype)  # the kernel's trial does read its results
    torch.cuda.set_sync_debug_mode("error")
    try:
        qkv, pack, kernel = lone_member((*MANY_SHORT, 40_000), a2a, ring, ACCELERATOR, dtype, 64, one_exchange)
        packed_attention(*qkv, pack, kernel=kernel).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert qkv[0].grad.isfinite().all()


@pytest.mark.parametrize(("device", "dtype"), EVERYWHERE, ids=str)
@both_schedules
def test_deterministic_kernels_repeat_every_bit(device, dtype, one_exchange):
    lengths = [200 if device == CPU else 9000, 77]
    qkv, pack, kernel = lone_member(lengths, 1, 5, device, dtype, one_exchange=one_exchange, deterministic=True)
    first, second = (torch.autograd.grad(packed_attention(*qkv, pack, kernel=kernel).square().sum(), qkv) for _ in "12")
    assert all(map(torch.equal, first, second))
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda q, k, v: (q[1:], k, v), r"q \[3, 8, 16\].*need q \[4, heads, 16\]"),
        (lambda q, k, v: (q[:, None], k, v), r"q \[4, 1, 8, 16\]"),
        (lambda q, k, v: (q[:, :7], k, v), "kv_heads dividing heads"),
        (lambda q, k, v: (q, k, v.repeat(1, 1, 2)), r"v \[4, 4, 32\]"),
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
