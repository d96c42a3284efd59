"""The one place where users' text files are read and our own files are written."""

import difflib
import io
import json
import os
import re
import secrets
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TypeAlias

import webencodings
import yaml

from megatron_dhp.errors import DHPError

FilePath: TypeAlias = str | os.PathLike[str]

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
    number, rest = 1, ""
    try:
        with open(path, "rb") as stream:
            newlines = io.IncrementalNewlineDecoder(None, translate=True)
            for piece in decode(iter(lambda: stream.read(_BLOCK_BYTES), b""))[0]:
                if "\0" in piece:
                    raise DHPError(f"{path} holds NUL bytes, so it is binary or in a rare encoding; save it as UTF-8")
                *lines, rest = (rest + newlines.decode(piece)).split("\n")
                number += len(lines)
                yield from (line + "\n" for line in lines)
    except OSError as error:
        raise DHPError(f"cannot read {path}: {error.strerror}; check the path") from None
    except UnicodeDecodeError as error:
        number += error.object[: error.start].count(b"\n")
        raise DHPError(
            f"{path}:{number}: byte {error.object[error.start]:#04x} is not {error.encoding.upper()} text; "
            "save the file as UTF-8"
        ) from None
    if rest := rest + newlines.decode("", final=True):
        yield rest


def read_text(path: FilePath) -> str:
    """The whole text of a file. Every line ends in LF."""
    return "".join(read_lines(path))


def load_json(path: FilePath) -> Any:
    """A JSON file's value. Duplicate keys are refused, and mappings remember the file."""

    def build_mapping(pairs: list[tuple[str, Any]]) -> LocatedDict:
        mapping = LocatedDict()
        mapping.source = str(path)
        for key, value in pairs:
            if key in mapping:
                raise DHPError(f"{path}: the key {key!r} is given twice; keep one")
            mapping[key] = value
        return mapping

    try:
        return json.loads(read_text(path), object_pairs_hook=build_mapping)
    except DHPError:
        raise
    except json.JSONDecodeError as error:
        raise DHPError(f"{path}:{error.lineno}: not valid JSON: {error.msg} (column {error.colno})") from None
    except (ValueError, RecursionError) as error:
        raise DHPError(f"{path}: not valid JSON: {error}") from None


def load_yaml(path: FilePath) -> Any:
    """A YAML file's value (None if it is empty), with mappings that `where` can locate. Builds plain data only."""
    return parse_yaml(read_text(path), path)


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
    except (ValueError, KeyError, AttributeError, RecursionError) as error:  # PyYAML's answers to `!!int x` and its kin
        raise DHPError(f"{path}: not valid YAML: {error}") from None


def locate(mapping: object, key: object = None) -> str | None:
    """`file:line` of a key, or of the mapping if it lacks the key; `file` for JSON; None for a plain dict."""
    if not isinstance(mapping, LocatedDict) or mapping.source is None:
        return None
    line = mapping.key_lines.get(key, mapping.line)
    return mapping.source if line is None else f"{mapping.source}:{line}"


def where(mapping: object, key: object = None) -> str:
    return locate(mapping, key) or "<input>"


def check_keys(mapping: object, allowed: Iterable[str], section: str) -> None:
    """Refuse anything but a mapping whose keys are all allowed. `section` names it in the message."""
    known = sorted(allowed)
    if not isinstance(mapping, Mapping):
        raise DHPError(f"{section} must be a mapping with keys from {', '.join(known)}, not {mapping!r:.80}")
    for key in mapping:
        if key not in known:
            nearest = difflib.get_close_matches(str(key).lower(), known, n=1)
            remedy = f"did you mean {nearest[0]!r}?" if nearest else f"the keys are {', '.join(known)}"
            raise DHPError(f"{where(mapping, key)}: unknown key {key!r} in {section}; {remedy}")


@contextmanager
def atomic_write(path: FilePath, mode: str = "w") -> Iterator[IO[Any]]:
    """Open `path` for text (`"w"`, UTF-8) or bytes (`"wb"`). It appears, whole, only if the block succeeds.

    Missing folders are created, and an OSError becomes a DHPError.
    """
    if mode not in ("w", "wb"):
        raise ValueError(f"mode must be 'w' or 'wb', not {mode!r}")
    options: dict[str, Any] = {} if mode == "wb" else {"encoding": "utf-8", "newline": ""}
    target = Path(os.path.realpath(path))
    draft = target.parent / f".{target.name[:100]}.{secrets.token_hex(4)}.tmp"
    try:
        if os.path.exists(path) and not os.path.isfile(path):  # /dev/stdout or a pipe must not be replaced
            with open(path, mode, **options) as stream:
                yield stream
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        with open(draft, mode, **options) as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        if target.exists():
            draft.chmod(target.stat().st_mode)
        draft.replace(target)
    except OSError as error:
        raise DHPError(f"cannot write {path}: {error.strerror or error}; choose another path") from error
    finally:
        with suppress(OSError):
            draft.unlink()


class _Loader(yaml.SafeLoader):
    """Safe YAML that reads scalars as people mean them: `1e9` is a number, `010` is ten, a date or `1:30` is text."""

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
