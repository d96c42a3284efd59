"""The memory model against the counted peak bytes of real layers."""

from dataclasses import replace
from functools import partial
from importlib.metadata import version

import pytest
from torch.nn.functional import silu

from megatron_dhp.planner import ModelShape
from megatron_dhp.planner.shapes import DeltaShape, LatentShape
from tests import ranks
from tests.engine.peaks import Pack, survey_gpt, survey_job
from tests.finetune.conftest import checkpoint, manifest  # noqa: F401
from tests.finetune.jobs import PP2, flags_for, train

MARGIN = 1.1  # the most by which a peak may exceed its estimate, as docs/costs.md states
SHAPE = ModelShape(layers=3, hidden=64, ffn_hidden=192, heads=4, kv_heads=2, head_dim=16, vocab=256, bytes_per_value=4)
HALF = replace(SHAPE, bytes_per_value=2)
OWN = {"recompute_granularity": "full", "recompute_method": "block"}
EXPERTS = {"num_moe_experts": 4, "moe_router_topk": 4, "moe_token_dispatcher_type": "alltoall"}
GPT2 = {"qk_layernorm": False, "hidden_dropout": 0.1, "add_bias_linear": True}
ENDS = [Pack(192), Pack(384, recompute=3)]
GROUPS = [Pack(128, 3), Pack(128, 3, 1, 3), Pack(128, 4, 2), Pack(128, 4, 2, 3), Pack(64, 8, 1, 3, True)]
FAMILIES = [  # nearly all prefix, and nearly all branches
    pack._replace(samples=2, prefix=int(share * pack.rows * pack.degree))
    for pack in (Pack(256, recompute=3), GROUPS[1], *GROUPS[3:])
    for share in (0.9, 0.1)
]
CASES = {
    "fp32": (SHAPE, {}, [Pack(8), *ENDS, Pack(256, recompute=1), Pack(256, recompute=2), *GROUPS]),
    "deep": (replace(HALF, layers=12), {}, [Pack(128), Pack(128, recompute=12), Pack(128, 2, 2, 12)]),
    "wide-attention": (replace(HALF, heads=8, kv_heads=8, ffn_hidden=64), {}, GROUPS),
    "shared-prefixes": (replace(HALF, heads=8, kv_heads=8, ffn_hidden=64), {}, FAMILIES),
    "ungated-with-dropout": (replace(SHAPE, gated_mlp=False, kv_heads=4), GPT2, ENDS),
    "experts": (replace(SHAPE, moe_top_k=4, ffn_hidden=32), EXPERTS, ENDS),
    "large-vocabulary": (replace(HALF, vocab=4096), {}, [Pack(8), Pack(128)]),
    "full-logits": (replace(SHAPE, vocab=4096, full_logits=True), {}, ENDS),
    "megatrons-recompute": (replace(SHAPE, recompute=True), OWN | {"recompute_num_layers": 3}, [Pack(192, 2, 2)]),
    "of-one-layer": (replace(SHAPE, recompute=True, spared_layers=2), OWN | {"recompute_num_layers": 1}, [Pack(192)]),
}


def with_deltas(shape, mixers, value_heads, dim):
    delta = DeltaShape(key_heads=2, value_heads=value_heads, key_dim=dim, value_dim=dim)
    settings = {f"linear_num_{part}_heads": count for part, count in (("key", 2), ("value", value_heads))}
    settings |= {"linear_key_head_dim": dim, "linear_value_head_dim": dim, "linear_conv_kernel_dim": 4}
    settings |= {"linear_attention_freq": [int(mixer == "G") for mixer in mixers], "activation_func": silu}
    return replace(shape, layers=len(mixers), mixers=mixers, delta=delta), settings


MANY = [Pack(128, 2, samples=16), Pack(128, 2, 1, 4, samples=16)]
SHARED = {"moe_ffn_hidden_size": 16, "moe_shared_expert_intermediate_size": 128, "moe_layer_freq": [0, 1, 1]}
MIXED_CASES = {
    "delta": (*with_deltas(SHAPE, "GGG*", 4, 16), [Pack(256), Pack(256, 3), Pack(256, 3, 1, 4), *MANY]),
    "deep-delta": (*with_deltas(HALF, "GGG*" * 3, 4, 32), [Pack(128, 2), Pack(128, 2, 1, 12)]),
    "large-states": (*with_deltas(HALF, "*GGG", 2, 128), [Pack(256, 2), Pack(256, 2, 1, 1), Pack(256, 2, 1, 4), *MANY]),
    "windows": (
        replace(SHAPE, mixers="W*W", window=32, kv_heads=4),
        {"window_size": (31, 0), "window_attn_skip_freq": 2},
        [Pack(128, 3), Pack(128, 8, 1, 3, samples=16)],
    ),
    "gated": (replace(HALF, heads=16, gated_attention=True), {"attention_output_gate": True}, ENDS),
    "shared-experts": (
        replace(SHAPE, moe_top_k=4, moe_ffn_hidden=16, shared_ffn_hidden=128, mlps="-EE"),
        EXPERTS | SHARED,
        [*ENDS, Pack(256, recompute=1)],
    ),
}


def check(ratios, least):
    """Counted over allowed bytes. A pack of a few rows leaves most of the reserve unused."""
    assert ratios and not {case: ratio for case, ratio in ratios.items() if ratio > MARGIN}
    assert max(ratios.values()) > 0.6 and min(ratios.values()) > least, "the estimate is timid"


def test_over_lengths_shapes_groups_and_recompute_counts():
    check(ranks.run(survey_gpt, 1, CASES)[0], least=0.35)


def test_with_layers_of_several_kinds():
    check(ranks.run(survey_gpt, 1, MIXED_CASES)[0], least=0.35)


@pytest.mark.skipif(version("megatron-core").startswith("0.17."), reason="DHP refuses these layers on this core")
def test_with_latent_attention_and_prediction_layers():
    latent = LatentShape(query_rank=48, kv_rank=32, rotary_dim=8, value_dim=16)
    sizes = {"q_lora_rank": 48, "kv_lora_rank": 32, "qk_head_dim": 16, "qk_pos_emb_head_dim": 8, "v_head_dim": 16}
    cases = {
        "latent": (replace(SHAPE, heads=8, kv_heads=8, head_dim=24, latent=latent), sizes, [*ENDS, *GROUPS[1:4]]),
        "predicting": (replace(SHAPE, prediction_layers=2, vocab=2048), {"mtp_num_layers": 2}, [Pack(8), *ENDS]),
    }
    check(ranks.run(survey_gpt, 1, cases)[0], least=0.35)


def test_under_tensor_parallelism():
    cases = {
        "sequence-parallel": (SHAPE, {"sequence_parallel": True}, ENDS),
        "whole-rows": (replace(SHAPE, ffn_hidden=32, kv_heads=4), {}, ENDS),
    }
    check(ranks.run(survey_gpt, 2, cases, 2)[0], least=0.5)


JOBS = {
    "frozen-encoder": ("qwen3_vl", 1, ["--freeze-encoder"]),
    "tiles": ("internvl", 1, ["--recompute-encoder"]),
    "gated-encoder": ("qwen2_5_vl", 1, []),
    "uneven-pipeline": ("qwen3_vl", 2, [*PP2, "--decoder-first-pipeline-num-layers", 3]),
}


@pytest.mark.parametrize("job", JOBS)
def test_with_frames_in_a_full_pipeline(job, checkpoint, manifest, tmp_path):  # noqa: F811
    family, count, extra = JOBS[job]
    flags = flags_for(checkpoint(family), manifest, tmp_path / "log", "--global-batch-size", 1, *extra, steps=1)
    packs = [(Pack(256), 0), (Pack(256), 1), (Pack(256, recompute=4), 1)]
    check(train(count, flags, partial(survey_job, packs)).values[0], least=0.4)
