"""Profiles as files, and the warning that they have gone stale."""

import json
from dataclasses import replace

import pytest

from megatron_dhp import DHPConfig, DHPError
from megatron_dhp.engine.console import Drift
from megatron_dhp.planner import estimate_cost
from megatron_dhp.planner.builder import Parallelism, choose_budget
from megatron_dhp.planner.memory import DeviceMemory
from megatron_dhp.planner.profile import Profile, check_destination
from tests.engine.calibration.test_fit import SHAPE, VISION

GIB = 1 << 30
PROFILE = Profile(
    shape=SHAPE,
    cost=estimate_cost(SHAPE, "h100"),
    device="NVIDIA H100",
    layout={"pool_ranks": 8, "parameters_by_stage": [5, 7]},
    memory={"max_tokens_per_rank": 12800, "capacity_bytes": 78 * GIB, "room_bytes": 40 * GIB},
    quality={"error": 0.02, "noise": 0.01},
)


def test_a_saved_profile_serves_other_data_and_a_later_release(tmp_path):
    PROFILE.save(tmp_path / "profile.json")
    loaded = Profile.load(tmp_path / "profile.json")
    assert loaded == PROFILE
    other_data = replace(SHAPE, vision=replace(VISION, patches_per_frame=1024))
    loaded.check_matches(replace(PROFILE, shape=other_data, layout={**PROFILE.layout, "new_key": 1}), "profile.json")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"device": "NVIDIA A100"}, "the device is NVIDIA A100 here, and NVIDIA H100 in the profile"),
        ({"shape": replace(SHAPE, layers=32)}, "layers is 32 here, and 28"),
        ({"shape": replace(SHAPE, tensor_parallel=2)}, "tensor_parallel is 2 here, and 1"),
        ({"shape": replace(SHAPE, vision=None)}, "the vision encoder is absent here"),
        ({"layout": {"pool_ranks": 8, "parameters_by_stage": (6, 7)}}, "parameters_by_stage is 13 here, and 12"),
        ({"shape": replace(SHAPE, full_logits=True)}, "keeping all logits is True here, and False"),
    ],
)
def test_another_run_is_refused(change, message):
    with pytest.raises(DHPError, match=message):
        PROFILE.check_matches(replace(PROFILE, **change), "profile.json")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "upgrade megatron-dhp"),
        ({"memory": {"max_tokens_per_rank": 100}}, "capacity_bytes"),
        ({"memory": {**PROFILE.memory, "max_tokens_per_rank": "many"}}, "memory.max_tokens_per_rank is 'many'"),
        ({"quality": {"error": "small"}}, "quality.error is 'small'"),
    ],
)
def test_a_damaged_file_is_refused(change, message, tmp_path):
    file = tmp_path / "profile.json"
    PROFILE.save(file)
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(DHPError, match=message):
        Profile.load(file)


def test_calibration_overwrites_only_profiles(tmp_path):
    PROFILE.save(tmp_path / "old.json")
    (tmp_path / "config.json").write_text("{}")
    check_destination(str(tmp_path / "old.json"))
    check_destination(str(tmp_path / "new" / "profile.json"))
    for name, message in [
        ("config.json", "is not a cost profile"),
        ("", "is a folder"),
        ("config.json/x", "is not a folder"),
    ]:
        with pytest.raises(DHPError, match=message):
            check_destination(str(tmp_path / name))
    with pytest.raises(DHPError, match="name a file in --dhp-profile"):
        DHPConfig(calibrate_only=True)


def test_the_budget_shrinks_with_the_memory_that_is_left():
    def budget_with(gibibytes):
        return choose_budget(
            SHAPE, Parallelism(pools=[[0]]), given=None, memory=DeviceMemory(gibibytes * GIB, 0), profile=PROFILE
        ).tokens

    assert [budget_with(left) for left in (80, 77, 68)] == [12800, 12800, 9600]
    with pytest.raises(DHPError, match="holds no micro-batch"):
        budget_with(30)


def warned_steps(ratios, *, measured=True):
    drift = Drift(measured=measured)
    return [step for step, ratio in enumerate(ratios, 1) if drift.warning(2.0, 2.0 * ratio)]


def test_drift_is_reported_ever_more_rarely():
    assert warned_steps([1.5] * 1000) == warned_steps([0.6] * 1000) == [12, 122, 332, 742]
    assert warned_steps([1.0] * 502 + [1.5] * 20) == [512]


def test_slow_first_steps_stray_steps_and_rough_estimates_are_no_drift():
    assert warned_steps([9, 9] + [1.05, 0.95, 1.1, 5.0] * 100) == []
    assert warned_steps([1.5] * 100, measured=False) == []
    assert warned_steps([3.0] * 100, measured=False) == [12]
