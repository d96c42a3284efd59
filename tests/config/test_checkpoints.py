"""No run overwrites another's checkpoints, or starts afresh after a typo."""

from pathlib import Path

import pytest

from megatron_dhp.config.checkpoints import CheckpointFolders, misplaced_checkpoints

TRACKER = "latest_checkpointed_iteration.txt"
FILES = [
    *(f"{run}/{file}" for run in ("first", "second") for file in ("iter_0000002/.metadata", TRACKER)),
    *("legacy/iter_0000002/mp_rank_00/model_optim_rng.pt", f"legacy/{TRACKER}"),
    *("untracked/iter_0000002/.metadata", "cut-off/iter_0000002/__0_0.distcp", "logs/steps.jsonl"),
]


@pytest.mark.parametrize(
    ("given", "refused"),
    [
        ({"save": "new"}, []),
        ({"save": "logs"}, []),
        ({"save": "new", "load": "./new/"}, []),
        ({"save": "first", "load": "link"}, []),
        ({"save": "cut-off", "load": "cut-off"}, []),
        ({"save": "new", "load": "first", "finetune": True}, []),
        ({"save": "new", "load": "new", "pretrained_checkpoint": "first"}, []),
        ({"save": "first", "load": "first", "pretrained_checkpoint": "since-removed"}, []),
        ({"save": "first", "saves": False}, []),
        ({"save": "first"}, ["save"]),
        ({"save": "legacy"}, ["save"]),
        ({"save": "first", "load": "second"}, ["save"]),
        ({"save": "first", "pretrained_checkpoint": "second"}, ["save"]),
        ({"save": "first", "load": "first", "finetune": True}, ["save"]),
        ({"save": "untracked", "load": "untracked"}, ["save"]),
        ({"load": "frist"}, ["load"]),
        ({"load": "first/iter_0000002"}, ["load"]),
        ({"save": "new", "load": "frist", "pretrained_checkpoint": "second"}, ["load"]),
        ({"save": "first", "load": "frist"}, ["load", "save"]),
        ({"save": "new", "load": "new", "pretrained_checkpoint": "frist"}, ["pretrained_checkpoint"]),
    ],
    ids=str,
)
def test_folders(given, refused, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for file in map(Path, FILES):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    Path("link").symlink_to("first")
    folders = CheckpointFolders(**dict(save=None, load=None, pretrained_checkpoint=None, finetune=False) | given)
    found = misplaced_checkpoints(folders, lambda folder: Path(folder, TRACKER).exists())
    assert [refusal.setting for refusal in found] == refused
