"""What a Bridge config must meet, and the few settings that DHP changes in it."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from megatron.bridge.training.config import ConfigContainer
from megatron.bridge.training.utils.checkpoint_utils import checkpoint_exists, is_hf_checkpoint_dir
from megatron.bridge.utils.common_utils import get_world_size_safe, print_rank_0

from megatron_dhp.config.checkpoints import CheckpointFolders, misplaced_checkpoints
from megatron_dhp.config.dhp import DHPConfig
from megatron_dhp.config.refusals import Refusal, Spelling
from megatron_dhp.config.rules import broken_rules, missing_hierarchy
from megatron_dhp.config.unsupported import unsupported
from megatron_dhp.recipes.keys import known_keys

T = TypeVar("T")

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
_RECIPES_FOLDER = "nemo_experiments/default/checkpoints"  # Bridge's recipes load from there by default: it is no typo
_PACKING = ("enable_in_batch_packing", "enable_offline_packing", "packing_buffer_size")


def note(line: str) -> None:
    print_rank_0(f"[dhp] {line}")


def dhp_config(config: ConfigContainer) -> DHPConfig:
    """The checked settings of a container's `dhp` section. Without one, DHP is off."""
    return (
        DHPConfig.checked(dataclasses.asdict(config.dhp), _spelling(config)) if hasattr(config, "dhp") else DHPConfig()
    )


def check_config(config: ConfigContainer, dhp: DHPConfig) -> None:
    """Raise one error that lists every broken rule, by Bridge's keys."""
    refusals = list(broken_rules(_Settings(config), dhp, get_world_size_safe()))
    if dhp.enabled:
        refusals += [*_bridge_features(config), *misplaced_checkpoints(_checkpoint_folders(config, dhp), _can_load)]
    _spelling(config).refuse(refusals)


def prepare_for_plans(config: ConfigContainer) -> None:
    """Change the few settings that a planned step needs otherwise, and say so."""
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


def lift_default_caps(config: ConfigContainer) -> None:
    """Lift the default caps of Bridge's Qwen encoder, which remove the long samples that DHP is for."""
    encoder = _read(config, "dataset.task_encoder")
    for entry in dataclasses.fields(encoder) if dataclasses.is_dataclass(encoder) else ():
        if entry.name in _CAPS and entry.default is not None and getattr(encoder, entry.name) == entry.default:
            setattr(encoder, entry.name, None)
            note(f"lifted dataset.task_encoder.{entry.name}, which {_CAPS[entry.name].format(entry.default)}")


def refuse_cleared_hierarchy(
    original: Callable[..., T], checkpoint_path: str, model_cfg: object, *rest: object, **more: object
) -> T:
    """The hook that checks a loaded model: Bridge clears its sizes, keeps its type, and lets the caller raise CP."""
    if (getattr(model_cfg, "context_parallel_size", None) or 1) > 1:
        advice = ". Bridge clears saved sizes, so put them in mp_overrides"
        refusals = [dataclasses.replace(one, remedy=one.remedy + advice) for one in missing_hierarchy(model_cfg)]
        Spelling(_key).refuse(refusals, f"the model of {checkpoint_path}")
    return original(checkpoint_path, model_cfg, *rest, **more)


def _checkpoint_folders(config: ConfigContainer, dhp: DHPConfig) -> CheckpointFolders:
    given = config.checkpoint
    is_default = given.load and given.load != given.save and Path(given.load).match(_RECIPES_FOLDER)
    return CheckpointFolders(
        save=given.save,
        load=None if is_default and not _can_load(given.load) else given.load,
        pretrained_checkpoint=given.pretrained_checkpoint,
        finetune=given.finetune and config.peft is None,  # Bridge resumes adapters regardless
        saves=not (config.validation.skip_train or dhp.calibrate_only),
    )


def _can_load(folder: str) -> bool:
    return checkpoint_exists(folder) or is_hf_checkpoint_dir(folder)


def _spelling(config: ConfigContainer) -> Spelling:
    return Spelling(_key, dict(config._dhp_places))


def _key(setting: str) -> str:
    """Bridge's key for an argument of Megatron-LM. What only Bridge has is named by its key already."""
    if setting in _REFUSED or setting == "world_size":
        return setting
    if setting == "reset_attention_mask":
        return f"dataset.{setting}"
    return next((name for name, key in known_keys().items() if key.argument == setting), f"model.{setting}")


class _Settings:
    """A container's sections as the one flat namespace that the shared rules read."""

    def __init__(self, config: ConfigContainer) -> None:
        self._sections = (config.model, config.ddp, config.dist, config.validation)
        self.micro_batch_size = config.train.micro_batch_size
        self.sft = any(getattr(config.dataset, name, None) for name in _PACKING)
        reads_mask = _read(config, "dataset.skip_getting_attention_mask_from_dataset") is False
        self.reset_attention_mask = reads_mask and _read(config, "dataset.reset_attention_mask")

    def __getattr__(self, name: str) -> object:
        values = [getattr(section, name) for section in self._sections if hasattr(section, name)]
        if not values:
            raise AttributeError(name)
        return next(filter(None, values), values[0])


def _bridge_features(config: ConfigContainer) -> Iterator[Refusal]:
    for key, reason in _REFUSED.items():
        if (value := _read(config, key)) and value != "none":
            yield unsupported(key, value, reason, "turn it off")


def _read(config: ConfigContainer, key: str) -> Any:
    """The value of a dotted key; None if any part of it is absent."""
    return functools.reduce(lambda owner, name: getattr(owner, name, None), key.split("."), config)
