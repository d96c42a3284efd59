"""What the log says of a profile's quality."""

import pytest

from megatron_dhp.config.dhp import DHPConfig
from megatron_dhp.planner.profile import Profile
from tests.engine.calibration.test_fit import SHAPE, problem_on


@pytest.mark.parametrize(("noise", "error", "warned"), [(0.12, 0.02, False), (0.06, 0.08, True), (0.01, 0.08, False)])
def test_noise_is_blamed_only_where_it_may_have_spoilt_the_fit(noise, error, warned):
    from megatron_dhp.engine.profiles import describe_profile

    profile = Profile(shape=SHAPE, cost=problem_on([0]).cost, device="cpu", quality={"noise": noise, "error": error})
    lines = describe_profile(DHPConfig(), profile, SHAPE)
    assert any("calibrate again" in line for line in lines) == warned
