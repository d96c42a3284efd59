"""Every shipped script and recipe, through the real entry points, on every supported release of megatron-core."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from torch.distributed.run import get_args_parser

from megatron_dhp.cli import main
from megatron_dhp.demo.tiny import write_tiny_model

ROOT = Path(__file__).parents[2]
OTHER_CORES = os.environ.get("MEGATRON_DHP_CORES")
CORES = sorted(Path(OTHER_CORES).iterdir()) if OTHER_CORES else []
SCRIPTS = sorted(path.name for path in (ROOT / "scripts/examples").glob("*.sh"))
RECIPES = {path.stem: yaml.safe_load(path.read_text()) for path in sorted((ROOT / "configs").glob("*.yaml"))}
STAND_INS = {
    "torchrun": 'printf "%s\\0" "$@" > words',
    "srun": 'shift; exec "$@"',
    "scontrol": "echo node1; echo node2",
    "megatron-dhp": f'exec "{sys.executable}" -m megatron_dhp "$@"',
}
CLUSTER = {"NODES": "4", "SLURM_JOB_NUM_NODES": "8", "SLURM_JOB_NODELIST": "node[1-8]", "SLURM_JOB_ID": "1"}
DATA, OWN_FLAGS = "my data.jsonl", ["--lr", "0.5"]


def model_flags(folder, recipe):
    """In place of the published checkpoint, a narrow one with the counts of layers and heads that the recipe states."""
    stated = RECIPES[recipe]["model"]
    family = "internvl" if "InternVL" in stated.get("hf_model_id", "") else "qwen3_vl"
    experts = stated.get("expert_model_parallel_size")
    model = write_tiny_model(folder / recipe, "qwen3_vl_moe" if experts else family)
    config = json.loads((model / "config.json").read_text())
    if experts:
        config["text_config"]["num_experts"] = experts
    keys = {"num_layers": "num_hidden_layers", "num_query_groups": "num_key_value_heads"}
    for key in stated.keys() & {*keys, "num_attention_heads"}:
        config["text_config"][keys.get(key, key)] = stated[key]
    (model / "config.json").write_text(json.dumps(config))
    return ["--hf-model", str(model), "--random-init"]


def script_job(folder, name):
    """What the script would have torchrun start."""
    text = name == "text-sft.sh"
    words = [ROOT / "tests/hosts/megatron_lm", "tokenizer"] if text else []
    words += [DATA, "my run", *OWN_FLAGS, *([] if text else model_flags(folder, "qwen3-vl-8b"))]
    environment = os.environ | CLUSTER | {"PATH": f"{folder}/bin:{os.environ['PATH']}"}
    subprocess.run([ROOT / "scripts/examples" / name, *words], cwd=folder, env=environment, check=True, timeout=60)
    launch = get_args_parser().parse_args((folder / "words").read_text().split("\0")[:-1])
    assert launch.module
    count = int(launch.nnodes.partition(":")[0]) * int(launch.nproc_per_node)
    return {"words": [launch.training_script, *launch.training_script_args], "ranks": count}


def recipe_job(folder, name):
    """A recipe that describes no model is given after one that does."""
    model = name if name == "demo" or "num_layers" in RECIPES[name].get("model", {}) else "qwen3-vl-8b"
    words = ["--dhp-config", model, "--dhp-config", name, "--data-path", DATA, *OWN_FLAGS]
    if model == "long-context-sft":
        script = str(ROOT / "tests/hosts/megatron_lm/pretrain_gpt.py")
        words = ["megatron_dhp.launch", script, *words, "--tokenizer-type", "NullTokenizer", "--vocab-size", "63"]
    else:
        words = ["megatron_dhp.pretrain_vlm", *words, "--train-iters", "9", *model_flags(folder, model)]
    count = int(name.removeprefix("cluster-")) if name.startswith("cluster-") else 4 if name == "demo" else 16
    if experts := RECIPES[name].get("model", {}).get("expert_model_parallel_size"):
        count = 2 * experts * RECIPES[name]["model"].get("pipeline_model_parallel_size", 1)
    return {"words": words, "ranks": count}


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    (folder / "bin").mkdir()
    for name, body in STAND_INS.items():
        (folder / "bin" / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / "bin" / name).chmod(0o755)
    (folder / DATA).write_text("")
    jobs = {name: script_job(folder, name) for name in SCRIPTS} | {name: recipe_job(folder, name) for name in RECIPES}
    (folder / "jobs.json").write_text(json.dumps(jobs))
    command = [sys.executable, "-m", "tests.floors.start_jobs", "jobs.json", *CORES]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stderr[-3000:]
    results = json.loads(done.stdout)
    assert results.keys() >= {core.name for core in CORES} and "error" not in results, results.get("error")
    return jobs, results


@pytest.mark.parametrize("name", [*SCRIPTS, *RECIPES])
def test_every_release_accepts_the_flags(started, name):
    jobs, results = started
    for version, outcomes in results.items():
        got = outcomes[name]
        assert "error" not in got, f"megatron-core {version}: {got['error']}"
        assert (got["data_path"], got["lr"], got["world_size"], got["dhp"]) == ([DATA], 0.5, jobs[name]["ranks"], True)
        if name in SCRIPTS or name.startswith("cluster-"):
            assert got["global_batch_size"] == 8 * got["world_size"]


@pytest.mark.parametrize("name", SCRIPTS)
def test_check_accepts_a_scripts_flags(started, name):
    job = started[0][name]
    flags = job["words"][job["words"].index("--dhp-config") :]
    assert main(["check", "--world-size", str(job["ranks"]), *flags]) == 0
