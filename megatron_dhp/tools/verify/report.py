"""The findings of a run, as a table and as a report.

People attach the report to public bug reports. So it holds only what this file lists, and no text that came from the
environment or from an exception: such text has addresses, host names, paths and credentials in any shape.
"""

import importlib.metadata
import json
import math
import os
import platform
import re
import traceback
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

import torch

from megatron_dhp.files import FilePath
from megatron_dhp.outputs import json_kind, write_output
from megatron_dhp.version import __version__

FORMAT_VERSION = 1
REPORT_FILE = json_kind("a report of verify", lambda document: document.keys() >= {"passed", "finished", "findings"})

_PACKAGES = (
    *("megatron-core", "transformer-engine", "flash-attn", "flash-attn-3", "fla-core", "triton"),
    *("torch-npu", "mindspeed"),
)
# Variables that take numbers and keywords, by prefix.
_SETTINGS = {
    "NCCL_": """
        ALGO PROTO DEBUG DEBUG_SUBSYS BUFFSIZE NTHREADS MIN_NCHANNELS MAX_NCHANNELS MIN_CTAS MAX_CTAS CROSS_NIC
        NCHANNELS_PER_NET_PEER P2P_DISABLE P2P_LEVEL P2P_NET_CHUNKSIZE P2P_PXN_LEVEL PXN_DISABLE SHM_DISABLE
        NET_GDR_LEVEL NET_GDR_READ NVLS_ENABLE COLLNET_ENABLE CUMEM_ENABLE IB_DISABLE IB_TIMEOUT IB_RETRY_CNT
        IB_GID_INDEX IB_QPS_PER_CONNECTION IB_TC IB_SL SOCKET_FAMILY SOCKET_NTHREADS NSOCKS_PERTHREAD""",
    "TORCH_NCCL_": "ASYNC_ERROR_HANDLING BLOCKING_WAIT AVOID_RECORD_STREAMS HIGH_PRIORITY USE_COMM_NONBLOCKING",
    "HCCL_": """
        ALGO BUFFSIZE CONNECT_TIMEOUT EXEC_TIMEOUT DETERMINISTIC OP_EXPANSION_MODE INTRA_PCIE_ENABLE INTRA_ROCE_ENABLE
        RDMA_TC RDMA_SL RDMA_TIMEOUT RDMA_RETRY_CNT""",
    "NVTE_": "FLASH_ATTN FUSED_ATTN UNFUSED_ATTN FUSED_ATTN_BACKEND ALLOW_NONDETERMINISTIC_ALGO BATCH_MHA_P2P_COMM",
    "CUDA_": "DEVICE_MAX_CONNECTIONS LAUNCH_BLOCKING",
}
_KEYWORDS = re.compile(r"[\w^,:;+-]{0,100}", re.ASCII)
# Of an error's text, the report repeats only these.
_KNOWN_CAUSES = (
    *("out of memory", "timed out", "timeout", "connection closed", "connection reset", "connection refused"),
    *("no route to host", "network is unreachable", "illegal memory access", "device-side assert", "no kernel image"),
    *("no module named", "undefined symbol", "cannot open shared object file", "not installed", "not supported"),
    *("ncclSystemError", "ncclInternalError", "ncclRemoteError", "ncclUnhandledCudaError", "ncclInvalidUsage"),
    *("CUDA error", "cuDNN", "cuBLAS", "NCCL error", "HCCL", "runs on cuda only", "runs on npu only"),
)

Status = Literal["ok", "FAILED", "measured", "skipped"]


@dataclass(frozen=True)
class Finding:
    """One row of the table."""

    check: str
    case: str
    status: Status
    detail: str  # our own words and figures
    figures: Mapping[str, float] = field(default_factory=dict)
    error_text: str = ""  # printed whole; the report gets only the known causes in it

    def __str__(self) -> str:
        error = f": {self.error_text}" if self.error_text else ""
        return f"{self.check:12} {self.case:34} {self.status:9} {self.detail}{error}"

    def to_json(self) -> dict[str, object]:
        causes = [cause for cause in _KNOWN_CAUSES if cause.lower() in self.error_text.lower()]
        return {
            "check": self.check,
            "case": self.case,
            "status": self.status,
            "detail": f"{self.detail} ({', '.join(causes)})" if causes else self.detail,
            # JSON has no infinity.
            "figures": {name: figure if math.isfinite(figure) else None for name, figure in self.figures.items()},
        }


@dataclass(kw_only=True)
class Report:
    """What a run has learnt so far."""

    options: Mapping[str, object]  # numbers and choices
    ranks: int
    environments: Sequence[Mapping[str, object]] = ()
    node_of_rank: Sequence[int] = ()
    findings: list[Finding] = field(default_factory=list)
    crash: BaseException | None = None
    finished: bool = False

    def count(self, status: Status) -> int:
        return sum(finding.status == status for finding in self.findings)

    def save(self, path: FilePath) -> None:
        document = {
            "version": FORMAT_VERSION,
            "passed": self.finished and not self.count("FAILED"),
            "finished": self.finished,
            "options": self.options,
            "ranks": self.ranks,
            "settings": _settings(),
            "environments": self.environments,
            "node_of_rank": self.node_of_rank,
            "findings": [finding.to_json() for finding in self.findings],
        }
        if self.crash:
            document["traceback"] = _calls_before(self.crash)
        with write_output(path, REPORT_FILE) as stream:
            json.dump(document, stream, indent=1)


def environment(device: torch.device) -> dict[str, str]:
    """The versions and hardware of this rank."""
    found = {"megatron-dhp": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    for package in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    if device.type == "cpu":
        return found | {"device": f"{platform.machine()} CPU"}
    if device.type == "cuda":
        found["cuda"], found["cudnn"] = str(torch.version.cuda), str(torch.backends.cudnn.version())
        found["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    return found | {"device": getattr(torch, device.type).get_device_name(device)}


def _settings() -> dict[str, str]:
    names = sorted(prefix + name for prefix, names in _SETTINGS.items() for name in names.split())
    return {name: os.environ[name] for name in names if name in os.environ and _KEYWORDS.fullmatch(os.environ[name])}


def _calls_before(error: BaseException) -> str:
    """A traceback by modules, functions and line numbers, which ends in the error's type."""
    calls = [
        f"{frame.f_globals.get('__name__')}:{line} in {frame.f_code.co_name}"
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    return "\n".join([*calls, type(error).__name__])
