"""The settings of LoRA in pretrain_vlm.py, and the rules on them that need no model."""

import argparse
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

from megatron_dhp.config.flags import FlagSettings, Help
from megatron_dhp.config.refusals import Refusal, Spelling, flag
from megatron_dhp.config.values import Between, Positive, Switch, Text

ALL_LINEAR = "all-linear"
_Rank = Annotated[int, Between(1, 4096)]


@dataclass(frozen=True, kw_only=True)
class LoRASettings(FlagSettings):
    """A field `some_name` is the flag `--lora-some-name`. Without a rank there is no LoRA."""

    rank: Annotated[_Rank | None, Help("freeze the model and train adapters of this rank", "N")] = None
    alpha: Annotated[Positive | None, Help("adapters count alpha / rank times (default: twice the rank)", "A")] = None
    targets: Annotated[
        Text | list[Text] | None,
        Help(f"transformers' names of the language model's modules, such as q_proj (default: {ALL_LINEAR})", "NAME"),
    ] = None
    train_encoder: Annotated[Switch, Help("also train the vision encoder, in full")] = False
    train_projector: Annotated[Switch, Help("also train the projector or the mergers, in full")] = False

    @classmethod
    def argument(cls, name: str) -> str:
        return f"lora_{name}"

    @property
    def target_names(self) -> list[str]:
        """The names, whether spaces or commas part them."""
        given = [self.targets] if isinstance(self.targets, str) else self.targets
        return [ALL_LINEAR] if given is None else re.findall(r"[^\s,]+", " ".join(given))

    def _contradictions(self) -> Iterator[Refusal]:
        if not self.target_names:
            yield Refusal("lora_targets", self.targets, remedy=f"give names such as q_proj, or {ALL_LINEAR}")
        for name, value in vars(self).items():
            if self.rank is None and value:
                yield Refusal(self.argument(name), value, "but {lora_rank} is not given", "give a rank, such as 8")


def add_lora_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    LoRASettings.add_flags(parser.add_argument_group("LoRA, in pretrain_vlm.py"))
    targets = parser._option_string_actions[flag("lora_targets")]
    targets.nargs, targets.type = "+", None
    return parser


def lora_settings(args: argparse.Namespace, *, has_encoder: bool) -> LoRASettings:
    """The settings that these arguments give, if the other arguments allow them."""
    settings = LoRASettings.from_arguments(args)
    if settings.rank:
        Spelling.of_arguments(args).refuse(_refusals(args, has_encoder))
    return settings


def _refusals(args: argparse.Namespace, has_encoder: bool) -> Iterator[Refusal]:
    def given(name: str) -> object:
        return getattr(args, name, None)

    for part in ("encoder", "projector"):
        if given(setting := f"lora_train_{part}") and not has_encoder:
            yield Refusal(setting, True, "but {hf_model} is a text model")
        elif given(setting) and given(f"freeze_{part}"):
            yield Refusal(setting, True, f"but so is {{freeze_{part}}}", "drop one of them")
    if given("freeze_language_model"):
        reason = "but {lora_rank} asks to train adapters in it"
        yield Refusal("freeze_language_model", True, reason, "drop it, for LoRA freezes all other weights itself")
    if given("random_init") and given("save"):
        reason = "but under {lora_rank} a checkpoint holds no frozen weights, so nothing could use those in {save}"
        yield Refusal("random_init", True, reason, "drop one of them")
    if given("ckpt_format") not in (None, "torch_dist"):
        yield Refusal("ckpt_format", given("ckpt_format"), "in which the adapters of {lora_rank} cannot be exported")
    if given("moe_shared_expert_overlap"):
        yield Refusal("moe_shared_expert_overlap", True, "which would pass by the adapters of {lora_rank}")
