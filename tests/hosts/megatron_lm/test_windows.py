"""Windows, sinks and the soft cap in an unmodified GPT script, against the same on one rank without the plugin."""

import argparse

import numpy as np
import pytest

from megatron_dhp.recipes.arguments import add_recipe_argument, apply_recipes
from tests.hosts.megatron_lm.jobs import SFT, assert_same_steps, baseline, from_step, train

MODEL = f"""
    {SFT} --train-iters 4 --global-batch-size 6 --num-layers 2 --num-attention-heads 8 --num-query-groups 4
    --window-size 5,0 --window-attn-skip-freq 2 --softmax-type learnable --attn-logit-softcapping 2
"""


def sink_gradients():
    """Of each step, by layer."""
    from megatron.core.optimizer.optimizer import FP32Optimizer

    steps, prepare = [], FP32Optimizer.prepare_grads

    def spy(optimizer):
        heads = (8, 4)  # no other weight has these shapes
        steps.append([p.main_grad.tolist() for p in optimizer.get_parameters() if p.dim() == 1 and len(p) in heads])
        return prepare(optimizer)

    FP32Optimizer.prepare_grads = spy
    return steps


def every_kind_of_group():
    from megatron_dhp.planner import Group, Plan, units

    def solve(problem, sizes, *unused):
        turns = [
            {"ranks": (0, 1, 2)},
            {"ranks": (2, 0, 1), "one_exchange": True, "recompute": 2},
            {"ranks": (0, 2), "a2a": 2, "recompute": 1},
            {"ranks": (1,)},
        ]
        return Plan([[Group(samples=range(turn, len(sizes), 4), **shape)] for turn, shape in enumerate(turns)])

    units.solve = solve
    return sink_gradients()


def test_under_tensor_parallelism_with_checkpoints_that_pass_both_ways(tmp_path):
    from megatron.core.transformer import TransformerConfig

    if not hasattr(TransformerConfig, "attn_logit_softcapping"):
        pytest.skip("this megatron-core has no soft cap")
    plain, ours = tmp_path / "plain", tmp_path / "ours"
    expected = baseline(f"{MODEL} --save {plain} --save-interval 1", observer=sink_gradients)
    layout = "--tensor-model-parallel-size 2 --sequence-parallel --dhp-recompute auto --dhp-max-tokens-per-rank 400"
    flags = f"{MODEL} {layout} {from_step(plain, 1)} --save {ours} --save-interval 3 --exit-interval 3"
    run = train(6, flags, tmp_path / "log", observer=every_kind_of_group)
    assert_same_steps(run, expected, [2, 3])
    assert run.degrees() == {1, 2, 3} and np.shape(expected.seen[0]) == (4, 2, 8)
    np.testing.assert_allclose(np.concatenate(run.seen[:2], axis=2), expected.seen[0][1:3], rtol=1e-3, atol=1e-7)
    assert_same_steps(baseline(f"{MODEL} {from_step(ours, 3)}"), expected, [4])


def test_a_recipe_gives_the_window_and_its_layers():
    from megatron.training.arguments import add_megatron_arguments

    parser = add_recipe_argument(add_megatron_arguments(argparse.ArgumentParser()))
    argv = ["--dhp-config=model.window_size=[127, 0]", "--dhp-config=model.window_attn_skip_freq=[1, 0]"]
    apply_recipes(args := parser.parse_args(argv), parser, argv)
    assert (args.window_size, args.window_attn_skip_freq) == ((127, 0), [1, 0])
