"""For `scripts/test.sh --floors tests/floors/training_cases.py`: every family trains on the oldest supported stack."""

import pytest

from megatron_dhp import registry
from tests.finetune.conftest import checkpoint, manifest, oracle  # noqa: F401
from tests.finetune.jobs import assert_same_training, flags_for, train

FAMILIES = {family.tiny: model_type for model_type, family in registry.families().items() if family.tiny}


@pytest.mark.parametrize("model_type", FAMILIES.values())
def test_three_ranks_match_transformers(model_type, checkpoint, manifest, oracle, tmp_path):  # noqa: F811
    model, data = checkpoint(model_type), manifest
    if not (video := registry.families()[model_type].tower is not None):
        data = tmp_path / "text.jsonl"
        data.write_text("".join(line for line in manifest.read_text().splitlines(True) if "media/" not in line))
    recipe = tmp_path / "recipe.yaml"  # Megatron parses the flags again without ours, which this must survive
    recipe.write_text("vlm: {bad_samples: skip}\ndhp: {solver: static, static_degree: 3}")
    run = train(3, flags_for(model, data, tmp_path / "log", "--dhp-config", recipe, steps=2, video=video))
    assert len(run.steps) == 2 and run.shapes() == {(1, 3)}
    assert_same_training(run.steps, oracle(model, data, steps=2, video=video).steps)
