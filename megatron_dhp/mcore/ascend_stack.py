"""Checks an Ascend machine's software against the table of MindSpeed's branch for megatron-core 0.17."""

import importlib
import importlib.metadata
import importlib.util
import os
import sys

import numpy
import torch

from megatron_dhp.errors import DHPError
from megatron_dhp.mcore.installed import dotted, require_megatron

BRANCH = "core_r0.17.0"
_CORE = (0, 17)
# By the name that each is imported under, in the order in which they must be installed.
_PARTS = {
    "megatron_adaptor": f"MegatronAdaptor (branch {BRANCH})",
    "transformer_engine": "TransformerEngineNPU (branch main)",
    "mindspeed": f"MindSpeed (branch {BRANCH})",
}
_NVIDIA_LIBRARIES = ("transformer-engine-torch", "transformer-engine-cu12", "transformer-engine-cu13")
_RECOMMENDED = {"CANN": "9.0.0", "torch": "2.7.1", "numpy": "1.26.0"}


def check_ascend_stack() -> None:
    """Refuse a stack that cannot work, and name the versions that differ from MindSpeed's. It imports `mindspeed`."""
    faults = [*_missing_parts(), *_wrong_versions()]
    if not faults:
        # MindSpeed's branches for 0.12 and 0.17 state the same version, but only the later ones load MegatronAdaptor.
        importlib.import_module("mindspeed")
        if "megatron_adaptor" not in sys.modules:
            faults.append(f"MindSpeed is of a branch for an older Megatron: check out {BRANCH}")
    if faults:
        lines = "".join(f"\n  {fault}" for fault in faults)
        raise DHPError(f"this Ascend machine is not ready for Megatron (docs/ascend.md has the steps):{lines}")
    if os.environ.get("LOCAL_RANK", "0") == "0":
        for name, found in _versions().items():
            if found != _RECOMMENDED[name]:
                print(f"[dhp] {name} is {found}, where MindSpeed's {BRANCH} names {_RECOMMENDED[name]}", flush=True)


def _missing_parts() -> list[str]:
    faults = [
        f"Megatron needs {part}: install it from its source"
        for module, part in _PARTS.items()
        if importlib.util.find_spec(module) is None
    ]
    for library in _NVIDIA_LIBRARIES:
        if list(importlib.metadata.distributions(name=library)):
            faults.append(
                f"NVIDIA's {library} clashes with TransformerEngineNPU: uninstall both, then install the latter"
            )
    return faults


def _wrong_versions() -> list[str]:
    faults = []
    if (core := require_megatron())[:2] != _CORE:
        faults.append(f"megatron-core is {dotted(core)}, but MindSpeed adapts {dotted(_CORE)}: install 0.17.1")
    if not numpy.__version__.startswith("1."):
        faults.append(f"numpy is {numpy.__version__}, but MindSpeed needs {_RECOMMENDED['numpy']}: install that")
    torch_npu = importlib.import_module("torch_npu").__version__
    if torch_npu.split(".")[:2] != torch.__version__.split(".")[:2]:
        faults.append(f"torch_npu {torch_npu} is not built for torch {torch.__version__}: install a matching pair")
    return faults


def _versions() -> dict[str, str]:
    cann = importlib.import_module("torch_npu.npu.utils").get_cann_version()
    return {"CANN": cann or "unknown", "torch": torch.__version__.partition("+")[0], "numpy": numpy.__version__}
