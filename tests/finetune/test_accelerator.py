"""The same training on GPUs or NPUs, where there are any. With too few GPUs, the ranks share them."""

from functools import partial

import pytest

from tests.finetune.jobs import (
    BF16_LEAST_NORM,
    OVERLAP,
    PP2,
    RECOMPUTE,
    TP2,
    assert_same_gradients,
    assert_same_training,
    flags_for,
    train,
)
from tests.runtime.cases import ACCELERATOR
from tests.runtime.jobs import share_gpus, skip_without_devices

pytestmark = pytest.mark.skipif(ACCELERATOR is None, reason="needs a GPU or an NPU")


def on_devices(spy):
    share_gpus()
    return spy()


@pytest.mark.parametrize(
    ("count", "family", "extra", "tolerance"),
    [
        (3, "qwen3_vl", ["--dhp-solver", "paper"], 1e-4),
        (4, "qwen3_vl", ["--dhp-a2a-size", 2, *OVERLAP, *RECOMPUTE], 1e-4),
        (4, "qwen3_vl", [*TP2, "--sequence-parallel"], 1e-4),
        (4, "qwen3_vl", [*PP2, "--overlap-grad-reduce"], 1e-4),
        (3, "internvl", ["--bf16", *OVERLAP], 0.03),
    ],
    ids=["rings", "2x2-overlap-recompute", "tp2", "pp2", "internvl-bf16"],
)
def test_training_matches_transformers(count, family, extra, tolerance, checkpoint, manifest, oracle, tmp_path):
    skip_without_devices(ACCELERATOR.type, count)
    model = checkpoint(family)
    reference = oracle(model, steps=4)
    flags = flags_for(model, manifest, tmp_path / "log", *extra, steps=4)
    flags.remove("--dhp-cpu")
    spy = partial(reference.spy, least_norm=BF16_LEAST_NORM) if "--bf16" in extra else reference.spy
    budget = 450 if count == 3 or "--dhp-a2a-size" in extra else 650  # so that the long clips need a group
    run = train(count, [*flags, "--dhp-max-tokens-per-rank", str(budget)], partial(on_devices, spy))
    assert "attention kernel: cpu" not in run.output
    assert_same_training(run.steps, reference.steps, tolerance)
    assert any(len(group["ranks"]) > 1 for group in run.groups())
    assert_same_gradients(run, reference, 0.1 if "--bf16" in extra else tolerance)
