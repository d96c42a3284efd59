"""What a Bridge config must meet, and the few settings that DHP changes in it."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from megatron.bridge.utils.common_utils import get_world_size_safe, print_rank_0

from megatron_dhp.config.dhp import DHPConfig
from megatron_dhp.config.rules import missing_hierarchy, problems
from megatron_dhp.config.unsupported import UNSUPPORTED
from megatron_dhp.errors import DHPError
from megatron_dhp.recipes.keys import known_keys

_CAPS = {
    "max_num_frames": "keeps only the first {} frames of a video",
    "max_visual_tokens": "skips samples with over {} visual tokens",
    "max_num_images": "skips samples with over {} images",
}
_REFUSED = {
    "dpo": "its loss compares whole pairs of samples, which a plan splits and parts",
    "dataset.enable_global_batch_packing": "DHP packs the global batch itself",
    "dist.eval_context_parallel_size": "evaluation is planned as training is",
    "dist.lazy_mpu_init": "DHP forms its pool when Bridge initialises its groups",
    "inprocess_restart.enabled": "DHP's communicators and read-ahead do not survive a restart within the process",
    "model.dist_train.use_dist_train": "DHP deals frames to the language model's own ranks",
    "model.vision_cuda_graph_impl": "a rank encodes another number of patches in every micro-batch",
    "model.teacher": "distillation has not been shown to match under DHP",
    "model.restore_modelopt_state": "quantisers calibrate on micro-batches, so they would depend on the plan",
}
_PACKING = ("enable_in_batch_packing", "enable_offline_packing", "packing_buffer_size")


def note(line: str) -> None:
    print_rank_0(f"[dhp] {line}")


def settle(config: Any, dhp: DHPConfig) -> None:
    found = list(problems(_Settings(config), dhp, get_world_size_safe()))
    if dhp.enabled:
        found += _bridge_features(config)
    if found:
        raise DHPError("this configuration is refused:\n" + "\n".join(f"  - {problem}" for problem in found))
    if dhp.cpu:
        from megatron_dhp.hosts.bridge import cpu

        cpu.enable(config)
    if not dhp.enabled:
        return
    if not config.model.calculate_per_token_loss or config.ddp.average_in_collective:
        note(
            "setting model.calculate_per_token_loss=true and ddp.average_in_collective=false: every token of a step "
            "weighs the same"
        )
        config.model.calculate_per_token_loss, config.ddp.average_in_collective = True, False
    if _read(config, "dataset.enable_in_batch_packing") and config.train.micro_batch_size == 1:
        note("setting dataset.enable_in_batch_packing=false, which Bridge refuses for single samples: DHP packs them")
        config.dataset.enable_in_batch_packing = False
        if hasattr(config.dataset, "defer_in_batch_packing_to_step"):
            config.dataset.defer_in_batch_packing_to_step = False
    for name, effect in _CAPS.items():
        if (cap := _read(config, f"dataset.task_encoder.{name}")) is not None:
            note(f"dataset.task_encoder.{name} is set, so Bridge's loader {effect.format(cap)}; null lifts it")


def lift_default_caps(config: Any) -> None:
    """By default Bridge's Qwen encoder removes the long samples that DHP is for. Caps that were chosen stay."""
    encoder = _read(config, "dataset.task_encoder")
    for entry in dataclasses.fields(encoder) if dataclasses.is_dataclass(encoder) else ():
        if entry.name in _CAPS and entry.default is not None and getattr(encoder, entry.name) == entry.default:
            setattr(encoder, entry.name, None)
            note(f"lifted dataset.task_encoder.{entry.name}, which {_CAPS[entry.name].format(entry.default)}")


def refuse_cleared_hierarchy(
    original: Callable[..., Any], checkpoint_path: Any, model_cfg: Any, *rest: Any, **more: Any
) -> Any:
    """A hook. `load_megatron_model` clears the sizes and keeps the type, and `mp_overrides` may then raise CP."""
    if (getattr(model_cfg, "context_parallel_size", None) or 1) > 1:
        with in_bridge_terms({}):
            for problem in missing_hierarchy(model_cfg):
                raise DHPError(
                    f"loading {checkpoint_path}: {problem} Bridge clears saved sizes: put them in mp_overrides."
                )
    return original(checkpoint_path, model_cfg, *rest, **more)


@contextlib.contextmanager
def in_bridge_terms(places: Mapping[str, str]) -> Iterator[None]:
    """The shared rules speak of Megatron-LM's flags. This puts Bridge's keys there, with where each was set."""
    try:
        yield
    except DHPError as error:
        spellings = {feature.name: feature.flag for feature in UNSUPPORTED}
        keys = {
            spellings.get(entry.argument, "--" + entry.argument.replace("_", "-")): key
            for key, entry in reversed(known_keys().items())
        }
        message = re.sub(r"--[a-z0-9-]+", lambda match: keys.get(match[0], match[0]), str(error))
        message = re.sub(r"(dhp\.\w+) \(\1\)", r"\1", message)
        named = set(re.findall(r"\w+(?:\.\w+)*", message)) - {"dhp.enabled"}
        lines = [f"  {key} is set by {place}" for key, place in places.items() if key in named]
        raise DHPError("\n".join([message, *lines])) from error.__cause__


class _Settings:
    """A container's sections as the one flat namespace that the shared rules read."""

    def __init__(self, config: Any) -> None:
        self._sections = (config.model, config.ddp, config.dist, config.validation)
        self.sft = any(getattr(config.dataset, name, None) for name in _PACKING)

    def __getattr__(self, name: str) -> Any:
        values = [getattr(section, name) for section in self._sections if hasattr(section, name)]
        if not values:
            raise AttributeError(name)
        return next(filter(None, values), values[0])


def _bridge_features(config: Any) -> Iterator[str]:
    for key, reason in _REFUSED.items():
        if (value := _read(config, key)) and value != "none":
            yield f"{key} cannot be used with dhp.enabled: {reason}; turn it off."


def _read(config: Any, key: str) -> Any:
    return functools.reduce(lambda owner, name: getattr(owner, name, None), key.split("."), config)
