"""What `simulate` says of shared prefixes."""

import pytest

from megatron_dhp.cli import main
from megatron_dhp.demo.tiny import write_tiny_model
from tests.data.helpers import llava, write_manifest
from tests.tools.simulate.test_command import simulate

SMALL = ["--world-size", "4", "--global-batch-size", "32", "--tp", "1", "--steps", "1", "--skip-megatron"]


def test_rollouts_save_all_prompts_but_one(tmp_path, capsys):
    (table := tmp_path / "lengths.csv").write_text("tokens,supervised_tokens\n10000,999\n")
    flags = [table, *SMALL, "--max-tokens-per-rank", "32k"]
    assert "shared_prefixes" not in simulate(capsys, *flags), "a sample that was drawn twice is no family"
    found = simulate(capsys, *flags, "--answers-per-prompt", 8)
    assert found["shared_prefixes"]["saved_share"] == pytest.approx(0.9 * 7 / 8)
    assert found["shared_prefixes"]["step_seconds"] < 0.3 * found["results"]["default"]["step_seconds"]
    hybrid = simulate(capsys, *flags, "--answers-per-prompt", 8, "--model", "qwen3.5-0.8b")["shared_prefixes"]
    assert hybrid["step_seconds"] is None and "delta nets" in hybrid["note"]
    assert main(["simulate", *map(str, flags), "--answers-per-prompt", "5"]) == 2
    assert "a multiple of --answers-per-prompt 5" in capsys.readouterr().err


def test_the_pairs_of_a_manifest_share_their_prompts(tmp_path, capsys):
    rows = [llava(f"{n} " * 400, "Yes.", rejected_response="No.") for n in range(5)]
    flags = [write_manifest(tmp_path, rows), *SMALL, "--model", write_tiny_model(tmp_path / "model")]
    assert 0.48 < simulate(capsys, *flags, "--objective", "dpo")["shared_prefixes"]["saved_share"] < 0.5
