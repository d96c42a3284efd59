"""The findings of a run, as a table and as JSON."""

import importlib.metadata
import math
import os
import platform
import re
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import torch

from megatron_dhp.version import __version__

FORMAT_VERSION = 1
_PACKAGES = ("megatron-core", "transformer-engine", "flash-attn", "flash-attn-3", "triton", "torch-npu", "mindspeed")
_SETTING_PREFIXES = ("NCCL_", "TORCH_NCCL_", "HCCL_", "GLOO_", "NVTE_", "MEGATRON_DHP_", "CUDA_DEVICE_MAX_CONNECTIONS")
_SECRET = re.compile("KEY|TOKEN|SECRET|PASS|CREDENTIAL")

Status = Literal["ok", "FAILED", "measured", "skipped"]


@dataclass(frozen=True)
class Finding:
    check: str
    case: str
    status: Status
    detail: str
    figures: dict[str, float] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.check:12} {self.case:34} {self.status:9} {self.detail}"


def environment(device: torch.device) -> dict[str, str]:
    """The versions and hardware of this rank."""
    found = {"megatron-dhp": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    for package in _PACKAGES:
        try:
            found[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            continue
    if device.type == "cpu":
        return found | {"device": f"{platform.machine()} CPU"}
    if device.type == "cuda":
        found["cuda"], found["cudnn"] = str(torch.version.cuda), str(torch.backends.cudnn.version())
        found["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    return found | {"device": getattr(torch, device.type).get_device_name(device)}


def settings() -> dict[str, str]:
    """The environment variables that steer communication and kernels."""
    return {
        name: value
        for name, value in sorted(os.environ.items())
        if name.startswith(_SETTING_PREFIXES) and not _SECRET.search(name)
    }


def as_json(header: dict[str, Any], findings: list[Finding], *, finished: bool) -> dict[str, Any]:
    """The report. JSON has no infinity, so such a figure becomes null."""
    rows = [
        asdict(finding) | {"figures": {name: x if math.isfinite(x) else None for name, x in finding.figures.items()}}
        for finding in findings
    ]
    passed = finished and all(finding.status != "FAILED" for finding in findings)
    return {"version": FORMAT_VERSION, "passed": passed, "finished": finished, **header, "findings": rows}
