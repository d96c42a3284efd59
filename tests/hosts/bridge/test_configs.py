import pytest


@pytest.mark.parametrize(
    "check",
    [
        "overrides_apply_in_order",
        "mistakes_are_errors",
        "bad_configs_are_refused_before_any_group_exists",
        "attention_of_a_models_own_is_refused",
        "the_section_survives_saving",
        "sinks_are_converted_from_and_to_transformers",
        "bridges_qwen3_vl_recipe_takes_ours",
        "no_choice_of_data_and_no_checkpoint_is_lost",
        "the_recipes_keys_are_bridges_own",
    ],
)
def test_config(bridge, tmp_path, check):
    bridge.run(f"configs.{check}", 1, str(tmp_path))


def test_caps_and_cuts_are_told(bridge, tmp_path):
    output = bridge.run("configs.default_caps_are_lifted_and_cut_samples_are_reported", 1, str(tmp_path))[0].output
    assert "lifted dataset.task_encoder.max_num_frames" in output
    assert "1 sample(s) on this rank so far reach dataset.seq_length (70)" in output
