"""`--keep-checkpoints` deletes only what the run wrote, and only once something newer is whole."""

import pytest

from megatron_dhp.finetune.checkpoints import Checkpoints


def write(kept, step, *, finish=True):
    kept.begin_saving(step)
    folder = kept.folder_of(step)
    (folder / "tokenizer").mkdir(parents=True, exist_ok=True)
    for name in (".metadata", "__0_0.distcp", "common.pt", "tokenizer/vocab"):
        (folder / name).touch()
    if finish:
        (folder.parent / "latest_checkpointed_iteration.txt").write_text(str(step))
    assert not kept.tidy()


def steps_in(folder):
    return sorted(int(path.parent.name[5:]) for path in folder.glob("iter_*/.metadata"))


def test_the_latest_and_the_best_stay_across_a_resume(tmp_path):
    kept = Checkpoints(tmp_path, 2, "data", 0)
    for step, loss in enumerate([3, 1, 2, float("nan"), 4], 1):
        assert kept.note_loss(step, loss) == (step < 3)
        write(kept, step)
    assert steps_in(tmp_path) == [2, 4, 5]
    write(resumed := Checkpoints(tmp_path, 2, "data", 5), 6)
    assert steps_in(tmp_path) == [2, 5, 6] and resumed.best() == (2, 1)
    assert sorted(path.name for path in tmp_path.glob("iter_*")) == ["iter_0000002", "iter_0000005", "iter_0000006"]
    assert Checkpoints(tmp_path, 2, "other data", 6).note_loss(7, 9)


def test_what_is_not_its_own_stays(tmp_path):
    write(Checkpoints(tmp_path, None, None, 0), 1)
    (tmp_path / "dhp_checkpoints.json").unlink()  # as an earlier release left it
    kept = Checkpoints(tmp_path, 1, None, 1)
    kept.folder_of(2).mkdir()
    (kept.folder_of(2) / "before.txt").touch()
    write(kept, 2)
    (kept.folder_of(2) / "after.txt").touch()
    write(kept, 3)
    kept.folder_of(3).rename(tmp_path / "moved")
    kept.folder_of(3).symlink_to(tmp_path / "moved")
    write(kept, 4)
    assert steps_in(tmp_path) == [1, 3, 4]
    assert sorted(path.name for path in kept.folder_of(2).iterdir()) == ["after.txt", "before.txt"]


@pytest.mark.parametrize("resumed_step", [0, 1])
def test_a_save_under_way_replaces_nothing(tmp_path, resumed_step):
    kept = Checkpoints(tmp_path, 1, None, 0)
    write(kept, 1)
    kept = Checkpoints(tmp_path, 1, None, 1) if resumed_step else kept
    write(kept, 2, finish=False)
    assert steps_in(tmp_path) == [1, 2]
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("2")
    kept.tidy()
    assert steps_in(tmp_path) == [2]
