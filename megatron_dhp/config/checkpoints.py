"""Rules on a run's checkpoint folders. Megatron alone overwrites an earlier run, and starts afresh after a typo."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from megatron_dhp.config.refusals import Refusal

_FINISHED = ("iter_*/.metadata", "iter_*/mp_rank_*/model_optim_rng.pt")  # a save that was cut off has neither


@dataclass(frozen=True, kw_only=True)
class CheckpointFolders:
    save: str | None
    load: str | None
    pretrained_checkpoint: str | None
    finetune: bool  # the count of steps starts again
    saves: bool = True  # a run that only evaluates or calibrates does not


def misplaced_checkpoints(folders: CheckpointFolders, can_load: Callable[[str], bool]) -> Iterator[Refusal]:
    """`can_load` is the host's own test. One folder for `save` and `load` may be empty: that is a job's first run."""
    save, load, pretrained = folders.save, folders.load, folders.pretrained_checkpoint
    is_one_folder = bool(save and load and os.path.realpath(save) == os.path.realpath(load))
    resumes = bool(load and can_load(load))
    if load and not resumes and not is_one_folder:
        remedy = "name the folder that an earlier {save} wrote, or the same as {save} for a job that resumes itself"
        yield Refusal("load", load, "which holds no checkpoint to load", remedy)
    if pretrained and not resumes and not can_load(pretrained):
        remedy = "name the folder that an earlier {save} wrote"
        yield Refusal("pretrained_checkpoint", pretrained, "which holds no checkpoint to load", remedy)
    if not save or not folders.saves or not any(any(Path(save).glob(pattern)) for pattern in _FINISHED):
        return
    if not is_one_folder:
        remedy = "give the same folder to {load} to resume that run, or name a new one"
    elif not resumes:
        remedy = "write the step to resume into its latest_checkpointed_iteration.txt, or name a new folder"
    elif folders.finetune:
        remedy = "drop {finetune} to resume that run, or name a new folder"
    else:
        return
    yield Refusal("save", save, "whose checkpoints this run would overwrite", remedy)
