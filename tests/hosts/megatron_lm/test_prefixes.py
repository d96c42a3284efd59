"""Shared prefixes in an unmodified script, against the same script on one rank without the plugin."""

from pathlib import Path

from tests.hosts.megatron_lm.jobs import SFT, assert_same_steps, baseline, train

SCRIPT = Path(__file__).with_name("pretrain_prompts.py")
FLAGS = f"{SFT} --train-iters 2 --global-batch-size 12 --use-cpu-initialization"


def test_prompts_from_the_loaders_of_all_ranks_are_computed_once(tmp_path):
    run = train(3, f"{FLAGS} --dhp-max-tokens-per-rank 46", tmp_path / "log", script=SCRIPT)
    assert_same_steps(run, baseline(FLAGS, script=SCRIPT), [1, 2])
    assert all(step["saved_tokens"] >= 6 * 49 for step in run.plans) and max(run.degrees()) > 1
    assert "shared prefixes: computed once" in run.output and "saved by shared prefixes" in run.output
