"""The demo and the guide, as a user runs them: real processes under torchrun."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from megatron_dhp.cli import main
from megatron_dhp.demo.job import demo_flags
from megatron_dhp.local_ranks import reserved_port
from tests import ranks
from tests.finetune.jobs import PP2, TP2, assert_same_training, train

ROOT = Path(__file__).parents[2]
ENVIRONMENT = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
ENVIRONMENT["CUDA_VISIBLE_DEVICES"] = ""
DEMO = [sys.executable, "-m", "megatron_dhp", "demo"]


def steps_in(folder):
    return [json.loads(line) for line in (folder / "steps.jsonl").read_text().splitlines()]


def test_the_default_demo_learns_with_groups_of_three(tmp_path):
    with ranks.one_job_at_a_time():
        done = subprocess.run(DEMO, cwd=tmp_path, env=ENVIRONMENT, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    steps = steps_in(tmp_path / "dhp-demo")
    assert all({"step", "loss", "grad_norm", "seconds", "micro_batches"} <= step.keys() for step in steps)
    assert steps[-1]["loss"] < 0.7 * steps[0]["loss"]
    assert any(len(group["ranks"]) == 3 for step in steps for batch in step["micro_batches"] for group in batch)
    assert "[dhp] pool: 4 ranks" in done.stdout

    other = train(4, demo_flags(tmp_path / "other", 4, 3, None, [*map(str, TP2 + PP2), "--dhp-cpu"]))
    assert_same_training(other.steps, steps[:3])
    assert main(["report", str(tmp_path / "dhp-demo")]) == 0


def descendants(pid):
    children = [
        int(child) for task in Path(f"/proc/{pid}/task").glob("*/children") for child in task.read_text().split()
    ]
    return {child: descendants(child) for child in children}


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.skipif(not Path(f"/proc/self/task/{os.getpid()}/children").exists(), reason="cannot list children")
def test_a_killed_rank_ends_the_job_and_the_checkpoint_resumes(tmp_path):
    extra = ["--video-max-frames", "8", "--dhp-cpu"]
    saving = ["--save", str(tmp_path / "saved"), "--save-interval", "2"]
    command = [*DEMO, "--ranks", "2", "--steps", "1000", "--output", tmp_path, "--", *extra, *saving]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with ranks.one_job_at_a_time(), subprocess.Popen(command, env=ENVIRONMENT, text=True, **pipes) as demo:
        try:
            assert any("[dhp] step 3 " in line for line in demo.stdout), demo.stderr.read()
            (job,) = descendants(demo.pid).values()
            processes = [*job, *(worker for workers in job.values() for worker in workers)]
            os.kill(processes[1], signal.SIGKILL)
            _, errors = demo.communicate(timeout=60)
        finally:
            demo.terminate()
    assert demo.returncode != 0 and "SIGKILL" in errors, errors
    deadline = time.monotonic() + 10
    while any(map(is_running, processes)) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert len(processes) >= 4 and not any(map(is_running, processes))

    before = steps_in(tmp_path)
    resumed = train(2, demo_flags(tmp_path, 2, 3, None, [*extra, "--load", saving[1], "--ckpt-step", "2"]))
    assert "[dhp] step 2 " not in resumed.output
    assert [step["loss"] for step in resumed.steps] == [step["loss"] for step in before[:3]]


def test_the_fine_tuning_guide(checkpoint, manifest, tmp_path):
    videos = tmp_path / "my videos"
    videos.mkdir()
    for clip in sorted(manifest.parent.glob("media/*.mp4"), key=lambda path: path.stat().st_size)[:6]:
        shutil.copy(clip, videos)
        (videos / clip.name).with_suffix(".txt").write_text("A ball moves.\n")
    settings, *commands = re.findall(r"```bash\n(.*?)```", (ROOT / "docs/fine-tuning.md").read_text(), re.DOTALL)
    ours = {"MODEL": str(checkpoint()), "VIDEOS": str(videos), "RANKS": "2", "BATCH": "4", "EPOCHS": "2"}
    assert set(re.findall(r"(\w+)=", settings)) == set(ours)
    with ranks.one_job_at_a_time(), reserved_port() as port:
        environment = {**ENVIRONMENT, **ours, "PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": str(port)}
        script = ["bash", "-euc", "\n".join(commands)]
        done = subprocess.run(script, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-3000:]
    console = [*done.stdout[done.stdout.index("\nmodel ") :].splitlines(), *done.stderr.splitlines()]
    assert "step 4/4 | epoch 2.00" in done.stdout and len(console) < 40, console
    assert "Qwen3VLForConditionalGeneration torch.bfloat16" in done.stdout
    before, after = (load_file(folder / "model.safetensors") for folder in (checkpoint(), tmp_path / "tuned"))
    changed = {name for name in before if not torch.equal(before[name].bfloat16(), after[name])}
    assert any("language_model" in name for name in changed) and not any(".blocks." in name for name in changed)
