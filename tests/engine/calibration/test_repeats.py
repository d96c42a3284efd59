"""Timing on simulated machines whose cores are slowed at random."""

import numpy as np
import pytest

from megatron_dhp.engine.calibration.repeats import time_in_rounds

TRUE = np.linspace(0.02, 0.2, 20)


class Machine:
    def __init__(self, groups, disturbed=0.0, seed=0):
        self.groups, self.disturbed, self.chance = groups, disturbed, np.random.default_rng(seed)
        self.runs, self.seconds = 0, 0.0

    def run(self, seconds):
        slowed = self.chance.random(self.groups) < self.disturbed
        times = seconds * (1 + slowed * self.chance.uniform(0.1, 0.9, self.groups))
        self.runs, self.seconds = self.runs + 1, self.seconds + times.max()
        return times


def test_a_quiet_machine_needs_only_the_first_rounds():
    machine = Machine(groups=2)
    timings = time_in_rounds(machine.run, TRUE, 3, 12)
    assert machine.runs == 3 * len(TRUE) and timings.rounds == 3
    assert timings.typical == pytest.approx(TRUE) and timings.noise == 0


@pytest.mark.parametrize("groups", [1, 2, 16])
@pytest.mark.parametrize("seed", range(3))
def test_disturbances_in_half_of_all_runs_change_the_scale_alone(groups, seed):
    timings = time_in_rounds(Machine(groups, 0.5, seed).run, TRUE, 3, 12)
    assert np.abs(timings.undisturbed / TRUE - 1).mean() < 0.02
    assert np.abs(timings.typical / timings.slowdown / TRUE - 1).mean() < 0.02
    assert timings.slowdown > (1.1 if groups > 1 else 0.99) and timings.noise > 0.02


@pytest.mark.parametrize("seed", range(5))
def test_a_speed_that_wanders_for_the_whole_time_bends_no_proportion(seed):
    chance = np.random.default_rng(seed)
    pace = iter(np.exp(np.cumsum(chance.normal(0, 0.01, 1000) + chance.choice([-0.3, 0.3, *[0] * 30], 1000))))
    shares = time_in_rounds(lambda seconds: np.full(2, seconds * next(pace)), TRUE, 3, 3).typical / TRUE
    assert np.abs(shares / np.median(shares) - 1).mean() < 0.02


def test_ranks_go_on_while_any_of_them_is_in_doubt():
    assert time_in_rounds(Machine(groups=2).run, TRUE, 3, 5, largest=lambda own: 1.0).rounds == 5


def test_a_machine_that_never_settles_gets_twice_the_time_of_the_first_rounds():
    machine, first_rounds = Machine(1, 1.0), Machine(1, 1.0)
    time_in_rounds(first_rounds.run, 100 * TRUE, 3, 3)
    time_in_rounds(machine.run, 100 * TRUE, 3, 100)
    assert 1.9 < machine.seconds / first_rounds.seconds < 2.1


def test_one_group_that_is_always_faster_or_slower_sets_no_proportion():
    timings = time_in_rounds(lambda seconds: seconds * np.array([0.5, 1, 1, 1, 3]), TRUE, 3, 12)
    assert timings.undisturbed == pytest.approx(TRUE) and timings.slowdown == pytest.approx(3)
