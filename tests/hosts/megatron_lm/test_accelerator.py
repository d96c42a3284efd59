"""The unmodified script on GPUs or NPUs, where there are any, against one CPU rank without the plugin."""

import json

import pytest

from tests.hosts.megatron_lm.jobs import SFT, assert_same_steps, baseline, train
from tests.runtime.cases import ACCELERATOR
from tests.runtime.jobs import share_gpus, skip_without_devices

pytestmark = pytest.mark.skipif(ACCELERATOR is None, reason="needs a GPU or an NPU")
LOCAL_LAYERS = """
    --transformer-impl local --use-cpu-initialization --no-rope-fusion --no-persist-layer-norm
    --no-gradient-accumulation-fusion --no-masked-softmax-fusion
"""


def test_the_script_matches_one_cpu_rank(tmp_path):
    skip_without_devices(ACCELERATOR.type, 4)
    flags, log = f"{SFT} --train-iters 3 --global-batch-size 4", tmp_path / "log"
    planned = f"--dhp --dhp-max-tokens-per-rank 20 --dhp-step-log {log} --overlap-grad-reduce"
    run = train(4, f"{flags} {LOCAL_LAYERS} {planned}", observer=share_gpus)
    assert "attention kernel: cpu" not in run.output
    assert_same_steps(run, baseline(flags), [1, 2, 3])
    batches = [batch for line in log.read_text().splitlines() for batch in json.loads(line)["micro_batches"]]
    assert any(len(group["ranks"]) > 1 for batch in batches for group in batch)
