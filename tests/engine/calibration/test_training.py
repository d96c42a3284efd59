"""Calibration inside Megatron's own loop."""

from functools import partial

import pytest

from megatron_dhp.planner.profile import Profile
from tests.engine.calibration.observers import briefly, on_a_small_device
from tests.finetune.jobs import OVERLAP, PP2, TP2, flags_for, refusals, train

DROPOUT = ["--hidden-dropout", 0.1]  # so that a random number drawn by calibration would show
LAYOUTS = {
    "overlap-on-two-nodes": (3, 2, [*OVERLAP, *DROPOUT, "--dhp-max-tokens-per-rank", 300]),
    "virtual-pipeline": (2, None, [*PP2, "--num-layers-per-virtual-pipeline-stage", 1, *OVERLAP, *DROPOUT]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_calibration_leaves_no_trace(layout, checkpoint, manifest, tmp_path):
    count, ranks_per_node, extra = LAYOUTS[layout]
    file, observer = tmp_path / "costs" / "profile.json", partial(briefly, ranks_per_node)
    flags = flags_for(checkpoint(), manifest, tmp_path / "log", *extra, "--dhp-profile", file, steps=3)
    calibrated = train(count, [*flags, "--dhp-calibrate"], observer)
    plain = train(count, flags, observer)  # it reads the profile, so its plans are the same

    for key in ("micro_batches", "loss", "grad_norm"):
        assert [step[key] for step in calibrated.steps] == [step[key] for step in plain.steps]
    assert len(plain.steps) == 3
    assert len({seen["problem"] for seen in calibrated.values + plain.values}) == 1
    profile = Profile.load(file)
    assert plain.values[0]["problem"].cost == profile.cost
    assert ("bytes_per_second_between_nodes" in profile.quality["estimated"]) == (ranks_per_node is None)
    assert ("recompute_seconds_per_token" in profile.quality["estimated"]) != bool(
        plain.values[0]["problem"].most_recompute
    )
    assert "costs: measured now" in calibrated.output and "costs: measured earlier" in plain.output


def test_the_budget_fills_a_device_without_overflowing_it(checkpoint, manifest, tmp_path):
    capacity, file, model = 12 << 20, tmp_path / "profile.json", checkpoint("internvl", tied=False)
    extra = [*TP2, "--sequence-parallel", "--dhp-profile", file, "--global-batch-size", 32]
    flags = flags_for(model, manifest, tmp_path / "log", *extra, steps=1)
    run = train(4, [*flags, "--dhp-calibrate"], partial(on_a_small_device, capacity))

    assert len({seen["problem"] for seen in run.values}) == 1
    assert run.values[0]["problem"].max_tokens_per_rank == Profile.load(file).memory["max_tokens_per_rank"]
    memory = Profile.load(file).memory
    assert memory["recomputed_tokens_per_rank"] > 1.5 * memory["max_tokens_per_rank"]
    assert len(run.steps[0]["micro_batches"]) > 1, "memory set no limit"
    assert 0.55 * capacity < max(peak for seen in run.values for peak in seen["peaks"]) < 0.95 * capacity

    for message in refusals(2, [*flags, "--freeze-encoder"]):
        assert "pool_ranks is 1 here, and 2 in the profile" in message
        assert "the vision encoder's trainable is False here, and True in the profile" in message
