"""Attention with shared prefixes, against written-out attention on whole samples in float64."""

import numpy as np
import pytest
import torch

from megatron_dhp.errors import DHPError
from megatron_dhp.runtime.attention import AttentionPack, KeptAttention, packed_attention
from megatron_dhp.runtime.kernels import select_kernel
from megatron_dhp.runtime.layout import PackLayout
from megatron_dhp.runtime.reference import Variant, unsplit_attention
from megatron_dhp.tools.verify.parity import shard
from megatron_dhp.tools.verify.stand_ins import on_threads
from tests.runtime.cases import CPU

# A prefix that few members hold, branches of one token, a family that others interrupt, and plain samples.
LENGTHS = (3, 1, 9, 70, 131, 5, 1, 40, 1, 80, 24, 2, 7)
FOLLOWS = (-1, 0, 0, -1, -1, 4, 4, -1, 0, 4, -1, 10, 10)
SHAPES = [(1, 1), (1, 2), (1, 3), (2, 1), (2, 3), (1, 5)]
SINKS = (-1.0, 0.0, 1.0, 2.0)


def expected_results(inputs, variant):
    """A shared row's gradients are the sums of its copies', of which only the first has an output."""
    rows = np.split(np.arange(sum(LENGTHS)), np.cumsum(LENGTHS)[:-1])
    samples = [
        own if prefix < 0 else np.concatenate([rows[prefix], own])
        for piece, (own, prefix) in enumerate(zip(rows, FOLLOWS, strict=True))
        if piece not in FOLLOWS
    ]
    copies = np.concatenate(samples)
    first = np.unique(copies, return_index=True)[1]
    q, k, v, dout = (tensor[copies] for tensor in inputs)
    dout[~np.isin(np.arange(len(copies)), first)] = 0
    out, *gradients = unsplit_attention([q, k, v, dout], list(map(len, samples)), 0.3, variant)
    sums = (torch.zeros_like(each[first]).index_add_(0, torch.from_numpy(copies), each) for each in gradients)
    return [out[first], *sums]


@pytest.mark.parametrize(
    ("a2a", "ring", "one_exchange", "dtype"),
    [
        *((*shape, False, torch.float64) for shape in SHAPES),
        *((*shape, True, torch.float64) for shape in SHAPES if shape[1] > 1),
        (1, 1, False, torch.bfloat16),
        (1, 3, True, torch.bfloat16),
    ],
)
def test_results_are_those_of_whole_samples(a2a, ring, one_exchange, dtype):
    variant = Variant(sinks=SINKS, softcap=2.0) if ring == 3 else Variant()
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(sum(LENGTHS), heads, 8, generator=generator).to(dtype) for heads in (4, 2, 2, 4)]
    expected = expected_results([tensor.double() for tensor in inputs], variant)
    kernel = select_kernel(device=CPU, dtype=dtype, head_dim=8, softcap=variant.softcap)
    tolerance = 1e-9 if dtype == torch.float64 else 0.06

    def member(pool):
        layout = PackLayout(LENGTHS, pool.size, pool.rank, 4, FOLLOWS)
        *qkv, dout = shard(inputs, layout)  # with NaN in the padding
        qkv = [tensor.requires_grad_() for tensor in qkv]
        pack = AttentionPack(layout, pool.view(range(pool.size), a2a), one_exchange)
        sinks = dout.new_tensor(SINKS) if variant.sinks else None
        options = dict(scale=0.3, kernel=kernel, sinks=sinks, kept=KeptAttention() if a2a > 1 else None)
        with torch.no_grad():
            packed_attention(*qkv, pack, **options)
        out = packed_attention(*qkv, pack, **options)
        return layout.source(), [out.detach(), *torch.autograd.grad(out, qkv, dout)]

    for source, results in on_threads(member, a2a * ring, CPU):
        for found, exact in zip(results, expected, strict=True):
            assert found.isfinite().all()
            torch.testing.assert_close(found[source >= 0].double(), exact[source[source >= 0]], atol=tolerance, rtol=0)


def test_positions_go_on_from_the_prefix():
    assert PackLayout([3, 2, 1, 2], 1, 0, follows=[-1, 0, -1, 0]).positions().tolist() == [0, 1, 2, 3, 4, 0, 3, 4]


@pytest.mark.parametrize("follows", [[-1], [1, -1, -1], [-1, 0, 1], [-1, -2, 0]])
def test_a_branch_follows_an_earlier_prefix(follows):
    with pytest.raises(DHPError, match="cannot follow"):
        PackLayout([3, 2, 1], 1, 0, follows=follows)
