"""Bridge's `ConfigContainer` with a `dhp` section. Saved configs name these classes, so they must stay here."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

from megatron.bridge.training.config import ConfigContainer

from megatron_dhp import bridge
from megatron_dhp.config.dhp import DHPConfig
from megatron_dhp.errors import DHPError
from megatron_dhp.files import check_keys
from megatron_dhp.hosts.bridge import rules

# DHPConfig's fields, open to assignment as Bridge's sections are. With slots, a misspelt attribute is an error.
DHPSection: Any = dataclasses.make_dataclass(
    "DHPSection",
    [(entry.name, entry.type, field(default=entry.default)) for entry in dataclasses.fields(DHPConfig)],
    kw_only=True,
    slots=True,
    module=__name__,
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

    def dhp_config(self) -> DHPConfig:
        return DHPConfig(**dataclasses.asdict(self.dhp))

    def validate(self) -> None:
        """`pretrain` calls it before any group exists, so a container that was copied or reloaded is hooked too."""
        bridge.install()
        with rules.in_bridge_terms(dict(self._dhp_places)):
            rules.settle(self, self.dhp_config())
        super().validate()

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        check_section(config_dict.get("dhp", {}))
        return super().from_dict(config_dict, *args, **kwargs)


def check_section(section: Mapping[str, Any]) -> None:
    check_keys(section, ["_target_", *(entry.name for entry in dataclasses.fields(DHPSection))], "dhp")


def add_dhp_section(config: Any) -> None:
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
