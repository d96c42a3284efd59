"""The layer split of a checkpoint. It is noted in each iteration's folder, and so goes wherever that is copied."""

import argparse
import json
from dataclasses import asdict, dataclass
from pathlib import Path

from megatron.training.checkpointing import checkpoint_exists, get_checkpoint_name, get_checkpoint_tracker_filename
from typing_extensions import Self

from megatron_dhp.config.values import Count, Switch, Whole, check_fields, convert
from megatron_dhp.errors import DHPError
from megatron_dhp.files import load_json, read_text
from megatron_dhp.outputs import OWN_FILE, write_output
from megatron_dhp.planner.layer_split import layout_of_chunks

LAYOUT_FLAG = "--pipeline-model-parallel-layout"
_FILE, _VERSION = "dhp_layers.json", 1


@dataclass(frozen=True, kw_only=True)
class SavedSplit:
    stages: Count
    chunk_layers: tuple[Whole, ...]  # of each model chunk, in the model's order
    binds_optimizer: Switch  # its state is saved by buckets, which another split fills with other parameters

    def __post_init__(self) -> None:
        check_fields(self)

    def flags(self) -> str:
        layout = f" {LAYOUT_FLAG} '{layout_of_chunks(self.chunk_layers)}'" if self.stages > 1 else ""
        return f"--pipeline-model-parallel-size {self.stages}{layout}"

    def save(self, iteration: Path) -> None:
        with write_output(iteration / _FILE, OWN_FILE) as file:
            json.dump({"version": _VERSION, **asdict(self)}, file)

    @classmethod
    def load(cls, iteration: Path) -> Self | None:
        """None for a checkpoint of an earlier release, whose split was even unless flags gave another."""
        if not (path := iteration / _FILE).is_file():
            return None
        note = convert(dict[str, object], load_json(path), str(path))
        if note.pop("version", None) != _VERSION:
            raise DHPError(f"{path} is not of version {_VERSION}: upgrade megatron-dhp.")
        return convert(cls, note, str(path))


@dataclass(frozen=True)
class LoadedCheckpoint:
    """The iteration that Megatron will load."""

    folder: Path
    split: SavedSplit | None
    resumes: bool  # or else only its weights are taken
    binds_weights: bool  # they are saved by rank, and Megatron would pass over those that another split lacks
    step: int = 0  # after which this run goes on

    @classmethod
    def of_run(cls, args: argparse.Namespace) -> Self | None:
        has_own = bool(args.load) and checkpoint_exists(args.load)
        root = args.load if has_own else args.pretrained_checkpoint
        if not root or not Path(tracker := get_checkpoint_tracker_filename(root)).is_file():
            return None
        latest = str(args.ckpt_step or read_text(tracker).strip())
        is_release = not latest.isdecimal()
        folder = Path(get_checkpoint_name(root, 0 if is_release else int(latest), is_release, return_base_dir=True))
        resumes = has_own and not args.finetune and not is_release
        by_rank = any(folder.glob("mp_rank_*/model_optim_rng.pt"))
        return cls(folder, SavedSplit.load(folder), resumes, by_rank, int(latest) if resumes else 0)

    def require_loadable(self, built: SavedSplit, *, with_optimizer: bool) -> None:
        saved = self.split
        if saved is None or (saved.stages, saved.chunk_layers) == (built.stages, built.chunk_layers):
            return
        if self.binds_weights:
            what, remedy = "weights", "--ckpt-format torch_dist"
        elif saved.binds_optimizer and self.resumes and with_optimizer:
            what, remedy = "optimizer's state", "--dist-ckpt-optim-fully-reshardable, or give --no-load-optim"
        else:
            return
        raise DHPError(
            f"{self.folder} can give its {what} only to {saved.flags()}, and this run has {built.flags()}: use the "
            f"checkpoint's. To change them, first save it again under {remedy}."
        )
