"""A run as a person meets it: epochs, validation, the checkpoints that stay, the export, and the console."""

import argparse
import fcntl
import json
import os
import pty
import re
import struct
import sys
import termios
from multiprocessing.connection import wait

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy

from megatron_dhp import pretrain_vlm
from megatron_dhp.data.corpus import open_corpus
from megatron_dhp.data.processors import load_processor
from megatron_dhp.data.settings import DataSettings
from megatron_dhp.finetune.console import QuietConsole, report_error
from megatron_dhp.finetune.help import HELP
from megatron_dhp.finetune.progress import Progress
from megatron_dhp.finetune.streams import InEpochs
from tests import ranks
from tests.finetune import spies
from tests.finetune.jobs import LEARNING_RATE, assert_same_training, flags_for, refusals
from tests.finetune.reference import corpus_of, load_model, model_inputs, train_reference
from tests.finetune.test_plans import record, write_manifest


def without(flags, *names):
    for name in names:
        place = flags.index(name)
        flags = flags[:place] + flags[place + 2 :]
    return flags


def as_a_program(flags):
    sys.argv = ["pretrain_vlm.py", *flags]
    return pretrain_vlm.main()


def console_of(count, flags):
    outcomes = ranks.launch(as_a_program, count, flags, timeout=240, grace=2)
    assert [outcome.value for outcome in outcomes] == [0] * count, [(o.output[-2500:], o.error) for o in outcomes]
    return "".join(outcome.output for outcome in reversed(outcomes))


def write_rows(path, count, image=None):
    records = [record(f"Count to {n}.", " ".join(map(str, range(n + 1)))) for n in range(count)]
    records[::2] = [
        record(f"<image>{n}?", f"Ball {n}.", image=str(image)) for n in range(0, count, 2) if image
    ] or records[::2]
    return write_manifest(path, records)


@torch.no_grad()
def loss_of_all(folder, data):
    model, corpus, losses = load_model(folder), corpus_of(folder, data), []
    for index in range(len(corpus)):
        inputs = model_inputs(corpus, index, model.config)
        labels = inputs.pop("labels")[0, 1:]
        losses.append(cross_entropy(model(**inputs).logits[0, :-1], labels, reduction="none")[labels != -100])
    return torch.cat(losses).mean().item()


def test_epochs_validation_and_export_across_a_resume_on_other_ranks(checkpoint, manifest, tmp_path):
    image = min(manifest.parent.glob("media/*.png"), key=lambda path: path.stat().st_size)
    data, held_out = write_rows(tmp_path / "train.jsonl", 7, image), write_rows(tmp_path / "valid.jsonl", 5, image)
    saved, log = tmp_path / "saved", tmp_path / "log"
    extra = ["--global-batch-size", 3, "--valid-data-path", held_out, "--save", saved, "--load", saved]
    extra += ["--keep-checkpoints", 1, "--encoder-lr", 1e-4, "--projector-lr", 3e-3]
    flags = without(flags_for(checkpoint(), data, log, *extra), "--train-iters")

    data.chmod(0o600)
    quiet = without(flags, "--log-interval")
    console = console_of(3, [*quiet, "--epochs", "1.3", "--export-hf", str(tmp_path / "early")])
    assert len(console.splitlines()) < 25 and "Warning" not in console, console
    for said in ("Hugging Face weights loaded", "7 samples", "1.3 epoch(s): 4 steps", "step 4/4 | epoch 1.33 | loss "):
        assert said in console, console
    assert " consumed samples: " not in console
    whole_output = (saved / "pretrain_vlm.log").read_text()
    assert " consumed samples: " in whole_output and "are supervised" in whole_output and "step 4/4" in whole_output
    assert "start from the weights of" in whole_output and "start from random" not in whole_output
    assert not (saved / "pretrain_vlm.log").stat().st_mode & 0o077, "it shows a sample to those who cannot read it"
    losses = json.loads((saved / "dhp_checkpoints.json").read_text())["losses"]
    assert list(losses) == ["3", "4"] and losses["4"] == pytest.approx(
        loss_of_all(tmp_path / "early", held_out), rel=1e-5
    )

    console = console_of(1, [*flags, "--epochs", "2", "--export-hf", str(tmp_path / "tuned")])
    assert f"resumed from {saved}/iter_0000004" in console and re.search(r"iteration +6/ +6 \| consumed", console)
    batches = [(0, 3), (3, 3), (6, 1), (7, 3), (10, 3), (13, 1)]

    def rate_of(name):
        return 3e-3 if "merger" in name else 1e-4 if "visual" in name else LEARNING_RATE

    plain = train_reference(checkpoint(), data, batches=batches, rate_of=rate_of)
    assert_same_training([json.loads(line) for line in log.read_text().splitlines()], plain)
    for name, weight in load_file(tmp_path / "tuned/model.safetensors").items():
        torch.testing.assert_close(weight, plain[-1]["weights"][name], atol=3e-5, rtol=0)
    evaluated = float(re.findall(r"lm loss value: (\S+)", console)[-1])
    assert evaluated == pytest.approx(loss_of_all(tmp_path / "tuned", held_out), rel=1e-5)
    assert [path.name for path in saved.glob("iter_*")] == ["iter_0000006"]

    for changed, message in (
        (["--global-batch-size", "4"], "--epochs in batches of 3"),
        (["--encoder-lr", "1e-5"], "was trained with --encoder-lr 0.0001 --projector-lr 0.003"),
        (["--export-hf", str(tmp_path / "tuned")], "is not an empty folder"),
    ):
        assert message in refusals(1, [*flags, "--epochs", "3", *changed], spies.no_group_may_exist)[0]
    assert "was trained with another --lr" in refusals(1, [*flags, "--epochs", "3", "--lr", "2e-3"])[0]


def test_the_best_step_is_kept_though_no_checkpoint_was_due(checkpoint, tmp_path):
    """It learns one answer and is validated on another, so it gets better and then worse."""
    data = write_manifest(tmp_path / "train.jsonl", [record("?", "xxxx")])
    held_out = write_manifest(tmp_path / "valid.jsonl", [record("?", "xxyz" * 3)])
    extra = ["--valid-data-path", held_out, "--eval-interval", 1, "--keep-checkpoints", 1, "--lr", 1e-2]
    extra += ["--global-batch-size", 1, "--export-hf", tmp_path / "tuned"]
    console = console_of(1, flags_for(checkpoint(), data, tmp_path / "log", *extra, steps=8))
    losses = [float(loss) for loss in re.findall(r"validation after step \d \| loss (\S+)", console)]
    best = 1 + int(np.argmin(losses))
    assert len(losses) == 8 and best < 8
    assert sorted(int(path.name[5:]) for path in (tmp_path / "tuned-checkpoints").glob("iter_*")) == [best, 8]
    assert re.search(rf"best .*iter_000000{best}", console)

    alone = ["--valid-data-path", held_out, "--skip-train", "--load", tmp_path / "tuned-checkpoints"]
    flags = flags_for(checkpoint(), data, tmp_path / "log", *alone, "--ckpt-step", best)
    console = console_of(1, without(flags, "--train-iters", "--lr"))
    assert f"validation after step {best} | loss {min(losses):.4f}" in console


def test_an_epoch_of_a_blends_share_has_each_row_once_and_says_that_it_is_not_saved(checkpoint, tmp_path):
    """The shares are rounded, so they are not as the files' sizes are."""
    files = [write_rows(tmp_path / f"{count}.jsonl", count) for count in (2, 6, 14)]
    extra = ["--data-path", *files, "--split", "70,30", "--eval-iters", 0, "--global-batch-size", 16, "--epochs", 1]
    flags = flags_for(checkpoint(), files[0], tmp_path / "log", *extra)
    console = console_of(1, without(flags, "--log-interval", "--train-iters"))
    shares = [corpus_of(checkpoint(), file).sizes(range(count)) for file, count in zip(files, (1, 4, 10), strict=True)]
    seen = [size[0] for size in json.loads((tmp_path / "log").read_text())["sizes"]]
    assert sorted(seen) == sorted(np.concatenate(shares)[:, 0]) and "by weight" not in console
    os.unlink(re.search(r"^log +(.*)", console, re.MULTILINE)[1])
    assert console.index("there is no --save") < console.index("step 1/1")


def test_a_mistyped_flag_gets_one_line():
    (outcome,) = ranks.launch(as_a_program, 1, ["--epoch", "3"])
    assert outcome.value == 2 and len(outcome.output.splitlines()) == 1 and "--epoch 3" in outcome.output


def test_an_epoch_of_a_blend_has_each_row_once(checkpoint, tmp_path):
    """At these sizes, the blend's own stream rounds a row into the next epoch."""
    files = [(None, str(write_rows(tmp_path / f"{count}.jsonl", count))) for count in (1, 48)]
    settings = DataSettings()
    corpus = open_corpus(files, load_processor(str(checkpoint()), settings), settings, progress=False)
    epochs = InEpochs(corpus, 5, corpus)
    for epoch in range(3):
        batches = [epochs.order(5 * step, 5, 7) for step in range(10 * epoch, 10 * epoch + 10)]
        assert sorted(np.concatenate(batches)) == list(range(49)) and len(batches[-1]) == 4
    assert [epochs.steps_of(count) for count in (0.01, 0.7, 1, 2.55)] == [1, 7, 10, 26]


def test_help_is_short_and_names_only_real_flags(monkeypatch, capsys):
    from megatron.training.arguments import add_megatron_arguments

    from megatron_dhp.config.dhp import add_dhp_arguments
    from megatron_dhp.finetune.arguments import add_vlm_arguments
    from megatron_dhp.recipes.arguments import add_recipe_argument

    monkeypatch.setattr(sys, "argv", ["pretrain_vlm.py", "--help"])
    assert pretrain_vlm.main() == 0 and len(capsys.readouterr().out.splitlines()) < 80
    parser = add_recipe_argument(
        add_vlm_arguments(add_dhp_arguments(add_megatron_arguments(argparse.ArgumentParser())))
    )
    assert set(re.findall(r"--[a-z][\w-]+", HELP)) - set(parser._option_string_actions) == {
        "--help-all",
        "--nproc-per-node",
    }


def test_ranks_of_one_launcher_tell_an_error_once(tmp_path, monkeypatch, capsys):
    for rank, message in enumerate(["the same", "the same", "another"]):
        monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", f"{tmp_path}/{rank}/error.json")
        report_error(message)
    assert capsys.readouterr().err == "the same\nanother\n"


def test_a_terminal_gets_one_bar_that_is_drawn_again():
    reader, writer = pty.openpty()
    fcntl.ioctl(writer, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    with open(writer, "w") as terminal:
        progress = Progress(QuietConsole(terminal), "step", 0, 3)
        for step in (1, 2, 3):
            progress.advance(step, 10, lambda: ["loss 1.5"])
        drawn = ""
        while "\n" not in drawn and wait([reader], 10):
            drawn += os.read(reader, 10_000).decode()
    os.close(reader)
    assert drawn.count("\n") == 1 and "\rstep 1/3 | loss 1.5" in drawn and "\rstep 3/3 | loss 1.5" in drawn
