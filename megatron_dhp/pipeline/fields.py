"""Checked values from one mapping of a user's file."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from megatron_dhp.errors import DHPError
from megatron_dhp.files import check_keys, where

# Far beyond any real value, and near enough to 1 that no cost overflows or vanishes.
_SMALLEST, _LARGEST = 1e-30, 1e30


class Fields:
    """A value that is absent or null takes its default, and is an error if there is none."""

    def __init__(self, mapping: Any, keys: Iterable[str], section: str, place: str) -> None:
        """`place` locates the section, for when it is no mapping and so cannot locate itself."""
        if not isinstance(mapping, dict):
            found = "empty" if mapping is None else f"{mapping!r:.80}"
            raise DHPError(f"{place}: {section} is {found}; give a mapping with the keys {', '.join(keys)}")
        check_keys(mapping, keys, section)
        self._mapping, self._section = mapping, section

    def has(self, key: str) -> bool:
        return self._mapping.get(key) is not None

    def place(self, key: str) -> str:
        return where(self._mapping, key)

    def value(self, key: str, default: Any = None) -> Any:
        if self.has(key):
            return self._mapping[key]
        if default is None:
            raise DHPError(f"{self.place(key)}: {self._section} lacks {key}; add it")
        return default

    def error(self, key: str, remedy: str) -> DHPError:
        return DHPError(f"{self.place(key)}: {key} of {self._section} is {self._mapping.get(key)!r:.80}; {remedy}")

    def number(self, key: str, default: float | None = None, *, positive: bool = False) -> float:
        number = as_number(self.value(key, default), positive=positive)
        if number is None:
            raise self.error(
                key, f"give a number {'above 0' if positive else 'of 0 or more'}, like 1.5e9, with no unit"
            )
        return number

    def count(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        number = as_number(self.value(key, default))
        if number is None or not number.is_integer() or not least <= number < 2**31:
            raise self.error(key, f"give a whole number from {least} to {2**31 - 1}")
        return int(number)

    def items(self, key: str) -> list[Any]:
        items = self.value(key)
        if not isinstance(items, list) or not items:
            raise self.error(key, "give a list with at least one entry")
        return items


def as_number(value: Any, *, positive: bool = False) -> float | None:
    """The value of a number, quoted or not, if it is finite and not negative."""
    if isinstance(value, int | float | str) and not isinstance(value, bool):
        with suppress(ValueError, OverflowError):
            if (_SMALLEST if positive else 0) <= float(value) <= _LARGEST:
                return abs(float(value))  # no -0.0
    return None
