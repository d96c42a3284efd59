"""From a Hugging Face checkpoint, through Megatron's, and back into a folder that people publish."""

import errno
import json
import os
import pickle
import resource
import shutil
import stat
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, AutoProcessor

from megatron_dhp.cli import main
from megatron_dhp.demo.tiny import write_tiny_model
from tests.finetune.jobs import PP2, TP2, assert_same_training, flags_for, refusals, train

STILL = ["--lr", 0, "--make-vocab-size-divisible-by", 96]
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def tensors_of(folder):
    return AutoModelForImageTextToText.from_pretrained(folder).state_dict()


@pytest.mark.parametrize(("family", "tied"), [("qwen3_vl", True), ("internvl", False)])
def test_a_round_trip_gives_identical_tensors(family, tied, checkpoint, manifest, tmp_path, capsys):
    source, saved, output = checkpoint(family, tied), tmp_path / "saved", tmp_path / "exported"
    train(4, flags_for(source, manifest, tmp_path / "log", *TP2, *PP2, *STILL, "--save", saved, steps=1))
    assert main(["export", str(saved), "--output", str(output)]) == 0
    before, after = tensors_of(source), tensors_of(output)
    assert before.keys() == after.keys()
    assert all(torch.equal(before[name], after[name]) for name in before)
    assert load_file(source / "model.safetensors").keys() == load_file(output / "model.safetensors").keys()
    assert AutoProcessor.from_pretrained(output).chat_template == AutoProcessor.from_pretrained(source).chat_template

    other = checkpoint("internvl", False) if family == "qwen3_vl" else checkpoint()
    (refusal,) = refusals(1, flags_for(other, manifest, tmp_path / "log", "--load", saved, "--save", saved))
    assert f"started from {source}" in refusal
    assert main(["export", str(saved), "--output", str(tmp_path / "new"), "--hf-model", str(other)]) == 2
    assert "model that this run started from" in capsys.readouterr().err
    assert not (tmp_path / "new").exists()


def test_an_output_matrix_in_the_files_outranks_a_config_that_ties(checkpoint, manifest, oracle, tmp_path):
    untied = checkpoint(tied=False)
    model = shutil.copytree(untied, tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps({**config, "tie_word_embeddings": True}))
    run = train(1, flags_for(model, manifest, tmp_path / "log", steps=2))
    assert_same_training(run.steps, oracle(untied).steps[:2])


@pytest.fixture
def export(tmp_path, monkeypatch, capsys):
    """In a folder with a tiny Llama, `model`, and its iterations 2 and 4 in `saved`: the command's error, if any."""
    monkeypatch.chdir(tmp_path)
    write_tiny_model("model", "llama", tied_embeddings=True)
    shapes = {
        "embedding.word_embeddings.weight": (512, 64),
        "decoder.final_layernorm.weight": (64,),
        "decoder.layers.self_attention.linear_qkv.layer_norm_weight": (4, 64),
        "decoder.layers.self_attention.linear_qkv.weight": (4, 256, 64),
        "decoder.layers.self_attention.linear_proj.weight": (4, 64, 128),
        "decoder.layers.mlp.linear_fc1.layer_norm_weight": (4, 64),
        "decoder.layers.mlp.linear_fc1.weight": (4, 256, 64),
        "decoder.layers.mlp.linear_fc2.weight": (4, 64, 128),
    }
    for number in (2, 4):
        tensors = {key: torch.full(shape, float(number)) for key, shape in shapes.items()}
        dcp.save({**tensors, "decoder._extra_state": MakesFolder()}, checkpoint_id=f"saved/iter_{number:07d}")
    Path("saved/latest_checkpointed_iteration.txt").write_text("4")

    def run(*flags, checkpoint="saved"):
        capsys.readouterr()
        code = main(["export", checkpoint, "--hf-model", "model", *flags])
        error = capsys.readouterr().err
        assert (code, error.count("\n")) in ((0, 0), (2, 1)), error
        assert not os.path.exists("ran") and not list(tmp_path.rglob(".export-*"))
        return error

    return run


class MakesFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def mode_of(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def test_only_listed_files_are_published(export, tmp_path):
    kept = ["LICENSE", "License.md", "LICENSE-MODEL", "NOTICE.txt", "USE_POLICY.md", "merges.txt", "tokenizer.model"]
    kept += ["generation_config.json", "additional_chat_templates/tools.jinja"]
    private = ["hf_token.txt", "train.json", "notes.jinja", "license_key.txt", "license.json", "trainer_state.json"]
    Path("model/additional_chat_templates").mkdir()
    for name in kept + private:
        Path("model", name).write_text("{}" if name in kept else "private")
    assert not export("--output", "tuned", "--hf-model", str(tmp_path / "model"))
    files = {str(path.relative_to("tuned")): path.read_bytes() for path in Path("tuned").rglob("*") if path.is_file()}
    own = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
    assert sorted(files) == sorted(kept + own)
    assert all(files[name] == b"{}" for name in kept)
    assert not any(bytes(tmp_path) in content for content in files.values())


@pytest.mark.parametrize("umask", [0o022, 0o007, 0o077])
def test_modes_follow_the_umask_and_a_folder_keeps_its_own(umask, export):
    os.mkdir("team")
    os.chmod("team", 0o2750)
    os.symlink("team", "link")
    before, previous = os.stat("team"), os.umask(umask)
    try:
        assert not export("--output", "models/new") and not export("--output", "link")
    finally:
        os.umask(previous)
    assert mode_of("models/new") == 0o777 & ~umask
    assert mode_of("team") == 0o2750 and os.path.samestat(os.stat("team"), before)
    for folder in ("models/new", "team"):
        assert {mode_of(path) for path in Path(folder).iterdir()} == {0o666 & ~umask}


def test_the_iteration_is_the_latest_or_the_one_named(export):
    for output, flags, checkpoint, number in [
        ("a", [], "saved", 4),
        ("b", ["--iteration", "2"], "saved", 2),
        ("c", [], "saved/iter_0000002", 2),
    ]:
        assert not export("--output", output, *flags, checkpoint=checkpoint)
        assert all(tensor.eq(number).all() for tensor in load_file(f"{output}/model.safetensors").values())


def test_a_bad_output_or_iteration_is_refused_before_the_model_is_read(export):
    shutil.rmtree("model")
    os.mkdir("saved/iter_0000006")  # a save that did not finish
    Path("file").write_text("mine")
    os.symlink("loop", "loop")
    for flags, message in [
        (["--output", "saved"], "cannot export to saved: it is not an empty folder"),
        (["--output", "file"], "file is not a folder"),
        (["--output", "file/tuned"], "file is not a folder"),
        (["--output", "loop"], "loop is not a folder"),
        (["--output", "x" * 300], "File name too long"),
        (["--output", "tuned", "--iteration", "3"], "--iteration 3 was not saved in saved: give one of 2, 4\n"),
        (["--output", "tuned", "--iteration", "6"], "--iteration 6 was not saved in saved: give one of 2, 4\n"),
    ]:
        assert message in export(*flags)
    assert "cannot read svaed: No such file" in export("--output", "tuned", checkpoint="svaed")
    assert "holds no distributed checkpoint" in export("--output", "tuned", checkpoint="saved/iter_0000006")
    Path("saved/latest_checkpointed_iteration.txt").write_text("6")
    assert "names no saved iteration: give as --iteration one of 2, 4" in export("--output", "tuned")
    assert sorted(os.listdir()) == ["file", "loop", "saved"] and Path("file").read_text() == "mine"


def test_a_write_that_the_system_refuses_gets_one_line_and_leaves_nothing(export, monkeypatch):
    os.mkdir("empty")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))  # only the weights are larger
    try:
        assert "cannot write new/tuned: File too large" in export("--output", "new/tuned")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    def full_disk(path, content):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_bytes", full_disk)
    assert "cannot write empty: No space left on device; free some space" in export("--output", "empty")
    assert sorted(os.listdir()) == ["empty", "model", "saved"] and not os.listdir("empty")


def test_a_damaged_checkpoint_is_named_and_its_pickles_are_not_run(export):
    data, contents = Path("saved/iter_0000004/__0_0.distcp"), Path("saved/iter_0000004/.metadata")
    data.write_bytes(data.read_bytes()[:-1000])
    assert "iter_0000004 are damaged" in export("--output", "tuned")
    table, payload = pickle.loads(contents.read_bytes()), pickle.dumps(MakesFolder(), protocol=2)
    for place in table.storage_data.values():
        place.offset, place.length = 0, len(payload)
    contents.write_bytes(pickle.dumps(table))
    data.write_bytes(payload)
    assert "iter_0000004 are damaged" in export("--output", "tuned")
    data.unlink()
    assert f"cannot read {data}: No such file" in export("--output", "tuned")
    contents.write_bytes(payload)
    assert "table of contents" in export("--output", "tuned")
