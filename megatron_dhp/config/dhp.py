"""DHP's own settings: one frozen value, from flags or a recipe, checked when it is built."""

import argparse
import typing
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal, TypeAlias

from pydantic import BeforeValidator

from megatron_dhp.config.flags import FlagSettings, Help
from megatron_dhp.config.refusals import Refusal, flag
from megatron_dhp.config.values import AutoOrOff, Count, PathText, Switch

SolverName: TypeAlias = Literal["default", "paper", "static"]
KernelName: TypeAlias = Literal[
    "auto", "flash3", "te", "torch-cudnn", "flash2", "torch-flash", "torch-efficient", "npu", "cpu"
]
OnOrOff: TypeAlias = Annotated[  # YAML reads a bare on as true
    Literal["on", "off"], BeforeValidator(lambda value: ("on" if value else "off") if type(value) is bool else value)
]
SOLVER_NAMES: tuple[str, ...] = typing.get_args(SolverName)
KERNEL_NAMES: tuple[str, ...] = typing.get_args(KernelName)


@dataclass(frozen=True, kw_only=True)
class DHPConfig(FlagSettings):
    """DHP's settings. `enabled` is the flag `--dhp`; any other field `some_name` is `--dhp-some-name`."""

    enabled: Annotated[Switch, Help("re-form context-parallel groups every micro-batch, from a plan")] = False
    solver: Annotated[SolverName, Help("what makes the plan")] = "default"
    max_tokens_per_rank: Annotated[
        Count | None, Help("tokens that fit a rank with nothing recomputed by plan (default: from its memory)", "N")
    ] = None
    recompute: Annotated[
        AutoOrOff | None,
        Help(
            "let each group recompute as many layers as its plan says (default: auto, unless the job has Megatron's "
            "own recompute or --dhp-max-tokens-per-rank)"
        ),
    ] = None
    share_prefixes: Annotated[
        OnOrOff, Help("compute a prompt once for all samples of a step that begin with it (default: on)")
    ] = "on"
    static_degree: Annotated[
        Count | None, Help("group size of the static solver (default: the best that fits)", "N")
    ] = None
    a2a_size: Annotated[
        Count | None,
        Help("fix the all-to-all size of every group of several ranks (default: chosen for each group)", "N"),
    ] = None
    kernel: Annotated[
        KernelName, Help("attention block kernel (default: the fastest that fits the device)", "NAME")
    ] = "auto"
    calibrate: Annotated[Switch, Help("measure time, memory and links before step 1, and plan from them")] = False
    calibrate_only: Annotated[Switch, Help("measure them, save them to --dhp-profile and exit without training")] = (
        False
    )
    profile: Annotated[
        PathText | None, Help("plan from the costs in this file; a run that calibrates writes it", "FILE")
    ] = None
    step_log: Annotated[PathText | None, Help("write a JSON line for each step to this file", "FILE")] = None
    cpu: Annotated[Switch, Help("run Megatron on CPU ranks over gloo, for trying things out")] = False

    @property
    def calibrates(self) -> bool:
        return self.calibrate or self.calibrate_only

    def plans_recompute(self, megatron_recomputes: bool) -> bool:
        """Whether plans may recompute layers. Unasked, they leave a job that has settled its own memory as it is."""
        if self.recompute is None:
            return not megatron_recomputes and self.max_tokens_per_rank is None
        return self.recompute == "auto"

    @classmethod
    def argument(cls, name: str) -> str:
        return "dhp" if name == "enabled" else f"dhp_{name}"

    def _contradictions(self) -> Iterator[Refusal]:
        if self.static_degree and self.solver != "static":
            reason = f"but the solver is {self.solver!r}"
            yield Refusal("dhp_static_degree", self.static_degree, reason, "set {dhp_solver} to static, or drop it")
        if self.static_degree and self.a2a_size and self.static_degree % self.a2a_size:
            reason = f"which does not divide {{dhp_static_degree}} {self.static_degree}"
            yield Refusal("dhp_a2a_size", self.a2a_size, reason, "choose a divisor")
        if self.calibrate_only and self.profile is None:
            yield Refusal("dhp_calibrate_only", True, "and would keep nothing", "name a file in {dhp_profile}")


def add_dhp_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    DHPConfig.add_flags(parser.add_argument_group("dynamic hybrid parallelism"))
    return parser


def flag_and_key(name: str) -> str:
    """A field of `DHPConfig` as both hosts spell it, for a message from code that runs under either."""
    return f"{flag(DHPConfig.argument(name))} (dhp.{name})"
