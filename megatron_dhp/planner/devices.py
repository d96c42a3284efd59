"""Assumed rates of common devices, for runs that have no measured profile."""

import re
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Device:
    """Round figures for what training sustains, not peaks and not measurements. Link speeds are per device, one way."""

    flops: float  # dense bf16; fp32 on a CPU
    fp32_slowdown: float
    bytes_per_second_in_memory: float  # sets the pace of all that is no matrix product
    bytes_per_second_within_node: float
    bytes_per_second_between_nodes: float
    seconds_per_message: float
    seconds_per_layer: float  # launch overhead of one layer's forward and backward
    memory_bytes: float


def _accelerator(
    teraflops: float, in_memory: float, within_node: float, between_nodes: float, gigabytes: float
) -> Device:
    return Device(
        flops=teraflops * 1e12,
        fp32_slowdown=8.0,
        bytes_per_second_in_memory=in_memory * 1e9,
        bytes_per_second_within_node=within_node * 1e9,
        bytes_per_second_between_nodes=between_nodes * 1e9,
        seconds_per_message=30e-6,
        seconds_per_layer=0.5e-3,
        memory_bytes=gigabytes * 1e9,
    )


DEVICES = {
    "gb300": _accelerator(1250, 6000, 600, 90, 288),
    "gb200": _accelerator(1200, 6000, 600, 45, 186),
    "b300": _accelerator(1100, 6000, 600, 90, 288),
    "b200": _accelerator(1100, 6000, 600, 45, 180),
    "gh200": _accelerator(520, 3000, 100, 22, 96),
    "h200": _accelerator(520, 3600, 300, 45, 141),
    "h100": _accelerator(500, 2500, 300, 45, 80),
    "h800": _accelerator(500, 2500, 160, 45, 80),
    "h20": _accelerator(115, 3000, 300, 22, 96),
    "a100": _accelerator(180, 1500, 200, 22, 80),
    "a800": _accelerator(180, 1500, 150, 22, 80),
    # Cards in slots. NVLink bridges join at most two (H200 NVL: four), so PCIe sets the pace of a node's groups.
    "h200-nvl": _accelerator(440, 3600, 40, 22, 141),
    "h100-nvl": _accelerator(400, 2900, 40, 22, 94),
    "h800-nvl": _accelerator(400, 2900, 40, 22, 94),
    "h100-pcie": _accelerator(350, 1500, 40, 22, 80),
    "h800-pcie": _accelerator(350, 1500, 40, 22, 80),
    "a100-pcie": _accelerator(165, 1450, 20, 11, 80),
    "a800-pcie": _accelerator(165, 1450, 20, 11, 80),
    "l40s": _accelerator(160, 650, 20, 11, 48),
    "910b": _accelerator(170, 1250, 28, 12.5, 64),
    "cpu": Device(  # one EPYC core with gloo on loopback, rounded from the bench's calibration
        flops=46e9,
        fp32_slowdown=1.0,
        bytes_per_second_in_memory=6e9,
        bytes_per_second_within_node=1.3e9,
        bytes_per_second_between_nodes=1e9,
        seconds_per_message=1e-3,
        seconds_per_layer=4e-3,
        memory_bytes=8e9,
    ),
}


def match_device(name: str) -> tuple[str, bool]:
    """The entry of DEVICES for a name such as torch's "NVIDIA H100 80GB HBM3", and whether the name was recognised.

    An unknown Ascend device falls back to "910b", and any other to "a100". A part of a device (MIG) is unknown.
    """
    lowered = name.lower()
    words = re.split(r"[^a-z0-9]+", lowered.replace("active", "pcie"))  # a card with a fan of its own
    if "910b" in lowered:
        return "910b", True
    if chip := next((word for word in words if word in DEVICES), None):
        return next((card for word in words if (card := f"{chip}-{word}") in DEVICES), chip), "mig" not in words
    return ("910b" if "ascend" in lowered or "npu" in lowered else "a100"), False


def describe_estimate(name: str) -> list[str]:
    """Lines for the log of a run on the device that torch names so, whose costs come from the table."""
    entry, recognised = match_device(name)
    lines = [f"costs: not measured; estimated from the model's dimensions and the device table's {entry}"]
    if not recognised:
        lines.append(
            f"warning: {name} is not in the device table, so the speed and the links of the {entry} stand in for its "
            "own, and plans may be slow: measure it with --dhp-calibrate"
        )
    return lines
