"""Decides at start-up which of Megatron's work a model can do without, and prepares the model for that."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from megatron.core.models.gpt import GPTModel

from megatron_dhp.config.dhp import DHPConfig, flag_and_key
from megatron_dhp.config.rules import own_memory_setting
from megatron_dhp.engine.communicators import Communicators
from megatron_dhp.engine.model import HostModel, language_model_of
from megatron_dhp.mcore.head import use_supervised_head, why_full_logits
from megatron_dhp.mcore.patching import Patches
from megatron_dhp.mcore.prefixes import guard_shared_rows, why_not_shareable
from megatron_dhp.mcore.recompute import recompute_by_plan, why_not_repeatable


class Savings(NamedTuple):
    """The settings and the model as the planner must see them, with lines for the log."""

    config: DHPConfig
    model: HostModel
    notes: list[str]
    shares_prefixes: bool


def prepare_savings(config: DHPConfig, communicators: Communicators, model: HostModel, patches: Patches) -> Savings:
    """Every rank calls it. What holds for one stage of the model decides for all, as they share one plan."""
    language_models = list(map(language_model_of, model.chunks))

    def first_reason(why: Callable[[GPTModel], str | None]) -> str | None:
        found = communicators.gather(communicators.together(lambda: list(map(why, language_models))))
        return next((reason for reasons in found for reason in reasons if reason), None)

    unshared = (
        f"{flag_and_key('share_prefixes')} is off"
        if config.share_prefixes == "off"
        else first_reason(partial(why_not_shareable, chunks=model.chunks))
    )
    if reason := first_reason(why_full_logits):
        model = replace(model, shape=replace(model.shape, full_logits=True))
        notes = [f"output layer: logits for every row, as {reason}"]
    else:
        use_supervised_head(language_models, patches)
        notes = ["output layer: on supervised rows only, in chunks"]
    if config.plans_recompute(own_memory_setting(model.config) is not None):
        if config.recompute is None and (reason := first_reason(why_not_repeatable)):
            config = replace(config, recompute="off")
            notes.append(
                f"no layer is run twice, as {reason}; if that is safe, set {flag_and_key('recompute')} to auto"
            )
        else:
            recompute_by_plan(language_models, patches)
    if unshared:
        notes.append(f"shared prefixes: computed for each sample, as {unshared}")
    else:
        guard_shared_rows(language_models)
        notes.append("shared prefixes: computed once")
    return Savings(config, model, notes, shares_prefixes=not unshared)
