"""The keys and values of a row, in the spellings that people and other tools write."""

from collections.abc import Iterable, Mapping
from reprlib import repr as brief
from typing import Any, TypeAlias

from megatron_dhp.data.conversation import Json
from megatron_dhp.data.manifest import parse_record
from megatron_dhp.errors import DHPError

Fields: TypeAlias = dict[str, Any]  # a JSON object whose values are still to be checked

_TRUTHS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


def fields_of(mapping: Mapping[str, Json]) -> Fields:
    """With keys in lower case, and without the nulls with which tables fill the keys that only other rows have."""
    fields = {key.strip().lower(): value for key, value in mapping.items() if value is not None}
    if len(fields) < len(mapping):  # of "ID" and "id", the second counts
        fields.update((key, value) for key, value in mapping.items() if key in fields and value is not None)
    return fields


def is_blank(value: Json) -> bool:
    return value is None or (not value and not isinstance(value, (int, float)))


def one_of(fields: Fields, keys: Iterable[str], holder: str) -> Any:
    """The value that stands under one of several names for the same thing, or None. Blank values give way."""
    name, found = "", None
    for key in keys:
        if key in fields and fields[key] != found:
            if is_blank(found):
                name, found = key, fields[key]
            elif not is_blank(fields[key]):
                raise DHPError(f'{holder} has both "{name}" and "{key}": keep one')
    return found


def truth(value: Json) -> bool | None:
    """What a switch says, also as a number or in quotes; None if it is no switch."""
    return _TRUTHS.get(str(value).strip().lower())


def unquoted(value: Json, name: str) -> Any:
    """A list or an object, also where it was saved as a string of JSON."""
    if not isinstance(value, str):
        return value
    try:
        return parse_record(value.strip().encode(errors="surrogatepass"))
    except DHPError as error:
        raise DHPError(f"{name} is the text {brief(value)}, and must be written as JSON: {error}") from None


def quantity(name: str, value: Json) -> float:
    """A number, perhaps in quotes, a time such as 1:02:03.5 or a rate such as 30000/1001."""
    try:
        text, _, divisor = str(value).partition("/")
        places = [float(place) / float(divisor or 1) for place in text.split(":")]
    except (ValueError, ZeroDivisionError):
        places = []
    if not 1 <= len(places) <= 3 or not all(0 <= place <= 1e12 for place in places):
        raise DHPError(f'"{name}" is {brief(value)}: give a number that is not negative')
    return sum(place * 60**power for power, place in enumerate(reversed(places)))
