import pytest

from megatron_dhp.planner import DEVICES, match_device
from megatron_dhp.planner.devices import describe_estimate

NAMES = {
    "gb300": ["NVIDIA GB300"],
    "gb200": ["NVIDIA GB200", "NVIDIA GB200 NVL"],
    "b300": ["NVIDIA B300 SXM6 AC", "NVIDIA B300"],
    "b200": ["NVIDIA B200"],
    "gh200": ["NVIDIA GH200 480GB", "NVIDIA GH200 144G HBM3e"],
    "h200": ["NVIDIA H200"],
    "h200-nvl": ["NVIDIA H200 NVL"],
    "h100": ["NVIDIA H100 80GB HBM3", "NVIDIA H100"],
    "h100-nvl": ["NVIDIA H100 NVL"],
    "h100-pcie": ["NVIDIA H100 PCIe"],
    "h800": ["NVIDIA H800"],
    "h800-nvl": ["NVIDIA H800 NVL"],
    "h800-pcie": ["NVIDIA H800 PCIe"],
    "h20": ["NVIDIA H20", "NVIDIA H20-3e"],
    "a100": ["NVIDIA A100-SXM4-80GB", "A100-SXM4-40GB"],
    "a100-pcie": ["NVIDIA A100 80GB PCIe", "NVIDIA A100-PCIE-40GB"],
    "a800": ["NVIDIA A800-SXM4-80GB"],
    "a800-pcie": ["NVIDIA A800 80GB PCIe", "NVIDIA A800 40GB Active"],
    "l40s": ["NVIDIA L40S"],
    "910b": ["Ascend910B3", "Ascend910B2C"],
    "cpu": ["cpu"],
}


@pytest.mark.parametrize("entry", DEVICES)
def test_devices_are_known_by_torchs_names_and_their_own(entry):
    for name in [*NAMES[entry], entry]:
        assert match_device(name) == (entry, True)
        assert len(describe_estimate(name)) == 1


@pytest.mark.parametrize(
    ("name", "stand_in"),
    [
        ("Ascend910_9391", "910b"),
        ("NVIDIA RTX A1000", "a100"),
        ("NVIDIA GeForce RTX 4090", "a100"),
        ("NVIDIA H100 NVL MIG 3g.47gb", "h100-nvl"),
    ],
)
def test_an_unknown_device_says_so(name, stand_in):
    assert match_device(name) == (stand_in, False)
    assert describe_estimate(name)[-1].startswith(f"warning: {name} is not in the device table")


def test_cards_in_slots_have_no_switchs_links():
    for entry in filter(lambda entry: "-" in entry, DEVICES):
        on_a_switch = DEVICES[entry.partition("-")[0]]
        assert DEVICES[entry].bytes_per_second_within_node <= on_a_switch.bytes_per_second_within_node / 4
