"""Frozen dataclasses of settings that check themselves, and have a command-line flag for each field."""

import argparse
import dataclasses
import typing
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Literal

from typing_extensions import Self

from megatron_dhp.config.refusals import Refusal, Spelling, flag
from megatron_dhp.config.values import bare, convert, field_kinds, wanted
from megatron_dhp.errors import DHPError


@dataclass(frozen=True)
class Help:
    """The line of `--help` for a field of `FlagSettings`: `Annotated[Count, Help("ranks of the job", "N")]`."""

    summary: str
    metavar: str | None = None


def number(text: str) -> int | float:
    """The type of a numeric flag, which lets a count be written as 2e6. Fractions of one are refused later."""
    value = float(text)
    return int(value) if value.is_integer() and abs(value) < 2**53 else value


@dataclass(frozen=True)
class FlagSettings:
    """The base of `DHPConfig` and `DataSettings`. A field's annotation says what it takes."""

    def __post_init__(self) -> None:
        self._check(Spelling())

    @classmethod
    def checked(cls, values: Mapping[str, object], spelling: Spelling) -> Self:
        """As the constructor, but an error names the settings as a host's users wrote them."""
        settings = cls()
        vars(settings).update(values)
        settings._check(spelling)
        return settings

    def _check(self, spelling: Spelling) -> None:
        unfit = []
        for name, kind in field_kinds(self.__class__).items():
            try:
                object.__setattr__(self, name, convert(kind, getattr(self, name), name))
            except DHPError:
                unfit.append(Refusal(self.argument(name), getattr(self, name), remedy=f"give {wanted(kind)}"))
        spelling.refuse(unfit or self._contradictions())

    def _contradictions(self) -> Iterable[Refusal]:
        """What is wrong between fields that are each valid."""
        return ()

    @classmethod
    def argument(cls, name: str) -> str:
        """A field's name among the parsed arguments."""
        return name

    @classmethod
    def add_flags(cls, group: argparse._ArgumentGroup) -> None:
        """The parsed values stay plain: Megatron stores its arguments in checkpoints, which must open without us."""
        for field in dataclasses.fields(cls):
            annotation = field_kinds(cls)[field.name]
            kind, note = bare(annotation), typing.get_args(annotation)[-1]
            add = partial(group.add_argument, flag(cls.argument(field.name)), default=field.default, help=note.summary)
            if kind is bool:
                add(action="store_true")
            elif typing.get_origin(kind) is Literal:
                add(metavar=note.metavar or "{" + ",".join(typing.get_args(kind)) + "}")
            else:
                add(metavar=note.metavar, type=number if kind is int else kind)

    @classmethod
    def from_arguments(cls, args: argparse.Namespace) -> Self:
        arguments = {name: cls.argument(name) for name in field_kinds(cls)}
        given = {name: getattr(args, own) for name, own in arguments.items() if hasattr(args, own)}
        return cls.checked(given, Spelling.of_arguments(args))
