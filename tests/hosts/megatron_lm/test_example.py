"""The manual's example of a model of one's own."""

import json
from pathlib import Path

from tests import ranks
from tests.hosts.megatron_lm.jobs import assert_same_steps, rank_main

EXAMPLE = Path(__file__).parents[3] / "scripts/examples/own_model.py"


def test_it_learns_alike_on_one_rank_and_on_three(tmp_path):
    flags = ["--dhp", "--dhp-cpu", "--dhp-step-log", str(tmp_path / "log"), "--train-iters", "6", "--adam-eps", "1e-5"]
    alone, three = (ranks.run(rank_main, count, "own", EXAMPLE, flags, None)[-1] for count in (1, 3))
    assert_same_steps(three, alone, range(1, 7))
    assert three.steps[6][0] < 0.9 * three.steps[1][0]
    steps = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    assert any(len(group["ranks"]) > 1 for step in steps for batch in step["micro_batches"] for group in batch)
