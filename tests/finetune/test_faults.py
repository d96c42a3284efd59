"""Whatever goes wrong, every rank ends with the cause, and nothing trains on wrongly."""

import json
import shutil
from functools import partial

import pytest

from tests import ranks
from tests.finetune import spies
from tests.finetune.jobs import PP2, SEED, assert_same_training, entry_point, flags_for, refusals, train
from tests.finetune.reference import corpus_of


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (spies.silence_the_ring, "the start-up probe failed in layer 1"),
        (spies.another_solver_on_rank_1, "ranks 0 and 1 made different plans"),
        (spies.fault_in_planning_on_rank_1, "ZeroDivisionError"),
    ],
)
def test_a_fault_stops_every_rank(fault, message, checkpoint, manifest, tmp_path):
    errors = refusals(2, flags_for(checkpoint(), manifest, tmp_path / "log"), fault)
    assert all(message in error for error in errors), errors
    assert not (tmp_path / "log").exists() or not (tmp_path / "log").read_text()


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["--dhp-max-tokens-per-rank", 64], "train.jsonl"),
        (["--context-parallel-size", 2, "--cp-comm-type", "a2a+p2p"], "--hierarchical-context-parallel-sizes"),
        (["--num-layers", 3], "sets num_layers to 3"),
        (["--attention-dropout", 0.1], "--attention-dropout is 0.1"),
        (["--no-rope-freq", 2], "sets no_rope_freq to 2"),
        (["--window-size", "7,0"], "sets window_size to"),
        (["--split", "7,0,1"], "test data but no validation data"),
        (["--bf16", "--fp16"], "Megatron refuses these flags"),
        (["--freeze-language-model", *PP2, "--save", "unused"], "--no-save-optim"),
        (["--load", "mistyped"], "--load is 'mistyped', which holds no checkpoint"),
    ],
    ids=[
        "too-long",
        "no-hierarchy",
        "dimensions",
        "dropout",
        "architecture",
        "window",
        "unused-split",
        "megatron",
        "frozen-stage",
        "mistyped-load",
    ],
)
def test_refused_before_any_group_exists(extra, message, checkpoint, manifest, tmp_path):
    errors = refusals(2, flags_for(checkpoint(), manifest, tmp_path / "log", *extra), spies.no_group_may_exist)
    assert all(message in error for error in errors), errors


def test_a_loss_that_is_not_finite_names_its_samples_and_masked_rows_do_not_count(
    checkpoint, manifest, oracle, tmp_path
):
    corpus = corpus_of(checkpoint(), manifest)
    first, second = (step["lengths"] for step in oracle(checkpoint()).steps[:2])
    place = next(n for n, length in enumerate(second) if (first + second).count(length) == 1)
    flags = flags_for(checkpoint(), manifest, tmp_path / "log", *PP2)
    errors = refusals(4, flags, partial(spies.infinite_losses, second[place]))
    name = corpus.name(int(corpus.order(8, 8, SEED)[place]))
    assert all(f"NaN or infinite on 1 of the step's 8 samples: {name}. " in error for error in errors), errors
    logged = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    assert_same_training(logged, oracle(checkpoint()).steps[:1])


def test_a_first_step_that_is_not_finite_saves_nothing(checkpoint, manifest, oracle, tmp_path):
    flags = flags_for(checkpoint(), manifest, tmp_path / "log", "--save", tmp_path / "saved", steps=1)
    (error,) = refusals(1, flags, partial(spies.infinite_losses, oracle(checkpoint()).steps[0]["lengths"][0]))
    assert "NaN or infinite" in error and not list((tmp_path / "saved").glob("iter_*"))


def test_a_checkpoint_of_a_failed_step_says_how_to_train_on(checkpoint, manifest, oracle, tmp_path):
    first, second = (step["lengths"] for step in oracle(checkpoint()).steps[:2])
    fault = partial(spies.infinite_losses, next(length for length in second if length not in first))
    saved = tmp_path / "saved"
    flags = flags_for(checkpoint(), manifest, tmp_path / "log", "--save", saved, "--load", saved, steps=2)
    for observer, cause in ((fault, "NaN or infinite"), (None, "saved at a step that had failed")):
        (outcome,) = ranks.launch(entry_point, 1, flags, observer)
        assert outcome.error and cause in outcome.output and "--rerun-mode disabled" in outcome.output
    flags += ["--rerun-mode", "disabled"]
    assert f"of the step's 8 samples: {manifest}" in refusals(1, flags, fault)[0]
    assert_same_training(train(1, flags).steps, oracle(checkpoint()).steps[:2])


@pytest.fixture
def doomed(checkpoint, manifest, tmp_path):
    """A copy of the data, and a clip of the first batch that will break once it has been indexed."""
    copy = shutil.copytree(manifest.parent, tmp_path / "data") / manifest.name
    corpus = corpus_of(checkpoint(), manifest)
    index = max(corpus.order(0, 8, SEED).tolist(), key=lambda index: corpus.sizes([index])[0, 0])
    return copy, index, copy.parent / f"media/{index:04}.mp4"


def test_a_file_that_breaks_ends_the_job_with_its_name(doomed, checkpoint, tmp_path):
    data, _, clip = doomed
    flags = flags_for(checkpoint(), data, tmp_path / "log", *PP2)
    assert all(clip.name in error for error in refusals(2, flags, partial(spies.break_file_after_indexing, clip)))


def test_a_file_that_breaks_is_masked_out_on_request(doomed, checkpoint, oracle, tmp_path):
    data, index, clip = doomed
    flags = flags_for(checkpoint(), data, tmp_path / "log", *PP2, "--broken-media", "mask", steps=2)
    run = train(4, flags, partial(spies.break_file_after_indexing, clip))
    assert_same_training(run.steps, oracle(checkpoint(), steps=2, without_loss=(index,)).steps)
    assert len(run.steps[0]["masked_samples"]) == 1
    assert "masked out a sample (1 so far)" in run.output and clip.name in run.output
