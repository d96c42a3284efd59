"""Gated delta net mixing over groups, against the recurrence token by token in float64."""

from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from megatron_dhp.runtime.delta.exchange import Arrivals
from megatron_dhp.runtime.delta.kernels import DeltaHeads, DeltaWorkload, TorchDeltaKernel
from megatron_dhp.runtime.delta.mixer import mix_tokens
from megatron_dhp.runtime.delta.pack import DeltaPack
from megatron_dhp.runtime.delta.reference import DeltaReference, unsplit_mixing
from megatron_dhp.runtime.groups import RankPool
from megatron_dhp.runtime.layout import PackLayout
from megatron_dhp.runtime.transport import Transfer
from megatron_dhp.tools.verify.stand_ins import on_threads

CPU = torch.device("cpu")
HEADS = DeltaHeads(key_heads=3, value_heads=6, key_dim=8, value_dim=12)


def kernel_for(dtype):
    return TorchDeltaKernel(DeltaWorkload(device=CPU, dtype=dtype, heads=HEADS))


def worst_errors(reference, kernel, members, a2a=1):
    errors = on_threads(lambda pool: reference.errors(pool.view(members, a2a), kernel), len(members), CPU)
    return np.max(errors, axis=0)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
def test_groups_of_any_size_equal_the_recurrence(dtype):
    """Padding holds NaN. Some samples are shorter than the convolution, and a group outnumbers one sample's heads."""
    kernel = kernel_for(dtype)
    for lengths, groups in [((7, 1, 270, 64, 2, 13), [[0], [1, 0], [0, 1, 2], range(5)]), ((17,), [range(7)])]:
        reference = DeltaReference(lengths, kernel.workload)
        for members in groups:
            assert reference.faults(worst_errors(reference, kernel, members)) == []
    assert reference.faults(worst_errors(reference, kernel, [5, 0, 3, 1, 2, 4], a2a=2)) == []


def test_random_packs():
    random, kernel = np.random.default_rng(0), kernel_for(torch.float64)
    for seed in range(8):
        reference = DeltaReference(random.integers(1, 25, random.integers(1, 5)).tolist(), kernel.workload, seed)
        assert reference.faults(worst_errors(reference, kernel, range(random.integers(1, 7)))) == []


def inputs_for(rows):
    torch.manual_seed(0)
    decay, beta = torch.rand(2, rows, HEADS.value_heads)
    return [each.requires_grad_() for each in (torch.randn(rows, sum(HEADS.sections)), -decay, beta)]


def test_slow_decays_survive_fast_ones_in_their_tile():
    """Qwen3.5 has heads that forget everything at once. A difference of running sums would be off by 1e-3 here."""
    qkv, log_decay, beta = (each.detach() for each in inputs_for(64))
    log_decay[:20] *= 3000
    log_decay[20:] /= 100
    pack = DeltaPack(PackLayout([64], 1, 0), RankPool([0], 0, [0], CPU).view([0]), 0)
    out = mix_tokens(qkv, log_decay, beta, torch.nn.functional.silu, pack, kernel=kernel_for(torch.float32))
    expected = unsplit_mixing(qkv.double(), log_decay.double(), beta.double(), torch.ones(qkv.shape[1], 1), HEADS)
    torch.testing.assert_close(out.double(), expected, rtol=1e-5, atol=1e-6)


class Meter(TorchDispatchMode):
    """A rank whose peers are absent. It counts operations, and the values that are sent or kept for backward."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.counts["operations"] += 1
        return function(*args, **kwargs or {})

    def start(self, sends, receives):
        self.counts["sent"] += sum(tensor.numel() for tensor in sends.values())
        for tensor in receives.values():
            tensor.zero_()
        return Transfer()

    def keep(self, tensor):
        self.counts["kept"] += tensor.numel()
        return tensor

    def mixing(self, tokens, members):
        layout, group = PackLayout([tokens], members, 0), RankPool(range(members), 0, [0] * members, CPU, self)
        pack, inputs = DeltaPack(layout, group.view(range(members)), 3), inputs_for(layout.rows)
        return partial(mix_tokens, *inputs, torch.tanh, pack, kernel=kernel_for(torch.float32))


def measured(tokens, members):
    meter = Meter()
    mix = meter.mixing(tokens, members)
    with (
        FlopCounterMode(display=False) as flops,
        meter,
        torch.autograd.graph.saved_tensors_hooks(meter.keep, lambda t: t),
    ):
        mix()
    return meter.counts | Counter(products=flops.get_total_flops())


def test_work_and_memory_fall_with_the_groups_size_and_traffic_does_not_grow():
    two, six, longer = measured(3072, 2), measured(3072, 6), measured(2 * 3072, 6)
    assert six["products"] == pytest.approx(two["products"] / 3, rel=0.05)
    assert six["kept"] == pytest.approx(two["kept"] / 3, rel=0.05)
    assert longer["sent"] == six["sent"] < 2 * two["sent"]


def test_nothing_loops_over_tokens():
    assert measured(2048, 1)["operations"] - measured(1024, 1)["operations"] <= 2 * 1024 // 64


def test_a_second_pass_sends_nothing():
    meter, arrivals = Meter(), Arrivals()
    mix = meter.mixing(50, 3)
    with torch.no_grad():
        first = mix(arrivals=arrivals)
    assert meter.counts.pop("sent") and arrivals
    assert torch.equal(mix(arrivals=arrivals), first) and not meter.counts["sent"] and not arrivals
