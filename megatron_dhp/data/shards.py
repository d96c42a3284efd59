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
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "holdout", "heldout"), "test"),
}
_SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(_SPLITS)})(?:set|data|split|mini)?(?![a-z])")
_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])")
_STAND_INS = {"train": ("train",), "valid": ("valid", "test"), "test": ("valid", "test")}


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
    if is_named:
        chosen = [group for group in groups if group.split == _words(wanted)]
        chosen = chosen or [group for group in groups if _kind(group.split) == _SPLITS.get(wanted.lower(), wanted)]
        chosen = chosen or [group for group in groups if group == (wanted, "")]
    elif len(groups) > 1:
        kinds = {group: _kind(group.split) for group in groups}
        chosen = [group for group in groups if kinds[group] == wanted and all(kinds.values())]
    else:  # held-out data are not trained on, nor the reverse, for being all that was fetched
        chosen = [group for group in groups if (_kind(group.split) or wanted) in _STAND_INS[wanted]]
    if len(chosen) != 1:
        choices = [_choice(folder, group, groups) for group in groups]
        raise DHPError(
            f"it is not clear which files of {folder} are its {wanted} data: name them, as one of "
            f"{', '.join(choices[:8])}{', ...' if len(choices) > 8 else ''}"
        )
    files = groups[chosen[0]]
    _require_all(files)
    _refuse_copies(files)
    return Shards(
        f"{folder}:{chosen[0].split or chosen[0].folder}" if len(groups) > 1 else folder, folder, tuple(files)
    )


def _choice(folder: str, group: _Group, groups: dict[_Group, list[str]]) -> str:
    """How a user names this group, and none of the others' files."""
    own = os.path.normpath(os.path.join(folder, group.folder))
    if group.split:
        return f"{own}:{group.split}"
    others = (files[0] for other, files in groups.items() if other != group)
    if not any(Path(file).is_relative_to(own) for file in others):
        return own
    return groups[group][0] + (" and its like, by a pattern" if len(groups[group]) > 1 else "")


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
    name, parent = _words(file.name), _words(file.parent.name)
    numbered = _NUMBERED.fullmatch(name)
    if words := [word[0] for word in _SPLIT_WORD.finditer(name)]:
        return _Group(str(file.parent), numbered[1] if numbered else "_".join(words))
    if _SPLIT_WORD.search(parent):
        return _Group(str(file.parent.parent), parent)
    # The Hub names shards after their split, whatever it is called. `save_to_disk` calls them all "data".
    return _Group(str(file.parent), numbered[1] if numbered and numbered[1] != "data" else "")


def _words(name: str) -> str:
    return _HUMP.sub("_", name).lower()


def _kind(split: str) -> str | None:
    """None also where its words disagree, as in training_set_test."""
    kinds = {_SPLITS[word] for word in _SPLIT_WORD.findall(split)}
    return kinds.pop() if len(kinds) == 1 else None


def _refuse_copies(files: list[str]) -> None:
    """Datasets are often published in two formats side by side."""
    seen: dict[str, str] = {}
    for file in files:
        if (first := seen.setdefault(os.path.splitext(file.removesuffix(".gz"))[0], file)) != file:
            raise DHPError(
                f"{first} and {file} may hold the same rows: name one, or the files of one kind by a pattern"
            )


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
