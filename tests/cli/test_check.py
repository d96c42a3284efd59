import dataclasses
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from megatron_dhp import DHPConfig
from megatron_dhp.cli import main
from megatron_dhp.recipes.files import shipped_recipes
from megatron_dhp.recipes.keys import known_keys

ROOT = Path(__file__).parents[2]
MODELS = ["qwen3-vl-2b", "qwen3-vl-4b", "qwen3-vl-8b", "internvl3-2b", "internvl3-8b", "long-context-sft"]
TRAP = "model:\n  context_parallel_size: 4\n  cp_comm_type: a2a+p2p\n"


def check(*recipes, flags=()):
    return main(["check", *(f"--dhp-config={name}" for name in recipes), *map(str, flags)])


def test_every_shipped_recipe_passes_alone_and_is_documented():
    assert {*MODELS, "demo", "static-a2a-p2p"} < shipped_recipes().keys()
    for name in shipped_recipes():
        assert check(name) == 0
        assert f"`{name}`" in (ROOT / "docs/recipes.md").read_text()


@pytest.mark.parametrize("model", MODELS)
def test_every_model_passes_on_every_cluster(model):
    for ranks in (8, 16, 32, 64):
        assert check(model, f"cluster-{ranks}", flags=["--world-size", ranks]) == 0
        assert check(model, f"cluster-{ranks}", "ascend-910b", flags=["--world-size", ranks]) == 0


@pytest.mark.parametrize(
    "name", [name for name in shipped_recipes() if name.startswith(("qwen3.5", "qwen3-vl-30b", "qwen2"))]
)
def test_a_recipe_agrees_with_its_preset_on_the_devices_that_it_asks_for(name, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    fewest = re.search(r"(\d+) or more", Path(shipped_recipes()[name]).read_text())[1]
    assert check(name, flags=["--world-size", fewest]) == 0
    assert "not checked" not in capsys.readouterr().out


def test_the_rules_see_a_recipes_heads(capsys):
    assert check("qwen3-vl-8b", "static-a2a-p2p", flags=["--world-size", 16]) == 0
    assert check("internvl3-2b", "static-a2a-p2p") == 2
    assert re.search(r"2 KV heads.*static-a2a-p2p.yaml:\d+", capsys.readouterr().err, re.DOTALL)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model:\n\n  context_paralel_size: 2\n", r":3: unknown key .*nearest is model.context_parallel_size"),
        ("dhp:\n  enable: true\n", r":2: unknown key dhp.enable; the nearest is dhp.enabled"),
        ("modle:\n  seq_length: 8\n", r":2: unknown key .*nearest is model.seq_length"),
        ("train:\n  lr: 0.1\n", r":2: unknown key .*nearest is optimizer.lr"),
        ("dhp: true\n", r":1: dhp is a section"),
        ("dhp:\n  enabled: 'false'\n", r":2: dhp.enabled is 'false': give true or false"),
        ("dhp:\n  enabled:\n", r":2: dhp.enabled is empty: give true or false"),
        ("dhp:\n  max_tokens_per_rank: -4\n", r":2: dhp.max_tokens_per_rank is -4: give a whole number from 1"),
        ("dhp:\n  solver: best\n", r":2: dhp.solver is 'best': give one of default"),
        ("train:\n  train_iters: 2.5\n", r":2: .*give a whole number"),
        ("train:\n  train_iters: true\n", r":2: .*give a whole number"),
        ("optimizer:\n  lr: .nan\n", r":2: .*give a number"),
        ("model:\n  hierarchical_context_parallel_sizes: 2, 2\n", r":2: .*a list in brackets"),
        ("model:\n  seq_length: 8\ndataset:\n  seq_length: 16\n", r":4: .*:2\), and both are one setting"),
        ("model:\n  gated_linear_unit: true\n", r":2: .*give true and silu"),
        ("vlm:\n  video_fps: 0\n", r":2: vlm.video_fps is 0: give a number from"),
        ("dhp: {enabled: true}\nddp:\n  use_megatron_fsdp: true\n", r"cannot be used with --dhp.*:3\)"),
        ("dhp: {enabled: true}\nmodel: {num_moe_experts: 2, moe_token_dispatcher_type: flex}", r"use alltoall.*:2\)"),
        ("checkpoint:\n  save: ${oc.env:HOME}\n", r":2: .*do not expand"),
        ("dataset:\n  data_path: ['${DATA}/a']\n", r":2: .*do not expand"),
        ("model: &m\n  inner: *m\n", r"contains itself"),
        (
            "dhp:\n  static_degree: 2\n",
            r"set --dhp-solver to static.*--dhp-static-degree is set by dhp.static_degree .*:2\)",
        ),
        ("model:\n  cp_comm_type: '{dhp}'\n", r"is '{dhp}', an unknown type.*:2\)"),
        ("model:\n  num_query_groups: 1e18\n", r":2: .*give a whole number from 0 to 2147483647"),
        (f"optimizer:\n  lr: {10**99}\n", r":2: .*give a number from 0 to 1e\+30"),
        ("vlm:\n  video_max_pixels: 1e400\n", r":2: vlm.video_max_pixels is inf"),
        (
            "model:\n  num_layers: [&a0 [1]" + "".join(f", &a{n + 1} [{f'*a{n},' * 10}]" for n in range(9)) + "]",
            "100,000 values",
        ),
        ("version: 2\n", r":1: version is 2"),
        ("version: '1'\nmodle: 1\n", r":2: unknown key"),
        ("# nothing\n", r"is empty"),
        ("- a\n", r"a recipe has sections"),
        ("dhp: !!python/object/apply:os.getpid []\n", r":1: not valid YAML"),
        (TRAP, r"is not set.*:3\)"),
        ("model:\n  num_layers: 2\n  cp_comm_type: [p2p, a2a+p2p]\n", r"is not set.*:3\)"),
    ],
)
def test_a_bad_recipe_is_refused_with_its_place(recipe, capsys, text, message):
    assert check(path := recipe(text)) == 2
    error = capsys.readouterr().err
    assert path in error and re.search(message, error, re.DOTALL), error


QWEN3 = {"model_type": "qwen3", "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
MOE = {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2}


@pytest.mark.parametrize(
    ("changes", "flags", "message"),
    [
        ({}, "--dhp --dhp-a2a-size 2 --num-layers 2", None),
        ({}, "--dhp-solver paper", "but --dhp is not given"),
        ({}, "--dhp-config model.freeze_language_model=true", "leaves nothing of the text model"),
        ({"model_type": "qwen3_omni_moe"}, "", "which no family trains"),
        ({"kv_lora_rank": 8}, "", "multi-latent attention"),
        (MOE, "--expert-model-parallel-size 2 --world-size 4 --micro-batch-size 2 --moe-aux-loss-coeff 0.1", None),
        (MOE, "--expert-model-parallel-size 3", "does not divide the 4 experts"),
        (MOE, "--expert-model-parallel-size 4 --world-size 6", "6 ranks cannot be divided"),
        ({}, "--expert-model-parallel-size 2", "has no experts"),
        ({"model_type": "qwen3_5_text", "linear_num_key_heads": 3}, "--tensor-model-parallel-size 2", "3 key heads"),
        ({}, "--dhp --dhp-a2a-size 4", "the 2 KV heads"),
        ({}, "--attention-dropout 0.1", "set it to 0"),
        ({}, "--dhp-config qwen3-vl-8b", "--num-layers is 36, but the checkpoint in --hf-model has 2"),
    ],
)
def test_a_checkpoint_is_judged_as_in_training(tmp_path, capsys, changes, flags, message):
    (tmp_path / "config.json").write_text(json.dumps(QWEN3 | changes))
    assert check(flags=["--hf-model", tmp_path, *flags.split()]) == (2 if message else 0)
    assert (message or "") in capsys.readouterr().err


def test_shipped_models_need_no_download_and_one_out_of_reach_is_said_to_be_unchecked(monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert [check(model) for model in MODELS] == [0] * len(MODELS)
    assert "not checked" not in capsys.readouterr().out
    assert check(f"model.hf_model_id={tmp_path}/on-the-cluster") == 0
    assert "not checked: the model's family" in capsys.readouterr().out


def test_a_misspelt_name_gets_the_nearest(capsys):
    assert check("qwen3vl-8b") == 2
    assert "did you mean 'qwen3-vl-8b'" in capsys.readouterr().err


def test_the_trap_is_refused_without_asserts_or_megatron(recipe):
    code = "import sys; from megatron_dhp.cli import main; print(main(sys.argv[1:]), 'torch' in sys.modules)"
    command = [sys.executable, "-O", "-c", code, "check", "--dhp-config", recipe(TRAP)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.stdout.split() == ["2", "False"] and "broken gradients" in done.stderr


def test_every_dhp_setting_has_a_key_and_the_docs_list_the_others():
    assert {f"dhp.{field.name}" for field in dataclasses.fields(DHPConfig)} < known_keys().keys()
    page = (ROOT / "docs/recipes.md").read_text()
    assert [key for key in known_keys() if key.startswith("vlm.") and f"`{key[4:]}`" not in page] == []


def test_gpt_oss_passes_unless_it_is_in_fp8(capsys):
    flags = "--world-size 8 --num-layers 24 --num-attention-heads 64 --group-query-attention --num-query-groups 8"
    flags += " --window-size 127,0 --window-attn-skip-freq 2 --softmax-type learnable --quick-geglu --num-experts 4"
    flags += " --moe-aux-loss-coeff 1e-3 --moe-z-loss-coeff 1e-3 --recompute-activations --dhp --attention-dropout 0"
    assert check(flags=flags.split()) == 0
    assert check(flags=[*flags.split(), "--fp8-format", "hybrid"]) == 2 and "fp8" in capsys.readouterr().err
