"""Finds and reads recipes, and remembers where each value came from."""

import difflib
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_dhp.errors import DHPError
from megatron_dhp.files import FilePath, load_yaml, parse_yaml, where

_PACKAGE = Path(__file__).parents[1]
_ASSIGNMENT = re.compile(r"\+{0,2}([A-Za-z_][\w.-]*)=(.*)", re.DOTALL)  # Hydra's + and ++ are accepted
_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Setting:
    key: str  # such as "model.seq_length"
    value: Any
    place: str  # "file:line", or the assignment as it was typed
    source: str


def shipped_recipes() -> dict[str, Path]:
    """A wheel holds them inside the package; a checkout, beside it."""
    folder = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def read_settings(source: FilePath) -> list[Setting]:
    """`source` is a file, the name of a shipped recipe, or `section.key=value`."""
    source = os.fspath(source)
    if is_assignment(source):
        key, text = _ASSIGNMENT.fullmatch(source).groups()  # type: ignore[union-attr]
        return list(_flatten(key, parse_yaml(text, source), source, source))
    path = _find(source)
    document = load_yaml(path)
    if not isinstance(document, Mapping) or not document:
        found = "is empty" if not document else f"holds {document!r:.60}"
        raise DHPError(f"{path} {found}: a recipe has sections such as `model:` and `dhp:`, with their keys indented")
    if document.get("version", _FORMAT_VERSION) != _FORMAT_VERSION:
        raise DHPError(
            f"{where(document, 'version')}: version is {document['version']!r}, and this megatron-dhp reads recipes "
            f"of version {_FORMAT_VERSION}: upgrade it"
        )
    return [
        setting
        for name, value in document.items()
        if name != "version"
        for setting in _flatten(str(name), value, where(document, name), str(path))
    ]


def is_assignment(source: str) -> bool:
    return _ASSIGNMENT.fullmatch(source) is not None and not os.path.exists(source)


def _find(source: str) -> Path:
    path, shipped = Path(os.path.expanduser(source)), shipped_recipes()
    name = source.removeprefix("configs/").removesuffix(".yaml")
    if os.path.exists(path) and not os.path.isdir(path):
        return path
    if name in shipped:
        return shipped[name]
    nearest = difflib.get_close_matches(name.lower(), shipped, n=1)
    remedy = f"did you mean {nearest[0]!r}?" if nearest else f"the shipped ones are {', '.join(shipped)}"
    raise DHPError(f"the recipe {source!r} is neither a file nor the name of a shipped recipe; {remedy}")


def _flatten(key: str, value: Any, place: str, source: str, within: tuple[int, ...] = ()) -> Iterator[Setting]:
    if id(value) in within:
        raise DHPError(f"{place}: {key} contains itself; remove the alias")
    if isinstance(value, str) and "${" in value:
        raise DHPError(f"{place}: {key} is {value!r}, and recipes do not expand ${{...}}: write the value out")
    # Bridge builds an object from a mapping that has a _target_, so that one is a single value.
    if not isinstance(value, Mapping) or not value or "_target_" in value:
        yield Setting(key, value, place, source)
        return
    for name, inner in value.items():
        line = place if place == source else where(value, name)
        yield from _flatten(f"{key}.{name}", inner, line, source, (*within, id(value)))
