"""Run by test_old_core.py, in an interpreter that has megatron-core 0.17.1."""

import math

import pytest

from tests.finetune import jobs as vision
from tests.finetune.conftest import checkpoint, manifest, oracle  # noqa: F401
from tests.hosts.megatron_lm.jobs import SFT, assert_same_steps, baseline, from_step, train
from tests.hosts.megatron_lm.test_experts import SPLIT_BY_TP_AND_A_RING, assert_balances_as_one_rank
from tests.recomputing import AUTO, vary_recompute


def core_version_with_recompute():
    from megatron.core import __version__

    vary_recompute()
    return __version__


def test_gpt_script(tmp_path):
    """This version rotates by the static group, and has its batch helpers elsewhere."""
    flags = f"{SFT} --train-iters 4 --global-batch-size 4 --eval-iters 1 --eval-interval 4"
    expected = baseline(f"{flags} --save {tmp_path} --save-interval 1")
    extra = f"{from_step(tmp_path, 1)} --context-parallel-size 2 --dhp-max-tokens-per-rank 20 {AUTO}"
    run = train(4, f"{flags} {extra}", tmp_path / "log", observer=core_version_with_recompute)
    assert run.seen[0].startswith("0.17.1")
    assert_same_steps(run, expected, [2, 3, 4])
    assert min(run.degrees()) < 2 < max(run.degrees()), "no group differs from the static one"
    # Its own evaluation averages over items, and not over tokens.
    assert run.evaluations == pytest.approx(expected.evaluations, rel=0.1) and all(map(math.isfinite, run.evaluations))


def test_the_balance_loss_is_that_of_one_rank(documents, tmp_path):
    assert_balances_as_one_rank(documents, tmp_path, [SPLIT_BY_TP_AND_A_RING], logs_second_step_with_first=True)


def test_vision_language_training(checkpoint, manifest, oracle, tmp_path):  # noqa: F811
    flags = vision.flags_for(checkpoint(), manifest, tmp_path / "log", *vision.PP2, steps=3)
    run = vision.train(4, flags, core_version_with_recompute)
    assert run.values[0].startswith("0.17.1")
    vision.assert_same_training(run.steps, oracle(checkpoint(), steps=3).steps)
    assert len(run.shapes()) > 1
