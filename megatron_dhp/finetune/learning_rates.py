"""Learning rates of their own for the vision encoder and the projector."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from megatron.core.optimizer import MegatronOptimizer, OptimizerConfig, ParamKey
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

from megatron_dhp.config.fine_tuning import FineTuningSettings
from megatron_dhp.errors import DHPError
from megatron_dhp.models.tower import VisionTower

_Overrides = dict[ParamKey, dict[str, float]]


def own_rates(settings: FineTuningSettings) -> dict[str, float]:
    rates = {"encoder": settings.encoder_lr, "projector": settings.projector_lr}
    return {part: rate for part, rate in rates.items() if rate is not None}


def mark_parts(tower: VisionTower) -> None:
    """Megatron's optimizer picks parameters by their attributes."""
    projector = {parameter for module in tower.projector() for parameter in module.parameters()}
    for parameter in tower.parameters():
        setattr(parameter, "is_dhp_projector" if parameter in projector else "is_dhp_encoder", True)


def with_own_rates(
    rates: Mapping[str, float], standard: Callable[..., _Overrides], config: OptimizerConfig
) -> _Overrides:
    """Each part follows the schedule of --lr, scaled to its own peak."""
    overrides = standard(config)
    for part, rate in rates.items():
        # Megatron scales nothing by `lr_mult`, but older versions tell a checkpoint's groups apart by it alone.
        if (times := rate / (config.lr or 1)) != 1:
            group = {"max_lr": rate, "min_lr": times * (config.min_lr or 0), "lr_mult": times}
            overrides[ParamKey(attr=f"is_dhp_{part}")] = group
    return overrides


@contextmanager
def refusing_other_rates(folder: str | None) -> Iterator[None]:
    """Megatron finds a checkpoint's groups of parameters by their rates, and lists its keys if one is not there."""
    try:
        yield
    except ValueError as error:
        if "Could not find parameter group" not in str(error):
            raise
        raise DHPError(
            f"--load {folder} was trained with another --lr or --min-lr, or with other parts frozen, which its "
            "optimizer's state holds: resume with the same, or start a new run from it as --pretrained-checkpoint."
        ) from error


def load_keeping_rates(
    load: Callable[..., object],
    model: object,
    optimizer: MegatronOptimizer | None,
    scheduler: OptimizerParamScheduler | None,
    *args: object,
    **kwargs: object,
) -> object:
    """Where the flags override a checkpoint's schedule, Megatron gives every group --lr, or leaves it the old rate."""
    if optimizer is None or scheduler is None or not scheduler.override_opt_param_scheduler:
        return load(model, optimizer, scheduler, *args, **kwargs)
    rates = [{key: group[key] for key in ("max_lr", "min_lr")} for group in optimizer.param_groups]
    result = load(model, optimizer, scheduler, *args, **kwargs)
    for group, own in zip(optimizer.param_groups, rates, strict=True):
        group.update(own)
    scheduler.step(increment=0)
    return result
