"""A loop of the user's own."""

import pytest

from tests import ranks
from tests.api import cases
from tests.finetune.conftest import checkpoint, manifest  # noqa: F401


@pytest.fixture
def folders(checkpoint):  # noqa: F811
    return lambda *families: {family: checkpoint(family) for family in families}


def test_values_gradients_and_mistakes_on_three_ranks(folders, manifest):  # noqa: F811
    ranks.run(cases.on_three_ranks, 3, folders("qwen3", "qwen3_vl"), manifest)


def test_under_tensor_pipeline_and_expert_parallelism(folders):
    ranks.skip_training_if_quick()
    ranks.run(cases.on_four_ranks, 4, folders("qwen3", "qwen3_moe", "qwen3_5_moe"), timeout=120)
