"""Windows, sinks and the soft cap: their values, and what they leave undone."""

import functools

import numpy as np
import pytest
import torch

from megatron_dhp import DHPError
from megatron_dhp.runtime.attention import AttentionPack, KeptAttention, packed_attention
from megatron_dhp.runtime.kernels import flash, select_kernel
from megatron_dhp.runtime.kernels.base import UnfitError
from megatron_dhp.runtime.kernels.trial import trial_faults
from megatron_dhp.runtime.layout import PackLayout
from megatron_dhp.runtime.reference import Reference, Variant
from megatron_dhp.tools.verify.parity import attention_errors, shard
from megatron_dhp.tools.verify.stand_ins import on_threads
from tests.runtime.cases import ACCELERATOR, CPU, needs_accelerator
from tests.runtime.doubles import ADAPTERS, doubled_kernel
from tests.runtime.test_attention import Events, lone_member

SINKS = (-1.0, 0.0, 0.5, 3.0)


@functools.cache
def reference_for(lengths, dtype, device=CPU, **variant):
    return Reference(lengths, heads=4, kv_heads=2, head_dim=16, dtype=dtype, device=device, variant=Variant(**variant))


def faults(kernel, lengths, a2a, ring, one_exchange=False, **variant):
    workload = kernel.workload
    reference = reference_for(lengths, workload.dtype, workload.device, softcap=workload.softcap, **variant)

    def member(pool):
        return attention_errors(reference, pool.view(range(pool.size), a2a), kernel.for_small_blocks(), one_exchange)

    return reference.faults(np.max(on_threads(member, a2a * ring, workload.device), axis=0))


@pytest.mark.parametrize("seed", range(40))
def test_random_packs_groups_and_layers(seed):
    random = np.random.default_rng(seed)
    lengths = tuple(random.choice([1, 2, 7, 12, 30, 61, 140, 300], random.integers(1, 6)).tolist())
    window, softcap = (None, 1, 2, 5, 12, 29, 70, 139)[seed % 8], (None, None, 1.5)[seed % 3]
    kernel = select_kernel(device=CPU, dtype=torch.float64, head_dim=16, windows=True, softcap=softcap)
    a2a, ring, one_exchange, has_sinks = random.integers([1, 1, 0, 0], [3, 6, 2, 2]).tolist()
    assert not faults(kernel, (*lengths, 13), a2a, ring, bool(one_exchange), window=window, sinks=SINKS * has_sinks)


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_every_vendors_kernel_has_a_feature_or_says_so(monkeypatch, adapter):
    kernel = doubled_kernel(monkeypatch, adapter, torch.bfloat16, 16, windows=True)
    assert not trial_faults(kernel) and not faults(kernel, (3, 420, 17), 1, 3, window=9, sinks=SINKS)
    if adapter.startswith("flash"):
        capped = doubled_kernel(monkeypatch, adapter, torch.bfloat16, 16, windows=True, softcap=50.0)
        assert not trial_faults(capped) and capped.workload.softcap == 50
    else:
        with pytest.raises(UnfitError, match="has no soft cap"):
            doubled_kernel(monkeypatch, adapter, torch.bfloat16, 16, softcap=50.0)


@needs_accelerator
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_on_the_accelerator(dtype):
    kernel = select_kernel(device=ACCELERATOR, dtype=dtype, head_dim=16, windows=True)
    for a2a, ring in (1, 1), (1, 5), (2, 3):
        assert not faults(kernel, (3, 900, 17, 1), a2a, ring, window=40, sinks=SINKS)


def test_the_trial_catches_a_cap_that_is_ignored_and_a_window_that_is_one_too_wide(monkeypatch):
    kernel = doubled_kernel(monkeypatch, "flash2", torch.bfloat16, 16, windows=True, softcap=50.0)
    with monkeypatch.context() as patch:
        patch.setattr(kernel, "_arguments", lambda *a, given=kernel._arguments: given(*a) | {"softcap": 0.0})
        assert trial_faults(kernel)[0].startswith("out is off")
    wider = {"window_size_left": 8, "window_size_right": 0}
    monkeypatch.setattr(flash, "_window", lambda block: wider if block.window else {})
    assert trial_faults(kernel)[0].startswith("in a window out is off")


@pytest.mark.parametrize(("a2a", "ring", "window"), [(1, 1, 6), (1, 3, None), (1, 5, 6), (2, 1, None), (2, 3, 6)])
def test_the_sinks_gradient_after_a_second_run_that_repeats_nothing(monkeypatch, a2a, ring, window):
    lengths = (7, 50, 1)
    inputs = reference_for(lengths, torch.float64).inputs
    kernel = select_kernel(device=CPU, dtype=torch.float64, head_dim=16, windows=True)
    events = Events().watch(monkeypatch, kernel)

    def member(pool):
        layout, kept = PackLayout(lengths, pool.size, pool.rank, multiple=8), KeptAttention()
        pack = AttentionPack(layout, pool.view(range(pool.size), a2a))
        (*qkv, dout), sinks = shard(inputs, layout), torch.tensor(SINKS, dtype=torch.float64, requires_grad=True)
        run = functools.partial(packed_attention, *qkv, pack, kernel=kernel, kept=kept, window=window, sinks=sinks)
        with torch.no_grad():
            run()
        out, work = events.of(run)
        assert work == []
        return torch.autograd.grad(out, sinks, dout)[0]

    def loss(head, change):
        sinks = tuple(sink + change * (head == index) for index, sink in enumerate(SINKS))
        return (reference_for(lengths, torch.float64, window=window, sinks=sinks)._exact[0] * inputs[3]).sum().item()

    slopes = [(loss(head, 1e-5) - loss(head, -1e-5)) / 2e-5 for head in range(4)]
    assert sum(on_threads(member, a2a * ring, CPU)).tolist() == pytest.approx(slopes, rel=1e-6)


@pytest.mark.parametrize(("tokens", "window"), [(800, 6), (80, 13), (80, 50)])
def test_exactly_the_keys_within_a_window_travel(monkeypatch, tokens, window):
    qkv, pack, kernel = lone_member([tokens], ring=5, windows=True)
    events = Events().watch(monkeypatch, kernel)
    packed_attention(*qkv, pack, kernel=kernel, window=window).sum().backward()
    held = [set(PackLayout([tokens], 5, member).source().tolist()) for member in range(5)]
    seen = [{token - back for token in own for back in range(window)} for own in held]
    row_bytes, peers = 2 * qkv[1][0].nbytes, (0, 1, 3, 4)
    sent = {peer: len(held[2] & seen[peer]) * row_bytes for peer in peers}
    received = {peer: len(held[peer] & seen[2]) * row_bytes for peer in peers}
    batches = [[{peer: ends.get(peer, 0) for peer in peers} for ends in batch] for batch in events.batches]
    assert batches == [[sent, received], [sent, received], [received, sent]]


def test_work_is_linear_in_length(monkeypatch):
    qkv, pack, kernel = lone_member([6000], ring=3, windows=True)
    scores, attend = [], kernel._dense_forward

    def counted(qkv, *rest):
        scores.append(len(qkv[0]) * qkv[0].shape[2] * qkv[1].shape[2])
        return attend(qkv, *rest)

    monkeypatch.setattr(kernel, "_dense_forward", counted)
    packed_attention(*qkv, pack, kernel=kernel, window=100)
    assert 2000 * 100 < sum(scores) < 2000 * (100 + 128)


def test_bad_requests():
    qkv, pack, kernel = lone_member([8])
    for options, message in [
        ({"window": 0}, "window of 0 keys"),
        ({"window": (3, 0)}, r"window of \(3, 0\) keys"),
        ({"window": 3}, "windows=True"),
        ({"sinks": torch.zeros(4)}, r"sinks \[4\].*give \[8\]"),
    ]:
        with pytest.raises(DHPError, match=message):
            packed_attention(*qkv, pack, kernel=kernel, **options)
    with pytest.raises(DHPError, match="soft cap 0 is not"):
        lone_member([8], softcap=0)
