"""The files that a path stands for: itself, a pattern's matches, or one split of a folder of shards."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from megatron_dhp.errors import DHPError
from megatron_dhp.files import load_json

MAX_SHARDS = 100_000

_PACKED_SUFFIXES = (".parquet", ".arrow", ".feather", ".jsonl.gz", ".json.gz")
_SUFFIXES = (*_PACKED_SUFFIXES, ".jsonl", ".json")
_DEEPEST = 3  # levels of folders that are searched
_NOT_DATA = re.compile(r"[._].*|(?:dataset_infos?|dataset_dict|state)\.json|cache-\w+\.arrow", re.IGNORECASE)
_NUMBERED = re.compile(r"(.*)-(\d{5,})-of-(\d{5,})\b.*")
_SPLITS = {  # as `datasets` finds them in names
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "valid"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_SPLIT_WORD = re.compile(rf"(?<![a-z])(?:{'|'.join(_SPLITS)})(?![a-z])")


class Shards(NamedTuple):
    name: str  # for messages: the path as given, with the split that was chosen
    folder: str  # the one that holds them all
    files: tuple[str, ...]


class _Group(NamedTuple):
    """Files that belong together."""

    folder: str
    split: str  # as they spell it; empty if they name none


def find_shards(path: str, split: str = "train") -> Shards:
    """`split` is "train", "valid" or "test": which to take from a folder of several, unless `path` names one."""
    path = os.path.expanduser(path)
    folder, _, named = path.rpartition(":")
    if os.path.isdir(path):
        shards = _of_folder(path, split, is_named=False)
    elif not os.path.exists(path) and named and os.path.isdir(folder):
        shards = _of_folder(folder, named, is_named=True)
    elif not os.path.exists(path) and (matches := sorted(filter(os.path.isfile, glob.glob(path, recursive=True)))):
        shards = Shards(path, os.path.commonpath([os.path.dirname(match) for match in matches]), tuple(matches))
    else:
        shards = Shards(path, os.path.dirname(path), (path,))
    if len(shards.files) > MAX_SHARDS:
        raise DHPError(f"{path} has {len(shards.files):,} files, over the limit of {MAX_SHARDS:,}: join some")
    for file in shards.files:
        require_readable(file)
    return shards


def names_shards(path: str) -> bool:
    """Whether a path is a manifest's that is no single file of plain text."""
    path = os.path.expanduser(path)
    is_pattern = not os.path.exists(path) and ("*" in path or os.path.isdir(path.rpartition(":")[0]))
    return is_pattern or os.path.isdir(path) or path.lower().endswith(_PACKED_SUFFIXES)


def require_readable(path: str) -> None:
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        raise DHPError(
            f"the manifest {path} is not a file that can be read: give a JSON, JSONL, Parquet or Arrow file, or a "
            "folder of them, on this machine"
        )


def _of_folder(folder: str, wanted: str, *, is_named: bool) -> Shards:
    groups: dict[_Group, list[str]] = defaultdict(list)
    for file in _data_files(folder, _DEEPEST):
        groups[_group_of(Path(file).relative_to(folder))].append(file)
    if not groups:
        raise DHPError(f"the folder {folder} holds no manifest ({', '.join(_SUFFIXES)}): name another")
    chosen = list(groups)
    if is_named or len(chosen) > 1:
        chosen = [group for group in groups if is_named and group.split == wanted.lower()]
        chosen = chosen or [group for group in groups if _kind(group.split) == _SPLITS.get(wanted.lower(), wanted)]
    if len(chosen) != 1 or (len(groups) > 1 and not is_named and not all(group.split for group in groups)):
        choices = [
            os.path.normpath(os.path.join(folder, group.folder)) + (f":{group.split}" if group.split else "/*")
            for group in groups
        ]
        raise DHPError(
            f"it is not clear which files of {folder} are its {wanted} data: name them, as one of "
            f"{', '.join(choices[:8])}{', ...' if len(choices) > 8 else ''}"
        )
    files = groups[chosen[0]]
    _require_all(files)
    return Shards(f"{folder}:{chosen[0].split}" if len(groups) > 1 else folder, folder, tuple(files))


def _data_files(folder: str, depth: int) -> Iterator[str]:
    if os.path.isfile(state := os.path.join(folder, "state.json")):  # `save_to_disk` may leave older shards behind
        saved = load_json(state)
        try:
            yield from [os.path.join(folder, entry["filename"]) for entry in saved["_data_files"]]
        except (KeyError, TypeError):
            raise DHPError(f"{state} does not list a saved dataset's files: name them by a pattern") from None
        return
    try:
        with os.scandir(folder) as found:
            entries = [entry for entry in found if entry.is_dir() or entry.name.lower().endswith(_SUFFIXES)]
    except OSError as error:
        raise DHPError(f"cannot read the folder {folder}: {error.strerror}") from None
    for entry in sorted(entries, key=lambda entry: entry.name):
        if _NOT_DATA.fullmatch(entry.name):
            continue
        if not entry.is_dir():
            yield entry.path
        elif depth:
            yield from _data_files(entry.path, depth - 1)


def _group_of(file: Path) -> _Group:
    """The split is named by the file, as in data/train_sft-00000-of-00003.parquet, or else by a folder above it."""
    name = file.name.lower()
    if (numbered := _NUMBERED.fullmatch(name)) and _kind(numbered[1]):
        return _Group(str(file.parent), numbered[1])
    if word := _SPLIT_WORD.search(name):
        return _Group(str(file.parent), word[0])
    if _kind(file.parent.name.lower()):
        return _Group(str(file.parent.parent), file.parent.name.lower())
    return _Group(str(file.parent), "")


def _kind(split: str) -> str | None:
    word = _SPLIT_WORD.search(split)
    return _SPLITS[word[0]] if word else None


def _require_all(files: list[str]) -> None:
    """Shards that are numbered n-of-m tell of a download that was cut short, and of two that were mixed."""
    sets: dict[str, list[re.Match[str]]] = defaultdict(list)
    for numbered in filter(None, map(_NUMBERED.fullmatch, files)):
        sets[numbered[1]].append(numbered)
    for stem, found in sets.items():
        if odd := next((each for each in found if int(each[3]) != len(found)), None):
            raise DHPError(
                f"{odd[0]} is one of {int(odd[3])} shards, but {len(found)} are there: fetch the set again, or take "
                f"those that are there with the pattern '{stem}-*'"
            )
