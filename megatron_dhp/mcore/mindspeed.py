"""Living beside MindSpeed, which adapts Megatron to Ascend by replacing parts of it when it is imported."""

import importlib
import sys
from collections.abc import Callable, Sequence

from megatron_dhp.errors import DHPError
from megatron_dhp.mcore.ascend_stack import check_ascend_stack
from megatron_dhp.mcore.patching import Hook, Patches
from megatron_dhp.runtime import device

ADAPTOR = "mindspeed.megatron_adaptor"


def activate() -> None:
    """On an Ascend machine, checks its software and imports MindSpeed's adaptor, which must precede Megatron."""
    if ADAPTOR in sys.modules or "--dhp-cpu" in sys.argv or device.accelerator() != "npu":
        return
    if "megatron.core" in sys.modules:
        raise DHPError(f"Megatron was imported before MindSpeed: import torch, then {ADAPTOR}, then Megatron.")
    check_ascend_stack()
    importlib.import_module(ADAPTOR)


def stay_on_top(patches: Patches, hooks: Sequence[Hook]) -> None:
    """Has our hooks step aside while MindSpeed's `repatch` removes and applies its own, and then return."""
    if ADAPTOR not in sys.modules:
        return

    def repatch(original: Callable[..., object], *args: object, **kwargs: object) -> object:
        patches.undo()
        try:
            return original(*args, **kwargs)
        finally:
            patches.apply(hooks)
            stay_on_top(patches, hooks)

    if not hasattr(getattr(sys.modules[ADAPTOR], "repatch", None), "dhp_hook"):
        patches.apply([Hook(f"{ADAPTOR}:repatch", repatch, "it would remove DHP's hooks", optional=True)])
