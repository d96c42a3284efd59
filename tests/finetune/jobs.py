"""Runs the real entry point on forked ranks, and reads back what it logged."""

import json
import sys
from dataclasses import dataclass

import pytest

from tests import ranks

BATCH, STEPS, SEED, LEARNING_RATE = 8, 6, 1234, 1e-3
MOST_FRAMES = 24  # keeps the long clips a few hundred tokens long
ADAM_EPSILON = 1e-5  # at the default, Adam turns rounding in gradients of about 1e-8 into full-size updates
BF16_LEAST_NORM = 1e-3  # a gradient that is zero but for rounding, as that of a key's bias is, has no relative error
TP2, PP2 = ["--tensor-model-parallel-size", 2], ["--pipeline-model-parallel-size", 2]
OVERLAP = ["--use-distributed-optimizer", "--overlap-grad-reduce", "--overlap-param-gather", "--ddp-bucket-size", 20000]
RECOMPUTE = ["--recompute-granularity", "full", "--recompute-method", "uniform", "--recompute-num-layers", 1]


@dataclass
class Run:
    steps: list
    output: str
    values: list

    def groups(self):
        return [group for step in self.steps for batch in step["micro_batches"] for group in batch]

    def shapes(self):
        return {(group["a2a"], len(group["ranks"]) // group["a2a"]) for group in self.groups()}


def flags_for(model, manifest, log, *extra, steps=STEPS, dhp=True, video=True):
    data = [] if "--train-data-path" in extra else ["--data-path", manifest]
    flags = [
        *(["--dhp"] if dhp else []),
        *("--dhp-cpu", "--hf-model", model, *data, "--dhp-step-log", log, "--train-iters", steps),
        *("--global-batch-size", BATCH, "--seed", SEED, "--lr", LEARNING_RATE, "--lr-decay-style", "constant"),
        *("--weight-decay", 0, "--log-interval", 1, "--num-workers", 1, "--distributed-timeout-minutes", 2),
        *("--adam-eps", ADAM_EPSILON),
        *(["--video-max-frames", MOST_FRAMES] if video else []),
        *extra,
    ]
    return [str(flag) for flag in flags]


def entry_point(flags, observer=None):
    """`observer()` runs first, and may plant a fault or a spy. What it returns is the rank's result."""
    from megatron_dhp.finetune.training import pretrain

    sys.argv = ["pretrain_vlm.py", *flags]
    result = observer() if observer else None
    pretrain()
    return result


def train(count, flags, observer=None):
    outcomes = ranks.launch(entry_point, count, flags, observer, timeout=240, grace=2)
    failures = [f"--- rank {r}\n{o.output[-1000:]}\n{o.error}" for r, o in enumerate(outcomes) if o.error]
    assert not failures, "\n".join(sorted(failures, key=lambda failure: "no result" in failure)[:2])
    with open(flags[flags.index("--dhp-step-log") + 1]) as log:
        steps = [json.loads(line) for line in log]
    return Run(steps, "\n".join(o.output for o in outcomes), [o.value for o in outcomes])


def refusals(count, flags, observer=None):
    """Each rank's message. Every rank must end in a DHPError."""
    outcomes = ranks.launch(entry_point, count, flags, observer, timeout=120, grace=20)
    assert all(o.error and "DHPError: " in o.error for o in outcomes), [o.error for o in outcomes]
    return [o.error.rpartition("DHPError: ")[2] for o in outcomes]


def assert_same_training(steps, reference, tolerance=1e-4):
    """The run logged every step that the reference took, and no other, with its loss and gradient norm."""
    assert [step["step"] for step in steps] == list(range(1, len(reference) + 1))
    for step, expected in zip(steps, reference, strict=True):
        for key in ("loss", "grad_norm"):
            assert step[key] == pytest.approx(expected[key], rel=tolerance), f"{key} at step {step['step']}"


def assert_same_gradients(run, reference, tolerance=1e-4):
    """For a run under `reference.spy`."""
    errors = [(error, name) for by_name in run.values for name, error in by_name.items()]
    assert errors and all(error < tolerance for error, _ in errors), sorted(errors, reverse=True)[:5]
    compared = {name.removeprefix("tower.") for _, name in errors}
    assert {name for name in reference.names if not name.startswith(("language_model", "lm_head"))} <= compared
