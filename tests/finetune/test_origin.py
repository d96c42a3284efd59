"""The note beside the checkpoints describes them, whatever runs start there and end without saving."""

from argparse import Namespace
from types import SimpleNamespace

import pytest

from megatron_dhp.finetune.origin import RunOrigin
from megatron_dhp.models.origin import Origin


def origin_of(folder, data, **flags):
    usual = dict(save=str(folder), load=str(folder), hf_model="some/model", seed=1, rank=0)
    off = dict.fromkeys(("restart_data", "finetune", "skip_train", "dhp_calibrate_only"), False)
    return RunOrigin(Namespace(**usual | off | flags), SimpleNamespace(megatron_arguments=dict), data)


@pytest.fixture
def saved(tmp_path):
    assert origin_of(tmp_path, "first").begin(0) == 0
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("5")
    return tmp_path


def test_other_data_count_once_a_checkpoint_has_them(saved):
    assert origin_of(saved, "mistaken", restart_data=True).begin(40) == 40
    assert origin_of(saved, "first", restart_data=True).begin(40) == 0

    second = origin_of(saved, "second", restart_data=True)
    assert second.begin(40) == 40
    second.save()
    assert origin_of(saved, "second").begin(80) == 40


@pytest.mark.parametrize("flag", ["dhp_calibrate_only", "skip_train"])
def test_a_run_that_does_not_train_takes_any_data_and_leaves_the_note(saved, flag):
    before = Origin.load(saved)
    run = origin_of(saved, "other", hf_model="another/model", **{flag: True})
    run.begin(40)
    run.save()
    assert Origin.load(saved) == before


def test_the_note_has_the_flags_that_sample_media(tmp_path):
    origin_of(tmp_path, "first", video_fps=0.5, image_max_tiles=1, video_max_frames=None, prompt="Private.").begin(0)
    assert Origin.load(tmp_path).sampling == {"video_fps": 0.5, "image_max_tiles": 1}
