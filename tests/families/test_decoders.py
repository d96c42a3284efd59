"""Decoders with experts and Qwen3.5's, under awkward plans, against transformers' own models; and their way back."""

import re
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from megatron_dhp.cli import main
from tests.families.variants import with_experts_stored, write_variant
from tests.finetune import spies
from tests.finetune.jobs import OVERLAP, PP2, TP2, assert_same_training, flags_for, train
from tests.finetune.reference import load_model
from tests.finetune.test_plans import ALL, CLIP, ESSAY, IMAGE, SHORT, awkward, record, write_manifest  # noqa: F401

EP2 = ["--expert-model-parallel-size", 2]
HEAVY = {"router_aux_loss_coef": 0.5}  # so that the balance loss is most of a router's gradient
AMONG_DENSE = {**HEAVY, "mlp_only_layers": [1], "norm_topk_prob": False}
SHORT_FIRST_STAGE = [*PP2, "--decoder-first-pipeline-num-layers", 1]  # deepstack features cross to the second
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]}
YARN |= {"factor": 16.0, "original_max_position_embeddings": 2048}
IN_TURNS = {"layer_types": ["full_attention", "linear_attention"] * 2}  # so that plans recompute both kinds
ON_ONE = [[[((0,), (CLIP, *SHORT))], [((0,), (ESSAY, IMAGE))]]]
ON_TWO = [[[((0, 1), (CLIP, SHORT[0]))], [((1,), (ESSAY, IMAGE))], [((1, 0), SHORT[1:], 2)]]]
ON_FIVE = [[[((0, 1, 2, 3, 4), (CLIP, SHORT[0]))], [((3, 1, 2), (ESSAY, IMAGE)), ((4,), SHORT[1:])]]]

# name: model type, changes to the config, how the files hold experts, ranks, flags, plans
CASES = {
    "qwen3_moe-one": ("qwen3_moe", AMONG_DENSE, "apart", 1, [], ON_ONE),
    "qwen3_vl_moe-pp2-ep2": ("qwen3_vl_moe", HEAVY, "transposed", 4, [*SHORT_FIRST_STAGE, *EP2], ON_TWO),
    "qwen3_5_moe-five": ("qwen3_5_moe", HEAVY, "stacked", 5, [], ON_FIVE),
    "qwen3_5_moe_text-tp2-ep2": ("qwen3_5_moe_text", HEAVY | IN_TURNS, "apart", 4, [*TP2, *EP2, *OVERLAP], ON_TWO),
    "qwen3_5-tp2-pp2": ("qwen3_5", {"rope_parameters": YARN}, "stacked", 4, [*TP2, *PP2], ON_ONE),
}


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    lengths = ((70, 2), (3, 50), (20, 9), (1, 5), (1, 2), (1, 1))
    records = [
        record("A red ball moves. "[n:] * (asked // 4) + "?", "left on grass"[n:] * said)
        for n, (asked, said) in enumerate(lengths)
    ]
    return write_manifest(tmp_path_factory.mktemp("texts") / "train.jsonl", records)


def observe(reference, plans, decode_log):
    spies.scripted_plans(plans, decode_log)
    return reference.spy()


@pytest.mark.parametrize("case", CASES)
def test_any_plan_matches_transformers_and_exports(case, awkward, texts, oracle, tmp_path):  # noqa: F811
    model_type, changes, layout, count, extra, plans = CASES[case]
    model = with_experts_stored(write_variant(tmp_path / "model", model_type, changes), layout)
    video = (model / "preprocessor_config.json").exists()
    data = awkward if video else texts
    reference = oracle(model, data, batches=((0, 6),), video=video)
    # At a rate of 0 the checkpoint holds what was loaded, so its export must be the source.
    more = [
        "--global-batch-size",
        6,
        "--lr",
        0,
        "--save",
        tmp_path / "saved",
        "--no-save-optim",
        "--dhp-recompute",
        "auto",
    ]
    flags = flags_for(model, data, tmp_path / "log", *more, *extra, steps=1, video=video)
    run = train(count, flags, partial(observe, reference, plans, tmp_path / "decoded"))
    assert_same_training(run.steps, reference.steps)
    errors = sorted(((error, name) for by_name in run.values for name, error in by_name.items()), reverse=True)
    assert all(run.values) and all(error < 1e-4 for error, _ in errors), errors[:5]
    assert any(group.get("recompute") for group in run.groups())
    logged = [float(value) for value in re.findall(r"load_balancing_loss: (\S+)", run.output)]
    assert logged == ([pytest.approx(reference.steps[0]["balance"], rel=1e-5)] if "moe" in model_type else [])

    assert main(["export", str(tmp_path / "saved"), "--output", str(tmp_path / "tuned")]) == 0
    before, after = (load_file(folder / "model.safetensors") for folder in (model, tmp_path / "tuned"))
    assert before.keys() == after.keys() and all(torch.equal(before[name], after[name]) for name in before)
    assert type(load_model(tmp_path / "tuned")) is type(load_model(model))
