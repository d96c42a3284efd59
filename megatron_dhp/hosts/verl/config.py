"""The config that chooses DHP's engine, and the options of verl that it refuses."""

import contextlib
import importlib
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import Any

from tensordict import TensorDict
from verl.utils.tensordict_utils import get_non_tensor_data
from verl.workers.config import HFModelConfig, McoreEngineConfig

from megatron_dhp.config.dhp import DHPConfig
from megatron_dhp.config.refusals import Refusal, Spelling, flag
from megatron_dhp.config.rules import broken_rules
from megatron_dhp.config.unsupported import balance_losses
from megatron_dhp.errors import DHPError

STRATEGY = "megatron_dhp"
_OFF = "turn it off"
_NOT_SHOWN = "which has not been shown to match under DHP"
_NO_LOGITS = "and DHP keeps no logits"
_HOSTS_OWN = ("enabled", "cpu", "calibrate", "calibrate_only")  # verl moves the model away between passes
_REFUSED_IN_ENGINE = {
    "dynamic_context_parallel": "which would form a second set of groups",
    "pad_to_length": "but the plan decides each micro-batch's length",
    "vanilla_mbridge": "and DHP's engine takes its models from Megatron-Bridge",
    "use_megatron_fsdp": _NOT_SHOWN,
}
_REFUSED_IN_BATCH = {
    "calculate_sum_pi_squared": _NO_LOGITS,
    "distillation_use_topk": _NO_LOGITS,
    "distillation_only": _NO_LOGITS,
    "use_fused_kernels": "but DHP has its own output layer",
    "enable_routing_replay": "but routes are recorded by verl's own micro-batches",
}


@dataclass
class DHPEngineConfig(McoreEngineConfig):
    """All of verl's Megatron settings, and in `dhp` the fields of `DHPConfig`."""

    dhp: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "strategy", "megatron")  # which verl's own check demands
        super().__post_init__()
        object.__setattr__(self, "strategy", STRATEGY)
        self.dhp_config()
        SPELLING.refuse(_engine_refusals(self))

    def __getattribute__(self, name: str) -> Any:
        """The worker that asks for the strategy gets the engine registered. Ray's driver may lack Megatron's GPU."""
        value = super().__getattribute__(name)
        if name == "strategy" and value == STRATEGY:
            importlib.import_module(f"{__package__}.engine")
        return value

    def dhp_config(self) -> DHPConfig:
        known = [each.name for each in fields(DHPConfig) if each.name not in _HOSTS_OWN]
        if not hasattr(self.dhp, "keys"):
            raise DHPError(f"megatron.dhp is {self.dhp!r:.80}: give settings in it, such as megatron.dhp.solver.")
        if unknown := [name for name in self.dhp if name not in known]:
            raise DHPError(f"megatron.dhp.{unknown[0]} is no setting of verl's DHP engine: use {', '.join(known)}.")
        return DHPConfig.checked({**self.dhp, "enabled": True}, SPELLING)


def check_roles_settings(engine: DHPEngineConfig, model: HFModelConfig) -> None:
    """What only the worker knows: it copies some of the model's settings into the engine's."""
    refusals = []
    if engine.use_fused_kernels:
        refusals.append(
            Refusal("model.use_fused_kernels", True, "but DHP's output layer keeps no logits already", _OFF)
        )
    if not engine.use_remove_padding:
        refusals.append(Refusal("model.use_remove_padding", False, "but DHP packs its samples", "set it to True"))
    if model.mtp.enable:
        refusals.append(Refusal("model.mtp.enable", True, _NOT_SHOWN, _OFF))
    if not engine.use_dynamic_bsz and engine.dhp_config().max_tokens_per_rank is None:
        remedy = "set it to True, or give {dhp_max_tokens_per_rank} for this role"
        refusals.append(Refusal("use_dynamic_bsz", False, "so no setting says how many tokens fit a GPU", remedy))
    SPELLING.refuse(refusals)


def check_transformer(provider: object, dhp: DHPConfig, world_size: int) -> None:
    refusals = list(broken_rules(provider, dhp, world_size))
    weighted = "whose weight would differ from that under verl's own micro-batches"
    if balance_losses(provider):
        kinds = getattr(provider, "moe_router_load_balancing_type", None)
        refusals.append(Refusal("moe_router_load_balancing_type", kinds, f"a loss {weighted}", "set it to none"))
    if coefficient := getattr(provider, "moe_z_loss_coeff", None):
        refusals.append(Refusal("moe_z_loss_coeff", coefficient, f"a loss {weighted}"))
    SPELLING.refuse(refusals)


def check_requests(data: TensorDict) -> None:
    asked = (name for name in _REFUSED_IN_BATCH if get_non_tensor_data(data, name, False))
    Spelling(str).refuse((Refusal(name, True, _REFUSED_IN_BATCH[name], _OFF) for name in asked), "this batch")


@contextlib.contextmanager
def in_verls_words() -> Iterator[None]:
    """The planner's errors name Megatron-LM's flag."""
    try:
        yield
    except DHPError as error:
        error.args = (str(error).replace(flag("dhp_max_tokens_per_rank"), _key("dhp_max_tokens_per_rank")),)
        raise


def _engine_refusals(engine: DHPEngineConfig) -> Iterator[Refusal]:
    for name, reason in _REFUSED_IN_ENGINE.items():
        if getattr(engine, name):
            yield Refusal(name, True, reason, _OFF)
    if (mode := engine.router_replay.mode) != "disabled":
        yield Refusal("megatron.router_replay.mode", mode, _REFUSED_IN_BATCH["enable_routing_replay"], "use disabled")
    if engine.qat.enable:
        yield Refusal("megatron.qat.enable", True, "and quantisers' scales would depend on the plan", _OFF)


def _key(setting: str) -> str:
    """verl's key for a setting, from within a role."""
    if setting == "dhp":
        return f"model_engine={STRATEGY}"
    if "." in setting or setting == "use_dynamic_bsz":
        return setting
    if setting.startswith("dhp_"):
        return f"megatron.dhp.{setting.removeprefix('dhp_')}"
    is_verls = any(each.name == setting for each in fields(McoreEngineConfig))
    return f"megatron.{setting}" if is_verls else f"megatron.override_transformer_config.{setting}"


SPELLING = Spelling(_key)
