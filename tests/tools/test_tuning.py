"""The pruned search, against trying every setting."""

import argparse

import pytest

from megatron_dhp.planner import check_plan, step_seconds
from megatron_dhp.tools import peers
from megatron_dhp.tools.simulate.scenario import add_scenario_arguments, load_scenario
from tests.planner.cases import long_tail


@pytest.mark.parametrize("run", [peers.run_static, peers.run_megatron_static, peers.run_megatron_dynamic])
def test_the_search_comes_close_to_the_best_of_all_settings(run, tmp_path, monkeypatch):
    if run is not peers.run_static and peers.megatron_schedulers() is None:
        pytest.skip("this megatron-core has no schedulers")
    (tmp_path / "a.csv").write_text("".join(f"{size.tokens}\n" for size in long_tail(300, 90000)))
    add_scenario_arguments(parser := argparse.ArgumentParser())
    scenario = load_scenario(parser.parse_args([str(tmp_path / "a.csv"), "--gpus", "16", "--global-batch-size", "32"]))
    steps, largest = scenario.draw_steps(2, 0), peers.largest_samples(scenario.sizes)
    found = run(scenario.sides.megatron, steps, largest)
    for sizes, plan in zip(steps, found.plans, strict=True):
        check_plan(found.job.problem, sizes, plan)

    def seconds(candidate):
        try:
            return sum(step_seconds(candidate.job.problem, sizes, candidate.plan(sizes)) for sizes in steps)
        except ValueError:
            return float("inf")

    monkeypatch.setattr(peers, "fastest", lambda candidates, *args, **kwargs: min(map(seconds, candidates)))
    assert sum(found.seconds) == pytest.approx(run(scenario.sides.megatron, steps, largest), rel=0.01)


def test_the_largest_samples_are_those_that_no_other_exceeds():
    sizes = peers.SizeTable.checked([[9, 0, 0], [9, 1, 2], [5, 1, 2], [4, 1, 8], [4, 1, 8], [3, 1, 7]])
    assert peers.largest_samples(sizes).array[:, :3].tolist() == [[9, 1, 2], [4, 1, 8]]
