"""Layers that a plan recomputes, against the same model with none."""

from collections import Counter

import numpy as np
import torch

from tests import ranks
from tests.mcore.small_models import LAYERS, build, forward, gradients, join, micro_batch

SHAPES = [
    {"ranks": (0, 1, 2)},
    {"ranks": (2, 0, 1), "one_exchange": True},
    {"ranks": (0, 2), "a2a": 2},
]


def counted(calls, name, function):
    def wrapper(*args, **kwargs):
        calls[name] += 1
        return function(*args, **kwargs)

    return wrapper


def assert_only_matrices_are_repeated(pool):
    from megatron.core import parallel_state, tensor_parallel

    from megatron_dhp.mcore.patching import Patches
    from megatron_dhp.mcore.recompute import recompute_by_plan
    from megatron_dhp.runtime.groups import GroupView

    model, calls, groups = build(hidden_dropout=0.3), Counter(), set()
    recompute_by_plan([model], Patches("Megatron"))
    GroupView.exchange = counted(calls, "transfers", GroupView.exchange)
    for layer in model.decoder.layers:
        layer.mlp.forward = counted(calls, "passes", layer.mlp.forward)
        layer.mlp.register_forward_hook(lambda *_: groups.add(parallel_state.get_context_parallel_group()))

    def run(shape, recompute):
        batch = micro_batch(pool, model, np.ones(41), recompute=recompute, **shape)
        batch.pack.kernel.forward = counted(
            calls, "kernels", type(batch.pack.kernel).forward.__get__(batch.pack.kernel)
        )
        tensor_parallel.model_parallel_cuda_manual_seed(1)
        calls.clear()
        groups.clear()
        found = gradients(model, (forward(model, batch) * batch.loss_mask).sum())
        assert groups == {batch.group}
        return found, dict(calls), torch.rand(1)  # later draws are not disturbed either

    for frozen in (False, True):
        model.embedding.requires_grad_(not frozen)
        for shape in (shape for shape in SHAPES if pool.rank in shape["ranks"]):
            expected, work, draw = run(shape, 0)
            assert work["transfers"] and work["kernels"] and work["passes"] == LAYERS
            for count in (1, LAYERS):
                found, more_work, next_draw = run(shape, count)
                torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)
                assert more_work == work | {"passes": LAYERS + count} and next_draw == draw


def assert_a_scripts_own_layers_are_noticed():
    from megatron_dhp.mcore.recompute import why_not_repeatable

    class Gate(torch.nn.Module):
        def forward(self, hidden):
            return hidden

    model = build()
    model.decoder.layers[0].register_forward_hook(lambda *_: None)
    assert why_not_repeatable(model) is None
    model.decoder.layers[2].mlp.gate = Gate()
    assert "layer 3 has a Gate" in why_not_repeatable(model)
    model.decoder.layers[1].mlp.register_forward_hook(lambda *_: None)
    assert "a hook reads the MLP of layer 2" in why_not_repeatable(model)
    model.decoder.layers[0].mlp.register_forward_pre_hook(lambda *_: None)
    assert "a hook reads the MLP of layer 1" in why_not_repeatable(model)


def cases():
    assert_only_matrices_are_repeated(join())
    assert_a_scripts_own_layers_are_noticed()


def test_a_second_pass_repeats_dropout_but_no_attention_or_transfer():
    ranks.run(cases, 3)
