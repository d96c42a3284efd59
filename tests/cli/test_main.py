"""What holds for every command."""

import os
import subprocess
import sys

import pytest

from megatron_dhp.cli import COMMANDS, main
from megatron_dhp.demo.job import demo_flags
from megatron_dhp.local_ranks import RANKS_LOG
from megatron_dhp.outputs import check_output

IN_BOTH_FOLDERS = ("train.log", "steps.jsonl", "data/train.jsonl")
ASCII = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0", "PYTHONIOENCODING": ""}


@pytest.mark.parametrize("command", COMMANDS)
def test_help_is_ascii(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert f"megatron-dhp {command}" in (text := capsys.readouterr().out) and text.isascii()


def test_names_in_any_script_print_under_an_ascii_locale(problem, save):
    problem["sites"][0]["name"] = "北京"
    words = [sys.executable, "-m", "megatron_dhp", "pipeline", "plan", save("p.yaml", problem), "--draw", "p.png"]
    environment = os.environ | ASCII | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(words, env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and r"\u5317\u4eac" in done.stdout and "Glyph" not in done.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["calibrate", "--ranks", "0"], "--ranks is 0"),
        (["calibrate", "--num-layers", "12"], "--dhp-calibrate-only"),
        (["calibrate", "--output", "."], "is a folder"),
        (["demo", "--ranks", "100000"], "from 1 to 256"),
        (["bench", "--batches", "1000000000"], "from 1 to 1000"),
        (["bench", "--rounds", "0"], "--rounds is 0"),
        (["bench", "--", "--dhp-solver=paper"], "would change what the bench compares"),
    ],
)
def test_bad_flags_start_no_ranks(words, message, capsys):
    assert main(words) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "name"),
    [
        *((command, name) for command in ("demo", "bench") for name in IN_BOTH_FOLDERS),
        ("demo", "model/config.json"),
        ("bench", "model/tokenizer.json"),
        ("bench", "profile.json"),
        ("calibrate", "valid.jsonl"),
    ],
)
def test_a_users_file_in_the_way_stops_a_command_before_it_writes_anything(tmp_path, capsys, command, name):
    (path := tmp_path / name).parent.mkdir(exist_ok=True)
    path.write_text('{"text": "A red square, in my own words"}\n')
    assert main([command, "--output", str(path if command == "calibrate" else tmp_path)]) == 2
    assert f"{path} exists and is not" in capsys.readouterr().err
    assert [each for each in tmp_path.rglob("*") if each.is_file()] == [path] and "my own" in path.read_text()


def test_the_demo_replaces_its_own_files_and_no_one_elses_media(tmp_path):
    from megatron_dhp.demo.clips import write_demo_data

    for seed in (0, 1):
        assert write_demo_data(tmp_path / "data", 16, seed).is_file()
    manifest = str(tmp_path / "data/train.jsonl")
    assert demo_flags(tmp_path, 1, None, manifest, []) == demo_flags(tmp_path, 1, None, manifest, [])
    os.remove(manifest)
    with pytest.raises(ValueError, match="is not a picture or clip of the demo's"):
        write_demo_data(tmp_path / "data", 16)


def test_a_log_of_the_first_release_is_told_from_that_of_a_real_run(tmp_path):
    log = tmp_path / "train.log"
    log.write_text(f"  hf_model ...... {tmp_path}/model\n  random_init .... True\n")
    check_output(log, RANKS_LOG)
    log.write_text("  hf_model ...... Qwen/Qwen3-VL-2B\n  random_init .... True\n[dhp] step 1\n")
    with pytest.raises(ValueError, match="is not a log of"):
        check_output(log, RANKS_LOG)
