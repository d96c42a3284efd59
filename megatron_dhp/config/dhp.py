"""DHP's own settings: one frozen value, from flags or a recipe, checked when it is built."""

import argparse
import dataclasses
import types
import typing
from dataclasses import dataclass, field
from typing import Any

from megatron_dhp.errors import DHPError

SOLVER_NAMES = ("default", "paper", "static")


def _setting(default: Any, summary: str, metavar: str | None = None) -> Any:
    return field(default=default, metadata={"help": summary, "metavar": metavar})


@dataclass(frozen=True, kw_only=True)
class DHPConfig:
    """`enabled` is the flag `--dhp`; any other field `some_name` is `--dhp-some-name`."""

    enabled: bool = _setting(False, "re-form context-parallel groups every micro-batch, from a plan")
    solver: str = _setting("default", f"what makes the plan: {', '.join(SOLVER_NAMES)}", "NAME")
    max_tokens_per_rank: int | None = _setting(
        None, "tokens that a rank may hold in one micro-batch (default: from its memory)", "N"
    )
    static_degree: int | None = _setting(None, "group size of the static solver (default: the best that fits)", "N")
    a2a_size: int | None = _setting(
        None, "fix the all-to-all size of every group of several ranks (default: chosen for each group)", "N"
    )
    kernel: str = _setting("auto", "attention block kernel (default: the fastest that fits the device)", "NAME")
    calibrate: bool = _setting(False, "measure time, memory and links before step 1, and plan from them")
    calibrate_only: bool = _setting(False, "measure them, save them to --dhp-profile and exit without training")
    profile: str | None = _setting(None, "plan from the costs in this file; a run that calibrates writes it", "FILE")
    step_log: str | None = _setting(None, "write a JSON line for each step to this file", "FILE")
    cpu: bool = _setting(False, "run Megatron on CPU ranks over gloo, for trying things out")

    def __post_init__(self) -> None:
        for name, kind in _kinds().items():
            value = getattr(self, name)
            if value is None and self.__dataclass_fields__[name].default is None:
                continue
            if type(value) is not kind or (type(value) is int and value < 1) or value == "":
                wanted = {bool: "true or false", int: "a positive whole number", str: "a non-empty text"}[kind]
                raise DHPError(f"{describe(name)} is {value!r}: give {wanted}.")
        if self.solver not in SOLVER_NAMES:
            raise DHPError(f"{describe('solver')} is {self.solver!r}: choose one of {', '.join(SOLVER_NAMES)}.")
        if self.static_degree is not None and self.solver != "static":
            raise DHPError(
                f"{describe('static_degree')} is {self.static_degree}, but the solver is {self.solver!r}: "
                "add --dhp-solver static, or drop the degree."
            )
        if self.static_degree and self.a2a_size and self.static_degree % self.a2a_size:
            raise DHPError(
                f"{describe('a2a_size')} is {self.a2a_size}, which does not divide the static degree "
                f"{self.static_degree}: choose a divisor."
            )
        if self.calibrate_only and self.profile is None:
            raise DHPError(f"{describe('calibrate_only')} would keep nothing: add --dhp-profile FILE.")

    @property
    def calibrates(self) -> bool:
        return self.calibrate or self.calibrate_only

    @classmethod
    def from_arguments(cls, args: argparse.Namespace) -> "DHPConfig":
        return cls(**{name: getattr(args, _dest(name)) for name in _kinds() if hasattr(args, _dest(name))})


def add_dhp_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """The values stay plain: Megatron stores its arguments in checkpoints, which must open without us."""
    group = parser.add_argument_group("dynamic hybrid parallelism")
    for setting in dataclasses.fields(DHPConfig):
        kind = _kinds()[setting.name]
        form: dict[str, Any] = (
            {"action": "store_true"} if kind is bool else {"type": kind, "metavar": setting.metadata["metavar"]}
        )
        group.add_argument(flag(setting.name), default=setting.default, help=setting.metadata["help"], **form)
    return parser


def flag(name: str) -> str:
    return "--" + _dest(name).replace("_", "-")


def describe(name: str) -> str:
    return f"{flag(name)} (dhp.{name})"


def _dest(name: str) -> str:
    return "dhp" if name == "enabled" else f"dhp_{name}"


def _kinds() -> dict[str, type]:
    """Each field's type, without its `| None`."""
    return {
        setting.name: typing.get_args(setting.type)[0] if isinstance(setting.type, types.UnionType) else setting.type  # type: ignore[misc]
        for setting in dataclasses.fields(DHPConfig)
    }
