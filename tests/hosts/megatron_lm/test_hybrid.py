"""Gated delta nets and gated attention in an unmodified script, against Megatron's own layers on one rank."""

from pathlib import Path

import pytest

from tests.delta_nets import stand_in_for_fla
from tests.hosts.megatron_lm.jobs import assert_same_steps, baseline, from_step, train
from tests.recomputing import AUTO, vary_recompute

SCRIPT = Path(__file__).with_name("pretrain_hybrid.py")
# Megatron cannot load an optimizer under another expert layout, so this one has no state. The norm's epsilon is large
# since a row whose query is all but orthogonal to its keys would otherwise magnify roundings a thousandfold.
LAYERS = """
    --attention-output-gate --qk-layernorm --rotary-percent 0.5 --linear-num-key-heads 2 --linear-num-value-heads 4
    --linear-key-head-dim 8 --linear-value-head-dim 8 --dataloader-inter-document-masking --train-iters 3
    --optimizer sgd --sgd-momentum 0 --lr 0.3 --no-load-optim --norm-epsilon 1e-2
"""


@pytest.fixture
def compare(documents, tmp_path):
    def run(model, ranks, layout):
        flags = f"{LAYERS} {model} --data-path {documents}"
        expected = baseline(f"{flags} --save {tmp_path} --save-interval 1", script=SCRIPT, observer=stand_in_for_fla)
        flags += f" {from_step(tmp_path, 1)} {AUTO} {layout}"
        found = train(ranks, flags, tmp_path / "log", script=SCRIPT, observer=vary_recompute)
        assert_same_steps(found, expected, [2, 3])
        assert "gated delta net kernel: torch" in found.output and "on supervised rows only" in found.output
        return found

    return run


def test_a_gpt_model_on_a_pool_that_does_not_divide_its_heads(compare):
    model = "--experimental-attention-variant gated_delta_net --linear-attention-freq 2 --global-batch-size 3"
    assert 3 in compare(model, 3, "--dhp-max-tokens-per-rank 28").degrees()


def test_a_hybrid_model_with_experts_under_sequence_parallelism(compare):
    model = "--hybrid-layer-pattern GE*-G- --num-layers 6 --num-experts 4 --moe-router-topk 2 --moe-aux-loss-coeff 0.3"
    layout = "--tensor-model-parallel-size 2 --sequence-parallel --expert-model-parallel-size 2"
    assert 2 in compare(f"{model} --global-batch-size 2", 4, f"{layout} --dhp-max-tokens-per-rank 70").degrees()
