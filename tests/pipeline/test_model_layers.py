import dataclasses
import json
from pathlib import Path

import pytest

from megatron_dhp import DHPError
from megatron_dhp.pipeline import load_problem
from megatron_dhp.planner import CostModel, ModelShape, VisionShape
from megatron_dhp.planner.profile import Profile

TEXT = {
    "num_hidden_layers": 36,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
}
VISION = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "patch_size": 16,
    "temporal_patch_size": 2,
    "deepstack_visual_indexes": [8, 16, 24],
}
QWEN3_VL = {"model_type": "qwen3_vl", "text_config": TEXT, "vision_config": VISION}
ATTENTION_WEIGHTS = 4096 * (4096 + 1024 + 1024 + 4096)
TABLE_WEIGHTS = 4096 * 151936

PROFILE = Profile(
    shape=ModelShape(
        layers=4,
        hidden=64,
        ffn_hidden=128,
        heads=4,
        kv_heads=2,
        head_dim=16,
        vocab=500,
        vision=VisionShape(layers=2, hidden=32, ffn_hidden=64, patch_width=48, patches_per_frame=16, trainable=False),
    ),
    cost=CostModel(
        seconds_per_micro_batch=0.5,
        seconds_per_token=1e-2,
        seconds_per_token_squared=1e-4,
        seconds_per_patch=1e-3,
        seconds_per_hop=0,
        ring_bytes_per_token=0,
        a2a_bytes_per_token=0,
        bytes_per_second_within_node=1,
        bytes_per_second_between_nodes=1,
    ),
    device="NVIDIA H100 80GB HBM3",
    layout={"tensor_parallel": 1},
)


@pytest.fixture
def with_model(problem, save):
    """Saves a problem, and a config.json beside it, away from the working directory."""
    Path("job").mkdir()

    def write(config=QWEN3_VL, /, **layers):
        save("job/config.json", json.dumps(config))
        PROFILE.save("job/profile.json")
        source = {} if "profile" in layers else {"config": "config.json", "device": "h100"}
        return save("job/p.yaml", problem | {"layers": source | {"tokens": 8192} | layers})

    return write


def test_the_ends_of_a_model_carry_its_tower_embedding_and_output_layer(with_model):
    first, *middle, last = load_problem(with_model(patches=24000)).job.layers
    (decoder,) = set(middle)
    weights = ATTENTION_WEIGHTS + 3 * 4096 * 12288
    assert len(middle) == 34 and decoder.output_bytes == 8192 * 4096 * 2
    assert decoder.parameter_bytes == 2 * weights and decoder.memory_bytes > 18 * weights
    assert last.parameter_bytes - decoder.parameter_bytes == 2 * TABLE_WEIGHTS
    assert first.parameter_bytes - last.parameter_bytes == pytest.approx(2 * 4.1e8, rel=0.01)
    assert last.seconds - decoder.seconds == pytest.approx(6 * TABLE_WEIGHTS * 8192 / 500e12, rel=1e-3)
    assert first.seconds > 2 * decoder.seconds


def test_a_models_layers_keep_the_figures_that_stored_messages_digest(with_model):
    config = QWEN3_VL | {"vision_config": VISION | {"spatial_merge_size": 2}}
    first, middle, *_, last = load_problem(with_model(config, tokens=8191, patches=777, samples=3)).job.layers
    assert [(layer.seconds, layer.memory_bytes) for layer in (first, middle, last)] == [
        (0.08482796324735999, 27476864319.5),
        (0.06912236821171198, 6593069055.5),
        (0.252631299017472, 40195998993.5),
    ]


def test_a_profiles_output_layer_is_charged_to_the_last_layer(with_model):
    path = with_model(profile="profile.json", tokens=100)
    cost = dataclasses.replace(PROFILE.cost, seconds_per_supervised_token=5e-3)
    dataclasses.replace(PROFILE, cost=cost).save("job/profile.json")
    layers = load_problem(path).job.layers
    assert (layers[1].seconds, layers[-1].seconds) == pytest.approx((2.5 / 4, 2.5 / 4 + 0.5))


def test_deepstack_layers_stay_in_the_first_stage(with_model, pipeline):
    # So heavy a tower would otherwise get a stage with one layer.
    plan = json.loads(pipeline("plan", with_model(patches=2_000_000), "--megatron", "--json"))
    assert plan["stages"][0]["last_layer"] == 2


def test_every_expert_is_stored(with_model):
    config = TEXT | {
        "model_type": "qwen3_moe",
        "num_experts": 16,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 768,
    }
    job = load_problem(with_model(config)).job
    assert job.layers[1].parameter_bytes == 2 * (ATTENTION_WEIGHTS + 16 * 3 * 4096 * 768)
    assert job.min_first_stage_layers == 1


def test_a_tower_that_takes_tiles_is_read_from_the_models_folder(with_model):
    tower = {"num_hidden_layers": 24, "hidden_size": 1024, "intermediate_size": 4096}
    tower |= {"patch_size": [14, 14], "image_size": [448, 448]}
    path = Path(with_model({"model_type": "internvl", "text_config": TEXT, "vision_config": tower}))
    path.write_text(path.read_text().replace("config.json", "."))
    job = load_problem(path).job
    assert job.layers[0].parameter_bytes - job.layers[-1].parameter_bytes == pytest.approx(2 * 3.03e8, rel=0.01)
    assert job.min_first_stage_layers == 1


def test_a_profiles_time_is_shared_out_in_full(with_model):
    layers = load_problem(with_model(profile="profile.json", tokens=100, samples=2, patches=300)).job.layers
    assert sum(layer.seconds for layer in layers) == pytest.approx(0.5 + 2 * (1 + 1 + 0.3))
    assert layers[0].seconds - layers[1].seconds == pytest.approx(0.6)
    assert layers[0].parameter_bytes == layers[-1].parameter_bytes, "a frozen tower has no gradients to reduce"


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ({"tokens": None}, "layers lacks tokens"),
        ({"device": "h1000"}, r"p.yaml:\d+: layers.device is 'h1000': did you mean 'h100'"),
        ({"config": "absent.json"}, "absent.json"),
        ({"config": None}, "give either config"),
        ({"profile": "config.json"}, "is not a cost profile"),
        ({"profile": "profile.json", "device": "a100"}, "names its own device"),
        ({"experts": 8}, "the model is dense"),
    ],
)
def test_a_bad_model_is_refused(with_model, layers, message):
    with pytest.raises(DHPError, match=message):
        load_problem(with_model(**layers))


def test_a_profile_is_saved_in_its_published_form_and_read_back(tmp_path):
    path = tmp_path / "profile.json"
    PROFILE.save(path)
    assert json.loads(path.read_text()) == {
        "version": 1,
        "kind": "megatron-dhp cost profile",
        "shape": dataclasses.asdict(PROFILE.shape),
        "cost": dataclasses.asdict(PROFILE.cost),
        "device": "NVIDIA H100 80GB HBM3",
        "layout": {"tensor_parallel": 1},
        "memory": {},
        "quality": {},
    }
    assert Profile.load(path) == PROFILE


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "profile version 2"),
        ('"vocab"', '"vocabulary"', "unknown key 'vocabulary'"),
        ('"trainable": false', '"trainable": "no"', "shape.vision.trainable is 'no'"),
        ('"seconds_per_token": 0.01', '"seconds_per_token": -1', "cost.seconds_per_token is -1"),
        ('"memory": {}', '"memory": 3', "memory is 3"),
    ],
)
def test_a_bad_profile_is_refused(tmp_path, old, new, message):
    path = tmp_path / "profile.json"
    PROFILE.save(path)
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(DHPError, match=f"profile.json.*{message}"):
        Profile.load(path)
