"""Saving, resuming, evaluating, replaying, skipping and logging, in Megatron's own loop."""

import json
import re
import shutil
from functools import partial

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.finetune import spies
from tests.finetune.jobs import BATCH, OVERLAP, PP2, TP2, assert_same_training, flags_for, refusals, train
from tests.finetune.test_plans import record, write_manifest


def plans_of(steps):
    return [(step["step"], step["sizes"], step["micro_batches"]) for step in steps]


def test_resume_repeats_the_run_and_goes_on_under_another_layout(checkpoint, manifest, oracle, tmp_path):
    def flags(*extra):
        return flags_for(checkpoint(), manifest, tmp_path / "log", *OVERLAP, *extra, steps=6)

    saving = ["--save", tmp_path / "saved", "--save-interval", 3, "--dist-ckpt-optim-fully-reshardable"]
    whole = train(3, flags(*saving), spies.room_for_adam)
    loading = ["--load", tmp_path / "saved", "--ckpt-step", 3]
    resumed = train(3, flags(*loading), spies.room_for_adam)
    assert all(
        after["bytes"] < 0.1 * before["bytes"] for before, after in zip(whole.values, resumed.values, strict=True)
    )
    assert "[dhp] step 3 " not in resumed.output
    assert plans_of(resumed.steps) == plans_of(whole.steps)
    assert [step["loss"] for step in resumed.steps] == [step["loss"] for step in whole.steps]

    moved = train(4, flags(*loading, *PP2))
    assert [step["problem"]["ranks"] for step in moved.steps] == [3, 3, 3, 2, 2, 2]
    assert moved.steps[-1]["problem"]["stage_layers"] == [1, 3]
    assert_same_training(moved.steps, oracle(checkpoint()).steps[:6])


def test_a_resume_keeps_a_split_that_the_data_would_not_choose(checkpoint, manifest, tmp_path):
    """The distributed optimizer's buckets fit no other, and dropout draws from each stage's generator."""
    extra = [*PP2, *OVERLAP, "--hidden-dropout", 0.1]
    flags = partial(flags_for, checkpoint(), manifest, tmp_path / "log", *extra, steps=3)
    whole = train(2, flags("--save", tmp_path / "saved", "--save-interval", 1, "--decoder-last-pipeline-num-layers", 1))
    resumed = train(2, flags("--load", tmp_path / "saved", "--ckpt-step", 1))
    assert "layers of the stages: 3, 1, as the checkpoint has them" in resumed.output
    assert "[dhp] step 1 " not in resumed.output
    assert [step["loss"] for step in resumed.steps] == [step["loss"] for step in whole.steps]


def test_a_resume_on_other_data_stops_unless_they_are_to_start_again(checkpoint, manifest, tmp_path):
    def flags(steps, *extra):
        folders = ["--save", tmp_path / "saved", "--load", tmp_path / "saved", "--override-opt-param-scheduler"]
        return flags_for(checkpoint(), manifest, tmp_path / "log", *folders, *extra, steps=steps)

    assert "holds no checkpoint yet" in train(1, flags(1)).output
    assert "was trained with --seed 1234, and this run has 7" in refusals(1, flags(2, "--seed", 7))[0]
    assert "was trained with other data" in refusals(1, flags(2, "--split", "1,1,0", "--eval-iters", 0))[0]
    # A job that is queued again has the flag still, and must go on.
    asked = [train(1, flags(n, "--seed", 7, "--restart-data"), spies.counts).values[0]["asked"] for n in (2, 3)]
    assert [[place[:2] for place in places] for places in asked] == [[(0, BATCH)], [(BATCH, BATCH)]]


def test_resume_in_bf16_without_the_distributed_optimizer(checkpoint, manifest, tmp_path):
    flags = flags_for(checkpoint(), manifest, tmp_path / "log", "--bf16", *TP2, steps=4)
    whole = train(2, [*flags, "--save", str(tmp_path / "saved"), "--save-interval", "2"])
    resumed = train(2, [*flags, "--load", str(tmp_path / "saved"), "--ckpt-step", "2"], spies.room_for_adam)
    assert resumed.values == [{"bytes": 0}] * 2
    assert "[dhp] step 2 " not in resumed.output
    assert [step["loss"] for step in resumed.steps] == [step["loss"] for step in whole.steps]


def test_a_frozen_pipeline_resumes_without_its_optimizer(checkpoint, manifest, tmp_path):
    frozen = ["--freeze-language-model", *PP2, "--bf16", "--use-distributed-optimizer"]
    flags = flags_for(checkpoint(), manifest, tmp_path / "log", *frozen, "--no-save-optim", "--no-load-optim", steps=2)
    whole = train(2, [*flags, "--save", str(tmp_path / "saved"), "--save-interval", "1"])
    resumed = train(2, [*flags, "--load", str(tmp_path / "saved"), "--ckpt-step", "1"])
    assert "[dhp] step 1 " not in resumed.output and resumed.steps[1]["loss"] == whole.steps[1]["loss"]


def test_replays_skips_and_a_growing_batch_keep_the_counts_true(checkpoint, manifest, oracle, tmp_path):
    extra = [
        *(*TP2, "--rerun-mode", "report_stats", "--iterations-to-skip", 2, "--step-batch-size-schedule", "0:4 12K:8"),
        *("--tensorboard-dir", tmp_path / "board", "--seq-length", 1000),
    ]
    flags = flags_for(checkpoint(), manifest, tmp_path / "log", *extra, steps=5)
    place = flags.index("--global-batch-size")
    run = train(4, flags[:place] + flags[place + 2 :], spies.counts)

    batches = ((0, 4), (8, 4), (12, 8), (20, 8))
    reference = oracle(checkpoint(), batches=batches).steps
    assert [step["step"] for step in run.steps] == [1, 3, 4, 5]
    assert_same_training([{**step, "step": number} for number, step in enumerate(run.steps, 1)], reference)
    seen = run.values[0]
    assert list(dict.fromkeys(asked[:2] for asked in seen["asked"])) == list(batches)
    assert len(seen["asked"]) > len(set(seen["asked"])) == len(batches), "no step was replayed, or a replay differed"
    assert seen["samples"] == [4, 12, 20, 28]

    # Forward and backward are 6 operations for each weight and token, and causal attention 6 for each pair and channel.
    weights = 4 * 64 * (2 * (8 + 4) * 16 + 3 * 128) + 64 * 512
    expected = [sum(6 * weights * n + 6 * 4 * 8 * 16 * n * n for n in step["lengths"]) for step in reference]
    assert seen["operations"] == pytest.approx(np.cumsum(expected).tolist())

    board = EventAccumulator(str(tmp_path / "board")).Reload()
    assert [event.value for event in board.Scalars("dhp/tokens")] == [sum(step["lengths"]) for step in reference]
    assert {"dhp/predicted-seconds", "dhp/measured-seconds", "dhp/plan-wait-seconds"} <= set(board.Tags()["scalars"])
    for expected in ("pool: 2 ranks", "allowed shapes", "hierarchical groups", "probe: ", "predicted", "for the plan"):
        assert re.search(rf"\[dhp\].*{expected}", run.output)


def test_evaluation_gives_the_loss_of_whole_samples(checkpoint, manifest, oracle, tmp_path):
    data = ["--train-data-path", manifest, "--valid-data-path", manifest, "--eval-iters", 1, "--eval-interval", 2]
    extra = [*data, *TP2, "--rerun-mode", "validate_results", "--lr", 0]
    run = train(4, flags_for(checkpoint(), manifest, tmp_path / "log", *extra, steps=2))
    evaluated = re.search(r"validation loss at iteration 2 \| lm loss value: (\S+)", run.output)
    assert float(evaluated[1]) == pytest.approx(oracle(checkpoint()).steps[0]["loss"], rel=1e-5)
    assert [len(step["sizes"]) for step in run.steps] == [BATCH, BATCH]


def test_later_steps_hold_no_more_than_early_ones(checkpoint, manifest, tmp_path):
    model = shutil.copytree(checkpoint(), tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    config["text_config"].update(num_hidden_layers=1, layer_types=None)
    config["vision_config"].update(depth=1, deepstack_visual_indexes=[0])
    (model / "config.json").write_text(json.dumps(config))
    image = min(manifest.parent.glob("media/*.png"), key=lambda path: path.stat().st_size)
    records = [record("?", "x" * length) for length in range(1, 60, 4)] + [record("<image>", "a", image=str(image))]
    data = write_manifest(tmp_path / "short.jsonl", records)
    extra = ["--global-batch-size", 2, "--log-interval", 500, "--dhp-max-tokens-per-rank", 48]
    run = train(2, flags_for(model, data, tmp_path / "log", *extra, steps=500), spies.resources)
    assert len({json.dumps([[g["ranks"] for g in batch] for batch in s["micro_batches"]]) for s in run.steps}) > 2
    for seen in run.values:
        early, late = np.max(seen[100:200], axis=0), np.median(seen[-100:], axis=0)
        assert late[0] < early[0] + 5e6, "memory grows"
        assert (late[1:] <= early[1:]).all(), "threads, files or process groups grow"
        assert seen[0][3] == seen[-1][3]
