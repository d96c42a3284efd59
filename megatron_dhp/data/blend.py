"""The manifests that a user's paths stand for: each itself, or those that one of InternVL's meta files lists."""

import math
import os
from collections.abc import Sequence
from reprlib import repr as brief
from typing import NamedTuple

from megatron_dhp.data.rows.columns import parse_columns
from megatron_dhp.data.rows.reading import Reading
from megatron_dhp.data.rows.values import Fields, fields_of, quantity, truth
from megatron_dhp.data.settings import DataSettings
from megatron_dhp.data.shards import Shards, find_shards, require_readable
from megatron_dhp.errors import DHPError
from megatron_dhp.files import load_json

_MAX_META_BYTES = 2**20
_META_KEYS = ("annotation", "root", "repeat_time", "max_dynamic_patch", "data_augment")
# Forks of InternVL's and Qwen's training code read these. Any other key, such as "length", is metadata.
_UNFOLLOWED_KEYS = ("sampling_rate", "weight", "min_dynamic_patch", "max_num_frame", "min_num_frame", "max_pixels")


class Manifest(NamedTuple):
    shards: Shards
    root: str  # where its relative media paths start
    repeats: float = 1  # how often it counts in its meta file's blend; below 1, the share of its rows that is used
    reading: Reading = Reading()


def parse_blend(words: Sequence[str]) -> list[tuple[float | None, str]]:
    """Paths, with a weight before each or before none, as Megatron's --data-path takes them."""
    numbers = [_number(word) for word in words]
    if all(number is None or os.path.exists(word) for number, word in zip(numbers, words, strict=True)):
        return [(None, word) for word in words]
    if len(words) % 2 or None in numbers[::2]:
        raise DHPError(f"{' '.join(words)[:200]} mixes weights and paths unevenly: give a weight before each, or none")
    return list(zip(numbers[::2], words[1::2], strict=True))


def _number(word: str) -> float | None:
    try:
        return float(word)
    except ValueError:
        return None


def check_weights(blend: Sequence[tuple[float | None, str]]) -> None:
    if not blend:
        raise DHPError("no manifest was given: name a file of conversations, or a folder of them")
    for weight, path in blend:
        if (weight is None) != (blend[0][0] is None) or not (weight is None or 0 < weight < math.inf):
            raise DHPError(f"the weight of {path} is {weight}: give every manifest a weight above 0, or give none")


def manifests_of(path: str, settings: DataSettings, has_tiles: bool, split: str = "train") -> list[Manifest]:
    """`has_tiles` says whether the model cuts images into tiles, so that a limit on them can be followed."""
    shards = find_shards(path, split)
    path = shards.name
    given_root = settings.media_root and os.path.abspath(os.path.expanduser(settings.media_root))
    if given_root and not os.path.isdir(given_root):
        raise DHPError(f"--media-root {settings.media_root} is not a folder")
    reading = Reading(None, settings.objective == "dpo", parse_columns(settings.columns), settings.prompt)
    entries = _meta_entries(path) if shards.files == (path,) else None
    if entries is None:
        beside = os.path.dirname(shards.files[0])
        is_media_folder = all(file.startswith(os.path.join(beside, "metadata.")) for file in shards.files)
        root = given_root or os.path.abspath(beside if is_media_folder else shards.folder)
        return [Manifest(shards, root, reading=reading._replace(names_files=is_media_folder))]
    manifests = []
    for name, entry in entries.items():
        try:
            manifests.append(_listed_manifest(entry, os.path.dirname(path), given_root, reading, has_tiles))
        except DHPError as error:
            raise DHPError(f"{path}: in {brief(name)}, {error}") from None
    if not any(manifest.repeats for manifest in manifests):
        raise DHPError(f'{path}: every "repeat_time" is 0: raise one')
    return [manifest for manifest in manifests if manifest.repeats]


def _meta_entries(path: str) -> dict[str, Fields] | None:
    """The data sets of a meta file, which is one object of objects with an "annotation" each; None for a manifest."""
    if os.path.getsize(path) > _MAX_META_BYTES:
        return None
    try:
        meta = load_json(path)
    except DHPError:  # the index says what is wrong with a manifest
        return None
    if not isinstance(meta, dict) or not all(isinstance(entry, dict) for entry in meta.values()):
        return None
    entries = {name: fields_of(entry) for name, entry in meta.items()}
    return entries if any("annotation" in entry for entry in entries.values()) else None


def _listed_manifest(entry: Fields, folder: str, given_root: str | None, reading: Reading, has_tiles: bool) -> Manifest:
    if key := next((key for key in _UNFOLLOWED_KEYS if key in entry), None):
        raise DHPError(f'"{key}" cannot be followed: remove it, and use the flags or {", ".join(_META_KEYS)}')
    if truth(entry.get("data_augment", False)) is not False:
        raise DHPError('"data_augment" is on, but pictures are trained as they are stored: set it to false')
    tiles = quantity("max_dynamic_patch", entry["max_dynamic_patch"]) if "max_dynamic_patch" in entry else None
    if tiles is not None and not (has_tiles and tiles >= 1 and tiles == int(tiles)):
        remedy = "give a whole number above 0" if has_tiles else "this model has no tiles, so remove it"
        raise DHPError(f'"max_dynamic_patch" is {tiles:g}: {remedy}')
    annotation, root = entry.get("annotation"), entry.get("root", "")
    if not isinstance(annotation, str) or not isinstance(root, str):
        raise DHPError('"annotation" must be the path of a manifest, and "root" that of its media')

    # InternVL takes paths from the working folder. Others write them from the meta file's.
    annotation, root = os.path.expanduser(annotation), os.path.expanduser(root)
    bases = [base for base in (folder, "") if os.path.isfile(os.path.join(base, annotation))] or [folder]
    path = _only("annotation", [os.path.join(base, annotation) for base in bases])
    require_readable(path)
    roots = [os.path.abspath(os.path.join(base, root)) for base in ([given_root] if given_root else (folder, ""))]
    if not root and not given_root:
        roots = [os.path.abspath(bases[0])]
    root = _only("root", list(filter(os.path.isdir, roots)) or roots[:1])  # text needs none, and media are named
    repeats = quantity("repeat_time", entry.get("repeat_time", 1))
    return Manifest(find_shards(path), root, repeats, reading._replace(most_tiles=int(tiles) if tiles else None))


def _only(key: str, paths: list[str]) -> str:
    if len(set(map(os.path.realpath, paths))) > 1:
        raise DHPError(f'"{key}" could be {" or ".join(map(os.path.abspath, paths))}: give an absolute path')
    return paths[0]
