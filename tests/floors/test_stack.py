"""The start-up checks of Megatron and of Ascend's software, on folders that stand in for the installed packages."""

import sys

import numpy
import pytest
import torch

import megatron_dhp
from megatron_dhp import DHPError, bridge, launch, local_ranks, pretrain_vlm
from megatron_dhp.mcore import mindspeed
from megatron_dhp.mcore.installed import require_megatron

PACKAGES = ("megatron", "mindspeed", "megatron_adaptor", "transformer_engine", "torch_npu")


def core(minor, patch):
    return {"megatron/core/package_info.py": f"MAJOR, MINOR, PATCH = 0, {minor}, {patch}"}


# As the table of MindSpeed's core_r0.17.0 has it.
STACK = {
    **core(17, 1),
    "megatron/core/__init__.py": "raise RuntimeError('Megatron was imported before MindSpeed')",
    "mindspeed/__init__.py": "import megatron_adaptor",
    "mindspeed/megatron_adaptor.py": "",
    "megatron_adaptor.py": "",
    "transformer_engine.py": "",
    "torch_npu/__init__.py": "__version__ = '2.7.1.post4'",
    "torch_npu/npu/utils.py": "def get_cann_version(module='CANN'): return '9.0.0'",
}


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes the stack, with changes, all that can be imported. None leaves a file out."""

    def loaded():
        return {name: module for name, module in sys.modules.items() if name.partition(".")[0] in PACKAGES}

    def write(changes):
        for name, text in (STACK | changes).items():
            if text is not None:
                (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / name).write_text(text)

    standard_library = [path for path in sys.path if path.startswith(sys.base_prefix) and "-packages" not in path]
    monkeypatch.setattr(sys, "path", [str(tmp_path), *standard_library])
    monkeypatch.setattr(numpy, "__version__", "1.26.0")
    monkeypatch.setattr(torch, "__version__", "2.7.1+cpu")
    monkeypatch.setattr(mindspeed.device, "accelerator", lambda: "npu")
    for name in loaded():
        monkeypatch.delitem(sys.modules, name)
    yield write
    for name in loaded():
        del sys.modules[name]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({name: None for name in STACK if name.startswith("megatron/")}, "Megatron is not installed"),
        ({**{name: None for name in STACK}, "megatron/energon/__init__.py": ""}, "Megatron is not installed"),
        (core(16, 1), "is 0.16.1, which is too old"),
    ],
)
def test_a_missing_or_old_megatron_is_named_with_a_remedy_for_this_python(install, changes, message):
    install(changes)
    with pytest.raises(DHPError, match=f"{message}.*pip install") as error:
        require_megatron()
    assert ("--ignore-requires-python" in str(error.value)) == (sys.version_info < (3, 12))


def test_every_way_in_says_in_one_line_that_megatron_is_missing(install, monkeypatch, capsys, tmp_path):
    install(dict.fromkeys(STACK))
    monkeypatch.setattr(sys, "argv", ["launch", __file__, "--dhp"])
    for main in (pretrain_vlm.main, launch.main):
        assert main() == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert "Megatron is not installed" in line
    for call in (megatron_dhp.install, bridge.install, lambda: local_ranks.train_locally([], 2, tmp_path / "log")):
        with pytest.raises(DHPError, match="Megatron is not installed"):
            call()


def test_mindspeeds_table_passes_in_silence(install, capsys):
    install({})
    mindspeed.activate()
    assert mindspeed.ADAPTOR in sys.modules and capsys.readouterr().out == ""


def test_versions_that_may_work_are_named(install, monkeypatch, capsys):
    install({"torch_npu/npu/utils.py": "def get_cann_version(module='CANN'): return '8.5.0'"})
    monkeypatch.setattr(numpy, "__version__", "1.26.4")
    mindspeed.activate()
    printed = capsys.readouterr().out
    assert "CANN is 8.5.0" in printed and "numpy is 1.26.4" in printed and "torch" not in printed


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({name: None for name in STACK if name.startswith("mindspeed/")}, "needs MindSpeed .branch core_r0.17.0"),
        ({"megatron_adaptor.py": None, "transformer_engine.py": None}, "MegatronAdaptor.*\n.*TransformerEngineNPU"),
        ({"mindspeed/__init__.py": ""}, "older Megatron: check out core_r0.17.0"),
        ({"transformer_engine_torch-2.9.dist-info/METADATA": "Name: transformer_engine_torch"}, "NVIDIA's"),
        (core(21, 0), "megatron-core is 0.21.0"),
        ({"torch_npu/__init__.py": "__version__ = '2.9.0'"}, "not built for torch 2.7.1"),
    ],
)
def test_a_stack_that_cannot_work_is_refused(install, changes, message):
    install(changes)
    with pytest.raises(DHPError, match=message):
        mindspeed.activate()


def test_numpy_2_is_refused(install, monkeypatch):
    install({})
    monkeypatch.setattr(numpy, "__version__", "2.2.6")
    with pytest.raises(DHPError, match=r"numpy is 2\.2\.6.*1\.26\.0"):
        mindspeed.activate()
