"""Finds and reads recipes, and remembers where each value came from."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from megatron_dhp.config.values import Annotation, Count, brief, convert, suggest
from megatron_dhp.errors import DHPError
from megatron_dhp.files import FilePath, load_yaml, locate, parse_yaml

_PACKAGE = Path(__file__).parents[1]
_ASSIGNMENT = re.compile(r"\+{0,2}([A-Za-z_][\w.-]*)=(.*)", re.DOTALL)  # Hydra's + and ++ are accepted
_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Setting:
    """One value of a recipe, with its key and its place."""

    key: str  # such as "model.seq_length"
    value: object
    place: str  # "file:line", or the assignment as it was typed

    def converted(self, kind: Annotation) -> "Setting":
        return replace(self, value=convert(kind, self.value, self.key, self.place))

    def error(self, remedy: str) -> DHPError:
        return DHPError(f"{self.place}: {self.key} is {brief(self.value)}: {remedy}")


def shipped_recipes() -> dict[str, Path]:
    """The recipes that come with the package, by name. A wheel holds them inside it; a checkout, beside it."""
    folder = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def read_settings(source: FilePath) -> list[Setting]:
    """A recipe's values, in order. `source` is a file, the name of a shipped recipe, or `section.key=value`."""
    source = os.fspath(source)
    if (assignment := _ASSIGNMENT.fullmatch(source)) and not os.path.exists(source):
        settings = _flatten(assignment[1], parse_yaml(assignment[2], source), source)
        return [replace(setting, place=source) for setting in settings]
    path = _find(source)
    document = load_yaml(path)
    if not isinstance(document, Mapping) or not document:
        found = "is empty" if not document else f"holds {brief(document)}"
        raise DHPError(f"{path} {found}: a recipe has sections such as `model:` and `dhp:`, with their keys indented")
    version = Setting("version", document.get("version", _FORMAT_VERSION), str(locate(document, "version")))
    if version.converted(Count).value != _FORMAT_VERSION:
        raise version.error(f"this release reads recipes of version {_FORMAT_VERSION}, so upgrade megatron-dhp")
    return [
        setting
        for name, value in document.items()
        if name != "version"
        for setting in _flatten(str(name), value, str(locate(document, name)))
    ]


def _find(source: str) -> Path:
    path, shipped = Path(os.path.expanduser(source)), shipped_recipes()
    name = source.removeprefix("configs/").removesuffix(".yaml")
    if os.path.exists(path) and not os.path.isdir(path):
        return path
    if name in shipped:
        return shipped[name]
    remedy = suggest(name, shipped, "shipped ones")
    raise DHPError(f"the recipe {source!r} is neither a file nor the name of a shipped recipe; {remedy}")


def _flatten(key: str, value: object, place: str) -> Iterator[Setting]:
    if any(isinstance(item, str) and "${" in item for item in (value if isinstance(value, list) else [value])):
        raise DHPError(f"{place}: {key} is {brief(value)}, and recipes do not expand ${{...}}: write the value out")
    # Bridge builds an object from a mapping that has a _target_, so that one is a single value.
    if not isinstance(value, Mapping) or not value or "_target_" in value:
        yield Setting(key, value, place)
        return
    for name, inner in value.items():
        yield from _flatten(f"{key}.{name}", inner, str(locate(value, name)))
