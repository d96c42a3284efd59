"""Bridge's `ConfigContainer` with a `dhp` section. Saved configs name these classes, so they must stay here."""

import dataclasses
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NoReturn

from megatron.bridge.training.config import ConfigContainer

from megatron_dhp.config.dhp import DHPConfig
from megatron_dhp.errors import DHPError
from megatron_dhp.files import load_yaml
from megatron_dhp.hosts.bridge import hooks, rules
from megatron_dhp.hosts.bridge.overrides import check_dhp_keys

if TYPE_CHECKING:
    DHPSection = DHPConfig
else:
    # DHPConfig's fields, open to assignment as Bridge's sections are. With slots, a misspelt attribute is an error.
    DHPSection = dataclasses.make_dataclass(
        "DHPSection",
        [(entry.name, entry.type, field(default=entry.default)) for entry in dataclasses.fields(DHPConfig)],
        namespace={"__module__": __name__},
        kw_only=True,
        slots=True,
    )


def _section_was_dropped() -> NoReturn:
    raise DHPError(
        "this config has lost its dhp section, which ConfigContainer.from_yaml drops: read it with "
        "megatron_dhp.bridge.load_config."
    )


@dataclass(kw_only=True)
class DHPContainer(ConfigContainer):
    dhp: DHPSection = field(default_factory=_section_was_dropped)
    # Bridge copies fields only, and saves only those without an underscore.
    _dhp_adapter: Any = field(default=None, init=False, repr=False, compare=False)
    _dhp_places: tuple[tuple[str, str], ...] = field(default=(), init=False, repr=False, compare=False)

    def validate(self) -> None:
        """Hook Bridge and apply our rules. `pretrain` calls it first, also on a copied or unpickled container."""
        hooks.install()
        dhp = rules.dhp_config(self)
        rules.check_config(self, dhp)
        if dhp.cpu:
            from megatron_dhp.hosts.bridge import cpu

            cpu.enable(self)
        if dhp.enabled:
            rules.prepare_for_plans(self)
        super().validate()

    @classmethod
    def from_yaml(cls, yaml_path: str, *args: object, **kwargs: object) -> "DHPContainer":
        load_yaml(yaml_path)  # Bridge's reader has no limits of size or nesting
        return super().from_yaml(yaml_path, *args, **kwargs)

    @classmethod
    def from_dict(cls, config_dict: dict[str, object], *args: object, **kwargs: object) -> "DHPContainer":
        check_dhp_keys(config_dict.get("dhp", {}))
        return super().from_dict(config_dict, *args, **kwargs)


def add_dhp_section(config: ConfigContainer) -> None:
    """Turn a plain container into a `DHPContainer` with DHP on."""
    if isinstance(config, DHPContainer):
        return
    if type(config) is not ConfigContainer:
        raise DHPError(
            f"enable() takes Bridge's ConfigContainer, and got a {type(config).__name__}. A container class of your "
            f"own must derive from {__name__}.DHPContainer."
        )
    # In place, so that the caller's own reference cannot go on to train without DHP.
    config.__class__ = DHPContainer
    config.dhp = DHPSection(enabled=True)
    rules.lift_default_caps(config)
