"""Wrote `files/` with release 0.1.0 (commit 47e8978). They are never written again: a new format gets new files.

Copy this folder into the tests of that commit, and run `python -m tests.released.write FOLDER` there.
"""

import dataclasses
import importlib
import json
import multiprocessing
import os
import re
import shutil
import sys
import tarfile
from pathlib import Path

import yaml

from tests.released import runs
from tests.released.runs import FAMILIES, NORTH, SOUTH, command, train

VLM = "megatron_dhp.pretrain_vlm"
RECIPE = """\
version: 1
mixed_precision: fp32
model:
  freeze_vision_projection: false
train:
  global_batch_size: 4
optimizer:
  weight_decay: 1e-1
dataset:
  num_workers: 1
rng:
  seed: 7
dhp:
  enabled: true
  solver: default
vlm:
  video_max_frames: 4
"""
COST = {
    "seconds_per_micro_batch": 0.02,
    "seconds_per_token": 9e-5,
    "seconds_per_token_squared": 2e-9,
    "seconds_per_hop": 0.003,
    "ring_bytes_per_token": 442368,
    "a2a_bytes_per_token": 1474560,
    "bytes_per_second_within_node": 3e11,
    "bytes_per_second_between_nodes": 4.5e10,
}
PROBLEM = {"ranks": 6, "ranks_per_node": 4, "max_tokens_per_rank": 8192, "kv_heads": 8, "cost": COST}
STEPS = [[[30000, 29000], [9000, 0], [700, 512, 2048]], [[12000], [11000], [300]]]
LINK = {"bytes_per_second": 1.2e9, "latency_seconds": 0.005}
SITES = [
    {"name": "north", "gpus": 4, "bytes_per_second": 1e11, "link_to_next": LINK},
    {"name": "south", "gpus": 6, "speed": 0.5, "bytes_per_second": 2.5e10, "memory_bytes": 2.4e10},
]
LAYERS = [{"seconds": 0.12, "output_bytes": 3.4e7, "parameter_bytes": 4e8, "count": 8}]


def edit(path, change):
    document = json.loads(Path(path).read_text())
    change(document)
    Path(path).write_text(json.dumps(document, indent=2) + "\n")


def write_models():
    """The demo's models, made smaller still."""
    from megatron_dhp.demo.tiny import write_tiny_model

    text = dict(num_hidden_layers=2, hidden_size=8, intermediate_size=8, num_attention_heads=2, num_key_value_heads=1)
    tower = dict(hidden_size=8, intermediate_size=8)
    towers = {
        "qwen3_vl": dict(tower, depth=1, deepstack_visual_indexes=[0], out_hidden_size=8, num_position_embeddings=16),
        "internvl": dict(tower, num_hidden_layers=1, image_size=[32, 32], patch_size=[4, 4]),
    }
    towers["qwen3_vl"]["patch_size"] = 4
    pixels = {
        "qwen3_vl": {"patch_size": 4, "size": {"shortest_edge": 16 * 16, "longest_edge": 48 * 48}},
        "internvl": {"size": {"height": 32, "width": 32}},
    }
    for family in FAMILIES:
        write_tiny_model(family, family, tied_embeddings=family == "qwen3_vl")
        edit(f"{family}/config.json", lambda config: config["text_config"].update(text))
        edit(f"{family}/config.json", lambda config, new=towers[family]: config["vision_config"].update(new))
        for name in ("preprocessor_config.json", "video_preprocessor_config.json"):
            edit(f"{family}/{name}", lambda settings, new=pixels[family]: settings.update(new))


def write_data():
    import av
    import PIL

    from megatron_dhp.data.corpus import open_corpus
    from megatron_dhp.data.processors import load_processor
    from megatron_dhp.data.settings import DataSettings
    from megatron_dhp.demo.clips import write_demo_data

    write_demo_data("data", 6, mix=[("text", 0, 0), ("image", 0, 0), ("video", 1, 3)], clip_sizes=[(64, 64)])
    runs.fix_times_and_modes("data")
    command(runs.INDEX)
    settings = DataSettings(index_cache="index")
    corpus = open_corpus([(1.0, runs.INDEXED_MANIFEST)], load_processor("qwen3_vl", settings), settings)
    sizes = corpus.sizes(corpus.order(0, 6, seed=1)).tolist()
    return {"decoders": {"av": av.__version__, "PIL": PIL.__version__}, "sizes": sizes}


def write_vlm_checkpoint(family):
    """Gives the steps that an unbroken run took after it, and the digest of its export."""
    saved = Path(f"{family}-checkpoint")
    steps, _ = train(VLM, runs.vlm_flags(family), 2)
    os.replace("trained.jsonl", "steps.jsonl")
    train(VLM, f"{runs.vlm_flags(family)} --save {saved} --save-interval 2 --exit-interval 2", 2)
    edit(saved / "megatron_dhp.json", lambda note: note.update(hf_model=family))  # it was an absolute path
    command(f"export {saved} --output exported --dtype float32")
    digest = runs.weights_digest("exported")
    shutil.rmtree("exported")
    return {"steps": steps[2:], "export": digest}


def write_loader_checkpoint():
    """Skipping the last two steps leaves `dhp_loader.json` with items to pass over."""
    skipping = "--train-iters 3 --iterations-to-skip 2 3 --save counting --save-interval 100"
    train("megatron_dhp.launch", f"{runs.COUNTING_SCRIPT} {skipping}")
    os.remove("trained.jsonl")
    return train("megatron_dhp.launch", runs.RESUME_COUNTING)[0]


def write_bridge_config():
    importlib.import_module("tests.bridge.stand_ins").import_bridge()
    from megatron_dhp.bridge import enable
    from tests.bridge.jobs import bridges_own_dataset, tiny_config

    config = tiny_config("gpt")
    config.dataset = bridges_own_dataset("mock")
    enable(config, "dhp.solver=static", "dhp.static_degree=2", "dhp.max_tokens_per_rank=64").to_yaml("run_config.yaml")


def write_plans():
    Path("problem.json").write_text(json.dumps(PROBLEM | {"steps": STEPS}))
    command("plan problem.json --output plans.json")

    Path("pipeline").mkdir()
    model = {"version": 1, "micro_batches": 32, "layers": LAYERS}
    documents = {"problem": model | {"sites": SITES}, "model": model | {"sites": ["north", "south"]}}
    for name, document in (documents | {site["name"]: site for site in SITES}).items():
        Path(f"pipeline/{name}.yaml").write_text(yaml.safe_dump(document))
    Path("pipeline/plan.json").write_text(command("pipeline plan pipeline/problem.yaml --json"))
    summary = "--summary pipeline/to-south.json"
    command(f"pipeline forward {NORTH} -o pipeline/to-south.json")
    command(f"pipeline forward {SOUTH} {summary} -o pipeline/best.json")
    command(f"pipeline backtrack {SOUTH} {summary} --cut pipeline/best.json -o pipeline/to-north.json")


def released_names():
    import argparse

    from megatron_dhp.hosts.vlm.arguments import add_vlm_arguments

    from megatron_dhp import DHPConfig
    from megatron_dhp.cli import COMMANDS
    from megatron_dhp.config import add_dhp_arguments
    from megatron_dhp.data.settings import DataSettings
    from megatron_dhp.recipes.files import shipped_recipes
    from megatron_dhp.recipes.keys import known_keys

    def flags(text):
        return " ".join(re.findall(r"(?:^  |^  -\w(?: \S+)?, )(--[\w-]+)", text, re.MULTILINE))

    commands = [*COMMANDS, "pipeline plan", "pipeline forward", "pipeline backtrack"]
    helps = {name: command(f"{name} --help").partition("Megatron's flags that bear")[0] for name in commands}
    training = add_vlm_arguments(add_dhp_arguments(argparse.ArgumentParser())).format_help()
    return {
        "commands": {name: flags(text) for name, text in helps.items()},
        "training_flags": f"{flags(training)} --dhp-config",
        "DHPConfig": dataclasses.asdict(DHPConfig()),
        "DataSettings": " ".join(dataclasses.asdict(DataSettings())),
        "recipes": " ".join(shipped_recipes()),
        "recipe_keys": " ".join(known_keys()),
    }


def anonymous(entry):
    entry.uid = entry.gid = entry.mtime = 0
    entry.uname = entry.gname = ""
    return entry


def main(folder):
    os.makedirs(folder)
    os.chdir(folder)
    Path("recipe.yaml").write_text(RECIPE)
    write_models()
    write_plans()
    expected = {"index": write_data(), **{family: write_vlm_checkpoint(family) for family in FAMILIES}}
    train(VLM, f"{runs.vlm_flags('qwen3_vl')} --dhp-calibrate-only --dhp-profile profile.json")
    expected["counting"] = write_loader_checkpoint()
    bridge = multiprocessing.get_context("spawn").Process(target=write_bridge_config)
    bridge.start()
    bridge.join()
    Path("expected.json").write_text(json.dumps(expected) + "\n")
    Path("names.yaml").write_text(yaml.safe_dump(released_names(), width=110))

    with tarfile.open("checkpoints.tar.xz", "w:xz") as archive:
        for name in ("counting", "counting-loader", *(f"{family}-checkpoint" for family in FAMILIES)):
            archive.add(name, filter=anonymous)
            shutil.rmtree(name)
    shutil.rmtree("data/.dhp-index")
    for path in ("trained.jsonl", *Path("index").glob("*.lock")):
        os.remove(path)


if __name__ == "__main__":
    main(sys.argv[1])
