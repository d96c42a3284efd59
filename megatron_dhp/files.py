"""Reads users' text, JSON and YAML files, within stated limits, and remembers where each value stands."""

import io
import json
import math
import os
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping
from itertools import chain
from typing import Any, NamedTuple, TypeAlias, cast

import webencodings
import yaml

from megatron_dhp.errors import DHPError

FilePath: TypeAlias = str | os.PathLike[str]

MAX_TEXT_BYTES = 256 * 2**20  # of a file that is read whole, and of one line of any other
MAX_YAML_BYTES = 4 * 2**20
MAX_YAML_VALUES = 100_000  # with every alias written out
MAX_NESTING = 32
_MAX_DIGITS = 100
_BLOCK_BYTES = 2**20


class LocatedDict(dict[Any, Any]):
    """A mapping that remembers its file and, when read from YAML, its own line and that of each key."""

    source: str | None = None
    line: int | None = None
    key_lines: Mapping[Any, int] = {}


yaml.SafeDumper.add_representer(LocatedDict, yaml.SafeDumper.represent_dict)


def decode(blocks: Iterable[bytes], errors: str = "strict") -> tuple[Iterator[str], str]:
    """The text of a file's bytes, piece by piece, and the name of their encoding: UTF-8, or marked UTF-16."""
    pieces, encoding = webencodings.iter_decode(blocks, "utf-8", errors)
    return pieces, encoding.name


def read_lines(path: FilePath) -> Iterator[str]:
    """The lines of a text file of any size. Each ends in LF, but for a last one that the file leaves open."""
    begun: list[str] = []
    for piece in _read_pieces(path):
        *lines, rest = piece.split("\n")
        for line in lines:
            yield "".join([*begun, line, "\n"])
            begun = []
        begun.append(rest)
        if len(begun) * _BLOCK_BYTES > MAX_TEXT_BYTES:
            raise DHPError(f"{path} has a line over the limit of {MAX_TEXT_BYTES >> 20} MiB; check the path")
    if last := "".join(begun):
        yield last


def read_text(path: FilePath, most_bytes: int = MAX_TEXT_BYTES) -> str:
    """The whole text of a file. Every line ends in LF."""
    return "".join(_read_pieces(path, most_bytes))


def _read_pieces(path: FilePath, most_bytes: float = math.inf) -> Iterator[str]:
    def blocks() -> Iterator[bytes]:
        with open(path, "rb") as stream:
            size, done = os.fstat(stream.fileno()).st_size, 0  # a pipe has no size until it is read
            while block := stream.read(_BLOCK_BYTES):
                done += len(block)
                if max(size, done) > most_bytes:
                    raise DHPError(
                        f"{path} is over the limit of {most_bytes / 2**20:g} MiB for such a file; check the path, "
                        "or split the file"
                    )
                yield block

    line, newlines = 1, io.IncrementalNewlineDecoder(None, translate=True)
    try:
        for piece in map(newlines.decode, decode(blocks())[0]):
            if "\0" in piece:
                raise DHPError(f"{path} holds NUL bytes, so it is binary or in a rare encoding; save it as UTF-8")
            line += piece.count("\n")
            yield piece
        yield newlines.decode("", final=True)
    except OSError as error:
        raise DHPError(f"cannot read {path}: {error.strerror}; check the path") from None
    except UnicodeEncodeError:
        raise DHPError(f"cannot read {path}: this locale cannot spell its name; set PYTHONUTF8=1") from None
    except UnicodeDecodeError as error:
        line += error.object[: error.start].count(b"\n")
        raise DHPError(
            f"{path}:{line}: byte {error.object[error.start]:#04x} is not {error.encoding.upper()} text; "
            "save the file as UTF-8"
        ) from None


def load_json(path: FilePath) -> Any:
    """A JSON file's value. Duplicate keys are refused, and mappings remember the file."""
    return parse_json(read_text(path), path)


def parse_json(text: str, path: FilePath) -> Any:
    """As `load_json`, for text that is already at hand. `path` names it in messages."""

    def build_mapping(pairs: list[tuple[str, Any]]) -> LocatedDict:
        mapping = LocatedDict()
        mapping.source = str(path)
        for key, value in pairs:
            if key in mapping:
                raise DHPError(f"{path}: the key {key!r} is given twice; keep one")
            mapping[key] = value
        return mapping

    try:
        document = json.loads(text, object_pairs_hook=build_mapping)
    except DHPError:
        raise
    except json.JSONDecodeError as error:
        raise DHPError(f"{path}:{error.lineno}: not valid JSON: {error.msg} (column {error.colno})") from None
    except RecursionError:
        raise _too_deep(path) from None
    except ValueError:  # Python's own limit on the digits of an integer
        raise DHPError(f"{path}: a number has thousands of digits; correct it") from None
    level = [document]
    for _ in range(MAX_NESTING + 1):
        if not (holders := [value for value in level if isinstance(value, (dict, list))]):
            return document
        level = [value for holder in holders for value in (holder.values() if isinstance(holder, dict) else holder)]
    raise _too_deep(path)


def _too_deep(place: FilePath) -> DHPError:
    return DHPError(f"{place}: lists and mappings are nested over the limit of {MAX_NESTING} deep; flatten them")


def load_yaml(path: FilePath) -> Any:
    """A YAML file's value (None if it is empty), with mappings that `locate` can place. Builds plain data only."""
    return parse_yaml(read_text(path, MAX_YAML_BYTES), path)


def parse_yaml(text: str, path: FilePath) -> Any:
    """As `load_yaml`, for text that is already at hand. `path` names it in messages."""
    try:
        loader = _Loader(text)
        loader.name = str(path)
        return loader.get_single_data()
    except DHPError:
        raise
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        place = f"{path}:{mark.line + 1}" if mark else str(path)
        cause = ", ".join(part for part in (error.context, error.problem) if part)
        remedy = ""
        if "'\\t'" in cause:
            remedy = "; indent with spaces, not tabs"
        elif "\xa0" in text:
            line = text[: text.index("\xa0")].count("\n") + 1
            remedy = f"; replace the non-breaking space on line {line}"
        raise DHPError(f"{place}: not valid YAML: {cause}{remedy}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise DHPError(f"{path}:{line}: not valid YAML: remove the control character {error.character:#x}") from None
    except (ValueError, LookupError, AttributeError) as error:  # PyYAML's answers to `!!int x` and its kin
        raise DHPError(f"{path}: not valid YAML: {error}") from None


def locate(mapping: object, key: object = None) -> str | None:
    """`file:line` of a key, or of the mapping if it lacks the key; `file` for JSON; None for a plain dict."""
    if not isinstance(mapping, LocatedDict) or mapping.source is None:
        return None
    line = mapping.key_lines.get(key, mapping.line)
    return mapping.source if line is None else f"{mapping.source}:{line}"


class _Extent(NamedTuple):
    """The size of a YAML value with its aliases written out."""

    values: int
    characters: int
    depth: int


class _Loader(yaml.SafeLoader):
    """Safe YAML that reads scalars as people mean them: `1e9` is a number, `010` is ten, a date or `1:30` is text."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._open_levels = 0
        self._values = self._characters = 0  # of the document so far
        self._extents: dict[yaml.Node, _Extent] = {}

    def compose_node(self, parent: Any, index: Any) -> yaml.Node:
        """Measures the document as it is read, for a few lines of aliases can stand for a billion values."""
        place, is_alias = f"{self.name}:{self.peek_event().start_mark.line + 1}", self.check_event(yaml.AliasEvent)
        if self._open_levels > MAX_NESTING:
            raise _too_deep(place)
        self._open_levels += 1
        node = cast(yaml.Node, super().compose_node(parent, index))
        self._open_levels -= 1
        if is_alias and node not in self._extents:
            raise DHPError(f"{place}: a value contains itself; remove the alias")
        extent = self._extents[node] = self._extents.get(node) or self._measure(node)
        if self._open_levels + extent.depth > MAX_NESTING:
            raise _too_deep(place)
        if is_alias or isinstance(node, yaml.ScalarNode) or not node.value:
            self._values += extent.values
            self._characters += extent.characters
        if self._values > MAX_YAML_VALUES or self._characters > MAX_YAML_BYTES:
            raise DHPError(
                f"{place}: with its aliases written out, the file is over the limit of {MAX_YAML_VALUES:,} values or "
                f"{MAX_YAML_BYTES >> 20} MiB; shorten it, or remove the aliases"
            )
        return node

    def _measure(self, node: yaml.Node) -> _Extent:
        if isinstance(node, yaml.ScalarNode):
            return _Extent(1, len(node.value), 0)
        members = chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value
        extents = [self._extents[member] for member in members] or [_Extent(1, 0, 0)]
        values, characters, depths = zip(*extents, strict=True)
        return _Extent(sum(values), sum(characters), 1 + max(depths))

    def construct_located_mapping(self, node: yaml.MappingNode) -> Iterator[LocatedDict]:
        mapping = LocatedDict()
        yield mapping
        mapping.update(self.construct_mapping(node))
        mapping.source, mapping.line = self.name, node.start_mark.line + 1
        mapping.key_lines = {self.construct_object(key): key.start_mark.line + 1 for key, _ in node.value}

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        # Checked here, before `<<` merges in the keys that a mapping may override.
        node = super().compose_mapping_node(anchor)
        first_lines: dict[Hashable, int] = {}
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                line = key.start_mark.line + 1
                if key.value in first_lines:
                    raise DHPError(
                        f"{self.name}:{line}: the key {key.value!r} is given twice "
                        f"(first on line {first_lines[key.value]}); keep one"
                    )
                first_lines[key.value] = line
        return node

    def construct_integer(self, node: yaml.ScalarNode) -> int | str:
        if len(node.value) > _MAX_DIGITS:
            raise DHPError(
                f"{self.name}:{node.start_mark.line + 1}: a number has over {_MAX_DIGITS} digits; correct it"
            )
        if ":" in node.value:
            return str(node.value)
        digits = node.value.replace("_", "")
        return int(digits) if digits.lstrip("+-").isdigit() else self.construct_yaml_int(node)

    def construct_real(self, node: yaml.ScalarNode) -> float | str:
        return str(node.value) if ":" in node.value else self.construct_yaml_float(node)


_TAG = "tag:yaml.org,2002:"
_Loader.add_constructor(_TAG + "map", _Loader.construct_located_mapping)
_Loader.add_constructor(_TAG + "int", _Loader.construct_integer)
_Loader.add_constructor(_TAG + "float", _Loader.construct_real)
_Loader.add_constructor(_TAG + "timestamp", lambda _, node: node.value)
_Loader.add_implicit_resolver(_TAG + "int", re.compile(r"[-+]?\d+$"), list("-+0"))
_Loader.add_implicit_resolver(
    _TAG + "float", re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+0123456789.")
)
