"""What a broken rule returns, and how each host puts it into its users' words."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from string import Formatter

from megatron_dhp.config.values import brief
from megatron_dhp.errors import DHPError

# Where `apply_recipes` leaves the origin of each argument that a recipe supplied.
ORIGINS_ARGUMENT = "dhp_config_origins"
_FLAGS_NAMED_OTHERWISE = {"fp8": "--fp8-format", "fp4": "--fp4-format"}


@dataclass(frozen=True)
class Refusal:
    """A value that breaks a rule. It reads "<setting> is <value>, <reason>: <remedy>."

    Settings go by the names of Megatron-LM's arguments. The reason and the remedy name others in braces, as in
    "{context_parallel_size}", so they must hold no text that a user typed.
    """

    setting: str
    value: object
    reason: str = ""
    remedy: str = "drop it"


def flag(setting: str) -> str:
    """The command-line flag of an argument."""
    return _FLAGS_NAMED_OTHERWISE.get(setting, "--" + setting.replace("_", "-"))


@dataclass(frozen=True)
class Spelling:
    """How a host's users write each setting, and where they set those that came from a file."""

    name: Callable[[str], str] = flag
    origins: Mapping[str, str] = field(default_factory=dict)  # by the name as they write it

    @classmethod
    def of_arguments(cls, args: object) -> "Spelling":
        return cls(flag, getattr(args, ORIGINS_ARGUMENT, {}))

    def refuse(self, refusals: Iterable[Refusal], subject: str = "this configuration") -> None:
        """Raise one error that lists these refusals, if there are any."""
        if reasons := "".join(f"\n  - {self.explain(refusal)}" for refusal in refusals):
            raise DHPError(f"{subject} is refused:{reasons}")

    def explain(self, refusal: Refusal) -> str:
        """Its sentence, and a line for each setting in it that came from a file."""
        rest = f", {refusal.reason}: {refusal.remedy}." if refusal.reason else f": {refusal.remedy}."
        others = [setting for _, setting, _, _ in Formatter().parse(rest) if setting]
        names = {setting: self.name(setting) for setting in (refusal.setting, *others)}
        lines = [f"{names[refusal.setting]} is {_shown(refusal.value)}{rest.format_map(names)}"]
        names.pop("dhp", None)  # nearly every reason names it
        lines += [f"{name} is set by {self.origins[name]}" for name in names.values() if name in self.origins]
        return "\n    ".join(lines)


def _shown(value: object) -> str:
    return "not set" if value is None else "on" if value is True else brief(value)
