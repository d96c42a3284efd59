"""DHP under Megatron-Bridge: `pretrain(enable(config), forward_step)`. Importing this changes nothing."""

import importlib.util
import sys
from typing import TYPE_CHECKING

from megatron_dhp.errors import DHPError
from megatron_dhp.files import FilePath
from megatron_dhp.mcore.installed import require_megatron

if TYPE_CHECKING:
    from megatron.bridge.training.config import ConfigContainer

    from megatron_dhp.data.loaders.adapters import Adapter

__all__ = ["enable", "install", "load_config", "uninstall"]


def enable(config: "ConfigContainer", *overrides: FilePath, adapter: "Adapter | None" = None) -> "ConfigContainer":
    """Give a `ConfigContainer` a `dhp` section that is on, apply `overrides` in order, and return it.

    An override is a YAML file, the name of a shipped recipe, or `section.key=value`. `adapter` turns a loader's
    items into samples, where they are not Bridge's own batches.
    """
    install()
    from megatron_dhp.hosts.bridge.container import add_dhp_section
    from megatron_dhp.hosts.bridge.overrides import apply_overrides

    add_dhp_section(config)
    if adapter is not None:
        config._dhp_adapter = adapter
    for source in overrides:
        apply_overrides(config, source)
    return config


def load_config(path: FilePath) -> "ConfigContainer":
    """The container in a file from `config.to_yaml`, such as a checkpoint's run_config.yaml, with its `dhp` section."""
    install()
    from megatron_dhp.hosts.bridge.container import DHPContainer

    return DHPContainer.from_yaml(str(path))


def install() -> None:
    """Hook Bridge. `enable` does it; call it yourself only to guard Bridge's load helpers. It is safe to repeat."""
    require_megatron()
    if "megatron.bridge" not in sys.modules and importlib.util.find_spec("megatron.bridge") is None:
        raise DHPError("Megatron-Bridge is not installed: install megatron-bridge 0.8.")
    from megatron_dhp.hosts.bridge import hooks

    hooks.install()


def uninstall() -> None:
    """Undo `install()`."""
    from megatron_dhp.hosts.bridge import hooks

    hooks.uninstall()
