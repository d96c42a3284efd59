"""Which modules LoRA adapts, which checkpoints a run may go on from, and what `export` makes of adapters."""

import json
import shutil
from argparse import Namespace
from dataclasses import replace
from functools import cache

import pytest
import torch
import torch.distributed.checkpoint as dcp
from PIL import Image
from safetensors.torch import load_file, save_file

from megatron_dhp.cli import main
from megatron_dhp.config.lora import LoRASettings
from megatron_dhp.demo.tiny import write_tiny_model
from megatron_dhp.errors import DHPError
from megatron_dhp.finetune.origin import refuse_another_model
from megatron_dhp.models.adapter import choose_adapters
from megatron_dhp.models.description import ModelDescription
from megatron_dhp.models.origin import Origin
from megatron_dhp.models.sources import StoredWeights
from tests.finetune.reference import corpus_of, load_model, model_inputs

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return cache(lambda family: write_tiny_model(tmp_path_factory.mktemp(family), family, weights=True))


def lora_for(folder, **settings):
    description = ModelDescription.load(folder)
    return choose_adapters(
        LoRASettings(**{"rank": 2} | settings), description, StoredWeights(description).fingerprint()
    )


def save_run(base, folder, **settings):
    """A checkpoint of random adapters, with a changed tower if the settings train it."""
    lora, description, tensors = lora_for(base, **settings), ModelDescription.load(base), {}
    torch.manual_seed(0)
    for module in lora.modules:
        outputs, inputs = description.shapes[f"{module}.weight"]
        tensors[f"adapters.{module}.A"], tensors[f"adapters.{module}.B"] = (
            torch.randn(2, inputs) / 9,
            torch.randn(outputs, 2) / 9,
        )
    if lora.train_encoder:
        for name, weight in load_model(base).model.named_parameters():
            if not name.startswith(description.decoder_prefix):
                tensors[f"tower.{name}"] = weight.detach() + torch.randn_like(weight) / 50
    dcp.save(tensors, checkpoint_id=folder / "iter_0000001")
    (folder / "latest_checkpointed_iteration.txt").write_text("1")
    Origin(str(base), lora=lora).save(folder)
    return folder


@pytest.mark.parametrize(
    ("family", "flags", "message"),
    [
        ("qwen3_vl", "--lora-rank 8 --lora-targets q_proj,v_proj mlp.up_proj --freeze-encoder", None),
        ("qwen3", "--dhp-config vlm.lora_rank=8 --dhp-config vlm.lora_targets=[q_proj,ALL]", None),
        ("qwen3", "--dhp-config vlm.lora_rank=8 --dhp-config vlm.lora_targets=q_prj", "did you mean 'q_proj'?"),
        ("qwen3", "--lora-rank 8 --lora-targets q_proj proj", "'proj', which matches no module"),
        ("qwen3", "--lora-rank 8 --lora-targets lm_head", "only the products in the language model's layers"),
        ("qwen3_vl", "--lora-rank 8 --lora-targets qkv", "which is model.visual.blocks.0.attn.qkv"),
        ("qwen3_moe", "--lora-rank 8 --lora-targets q_proj up_proj", "'up_proj', which belongs to the routed experts"),
        ("qwen3_5_moe", "--lora-rank 8 --lora-targets up_proj in_proj_z", None),
        ("qwen3_5_moe", "--lora-rank 8 --lora-targets experts.down_proj", "belongs to the routed experts"),
        ("qwen3_5_moe", "--lora-rank 8 --lora-targets shared_expert_gate", "or their gates"),
        ("qwen3", "--lora-rank 8 --lora-targets ,", "give names such as q_proj"),
        ("qwen3", "--lora-rank 0", "give a whole number from 1 to 4096"),
        ("qwen3", "--lora-rank 8 --lora-alpha nan", "--lora-alpha is nan"),
        ("qwen3", "--lora-alpha 8", "--lora-rank is not given"),
        ("qwen3", "--lora-rank 8 --lora-train-projector", "is a text model"),
        ("qwen3_vl", "--lora-rank 8 --lora-train-encoder --freeze-encoder", "so is --freeze-encoder"),
        ("qwen3_vl", "--lora-rank 8 --freeze-language-model", "LoRA freezes all other weights itself"),
        ("qwen3", "--lora-rank 8 --random-init --save out", "a checkpoint holds no frozen weights"),
    ],
)
def test_check_judges_the_flags(family, flags, message, tiny, capsys):
    assert main(["check", "--dhp", "--hf-model", str(tiny(family)), *flags.split()]) == (2 if message else 0)
    assert (message or "") in capsys.readouterr().err


def test_a_run_goes_on_only_with_its_own_settings_and_base(tiny, tmp_path, capsys):
    base, saved = tiny("qwen3_vl"), save_run(tiny("qwen3_vl"), tmp_path / "saved")
    moved, changed = (shutil.copytree(base, tmp_path / name) for name in ("moved", "changed"))
    weights = load_file(base / "model.safetensors")
    weights[max(weights)] += 1e-3
    save_file(weights, changed / "model.safetensors")

    def resume(lora):
        args = Namespace(load=str(saved), pretrained_checkpoint=None, hf_model="model")
        refuse_another_model(args, ModelDescription.load(base), lora)

    same = lora_for(moved, alpha=4, targets="q_proj k_proj v_proj o_proj down_proj up_proj gate_proj")
    resume(same)
    others = [{"rank": 4}, {"alpha": 2}, {"modules": same.modules[1:]}, {"train_projector": True}]
    for lora in [None, *(replace(same, **other) for other in others)]:
        with pytest.raises(DHPError, match="was trained with --lora-rank 2 --lora-alpha 4 --lora-targets q_proj k_"):
            resume(lora)
    with pytest.raises(DHPError, match="and model has others"):
        resume(lora_for(changed))
    export = ["export", str(saved), "--output", str(tmp_path / "out"), "--hf-model"]
    assert main([*export, str(changed)]) == 2 and "trained on other weights" in capsys.readouterr().err

    Origin(str(base)).save(saved)
    with pytest.raises(DHPError, match="is not of a LoRA run"):
        resume(same)
    assert main([*export, str(base)]) == 2 and "gives their settings" in capsys.readouterr().err


@pytest.mark.parametrize("family", ["qwen3_vl_moe", "qwen3_5_moe", "internvl", "idefics3"])
def test_peft_loads_the_adapter_with_a_trained_tower_as_the_merged_model(family, tiny, tmp_path):
    peft, base = pytest.importorskip("peft"), tiny(family)
    saved = save_run(base, tmp_path / "saved", train_encoder=True, train_projector=True)
    assert main(["export", str(saved), "--output", str(tmp_path / "merged")]) == 0
    assert main(["export", str(saved), "--output", str(tmp_path / "adapter"), "--adapter"]) == 0
    Image.effect_noise((64, 64), 60).save(tmp_path / "noise.png")
    turns = [{"role": "user", "content": "<image>?"}, {"role": "assistant", "content": "red"}]
    (tmp_path / "one.jsonl").write_text(json.dumps({"image": "noise.png", "messages": turns}))
    merged = load_model(tmp_path / "merged")
    inputs = model_inputs(corpus_of(base, tmp_path / "one.jsonl", video=False), 0, merged.config)
    adapted = peft.PeftModel.from_pretrained(load_model(base), tmp_path / "adapter")
    torch.testing.assert_close(adapted(**inputs).logits, merged(**inputs).logits, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(load_model(base)(**inputs).logits, merged(**inputs).logits, atol=1e-2)
    assert not any(bytes(base) in file.read_bytes() for file in (tmp_path / "adapter").iterdir())
