"""Output and gradients against unsplit attention: on the CPU, through every adapter, and on a device if present."""

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from megatron_dhp import DHPError
from megatron_dhp.runtime.attention import AttentionPack, packed_attention
from megatron_dhp.runtime.kernels import select_kernel
from megatron_dhp.runtime.kernels.ascend import _calls
from megatron_dhp.runtime.kernels.base import Block
from megatron_dhp.runtime.kernels.select import FASTEST_FIRST
from megatron_dhp.runtime.kernels.trial import trial_faults
from megatron_dhp.runtime.layout import PackLayout
from megatron_dhp.runtime.reference import unsplit_attention
from megatron_dhp.tools.verify.stand_ins import on_threads
from tests.runtime.cases import (
    ACCELERATOR,
    CPU,
    SUITE,
    assert_parity,
    both_schedules,
    needs_accelerator,
    needs_cuda,
    reference_for,
)
from tests.runtime.doubles import ADAPTERS, doubled_kernel

DEVICE_KERNELS = [
    (kind.name, dtype)
    for kind in FASTEST_FIRST
    for dtype in kind.dtypes
    if ACCELERATOR and kind.device_type == ACCELERATOR.type
]


def test_the_reference_is_torchs_attention():
    inputs = reference_for((5, 9), torch.float64, CPU).inputs
    results = unsplit_attention(inputs, (5, 9), 0.3)
    *qkv, dout = (tensor[5:].transpose(0, 1).requires_grad_() for tensor in inputs)
    out = scaled_dot_product_attention(*qkv, is_causal=True, scale=0.3, enable_gqa=True)
    for result, expected in zip(results, (out, *torch.autograd.grad(out, qkv, dout)), strict=True):
        torch.testing.assert_close(result[5:], expected.transpose(0, 1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_slightly_wrong_row_is_a_fault(dtype):
    reference = reference_for((400,), dtype, CPU)
    results = unsplit_attention([tensor.double() for tensor in reference.inputs], (400,), reference.scale)
    assert reference.faults(reference.errors(results)) == []
    results[0][399] *= 1.2 if dtype == torch.bfloat16 else 1.001
    results[3][0, 0, 0] = torch.nan
    assert [fault.split()[0] for fault in reference.faults(reference.errors(results))] == ["out", "dv"]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("case", SUITE)
def test_cpu(case, dtype):
    assert_parity(select_kernel(device=CPU, dtype=dtype, head_dim=16), *SUITE[case])


@pytest.mark.parametrize("seed", range(20))
def test_random_packs_and_shapes(seed):
    random = np.random.default_rng(seed)
    lengths = np.ceil(random.lognormal(2.5, 1.2, random.integers(1, 25))).astype(int).tolist()
    a2a, ring = int(random.integers(1, 4)), int(random.integers(1, 6))
    kv_heads = a2a * int(random.integers(1, 3))
    kernel = select_kernel(device=CPU, dtype=torch.float64, head_dim=int(random.choice([3, 8])))
    heads = kv_heads * int(random.integers(1, 4))
    for one_exchange in (False, True):
        assert_parity(kernel, lengths, a2a, ring, one_exchange, heads=heads, kv_heads=kv_heads)


@pytest.mark.parametrize(("ring", "one_exchange"), [(8, False), (24, False), (16, True)])
def test_long_rings_keep_their_precision_in_bf16(ring, one_exchange):
    assert_parity(select_kernel(device=CPU, dtype=torch.bfloat16, head_dim=16), (384, 50), 1, ring, one_exchange)


def test_cpu_kernel_without_shared_kv_heads(monkeypatch):
    kernel = select_kernel(device=CPU, dtype=torch.float32, head_dim=16)
    monkeypatch.setattr(type(kernel), "_shares_kv_heads", False)
    assert_parity(kernel, *SUITE["many short samples on a ring"])


@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.parametrize("case", SUITE)
def test_adapter_over_its_double(monkeypatch, case, adapter):
    dtype = torch.float32 if adapter in ("npu", "torch-efficient") else torch.float16
    assert_parity(doubled_kernel(monkeypatch, adapter, dtype, 16), *SUITE[case])


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_adapter_passes_its_trial(monkeypatch, adapter):
    assert trial_faults(doubled_kernel(monkeypatch, adapter, torch.bfloat16, 64)) == []


def test_ascend_takes_more_samples_than_one_call_does(monkeypatch):
    monkeypatch.setattr("megatron_dhp.runtime.kernels.ascend._MOST_SEGMENTS", 10)
    kernel = doubled_kernel(monkeypatch, "npu", torch.float32, 16)
    assert_parity(kernel, [3, 2, 5] * 7, 1, 2, heads=2, kv_heads=1)


def test_ascends_calls_stay_within_its_documented_count_of_samples():
    lengths = np.full(2050, 2)
    assert [len(call.q_ends) for call in _calls(Block(lengths, lengths, causal=True, device=CPU))] == [1000, 1000, 50]


def test_ascend_splits_calls_by_rows_too(monkeypatch):
    monkeypatch.setattr("megatron_dhp.runtime.kernels.ascend._MOST_ROWS", 20)
    kernel = doubled_kernel(monkeypatch, "npu", torch.float32, 16)
    assert_parity(kernel, (30, 9, 12, 40), 1, 2)
    with pytest.raises(DHPError, match="21 rows on one NPU"):
        assert_parity(kernel, (4, 21), 1, 1)


def device_kernel(name, dtype, head_dim):
    try:
        return select_kernel(name, device=ACCELERATOR, dtype=dtype, head_dim=head_dim)
    except DHPError as error:
        assert "failed its trial" not in str(error)
        pytest.skip(str(error))


@needs_accelerator
@pytest.mark.parametrize(("name", "dtype"), DEVICE_KERNELS, ids=str)
@pytest.mark.parametrize("case", SUITE)
def test_device(case, name, dtype):
    assert_parity(device_kernel(name, dtype, 64), *SUITE[case])


@needs_accelerator
@pytest.mark.parametrize(("name", "dtype"), DEVICE_KERNELS, ids=str)
@pytest.mark.parametrize(("head_dim", "a2a", "ring"), [(128, 1, 8), (128, 2, 3), (80, 1, 2), (256, 1, 3), (16, 1, 12)])
@both_schedules
def test_device_on_long_samples(name, dtype, head_dim, a2a, ring, one_exchange):
    assert_parity(device_kernel(name, dtype, head_dim), (4099, 17, 1500), a2a, ring, one_exchange, heads=8, kv_heads=2)


@needs_cuda
@pytest.mark.parametrize("ring", [1, 3])
def test_cudnn_equals_flash_attention_at_training_lengths(ring):
    kernels = [device_kernel(name, torch.bfloat16, 128) for name in ("torch-flash", "torch-cudnn")]

    def member(pool):
        pack = AttentionPack(PackLayout((90, 50_001, 700, 32_768), ring, pool.rank), pool.view(range(ring)))
        rows = torch.randn(pack.layout.rows, 48, 128, dtype=torch.bfloat16, device=ACCELERATOR, requires_grad=True)
        dout, results = torch.randn_like(rows[:, :32]), []
        for kernel in kernels:
            out = packed_attention(*rows.split([32, 8, 8], dim=1), pack, kernel=kernel)
            results.append([out.detach(), *torch.autograd.grad(out, rows, dout)[0].split([32, 8, 8], dim=1)])
        sizes = [[t.float().norm(dim=(1, 2)) for t in (a - b, a)] for a, b in zip(*results, strict=True)]
        return max((gap / (size + size.mean())).max().item() for gap, size in sizes)

    assert 0 < max(on_threads(member, ring, ACCELERATOR)) < 0.01
