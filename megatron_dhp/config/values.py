"""Checks values against type annotations. pydantic does the checking; this words its failures as a `DHPError`."""

import dataclasses
import difflib
import functools
import os
import reprlib
import types
import typing
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeAlias, TypeVar, overload

from pydantic import BeforeValidator, ConfigDict, Field, GetCoreSchemaHandler, Strict, TypeAdapter, ValidationError
from pydantic_core import CoreSchema, ErrorDetails
from typing_extensions import NotRequired, is_typeddict

from megatron_dhp.errors import DHPError
from megatron_dhp.files import locate

Annotation: TypeAlias = Any  # whatever may follow the colon of a field
T = TypeVar("T")

LARGEST_COUNT = 2**31 - 1  # products of two counts stay inside 64-bit integers
# Far beyond any real value, and near enough to 1 that no cost made of them overflows or vanishes.
SMALLEST_NUMBER, LARGEST_NUMBER = 1e-30, 1e30


@dataclass(frozen=True)
class Between:
    """The bounds of a number, both included: `Annotated[int, Between(1, 64)]`. True and false are not numbers."""

    least: float
    most: float

    def __get_pydantic_core_schema__(self, kind: type, handler: GetCoreSchemaHandler) -> CoreSchema:
        bounds = Field(ge=self.least, le=self.most)
        return handler.generate_schema(Annotated[kind, bounds, BeforeValidator(_as_number)])


@dataclass(frozen=True)
class Wanted:
    """What a message asks for, where the type does not say enough: `Annotated[str, Wanted("a file's path")]`."""

    words: str


Count: TypeAlias = Annotated[int, Between(1, LARGEST_COUNT)]
Whole: TypeAlias = Annotated[int, Between(0, LARGEST_COUNT)]
Amount: TypeAlias = Annotated[float, Between(0, LARGEST_NUMBER)]
Positive: TypeAlias = Annotated[float, Between(SMALLEST_NUMBER, LARGEST_NUMBER)]
Switch: TypeAlias = Annotated[bool, Strict()]
AutoOrOff: TypeAlias = Annotated[  # YAML reads a bare off as false
    Literal["auto", "off"], BeforeValidator(lambda value: "off" if value is False else value)
]
Text: TypeAlias = Annotated[str, Field(pattern=r"^[^\x00]+$"), Wanted("a non-empty text")]
PathText: TypeAlias = Annotated[
    Text, BeforeValidator(lambda path: os.fspath(path) if isinstance(path, os.PathLike) else path), Wanted("a path")
]

_CONFIG = ConfigDict(extra="forbid", allow_inf_nan=False, arbitrary_types_allowed=True)
_UNKNOWN_KEY = ("extra_forbidden", "unexpected_keyword_argument", "invalid_key")
_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "a text", type(None): "null"}
_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 80


@overload
def convert(kind: type[T], value: object, name: str, place: object = None) -> T: ...
@overload
def convert(kind: Annotation, value: object, name: str, place: object = None) -> Any: ...
def convert(kind: Annotation, value: object, name: str, place: object = None) -> Any:
    """`value` as a `kind`: a plain type, or a dataclass or TypedDict that is built from a mapping, to any depth.

    `name` is what a message calls the value: a key such as "model.seq_length", or words such as "the problem".
    `place` is its file. Mappings from `load_yaml` and `load_json` know their own, and their lines.
    """
    try:
        # Inside a list, a plain dataclass takes our config. Lax checking would take true for 1.
        return _adapter(kind).validate_python([value], strict=isinstance(value, bool) or None)[0]
    except ValidationError as failure:
        errors = failure.errors()
    # A misspelt key is also a missing one, and the spelling is the cause.
    error = next((error for error in errors if error["type"] in _UNKNOWN_KEY), errors[0])
    raise DHPError(_explain(error, kind, value, name, place))


def check_fields(instance: Any) -> None:
    """Convert each field of a dataclass, frozen or not, to its annotation. Call it first in `__post_init__`."""
    for name, kind in field_kinds(instance.__class__).items():
        object.__setattr__(instance, name, convert(kind, getattr(instance, name), name))


def field_kinds(record: Annotation) -> Mapping[str, Annotation]:
    """The annotations of a dataclass or a TypedDict."""
    return _field_kinds(record)


@functools.cache
def _field_kinds(record: Annotation) -> Mapping[str, Annotation]:
    hints = typing.get_type_hints(record, include_extras=True)
    if dataclasses.is_dataclass(record):
        return {field.name: hints[field.name] for field in dataclasses.fields(record) if field.init}
    return {name: typing.get_args(k)[0] if typing.get_origin(k) is NotRequired else k for name, k in hints.items()}


def wanted(kind: Annotation) -> str:
    """A type in a user's words, such as "a whole number from 1 to 64"."""
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if origin is Annotated:
        for note in reversed(inner[1:]):
            if isinstance(note, Wanted):
                return note.words
            if isinstance(note, Between):
                digits = ".0f" if inner[0] is int else "g"
                return f"{wanted(inner[0])} from {note.least:{digits}} to {note.most:{digits}}"
        return wanted(inner[0])
    if origin in (typing.Union, types.UnionType):
        return " or ".join(wanted(option) for option in inner if option is not type(None))
    if origin is Literal:
        return "one of " + ", ".join(map(str, inner))
    if origin is tuple and ... not in inner:
        return f"a list of {len(inner)} in brackets: " + ", then ".join(map(wanted, inner))
    if origin in (list, tuple, Sequence) and inner:
        return f"a list in brackets, each item {wanted(inner[0])}"
    if _is_record(kind):
        return f"a mapping with the keys {', '.join(field_kinds(kind))}"
    if origin in (dict, Mapping) or kind in (dict, Mapping):
        return "a mapping of keys and values"
    return _WORDS.get(kind) or f"a {getattr(kind, '__name__', kind)}"


def bare(kind: Annotation) -> Annotation:
    """An annotation without its notes and its `| None`."""
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    options = [option for option in inner if option is not type(None)]
    if origin is Annotated or (origin in (typing.Union, types.UnionType) and len(options) == 1):
        return bare(options[0])
    return kind


def brief(value: object) -> str:
    """A value as a message shows it: cut short where it is long."""
    return _brief.repr(dict(value) if isinstance(value, dict) else value)


def suggest(word: object, known: Collection[str], plural: str = "keys") -> str:
    """The remedy for a misspelt name: the nearest known one, or all of them."""
    nearest = difflib.get_close_matches(str(word).lower(), known, n=1)
    return f"did you mean {nearest[0]!r}?" if nearest else f"the {plural} are {', '.join(known)}"


def _explain(error: ErrorDetails, kind: Annotation, value: object, name: str, place: object) -> str:
    """Follows the error's path down the annotation and the value together, to name the fault and find its line."""
    prefix = "" if " " in name else f"{name}."  # "ranks", not "the problem.ranks"
    path = error["loc"][1:]
    for depth, step in enumerate(path, 1):
        holder = bare(kind)
        place = locate(value, step) or place
        if _is_record(holder) and depth == len(path):
            if error["type"] in _UNKNOWN_KEY:
                return _at(place, f"unknown key {brief(step)} in {name}; {suggest(step, field_kinds(holder))}")
            if error["type"] == "missing":
                return _at(place, f"{name} lacks {step}: give {wanted(field_kinds(holder)[str(step)])}")
        if (member := _member(holder, value, step)) is None:
            break
        kind, value = member
        name = f"{name}[{step}]" if isinstance(step, int) else f"{prefix}{step}"
        prefix = f"{name}."
    if isinstance(cause := error.get("ctx", {}).get("error"), DHPError):  # from a `__post_init__`
        return _at(locate(value) or place, str(cause))
    return _at(place, f"{name} is {'empty' if value is None else brief(value)}: give {wanted(kind)}")


def _member(holder: Annotation, value: object, step: int | str) -> tuple[Annotation, object] | None:
    """The annotation and the value one step down. None at a union, which is described whole."""
    origin, inner = typing.get_origin(holder), typing.get_args(holder)
    if isinstance(value, Mapping) and step in value:
        if _is_record(holder):
            return field_kinds(holder)[str(step)], value[step]
        if origin in (dict, Mapping):
            return inner[1], value[step]
    if origin in (list, tuple, Sequence) and isinstance(value, Sequence) and isinstance(step, int):
        return (inner[step if origin is tuple and ... not in inner else 0], value[step]) if step < len(value) else None
    return None


def _at(place: object, message: str) -> str:
    return f"{place}: {message}" if place else message


def _is_record(kind: Annotation) -> bool:
    return dataclasses.is_dataclass(kind) or is_typeddict(kind)


def _as_number(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("not a number")
    return float(value) if isinstance(value, str) else value  # also a whole number may be quoted as "1e3"


@functools.cache
def _adapter(kind: Annotation) -> TypeAdapter[list[Any]]:
    return TypeAdapter(list[kind], config=_CONFIG)
