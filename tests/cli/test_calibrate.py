"""`calibrate`, on forked ranks in place of torchrun's."""

import pytest

from megatron_dhp.cli import main
from megatron_dhp.planner.profile import Profile
from tests import ranks
from tests.engine.calibration.observers import briefly


def calibrate_rank(words):
    briefly()
    with pytest.raises(SystemExit) as end:
        main(["calibrate", *words])
    return end.value.code


def test_calibrate_measures_the_demo_under_a_launcher(tmp_path):
    file = tmp_path / "profile.json"
    words = ["--output", str(file), "--dhp-cpu", "--video-max-frames", "8", "--freeze-language-model"]
    assert ranks.run(calibrate_rank, 1, words) == [0]
    profile = Profile.load(file)
    assert not profile.shape.trainable and profile.layout["pool_ranks"] == 1
    assert profile.quality["trials"] > 0 and "seconds_per_patch" not in profile.quality["estimated"]
