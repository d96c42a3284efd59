"""Models whose layers differ: delta nets, windows, latent attention, dense layers among sparse ones, and adapters."""

import json
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from megatron_dhp import DHPError
from megatron_dhp.planner import estimate_cost
from megatron_dhp.planner.activations import Activations
from megatron_dhp.planner.builder import Parallelism
from megatron_dhp.planner.layer_split import StageMemory
from megatron_dhp.planner.models import load_model
from megatron_dhp.planner.profile import Profile

QWEN = load_model("qwen3.5-9b").shape
PLAIN = replace(QWEN, mixers="", delta=None)
SMALL = {"num_hidden_layers": 6, "hidden_size": 64, "num_attention_heads": 4, "vocab_size": 99}
SPARSE = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
DELTAS = {f"linear_{size}": 4 for size in ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")}


def model_of(config, folder):
    (folder / "config.json").write_text(json.dumps(config))
    return load_model(str(folder))


@pytest.mark.parametrize(
    ("size", "billions"), [("0.8b", 0.85), ("4b", 4.54), ("27b", 27.36), ("35b-a3b", 35.11), ("397b-a17b", 396.8)]
)
def test_presets_have_the_parameters_of_transformers_models(size, billions):
    counted = load_model(f"qwen3.5-{size}").parameters
    assert counted == pytest.approx(billions * 1e9, rel=5e-4, abs=7e7)  # less merger, routers


def test_latent_attention_has_its_published_size(tmp_path):
    config = {"num_hidden_layers": 61, "hidden_size": 7168, "intermediate_size": 18432, "vocab_size": 129280}
    config |= {"num_attention_heads": 128, "q_lora_rank": 1536, "kv_lora_rank": 512, "v_head_dim": 128}
    config |= {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "first_k_dense_replace": 3, "n_shared_experts": 1}
    config |= {"n_routed_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048}
    model = model_of(config, tmp_path)
    assert model.parameters == pytest.approx(671e9, rel=1e-3)  # DeepSeek-V3
    assert (model.shape.kv_heads, model.shape.head_dim) == (128, 192)


@pytest.mark.parametrize(
    ("keys", "mixers", "mlps"),
    [
        ({"model_type": "qwen2", "sliding_window": 8}, "", ""),
        (
            {"model_type": "qwen2", "sliding_window": 8, "use_sliding_window": True, "max_window_layers": 4},
            "****WW",
            "",
        ),
        ({"model_type": "mistral", "sliding_window": 8}, "WWWWWW", ""),
        ({"model_type": "gemma3_text", "sliding_window": 8}, "WWWWW*", ""),
        ({"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"] * 3}, "W*W*W*", ""),
        (DELTAS, "GGG*GG", ""),
        (DELTAS | {"full_attention_interval": 2}, "G*G*G*", ""),
        (SPARSE, "", ""),
        (SPARSE | {"decoder_sparse_step": 2, "mlp_only_layers": [3]}, "", "-E---E"),
    ],
)
def test_a_config_says_which_layers_there_are(keys, mixers, mlps, tmp_path):
    shape = model_of(SMALL | keys, tmp_path).shape
    assert (shape.mixers, shape.mlps, shape.window) == (mixers, mlps, 8 * ("W" in mixers))


def test_layers_that_do_not_add_up_are_refused(tmp_path):
    with pytest.raises(DHPError, match=r"config\.json: layer_types is .* list the 6 layers"):
        model_of(SMALL | {"layer_types": ["full_attention"]}, tmp_path)
    with pytest.raises(DHPError, match=r"mixers is 'W+"):
        replace(PLAIN, mixers="W" * PLAIN.layers)  # without a window


def test_only_layers_that_attend_fully_pay_for_squares_and_rings():
    plain, mixed = (estimate_cost(shape, "h100") for shape in (PLAIN, QWEN))
    for name in ("seconds_per_token_squared", "ring_bytes_per_token", "a2a_bytes_per_token", "ring_seconds_per_token"):
        assert getattr(mixed, name) == pytest.approx(getattr(plain, name) / 4)
    assert mixed.state_bytes_per_sample == 24 * 4 * (2 * 32 * 128 * 384 + 4 * 32 * 128 * 128)
    assert mixed.tokens_per_sample_in_group > 0 == plain.tokens_per_sample_in_group == plain.state_bytes_per_sample


def test_a_window_costs_the_scores_that_it_leaves():
    plain, windowed = estimate_cost(PLAIN, "h100"), estimate_cost(replace(PLAIN, mixers="W" * 32, window=512), "h100")
    lengths = np.array([300, 512, 700, 20000])
    scores = [np.minimum(np.arange(1, length + 1), 512).sum() for length in lengths]
    assert windowed.window_seconds(lengths) == pytest.approx(
        2 * plain.seconds_per_token_squared * np.array(scores), 0.01
    )
    assert windowed.ring_bytes_per_token == 0 and windowed.a2a_bytes_per_token == plain.a2a_bytes_per_token


def test_a_stage_has_room_for_the_heaviest_layers_that_it_may_get():
    uneven = replace(QWEN, mixers="*" * 16 + "G" * 16, vision=None)
    for stage, kind in product((0, 1), uneven.kinds):
        mixed, alike = (Activations(shape, (16, 16)) for shape in (uneven, uneven.with_only(kind)))
        assert mixed.bytes_per_token_on(stage) >= alike.bytes_per_token_on(stage) * (1 - 1e-9)


def test_prediction_layers_weigh_on_the_last_stage():
    before, after = (Activations(shape, (16, 16)) for shape in (PLAIN, replace(PLAIN, prediction_layers=2)))
    assert after.bytes_per_token_on(0) == before.bytes_per_token_on(0)
    assert after.bytes_per_token_on(1) > Activations(PLAIN, (14, 18)).bytes_per_token_on(1)
    plain, deeper = (estimate_cost(each.shape, "h100") for each in (before, after))
    assert deeper.seconds_per_supervised_token == pytest.approx(3 * plain.seconds_per_supervised_token)


def test_adapters_cost_more_than_a_frozen_model_and_less_than_a_trained_one():
    shapes = replace(QWEN, trainable=False), replace(QWEN, trainable=False, lora_weights=40_000_000), QWEN
    frozen, adapted, trained = (estimate_cost(shape, "h100").seconds_per_token for shape in shapes)
    assert frozen < adapted < trained
    stages = [StageMemory(shape=shape, parallelism=Parallelism(pools=[[0]]), capacity_bytes=1) for shape in shapes]
    assert stages[1]._state_bytes(0, 32) - stages[0]._state_bytes(0, 32) == pytest.approx(18 * 40_000_000)


def test_adapted_channels_give_the_weights_of_an_adapter_on_every_product():
    shape = load_model("qwen3-vl-8b").shape
    products = [(4096, 4096)] * 2 + [(4096, 1024)] * 2 + [(4096, 12288)] * 3
    assert shape.adapted_channels(shape.kind_of(0)) == sum(map(sum, products))


def test_a_profile_keeps_the_layers_and_is_refused_for_others(tmp_path):
    profile, path = Profile(shape=QWEN, cost=estimate_cost(QWEN, "h100"), device="h100"), tmp_path / "profile.json"
    profile.save(path)
    assert Profile.load(path) == profile
    with pytest.raises(DHPError, match="the model's mixers is"):
        profile.check_matches(replace(profile, shape=PLAIN), path)
