"""A loop of the user's own."""

import re

import pytest

from tests import ranks
from tests.api import cases
from tests.engine import test_peaks
from tests.finetune.conftest import checkpoint, manifest  # noqa: F401


@pytest.fixture
def folders(checkpoint):  # noqa: F811
    return lambda *families: {family: checkpoint(family) for family in families}


def test_values_gradients_and_mistakes_on_three_ranks(folders, manifest):  # noqa: F811
    ranks.run(cases.on_three_ranks, 3, folders("qwen3", "qwen3_vl"), manifest, timeout=45)


def test_under_tensor_pipeline_and_expert_parallelism(folders):
    ranks.skip_training_if_quick()
    ranks.run(cases.on_four_ranks, 4, folders("qwen3", "qwen3_moe", "qwen3_5_moe"), timeout=45)


def test_the_pages_example_and_grpo_whose_reward_rises(checkpoint):  # noqa: F811
    ranks.skip_training_if_quick()
    outcomes = ranks.launch(cases.run_examples, 2, checkpoint("qwen3"), timeout=120)
    assert [outcome.error for outcome in outcomes] == [None, None]
    before, after = outcomes[0].value
    assert after < before
    rewards = [float(found) for found in re.findall(r"\| reward (\S+) \|", outcomes[0].output)]
    assert len(rewards) == 12 and sum(rewards[-3:]) > sum(rewards[:3]) + 0.3, rewards


def test_scoring_keeps_to_its_own_memory_model():
    known = test_peaks.CASES | test_peaks.MIXED_CASES
    shapes = {name: known[name][:2] for name in ("deep", "wide-attention", "experts", "large-vocabulary", "delta")}
    (ratios,) = ranks.run(cases.scoring_peaks, 1, shapes)
    assert max(ratios.values()) <= 1 and min(ratios.values()) > 0.2, ratios
