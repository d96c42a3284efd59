"""Applies recipes to a container strictly. Bridge alone skips unknown keys with a warning, and checks no type."""

import dataclasses
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from megatron.bridge.training.mixed_precision import MixedPrecisionConfig, get_mixed_precision_config
from megatron.bridge.training.utils import omegaconf_utils

from megatron_dhp.errors import DHPError
from megatron_dhp.files import FilePath
from megatron_dhp.hosts.bridge.container import DHPSection, check_section
from megatron_dhp.hosts.bridge.rules import note
from megatron_dhp.recipes.checks import typed, unknown_key
from megatron_dhp.recipes.files import Setting, read_settings
from megatron_dhp.recipes.keys import known_keys

_CHECKPOINT = "model.hf_model_id"
_DIMENSIONS = ("model.num_layers", "model.num_attention_heads", "model.num_query_groups")
_KEPT_EQUAL = {  # Bridge holds each in two sections; setting the first sets both
    "seq_length": ("model", "dataset"),
    "micro_batch_size": ("train", "dataset"),
    "use_distributed_optimizer": ("optimizer", "ddp"),
}


def apply_overrides(config: Any, source: FilePath) -> None:
    settings = read_settings(source)
    keys, shared = {setting.key for setting in settings}, known_keys()
    for setting in settings:
        if setting.key in shared and setting.key.startswith(("dhp.", "vlm.")):
            setting = typed(setting, shared[setting.key].annotation)
        if setting.key in shared and setting.key.startswith("vlm."):
            note(f"{setting.place}: passed over {setting.key}, which only pretrain_vlm.py has")
        elif _CHECKPOINT in keys and setting.key in _DIMENSIONS:
            _confirm(config, setting)
        elif setting.key != _CHECKPOINT or not getattr(config.model, "hf_model_id", None):
            _assign(config, setting)
            config._dhp_places += ((setting.key, setting.place),)
    for name, (leader, follower) in _KEPT_EQUAL.items():
        if keys & {f"{leader}.{name}", f"{follower}.{name}"} == {f"{leader}.{name}"} and hasattr(
            getattr(config, follower), name
        ):
            setattr(getattr(config, follower), name, getattr(getattr(config, leader), name))


def refuse_unknown_keys(original: Callable[..., Any], section: Any, overrides: Mapping[str, Any]) -> Any:
    """A hook, for scripts that go on using Bridge's own `process_config_with_overrides`."""
    if isinstance(section, DHPSection):
        check_section(overrides)
    elif "dhp" in overrides and hasattr(section, "train") and not hasattr(section, "dhp"):
        raise DHPError("the overrides have a dhp section, which would be dropped: first call enable() on this config.")
    elif "dhp" in overrides and hasattr(section, "dhp"):
        check_section(overrides["dhp"])
    return original(section, overrides)


def _confirm(config: Any, setting: Setting) -> None:
    """A recipe that names a checkpoint describes it, and must not reshape the model that the script has chosen."""
    actual = getattr(config.model, setting.key.partition(".")[2])
    if setting.value not in (None, actual):
        raise DHPError(
            f"{setting.place}: {setting.key} is {setting.value!r}, and the config's model has {actual}: the recipe is "
            "for another checkpoint. Choose the recipe of your model."
        )


def _assign(config: Any, setting: Setting) -> None:
    *path, name = setting.key.split(".")
    if path == ["mixed_precision"] and isinstance(config.mixed_precision, str):
        config.mixed_precision = get_mixed_precision_config(config.mixed_precision)
    owner = config
    for part in path:
        owner = owner.setdefault(part, {}) if isinstance(owner, dict) else getattr(owner, part, None)
    if isinstance(owner, dict):
        owner[name] = setting.value
        return
    if owner is None and len(path) == 1 and hasattr(config, path[0]):
        raise DHPError(f"{setting.place}: {setting.key} cannot be set, as the config's {path[0]} is None: create it.")
    holder = next((each for each in _with_transformer(owner) if name in _fields(each)), None)
    if holder is None:
        raise unknown_key(setting, [*_all_keys(config), *(key for key in known_keys() if key.startswith("vlm."))])
    value = setting.value
    if setting.key == "mixed_precision" and value == "fp32":
        config.mixed_precision = MixedPrecisionConfig(fp32=True, params_dtype=torch.float32)
    elif setting.key == "mixed_precision" and isinstance(value, str):
        try:
            config.mixed_precision = get_mixed_precision_config(value)
        except ValueError as error:
            raise DHPError(f"{setting.place}: {error}") from None
    elif dataclasses.is_dataclass(getattr(owner, name, None)) and not (isinstance(value, Mapping) and value):
        annotation = _annotation(holder, name)
        if value is None and type(None) in typing.get_args(annotation):
            setattr(owner, name, None)
        elif value not in (None, {}):  # else every key of the section is commented out
            raise unknown_key(setting, list(_all_keys(config)))
    else:
        # Bridge turns names into dtypes, enums and functions.
        omegaconf_utils.apply_overrides(owner, {name: typed(setting, _annotation(holder, name)).value}, {})


def _with_transformer(owner: Any) -> list[Any]:
    """A builder's model config answers for the fields of its transformer config too."""
    return [each for each in (owner, getattr(owner, "transformer", None)) if dataclasses.is_dataclass(each)]


def _fields(section: Any) -> dict[str, dataclasses.Field[Any]]:
    return {entry.name: entry for entry in dataclasses.fields(section) if not entry.name.startswith("_")}


def _annotation(section: Any, name: str) -> Any:
    entry = _fields(section)[name]
    try:
        annotation = typing.get_type_hints(type(section))[name]
    except (NameError, TypeError):  # some other field names a class that is imported only for type checkers
        annotation = Any if isinstance(entry.type, str) else entry.type
    return annotation | None if entry.default is None else annotation


def _all_keys(section: Any, prefix: str = "") -> Iterator[str]:
    for holder in _with_transformer(section):
        for name in _fields(holder):
            if dataclasses.is_dataclass(value := getattr(holder, name, None)) and not isinstance(value, type):
                yield from _all_keys(value, f"{prefix}{name}.")
            else:
                yield prefix + name
