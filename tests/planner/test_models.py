import json

import pytest

from megatron_dhp import DHPError
from megatron_dhp.planner.models import load_model


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("qwen3-vl-2b", 2.13),
        ("qwen3-vl-4b", 4.44),
        ("qwen3-vl-8b", 8.77),
        ("qwen3-vl-30b-a3b", 31.1),
        ("qwen3-vl-235b-a22b", 236),
        ("qwen2.5-vl-3b", 3.75),
        ("qwen2.5-vl-7b", 8.29),
        ("qwen2.5-vl-32b", 33.5),
        ("qwen2.5-vl-72b", 73.4),
        ("internvl3-2b", 2.09),
        ("internvl3-8b", 7.94),
    ],
)
def test_presets_have_their_published_sizes(name, billions):
    assert load_model(name.upper()).parameters == pytest.approx(billions * 1e9, rel=0.06)  # less the projectors


def test_a_gated_encoder_with_windows():
    vision = load_model("qwen2.5-vl-3b").shape.vision
    assert vision.weights == pytest.approx(1_505_280 + 32 * 19_702_200, rel=1e-3)  # less biases and norms
    assert vision.keys_per_patch == 4 * vision.patches_per_frame + 28 * 64


def test_config_of_a_text_only_mixture(tmp_path):
    config = {"num_hidden_layers": 48, "hidden_size": 2048, "intermediate_size": 6144, "num_attention_heads": 32}
    config |= {"num_key_value_heads": 4, "head_dim": 128, "vocab_size": 151936}
    config |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = load_model(str(tmp_path))
    assert model.parameters == pytest.approx(30.5e9, rel=0.01)  # Qwen3-30B-A3B
    assert (model.shape.active_ffn_hidden, model.shape.vision) == (6144, None)
    del config["hidden_size"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(DHPError, match=r"config\.json: it lacks hidden_size"):
        load_model(str(tmp_path))
