"""Applies recipes to a container strictly. Bridge alone skips unknown keys with a warning, and checks no type."""

import dataclasses
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, Literal

import torch
from megatron.bridge.training.config import ConfigContainer
from megatron.bridge.training.mixed_precision import MixedPrecisionConfig, get_mixed_precision_config
from megatron.bridge.training.utils import omegaconf_utils

from megatron_dhp.config.dhp import DHPConfig
from megatron_dhp.config.values import Annotation, Between, bare, brief, convert, field_kinds, suggest
from megatron_dhp.errors import DHPError
from megatron_dhp.files import FilePath
from megatron_dhp.hosts.bridge.rules import note
from megatron_dhp.recipes.files import Setting, read_settings, shipped_recipes
from megatron_dhp.recipes.keys import known_keys, unknown_key

_CHECKPOINT = "model.hf_model_id"
_DIMENSIONS = ("model.num_layers", "model.num_attention_heads", "model.num_query_groups")
_RECOMPUTE_ENCODER = "vlm.recompute_encoder"
_NO_BEARING_ON_RESULTS = (_RECOMPUTE_ENCODER, "vlm.index_cache", "vlm.index_workers")
_KEPT_EQUAL = {  # Bridge holds each in two sections; setting the first sets both
    "seq_length": ("model", "dataset"),
    "micro_batch_size": ("train", "dataset"),
    "use_distributed_optimizer": ("optimizer", "ddp"),
}
_Integer = Annotated[int, Between(-(2**53), 2**53)]


def apply_overrides(config: ConfigContainer, source: FilePath) -> None:
    settings = read_settings(source)
    keys, shared = {setting.key for setting in settings}, known_keys()
    for setting in settings:
        if setting.key in shared and setting.key.startswith(("dhp.", "vlm.")):
            setting = setting.converted(shared[setting.key].kind)
        if setting.key == _RECOMPUTE_ENCODER and hasattr(config.model, "vision_recompute_granularity"):
            _recompute_encoder(config, bool(setting.value))
        elif setting.key in shared and setting.key.startswith("vlm."):
            _pass_over(setting)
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


def check_dhp_keys(section: object) -> None:
    """Refuse a misspelt key in what Bridge is about to lay over the `dhp` section. `validate` checks the values."""
    known = field_kinds(DHPConfig)
    for key in convert(dict, section, "dhp"):
        if key not in known and key != "_target_":
            raise DHPError(f"unknown key {brief(key)} in dhp; {suggest(key, known)}")


def refuse_unknown_keys(original: Callable[..., None], section: object, overrides: Mapping[str, object]) -> None:
    """The hook that checks `dhp` keys for scripts that use Bridge's own `process_config_with_overrides`."""
    if dataclasses.is_dataclass(section) and _fields(section).keys() == field_kinds(DHPConfig).keys():
        check_dhp_keys(overrides)
    elif "dhp" in overrides and hasattr(section, "train") and not hasattr(section, "dhp"):
        raise DHPError("the overrides have a dhp section, which would be dropped: first call enable() on this config.")
    elif "dhp" in overrides and hasattr(section, "dhp"):
        check_dhp_keys(overrides["dhp"])
    original(section, overrides)


def _recompute_encoder(config: ConfigContainer, wanted: bool) -> None:
    values = ("full", "uniform", 1) if wanted else ("inherit", None, None)
    for name, value in zip(("granularity", "method", "num_layers"), values, strict=True):
        setattr(config.model, f"vision_recompute_{name}", value)


def _pass_over(setting: Setting) -> None:
    """A shipped recipe serves both hosts. A user's own choice of data or weights must not be lost."""
    is_shipped = setting.place.startswith(tuple(f"{path}:" for path in shipped_recipes().values()))
    if setting.value is not None and setting.key not in _NO_BEARING_ON_RESULTS and not is_shipped:
        raise setting.error(
            "only pretrain_vlm.py has this key. Under Bridge, drop it and set Bridge's own dataset keys"
        )
    note(f"{setting.place}: passed over {setting.key}, which only pretrain_vlm.py has")


def _confirm(config: ConfigContainer, setting: Setting) -> None:
    """Compare a dimension with the script's model: a recipe that names a checkpoint describes it, not reshapes it."""
    actual = getattr(config.model, setting.key.partition(".")[2])
    if setting.value not in (None, actual):
        raise DHPError(
            f"{setting.place}: {setting.key} is {brief(setting.value)}, and the config's model has {actual}: "
            "the recipe is for another checkpoint. Choose the recipe of your model."
        )


def _assign(config: ConfigContainer, setting: Setting) -> None:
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
        omegaconf_utils.apply_overrides(owner, {name: _checked_value(setting, _annotation(holder, name))}, {})


def _checked_value(setting: Setting, kind: Annotation) -> object:
    """The value as Bridge's annotation has it. What Bridge makes into a class of its own passes as it is."""
    if bare(kind) is int:
        kind = _Integer if kind is int else _Integer | None
    elif not _is_plain(kind):
        if setting.value is None and kind is not Any and type(None) not in typing.get_args(kind):
            raise setting.error("give a value, or drop the key")
        return setting.value
    return setting.converted(kind).value


def _is_plain(kind: Annotation) -> bool:
    origin = typing.get_origin(kind)
    if origin in (typing.Union, types.UnionType, list):
        return all(map(_is_plain, typing.get_args(kind)))
    return origin is Literal or kind in (bool, int, float, str, type(None))


def _with_transformer(owner: object) -> list[object]:
    """A section, and the transformer config whose fields a builder's model config answers for too."""
    return [each for each in (owner, getattr(owner, "transformer", None)) if dataclasses.is_dataclass(each)]


def _fields(section: Any) -> dict[str, dataclasses.Field[Any]]:
    return {entry.name: entry for entry in dataclasses.fields(section) if not entry.name.startswith("_")}


def _annotation(section: object, name: str) -> Annotation:
    entry = _fields(section)[name]
    try:
        annotation = typing.get_type_hints(type(section))[name]
    except (NameError, TypeError):  # some other field names a class that is imported only for type checkers
        annotation = Any if isinstance(entry.type, str) else entry.type
    return annotation | None if entry.default is None else annotation


def _all_keys(section: object, prefix: str = "") -> Iterator[str]:
    for holder in _with_transformer(section):
        for name in _fields(holder):
            if dataclasses.is_dataclass(value := getattr(holder, name, None)) and not isinstance(value, type):
                yield from _all_keys(value, f"{prefix}{name}.")
            else:
                yield prefix + name
