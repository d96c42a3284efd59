"""From a Hugging Face checkpoint, through Megatron's, and back."""

import json
import os
import pickle
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText, AutoProcessor

from megatron_dhp.cli import main
from megatron_dhp.demo.tiny import write_tiny_model
from megatron_dhp.errors import DHPError
from megatron_dhp.models.description import ModelDescription
from megatron_dhp.models.sources import StoredWeights
from tests.training.jobs import PP2, TP2, assert_same_training, flags_for, refusals, train

STILL = ["--lr", 0, "--make-vocab-size-divisible-by", 96]


def tensors_of(folder):
    return AutoModelForImageTextToText.from_pretrained(folder).state_dict()


@pytest.mark.parametrize(("family", "tied"), [("qwen3_vl", True), ("internvl", False)])
def test_a_round_trip_gives_identical_tensors(family, tied, checkpoint, manifest, tmp_path, capsys):
    source, saved, output = checkpoint(family, tied), tmp_path / "saved", tmp_path / "exported"
    saving = ["--save", saved, "--save-interval", 1]
    train(4, flags_for(source, manifest, tmp_path / "log", *TP2, *PP2, *STILL, *saving, steps=1))
    assert main(["export", str(saved), "--output", str(output)]) == 0
    before, after = tensors_of(source), tensors_of(output)
    assert before.keys() == after.keys()
    assert all(torch.equal(before[name], after[name]) for name in before)
    assert load_file(source / "model.safetensors").keys() == load_file(output / "model.safetensors").keys()
    assert AutoProcessor.from_pretrained(output).chat_template == AutoProcessor.from_pretrained(source).chat_template

    other = checkpoint("internvl", False) if family == "qwen3_vl" else checkpoint()
    (refusal,) = refusals(1, flags_for(other, manifest, tmp_path / "log", "--load", saved, *saving))
    assert f"started from {source}" in refusal
    for extra, message in [
        (["--output", output], "is not an empty folder"),
        (["--output", tmp_path / "new", "--iteration", 7], "holds no distributed checkpoint"),
        (["--output", tmp_path / "new", "--hf-model", other], "model that this run started from"),
    ]:
        assert main(["export", str(saved), *map(str, extra)]) == 2
        assert message in capsys.readouterr().err
    assert not (tmp_path / "new").exists()


def test_a_checkpoints_pickles_are_not_run(checkpoint, tmp_path, capsys):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / ".metadata").write_bytes(pickle.dumps(MakesFolder()))
    assert main(["export", str(tmp_path), "--hf-model", str(checkpoint()), "--output", str(tmp_path / "out")]) == 2
    assert "table of contents" in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()


def test_an_output_matrix_in_the_files_outranks_a_config_that_ties(checkpoint, manifest, oracle, tmp_path):
    untied = checkpoint(tied=False)
    model = shutil.copytree(untied, tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps({**config, "tie_word_embeddings": True}))
    run = train(1, flags_for(model, manifest, tmp_path / "log", steps=2))
    assert_same_training(run.steps, oracle(untied).steps[:2])


def test_missing_or_misshapen_weights_are_named(tmp_path):
    description = ModelDescription.load(write_tiny_model(tmp_path, "internvl"))
    with pytest.raises(DHPError, match="--random-init"):
        StoredWeights(description)
    save_file({"language_model.model.norm.weight": torch.ones(3)}, tmp_path / "model.safetensors")
    stored = StoredWeights(description)
    assert stored("language_model.norm.weight", (3,)).tolist() == [1, 1, 1]
    with pytest.raises(DHPError, match=r"shape \(3,\)"):
        stored("language_model.norm.weight", (4,))
    with pytest.raises(DHPError, match="no tensor lm_head"):
        stored("lm_head.weight", (3, 3))
