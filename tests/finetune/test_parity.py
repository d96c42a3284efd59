"""Training in Megatron's loop, under many layouts, against transformers' own model on whole samples."""

from dataclasses import replace
from functools import partial

import pytest

from megatron_dhp.pipeline import parse_problem, plan_pipeline
from tests.finetune import spies
from tests.finetune.jobs import (
    BF16_LEAST_NORM,
    OVERLAP,
    PP2,
    RECOMPUTE,
    TP2,
    assert_same_gradients,
    assert_same_training,
    flags_for,
    train,
)
from tests.runtime import traffic

SP = "--sequence-parallel"
SELECTIVE = ["--recompute-granularity", "selective"]
PADDED_VOCABULARY = ["--make-vocab-size-divisible-by", 300]
VIRTUAL = ["--num-virtual-stages-per-pipeline-rank", 2]
STATIC_HIERARCHY = ["--context-parallel-size", 4, "--cp-comm-type", "a2a+p2p", "--hierarchical-context-parallel-sizes"]

# name: ranks, flags, checkpoint, a shape (a2a, ring) that must occur
LAYOUTS = {
    "one-rank": (1, [], {}, (1, 1)),
    "3-ranks-paper": (3, ["--dhp-solver", "paper"], {}, (1, 3)),
    "4-ranks": (4, [], {}, None),
    "4-ranks-overlap-recompute": (4, [*OVERLAP, *RECOMPUTE, "--recompute-encoder"], {}, None),
    "4-ranks-2x2": (4, ["--dhp-a2a-size", 2, *SELECTIVE], {}, (2, 2)),
    "tp2-padded-vocabulary": (4, [*TP2, "--overlap-grad-reduce", *PADDED_VOCABULARY], {"tied": False}, None),
    "tp2-sequence-parallel": (6, [*TP2, SP, *RECOMPUTE], {}, (1, 3)),
    "pp2-tied": (4, [*PP2, "--context-parallel-size", 2, *RECOMPUTE], {}, None),
    "pp2-virtual": (4, [*PP2, *VIRTUAL], {"odd_layers": True}, None),
    "tp2-pp2": (4, [*TP2, *PP2, SP, "--decoder-first-pipeline-num-layers", 3], {}, (1, 1)),
    "internvl-3-ranks": (3, ["--recompute-encoder"], {"family": "internvl", "tied": False}, (1, 3)),
    "internvl-tp2-pp2": (4, [*TP2, *PP2, SP], {"family": "internvl", "tied": False}, (1, 1)),
}
# The encoder makes the first stage give up layers, so that deepstack features cross stages. A flag goes before that.
STAGE_LAYERS = {"pp2-tied": [1, 3], "pp2-virtual": [2, 3], "tp2-pp2": [3, 1]}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_training_matches_transformers(layout, checkpoint, manifest, oracle, tmp_path):
    count, extra, kind, shape = LAYOUTS[layout]
    model = checkpoint(**kind)
    reference = oracle(model)
    run = train(count, flags_for(model, manifest, tmp_path / "log", *extra, steps=4), reference.spy)  # one epoch
    assert_same_training(run.steps, reference.steps[:4])
    assert_same_gradients(run, reference)
    assert shape is None or shape in run.shapes()
    assert layout not in STAGE_LAYERS or run.steps[0]["problem"]["stage_layers"] == STAGE_LAYERS[layout]
    assert shape == (1, 1) or len(run.shapes()) > 1, "the groups never changed"


def test_the_pipeline_planners_uneven_split_trains(checkpoint, manifest, oracle, tmp_path):
    site = {"gpus": 2, "bytes_per_second": 1e11}
    link = {"bytes_per_second": 1e10, "latency_seconds": 0.001}
    problem = {
        "micro_batches": 8,
        "layers": [{"seconds": 0.1, "output_bytes": 1e6, "parameter_bytes": 1e6}] * 4,
        "sites": [{"name": "slow", "speed": 1, "link_to_next": link, **site}, {"name": "fast", "speed": 3, **site}],
    }
    plan = plan_pipeline(parse_problem(problem), megatron=True)
    assert [(s.first_layer, s.last_layer, s.replicas) for s in plan.stages] == [(0, 0, 2), (1, 3, 2)]
    model = checkpoint(tied=False)
    run = train(4, flags_for(model, manifest, tmp_path / "log", *plan.megatron_flags(), *OVERLAP), spies.traffic)
    assert_same_training(run.steps, oracle(model).steps)
    assert any(operation.ours for operation in run.values[0])
    assert traffic.problems(run.values) == [], "NCCL would not forgive this"


def gradients_and_rotary_dtypes(spy):
    return spy(least_norm=BF16_LEAST_NORM), spies.rotary_dtypes()


def test_bf16_stays_near_fp32(checkpoint, manifest, oracle, tmp_path):
    reference, flags = oracle(checkpoint()), flags_for(checkpoint(), manifest, tmp_path / "log", "--bf16", steps=3)
    run = train(3, flags, partial(gradients_and_rotary_dtypes, reference.spy))
    assert_same_training(run.steps, reference.steps[:3], tolerance=0.03)
    assert run.values[0][1] == {"torch.float32"}
    assert_same_gradients(replace(run, values=[errors for errors, _ in run.values]), reference, tolerance=0.1)


def test_without_dhp_the_groups_are_the_static_ones(checkpoint, manifest, oracle, tmp_path):
    run = train(4, flags_for(checkpoint(), manifest, tmp_path / "log", *STATIC_HIERARCHY, 2, 2, steps=3, dhp=False))
    assert_same_training(run.steps, oracle(checkpoint()).steps[:3])
    assert run.shapes() == {(2, 2)}


@pytest.mark.parametrize(
    ("family", "count", "extra", "frozen"),
    [
        ("qwen3_vl", 3, ["--freeze-encoder", *RECOMPUTE], ("blocks", "patch_embed", "pos_embed")),
        ("qwen3_vl", 4, ["--freeze-language-model", *PP2, *RECOMPUTE], ("language_model", "lm_head")),
        ("internvl", 3, ["--freeze-encoder", "--freeze-language-model"], ("vision_tower", "language_model", "lm_head")),
    ],
    ids=["encoder", "language", "all-but-projector"],
)
def test_frozen_parts(family, count, extra, frozen, checkpoint, manifest, oracle, tmp_path):
    model = checkpoint(family, tied=False)
    reference = oracle(model, steps=3, frozen=frozen)
    run = train(count, flags_for(model, manifest, tmp_path / "log", *extra, steps=3), reference.spy)
    assert_same_training(run.steps, reference.steps)
    assert_same_gradients(run, reference)
