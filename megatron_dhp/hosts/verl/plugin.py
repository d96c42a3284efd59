"""verl's entry point. Every process that imports verl runs it, so it only adds choices to the trainers' configs."""

from hydra.core.config_store import ConfigStore

_CHOICE = "megatron_dhp"
_ENGINE = {"_target_": f"{__package__}.config.DHPEngineConfig", "dhp": {}}

_store = ConfigStore.instance()
_store.store(_CHOICE, {"model_engine": "megatron"}, group="model_engine", package="_global_")
_store.store(_CHOICE, {"defaults": ["megatron", "_self_"], **_ENGINE}, group="engine")
for _role in ("actor", "ref", "critic"):
    _store.store(f"{_CHOICE}_{_role}", {"defaults": [f"megatron_{_role}", "_self_"], "megatron": _ENGINE}, group=_role)
