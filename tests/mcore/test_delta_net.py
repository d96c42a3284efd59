"""The gated delta net layer against transformers' own, on groups and under TP, and what recompute repeats of it."""

from collections import Counter
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

from tests import ranks
from tests.mcore.small_models import join
from tests.mcore.test_recompute import counted

HIDDEN, LENGTHS = 16, (37, 2, 9, 1, 70)
DIMENSIONS = dict(
    linear_num_key_heads=2,
    linear_num_value_heads=6,
    linear_key_head_dim=8,
    linear_value_head_dim=4,
    linear_conv_kernel_dim=4,
)


def transformers_results():
    """Weights, inputs, and the output and all gradients of each sample run alone."""
    from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet, Qwen3_5TextConfig

    torch.manual_seed(0)
    layer = Qwen3_5GatedDeltaNet(Qwen3_5TextConfig(hidden_size=HIDDEN, **DIMENSIONS), 0)
    with torch.no_grad():
        layer.A_log.copy_(torch.linspace(-5, 2, 6))  # from a state that outlasts the sample to one that is gone at once
        layer.norm.weight.normal_(1, 0.3)
    hidden, dout = torch.randn(sum(LENGTHS), HIDDEN, requires_grad=True), torch.randn(sum(LENGTHS), HIDDEN)
    out = torch.cat([layer(sample[None])[0] for sample in hidden.split(LENGTHS)])
    out.backward(dout)
    weights = dict(layer.named_parameters())
    return weights, {name: p.grad for name, p in weights.items()}, (hidden, dout, out, hidden.grad)


def in_megatrons_layout(tensors, tp):
    def own(*parts, dim=0):
        return torch.cat([part.chunk(tp.size(), dim)[tp.rank()] for part in parts])

    others = [tensors[f"in_proj_{part}.weight"] for part in "zba"]
    return {
        "in_proj.weight": own(*tensors["in_proj_qkv.weight"].split([16, 16, 24]), *others),
        "conv1d.weight": own(*tensors["conv1d.weight"].split([16, 16, 24])),
        "A_log": own(tensors["A_log"]),
        "dt_bias": own(tensors["dt_bias"]),
        "out_norm.weight": tensors["norm.weight"],
        "out_proj.weight": own(tensors["out_proj.weight"], dim=1),
    }


def build_layer(weights, **settings):
    from megatron.core import tensor_parallel
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.transformer import TransformerConfig, build_module
    from megatron.core.transformer.torch_norm import WrappedTorchNorm

    from megatron_dhp.mcore.delta_net import delta_net_spec

    groups = ProcessGroupCollection.use_mpu_process_groups()
    config = TransformerConfig(
        num_layers=1, hidden_size=HIDDEN, num_attention_heads=2, normalization="RMSNorm", layernorm_epsilon=1e-6,
        activation_func=torch.nn.functional.silu, tensor_model_parallel_size=groups.tp.size(),
        use_cpu_initialization=True, **DIMENSIONS, **settings,
    )  # fmt: skip
    spec = delta_net_spec(
        in_proj=tensor_parallel.ColumnParallelLinear,
        out_norm=WrappedTorchNorm,
        out_proj=tensor_parallel.RowParallelLinear,
    )
    layer = build_module(spec, config=config, layer_number=1, pg_collection=groups)
    layer.load_state_dict(in_megatrons_layout(weights, groups.tp), strict=False)
    return layer


def assert_matches(oracle, group, layer, twice=False):
    from megatron.core import tensor_parallel

    from megatron_dhp.mcore.attention import planned_pack
    from megatron_dhp.runtime.delta.exchange import Arrivals
    from megatron_dhp.runtime.layout import PackLayout

    tp, split = layer.pg_collection.tp, layer.config.sequence_parallel
    layout = PackLayout(LENGTHS, group.size(), group.rank(), multiple=4)
    source = np.split(layout.source(), tp.size())[tp.rank()] if split else layout.source()
    real = torch.from_numpy(source >= 0)[:, None, None]
    hidden, dout, out, dhidden = (each.detach()[source][:, None] for each in oracle[2])
    pack, hidden = planned_pack(layout, group, None), hidden.requires_grad_()  # padding has a real row's values
    pack.arrivals = Arrivals() if twice else None

    def run(hidden):
        return layer(hidden, None, packed_seq_params=pack)[0]

    layer.zero_grad()
    found = tensor_parallel.checkpoint(run, False, hidden) if twice else run(hidden)
    found.backward(dout)
    torch.testing.assert_close([found, hidden.grad], [out * real, dhidden * real], rtol=1e-4, atol=1e-4)
    gradients = {name: p.grad for name, p in layer.named_parameters()}
    for name, parameter in layer.named_parameters():
        dist.all_reduce(gradients[name], group=group)
        tags = ["sum_gradients_across_tp_domain", *["sequence_parallel"] * split]  # by which Megatron ends a step
        if any(getattr(parameter, tag, False) for tag in tags):
            dist.all_reduce(gradients[name], group=tp)
    torch.testing.assert_close(gradients, in_megatrons_layout(oracle[1], tp), rtol=1e-4, atol=1e-4)


def assert_the_probe_misses_no_state(pool, layer):
    from megatron_dhp.engine.probe import probe_delta_nets
    from megatron_dhp.runtime.delta import mixer

    problem = SimpleNamespace(allowed_shapes=lambda: [(1, 4)])
    assert probe_delta_nets([layer], problem, pool) is None
    with mock.patch.object(mixer, "_read", lambda readers, states, pack: 0 * states.sum()):
        assert "not those of unsplit samples" in str(probe_delta_nets([layer], problem, pool))


def cases():
    from megatron_dhp.runtime.groups import GroupView

    oracle, calls, pool = transformers_results(), Counter(), join()
    GroupView.exchange = counted(calls, "transfers", GroupView.exchange)
    layer, transfers = build_layer(oracle[0]), []
    assert_matches(oracle, pool.view([3, 0, 2] if pool.rank != 1 else [1]), layer)
    for twice in (False, True):
        calls.clear()
        assert_matches(oracle, pool.view(range(4), a2a=2), layer, twice)
        transfers.append(calls["transfers"])
    assert transfers[0] == transfers[1]
    for part in ("recompute_gdn", "recompute_norm_out"):  # Megatron's selective recompute
        layer = build_layer(oracle[0])
        setattr(layer, part, True)
        assert_matches(oracle, pool.view(range(4)), layer)
    assert_the_probe_misses_no_state(pool, layer)
    pool = join(tp=2)
    for split in (False, True):
        assert_matches(oracle, pool.view(range(2)), build_layer(oracle[0], sequence_parallel=split), twice=split)


def test_it_equals_transformers_on_any_group_and_repeats_no_transfer():
    ranks.run(cases, 4)
