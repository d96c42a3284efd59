"""A program that follows the manual of release 0.1.0 finds every name that it uses."""

import dataclasses
import importlib
import importlib.util
import inspect
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from megatron_dhp import DHPConfig, DHPError
from tests import ranks
from tests.released.runs import FILES, command, run_module

ROOT = Path(__file__).parents[2]
RELEASED = yaml.safe_load((FILES / "names.yaml").read_text())
COST = """seconds_per_micro_batch seconds_per_sample seconds_per_token seconds_per_vision_token seconds_per_patch
    patches_per_frame seconds_per_token_squared seconds_per_hop ring_bytes_per_token ring_overlap a2a_bytes_per_token
    bytes_per_second_within_node bytes_per_second_between_nodes seconds_per_step tokens_per_patch"""
PROBLEM = """ranks max_tokens_per_rank kv_heads cost node_of pipeline_stages virtual_stages micro_batch_multiple
    lock_step sync_ends pack_multiple max_a2a fixed_a2a static_degree"""

# By module: each name with the parameters that the manual shows. Those after a * it gives by keyword only.
CALLS = {
    "": {
        "install": "* adapter cost",
        "uninstall": "",
        "validate": "",
        "DHPConfig": f"* {' '.join(RELEASED['DHPConfig'])}",
        "Frame": "start tokens patches shape",
        "LoadedSample": "columns frames pixels name",
        "megatron_samples": "",
        "place_features": "features route group",
        "stock_attention": "",
    },
    ".bridge": {"enable": "config * adapter", "load_config": "path", "install": "", "uninstall": ""},
    ".planner": {
        "solve": "problem sizes solver names",
        "Problem": f"* {PROBLEM}",
        "Problem.allowed_shapes": "self",
        "Problem.min_degree": "self size",
        "Problem.fits": "self size",
        "Problem.longest_sample": "self",
        "Problem.to_json": "self",
        "Problem.from_json": "",
        "Plan.digest": "self",
        "Plan.groups": "self",
        "Plan.group_of": "self rank micro_batch",
        "Plan.to_json": "self",
        "Plan.from_json": "",
        "Group": "* ranks a2a samples",
        "SampleSize": "tokens vision_tokens patches",
        "CostModel": f"* {COST}",
        "ModelShape": "* layers hidden ffn_hidden heads kv_heads head_dim vocab",
        "VisionShape": "",
        "check_fit": "problem sizes",
        "check_plan": "problem sizes plan",
        "step_seconds": "problem sizes plan",
        "group_seconds": "problem sizes group",
        "bound_seconds": "problem sizes",
        "smallest_budget": "size degree",
        "estimate_cost": "shape device",
        "activation_bytes_per_token": "",
        "match_device": "",
    },
    ".pipeline": {
        "load_problem": "",
        "parse_problem": "",
        "plan_pipeline": "problem * megatron",
        "PipelinePlan.megatron_flags": "self",
        "PipelinePlan.to_json": "self",
        "Stage": "* site first_layer last_layer replicas compute_seconds communication_seconds memory_bytes",
    },
    ".runtime.attention": {"AttentionPack": "layout group", "packed_attention": "* kernel"},
    ".runtime.groups": {"RankPool.create": "* device", "RankPool.view": "* a2a"},
    ".runtime.kernels": {"select_kernel": "* device dtype head_dim deterministic"},
    ".runtime.layout": {"PackLayout": "* degree index", "PackLayout.source": "self"},
    ".data.corpus": {"open_corpus": ""},
    ".data.processors": {"load_processor": ""},
    ".data.settings": {"DataSettings": f"* {RELEASED['DataSettings']}"},
    ".demo.tiny": {"write_tiny_model": "folder family * weights"},
    ".demo.clips": {"write_demo_data": "folder"},
    ".launch": {"divert_vlm": ""},
}


def listed_flags(text):
    return set(re.findall(r"--[\w-]+", text))


@pytest.mark.parametrize("module", CALLS)
def test_names_keep_their_parameters(module):
    for name, shown in CALLS[module].items():
        found = importlib.import_module(f"megatron_dhp{module}")
        for part in name.split("."):
            found = getattr(found, part)
        in_order, _, by_keyword = (words.split() for words in shown.partition("*"))
        parameters = list(inspect.signature(found).parameters)
        assert parameters[: len(in_order)] == in_order and not set(by_keyword) - set(parameters), name


def test_tables_and_defaults_keep_their_entries():
    import megatron_dhp
    from megatron_dhp import planner

    assert set(megatron_dhp.__all__) >= {*CALLS[""], "DHPError"} and issubclass(megatron_dhp.DHPError, Exception)
    assert set(planner.SOLVERS) >= {"default", "paper", "static"}
    assert set(planner.DEVICES) >= {"b200", "h200", "h100", "h800", "h20", "a100", "a800", "l40s", "910b", "cpu"}
    assert {name: getattr(DHPConfig(), name) for name in RELEASED["DHPConfig"]} == RELEASED["DHPConfig"]
    cost = planner.estimate_cost(
        planner.ModelShape(**dict.fromkeys(CALLS[".planner"]["ModelShape"].split()[1:], 8)), "cpu"
    )
    assert dataclasses.replace(cost, tokens_per_patch=0.25).tokens_per_patch == 0.25


def test_the_data_objects_keep_their_members(tmp_path):
    import torch

    from megatron_dhp.data.corpus import open_corpus
    from megatron_dhp.data.processors import load_processor
    from megatron_dhp.data.settings import DataSettings

    settings = DataSettings(video_fps=1, bad_samples="skip", index_cache=str(tmp_path))
    processor = load_processor(str(FILES / "qwen3_vl"), settings)
    corpus = open_corpus([(1.0, str(FILES / "data/train.jsonl"))], processor, settings)
    batch = corpus.order(0, 16, seed=1234)
    sizes = corpus.sizes(batch)
    assert sizes.shape == (16, 3)
    number, (tokens, _, patches) = batch[sizes[:, 2].argmax()], sizes[sizes[:, 2].argmax()]
    sample = corpus.sample(number)
    assert len(sample.tokens) == len(sample.supervised) == sample.positions.shape[-1] == tokens
    pixels = corpus.decode(number, range(len(sample.frames)))
    assert sum(len(processor.normalize(torch.from_numpy(frame)[None], torch.float32)) for frame in pixels) == patches


@pytest.mark.parametrize("name", RELEASED["commands"])
def test_commands_keep_their_flags(name):
    assert not set(RELEASED["commands"][name].split()) - listed_flags(command(f"{name} --help"))


def test_training_keeps_its_flags(tmp_path):
    (outcome,) = ranks.launch(run_module, 1, "megatron_dhp.pretrain_vlm", "--help-all", tmp_path)
    assert not outcome.error and not set(RELEASED["training_flags"].split()) - listed_flags(outcome.output)


def test_recipes_keep_their_keys(tmp_path):
    """An unknown key is refused whatever its value. Null suits every key outside the dhp section."""
    recipe = {"dhp": RELEASED["DHPConfig"], "mixed_precision": None}
    for section, _, key in (key.partition(".") for key in RELEASED["recipe_keys"].split() if "." in key):
        recipe.setdefault(section, {}).setdefault(key, None)
    (tmp_path / "all.yaml").write_text(yaml.safe_dump(recipe))
    assert command(f"check --dhp-config {tmp_path}/all.yaml").startswith("ok")


@pytest.mark.parametrize("name", RELEASED["recipes"].split())
def test_recipes_keep_their_names(name):
    assert command(f"check --dhp-config {name}").startswith("ok")


def test_the_entry_points_are_there():
    for module in ("__main__", "launch", "pretrain_vlm"):
        assert importlib.util.find_spec(f"megatron_dhp.{module}")
    assert (ROOT / "scripts/pretrain_vlm.py").is_file()


@pytest.mark.parametrize("variable", ["MEGATRON_DHP_P2P", "MEGATRON_DHP_HCCL_BUFFER_MB"])
def test_the_variables_are_read(variable, monkeypatch):
    from megatron_dhp.runtime import transport

    monkeypatch.setenv(variable, "nonsense")
    monkeypatch.setattr(transport.dist, "get_rank", int)
    with pytest.raises(DHPError, match=f"{variable}='nonsense'"):
        if "HCCL" in variable:
            transport.Communicator.create([0, 1], SimpleNamespace(type="npu"), None)
        else:
            transport.Communicator(None, None)
