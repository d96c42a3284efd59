"""Dynamic hybrid parallelism for Megatron. Importing this package changes nothing and loads no torch."""

import importlib
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from megatron_dhp.errors import DHPError
from megatron_dhp.mcore.installed import require_megatron
from megatron_dhp.version import __version__

if TYPE_CHECKING:
    from megatron_dhp.batch.sample import Frame
    from megatron_dhp.config.dhp import DHPConfig
    from megatron_dhp.config.rules import validate
    from megatron_dhp.data.loaders.adapters import LoadedSample, megatron_samples
    from megatron_dhp.mcore.attention import stock_attention
    from megatron_dhp.mcore.features import place_features
    from megatron_dhp.planner import CostModel

__all__ = [
    "DHPConfig",
    "DHPError",
    "Frame",
    "LoadedSample",
    "__version__",
    "install",
    "megatron_samples",
    "place_features",
    "stock_attention",
    "uninstall",
    "validate",
]
_LOADED_ON_USE = {
    "DHPConfig": "config.dhp",
    "Frame": "batch.sample",
    "LoadedSample": "data.loaders.adapters",
    "megatron_samples": "data.loaders.adapters",
    "place_features": "mcore.features",
    "stock_attention": "mcore.attention",
    "validate": "config.rules",
}


def __getattr__(name: str) -> Any:
    if name not in _LOADED_ON_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LOADED_ON_USE[name]}"), name)


def install(
    *,
    adapter: "Callable[[Any], Iterable[LoadedSample]] | None" = None,
    cost: "Callable[[CostModel], CostModel] | None" = None,
) -> None:
    """Add the `--dhp` flags and hooks to Megatron-LM. Call it before the arguments are parsed; it is safe to repeat.

    `adapter` finds the samples in what the script's loaders yield. `cost` is given DHP's cost model, and returns the
    one to plan by. Both hold until `uninstall()`.
    """
    require_megatron()
    try:
        from megatron_dhp.hosts.megatron_lm import hooks
    except ImportError as error:
        if not (error.name or "").startswith("megatron."):
            raise
        raise DHPError(
            f"this Megatron lacks what DHP needs: {error}. Install one of the versions that docs/status.md lists."
        ) from error

    hooks.install(adapter, cost)


def uninstall() -> None:
    """Undo `install()`, and end the data workers."""
    from megatron_dhp.hosts.megatron_lm import hooks

    hooks.uninstall()
