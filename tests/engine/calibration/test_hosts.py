"""Calibration of models that are not ours: a script's mixture of experts, and Megatron-Bridge's Qwen3-VL."""

import re

from megatron_dhp.planner.profile import Profile
from tests.engine.calibration.observers import briefly
from tests.hosts.bridge.conftest import bridge  # noqa: F401
from tests.hosts.megatron_lm.jobs import SFT, train
from tests.hosts.megatron_lm.test_experts import EXPERTS


def test_a_script_with_experts_trains_as_if_it_had_not_been_calibrated(tmp_path):
    """The router's bias follows the tokens that it has counted, and its auxiliary loss is summed for the log."""
    flags = f"{SFT} {EXPERTS} --moe-aux-loss-coeff 0.1 --expert-model-parallel-size 2 --global-batch-size 4"
    flags += f" --train-iters 3 --dhp-max-tokens-per-rank 60 --dhp-profile {tmp_path / 'profile.json'}"
    calibrated = train(2, f"{flags} --dhp-calibrate", tmp_path / "log", observer=briefly)
    plain = train(2, flags, tmp_path / "log")
    assert len(plain.steps) == 3 and calibrated.steps == plain.steps
    logged = [re.findall(r"load_balancing_loss: (\S+)", run.output) for run in (calibrated, plain)]
    assert logged[0] and logged[0] == logged[1]


def test_bridge_times_its_own_tower_on_groups_of_its_own(bridge, tmp_path):  # noqa: F811
    settings = {
        "dist.use_decentralized_pg": True,
        "dist.use_gloo_process_groups": False,
        "validation.eval_iters": 0,
        "dhp.max_tokens_per_rank": 700,
        "dhp.profile": str(tmp_path / "profile.json"),
    }
    calibrated = bridge.run("jobs.train", 1, "qwen", "qwen", settings | {"dhp.calibrate": True})[-1].value
    plain = bridge.run("jobs.train", 1, "qwen", "qwen", settings)[-1].value
    assert plain["steps"] and calibrated == plain
    assert "seconds_per_patch" not in Profile.load(tmp_path / "profile.json").quality["estimated"]
