"""Lays recipes under a command line: later recipes win over earlier ones, and flags over all."""

import argparse
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from megatron_dhp.config.refusals import ORIGINS_ARGUMENT, flag
from megatron_dhp.errors import DHPError
from megatron_dhp.recipes.files import Setting, read_settings
from megatron_dhp.recipes.keys import PRECISIONS, Key, known_keys, unknown_key

# Megatron takes only one side of each. Choosing a side withdraws what earlier recipes gave for the others.
_RIVALS = (
    (("bf16",), ("fp16",)),
    (("train_iters", "lr_decay_iters", "lr_warmup_iters"), ("train_samples", "lr_decay_samples", "lr_warmup_samples")),
    (("epochs",), ("train_iters",)),
    (("epochs",), ("train_samples", "lr_decay_samples", "lr_warmup_samples")),
    (("lr_warmup_fraction",), ("lr_warmup_iters", "lr_warmup_samples")),
    (("data_path", "split"), ("train_data_path",)),
    (("split",), ("valid_data_path",)),
    (("data_path", "train_data_path", "valid_data_path"), ("mock_data",), ("data_args_path",)),
    (("global_batch_size",), ("step_batch_size_schedule",)),
)
_ONLY_WITH = {  # an argument, and the value of another without which it means nothing
    "dpo_beta": ("objective", "dpo"),
    "recompute_method": ("recompute_granularity", "full"),
    "recompute_num_layers": ("recompute_granularity", "full"),
    "hierarchical_context_parallel_sizes": ("cp_comm_type", "a2a+p2p"),
}
_GATING = ("model.gated_linear_unit", "model.activation_func")


def add_recipe_argument(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser.add_argument_group("recipes").add_argument(
        "--dhp-config",
        action="append",
        metavar="RECIPE",
        help="a YAML file, the name of a shipped recipe, or section.key=value; repeat it: later ones win, and flags "
        "win over all",
    )
    return parser


def apply_recipes(
    args: argparse.Namespace, parser: argparse.ArgumentParser, argv: Sequence[str], *, whole_parser: bool = True
) -> Mapping[str, str]:
    """Fill `args`, which `parser` made from `argv`. Returns the key and place behind each flag that a recipe supplied.

    Without `whole_parser`, the parser knows only some of the job's flags, and the other settings are passed over.
    """
    chosen = _merge(args.dhp_config or [])
    words = {word.partition("=")[0] for word in argv}
    given = {action.dest for action in parser._actions if words.intersection(action.option_strings)}
    _withdraw(chosen, {name: getattr(args, name) for name in given})
    actions = {action.dest: action for action in reversed(parser._actions)}
    origins = {}
    for name, setting in chosen.items():
        if name in actions:
            setattr(args, name, _as_parsed(setting, actions[name]))
            origins[flag(name)] = f"{setting.key} ({setting.place})"
        elif whole_parser and setting.value:
            raise DHPError(
                f"{setting.place}: {setting.key} needs the flag {flag(name)}, which this script or this "
                "version of Megatron lacks: drop the key (those of vision-language models need pretrain_vlm.py)"
            )
    setattr(args, ORIGINS_ARGUMENT, origins)  # plain text, as Megatron stores its arguments in checkpoints
    return origins


def _merge(sources: Iterable[str]) -> dict[str, Setting]:
    """The settings that win, by Megatron-LM's argument and with that argument's value."""
    keys = known_keys()
    sections = {key.partition(".")[0] for key in keys} - keys.keys()
    chosen: dict[str, Setting] = {}
    gating: dict[str, Setting] = {}
    for source in sources:
        layer: dict[str, Setting] = {}
        for setting in read_settings(source):
            if setting.key in sections and setting.value in (None, {}):  # every key of it is commented out
                continue
            if setting.key not in keys:
                raise unknown_key(setting, keys, ". What has no key can be given as a flag")
            setting = setting.converted(keys[setting.key].kind)
            if setting.key in _GATING:
                gating[setting.key] = setting
                continue
            for name, value in _arguments(setting, keys[setting.key]).items():
                if name in layer and layer[name].value != value:
                    raise DHPError(
                        f"{setting.place}: {setting.key} is {setting.value!r}, but {layer[name].key} is "
                        f"{layer[name].value!r} ({layer[name].place}), and both are one setting: keep one"
                    )
                layer[name] = replace(setting, value=value)
        _withdraw(chosen, {name: setting.value for name, setting in layer.items()})
        chosen |= layer
    return {name: setting for name, setting in (chosen | _activation(gating)).items() if setting.value is not None}


def _arguments(setting: Setting, key: Key) -> dict[str, object]:
    """The arguments that a setting stands for."""
    value = setting.value
    if setting.key == "mixed_precision":
        return {name: PRECISIONS.get(str(value)) == name for name in ("bf16", "fp16")}
    if setting.key == "model.num_query_groups":
        return {key.argument: value, "group_query_attention": value and True}
    return {key.argument: not value if key.opposite and value is not None else value}


def _activation(gating: Mapping[str, Setting]) -> dict[str, Setting]:
    gated, function = (gating[key].value if key in gating else None for key in _GATING)
    if not gating:
        return {}
    setting = next(iter(gating.values()))
    if bool(gated) != (function == "silu"):
        raise DHPError(
            f"{setting.place}: {_GATING[0]} is {gated} and {_GATING[1]} is {function}, which Megatron-LM's flags "
            "cannot express: give true and silu for SwiGLU, or false and gelu"
        )
    return {"swiglu": replace(setting, value=bool(gated))}


def _withdraw(chosen: dict[str, Setting], later: Mapping[str, object]) -> None:
    """Drop from `chosen` what the `later` arguments replace or contradict."""
    beaten = set(later)
    for sides in _RIVALS:
        if taken := [side for side in sides if any(later.get(name) for name in side)]:
            beaten.update(name for side in sides if side not in taken for name in side)
    for name, (other, needed) in _ONLY_WITH.items():
        if other in later and needed not in _listed(later[other]):
            beaten.add(name)
    for name in beaten:
        chosen.pop(name, None)


def _listed(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def _as_parsed(setting: Setting, action: argparse.Action) -> object:
    """The value as argparse would have left it."""

    def parse(value: object) -> object:
        try:
            if action.type is None and action.nargs != 0:
                value = str(value)
            elif callable(action.type) and isinstance(value, str):
                value = action.type(value)
            if action.choices is None or value in action.choices:
                return value
        except (ValueError, KeyError, argparse.ArgumentTypeError):
            pass
        choices = ", ".join(str(getattr(choice, "name", choice)) for choice in action.choices or ())
        remedy = f"give one of {choices}" if choices else f"give what {action.option_strings[0]} takes"
        raise setting.error(remedy)

    if action.nargs in ("+", "*"):
        return [parse(value) for value in _listed(setting.value)]
    if action.dest.endswith("_freq") and isinstance(setting.value, list):  # a pattern of layers
        return parse(str(setting.value).replace(" ", ""))
    return parse(",".join(map(str, setting.value)) if isinstance(setting.value, list) else setting.value)
