"""The patch script and the launcher's own errors, on a stand-in for a checkout."""

import subprocess
import sys
from pathlib import Path

import pytest

from megatron_dhp import launch
from tests import ranks

PATCHES = Path(__file__).parents[3] / "patches"
SCRIPT = '"""A script."""\n\n\nif __name__ == "__main__":\n    print("upstream")\n'


@pytest.fixture
def checkout(tmp_path):
    """Inside another repository, and with a space in its name."""
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    folder = tmp_path / "Megatron LM"
    folder.mkdir()
    for name in ("gpt", "vlm"):
        (folder / f"pretrain_{name}.py").write_text(SCRIPT)
    return folder


def patch(action, folder):
    return subprocess.run(["bash", PATCHES / "patch.sh", action, folder], capture_output=True, text=True)


def test_patches_only_add_lines():
    for file in PATCHES.glob("*.patch"):
        assert [line for line in file.read_text().splitlines() if line.startswith("-")] == [f"--- a/{file.stem}.py"]


def test_apply_and_revert_can_be_repeated(checkout):
    assert patch("check", checkout).stdout.count("the patch fits") == 2
    for _ in range(2):
        assert patch("apply", checkout).returncode == 0
        assert (checkout / "pretrain_gpt.py").read_text().count("megatron_dhp.install()") == 1
    assert patch("check", checkout).stdout == "pretrain_gpt.py: patched\npretrain_vlm.py: patched\n"
    without_dhp = subprocess.run([sys.executable, checkout / "pretrain_vlm.py"], capture_output=True, text=True)
    assert without_dhp.stdout == "upstream\n"
    for _ in range(2):
        assert patch("revert", checkout).returncode == 0
        assert {file.read_text() for file in checkout.iterdir()} == {SCRIPT}


def test_one_misfit_leaves_every_script_alone(checkout):
    (checkout / "pretrain_vlm.py").write_text("main()\n")
    result = patch("apply", checkout)
    assert result.returncode == 2 and "megatron_dhp.launch" in result.stderr
    assert (checkout / "pretrain_gpt.py").read_text() == SCRIPT


def test_the_vision_script_is_diverted_under_dhp(monkeypatch):
    monkeypatch.setattr("megatron_dhp.pretrain_vlm.main", lambda: 7)
    monkeypatch.setattr(sys, "argv", ["pretrain_vlm.py", "--dhp", "--hf-model=tiny"])
    with pytest.raises(SystemExit, match="7"):
        launch.divert_vlm()


LLAVA_SCRIPT = """
from megatron.core.models.multimodal.llava_model import LLaVAModel
from megatron.training import arguments

arguments.parse_args(lambda parser: parser.add_argument("{flag}") and parser, ignore_unknown_args=True)
raise SystemExit(5)
"""


def exit_codes(scripts):
    launch.pretrain_vlm.main, codes = lambda: 7, []
    for script in scripts:
        sys.argv = ["launch", str(script), "--dhp", "--hf-model", "tiny"]
        with pytest.raises(SystemExit) as end:
            launch.main()
        codes.append(end.value.code)
    return codes


def test_the_launcher_diverts_megatrons_llava_script_and_no_script_that_takes_a_checkpoint(tmp_path):
    scripts = [tmp_path / name / "pretrain_vlm.py" for name in ("stock", "own")]
    for script, flag in zip(scripts, ("--freeze-LM", "--hf-model"), strict=True):
        script.parent.mkdir()
        script.write_text(LLAVA_SCRIPT.format(flag=flag))
    assert ranks.run(exit_codes, 1, scripts) == [[7, 5]]


def test_a_missing_script_is_named(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["launch", "--dhp", "pretrain_gpt.py"])
    assert launch.main() == 2
    assert "there is no script --dhp" in capsys.readouterr().err
