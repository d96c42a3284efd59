"""Tiny text decoders and SmolVLM in Megatron's loop against transformers' own models, and their way back out."""

import json
import random

import pytest
import torch
from safetensors.torch import load_file, save_file

from megatron_dhp.cli import main
from megatron_dhp.demo.clips import WORDS
from megatron_dhp.demo.tiny import write_tiny_model
from tests.finetune.jobs import PP2, TP2, assert_same_training, flags_for, train
from tests.finetune.reference import load_model

SP = "--sequence-parallel"
RING_OF_3 = ["--dhp-solver", "static", "--dhp-static-degree", 3]
ALL_TO_ALL_OF_2 = ["--dhp-solver", "static", "--dhp-static-degree", 2, "--dhp-a2a-size", 2]
STEPS = 2

# name: model type, whether tied, changes to the config, ranks, flags
CASES = {
    "llama-attention-bias": ("llama", True, {"attention_bias": True}, 3, RING_OF_3),
    "llama-mlp-bias-tp2-pp2": ("llama", True, {"mlp_bias": True}, 4, [*TP2, *PP2, SP]),
    "qwen2-pp2": ("qwen2", False, {}, 2, PP2),
    "qwen3-yarn-tp2": ("qwen3", True, {}, 4, [*TP2, *ALL_TO_ALL_OF_2]),
    "idefics3-pp2": ("idefics3", True, {}, 2, PP2),
    "smolvlm-tp2": ("smolvlm", False, {}, 4, [*TP2, SP, *ALL_TO_ALL_OF_2, "--recompute-encoder"]),
}


@pytest.fixture(scope="module")
def text_manifest(tmp_path_factory):
    """Chats of one or two answers, and plain texts, some of them past the length from which rotary scaling starts."""
    chance, rows = random.Random(0), []
    for number in range(24):
        texts = [" ".join(chance.choices(WORDS, k=chance.choice([3, 10, 80]))) for _ in range(2 + number % 2 * 2)]
        turns = [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts)]
        rows.append({"messages": turns} if number % 3 else {"text": " ".join(texts)})
    path = tmp_path_factory.mktemp("text") / "train.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def with_albums(manifest, folder, *, video):
    """The demo's rows, with or without its videos, and rows of two and three of its images."""
    rows = [json.loads(line) for line in manifest.read_text().splitlines()]
    rows = [row for row in rows if video or ".mp4" not in str(row)][:12]
    images = sorted(map(str, manifest.parent.glob("media/*.png")))
    for count in (2, 3, 2, 3):
        question = {"role": "user", "content": " and ".join(["<image>"] * count)}
        rows.append({"images": images[:count], "messages": [question, {"role": "assistant", "content": "A ball."}]})
        images = images[1:] + images[:1]
    (folder / "media").symlink_to(manifest.parent / "media")
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "train.jsonl"


def changed(folder, changes):
    """The checkpoint under a changed config, with random values for the tensors that this adds."""
    config, weights = folder / "config.json", folder / "model.safetensors"
    config.write_text(json.dumps({**json.loads(config.read_text()), **changes}))
    tensors, chance = load_file(weights), torch.Generator().manual_seed(0)
    for name, tensor in load_model(folder).state_dict().items():
        if name.endswith("bias") and name not in tensors:
            tensors[name] = 0.02 * torch.randn(tensor.shape, generator=chance)
    save_file(tensors, weights, {"format": "pt"})
    return folder


@pytest.mark.parametrize("case", CASES)
def test_training_matches_transformers_and_exports(case, manifest, text_manifest, oracle, tmp_path):
    model_type, tied, changes, count, extra = CASES[case]
    model = changed(write_tiny_model(tmp_path / "model", model_type, weights=True, tied_embeddings=tied), changes)
    video = model_type == "smolvlm"
    data = with_albums(manifest, tmp_path, video=video) if video or model_type == "idefics3" else text_manifest
    reference = oracle(model, data, steps=STEPS, video=video)
    flags = flags_for(model, data, tmp_path / "log", *extra, "--save", tmp_path / "saved", steps=STEPS, video=video)
    run = train(count, flags, reference.spy)
    assert len(run.steps) == STEPS
    assert_same_training(run.steps, reference.steps)
    assert all(run.values), "a rank compared no gradient"
    errors = sorted(((error, name) for by_name in run.values for name, error in by_name.items()), reverse=True)
    assert errors[0][0] < 1e-4, errors[:5]
    assert run.shapes() == {(2, 1) if "--dhp-a2a-size" in extra else (1, 3) if extra is RING_OF_3 else (1, 1)}

    assert main(["export", str(tmp_path / "saved"), "--output", str(tmp_path / "tuned")]) == 0
    before, after = (dict(load_model(folder).named_parameters()) for folder in (model, tmp_path / "tuned"))
    expected = reference.steps[-1]["weights"]
    assert after.keys() == expected.keys()
    for name, tensor in after.items():
        assert (tensor - expected[name]).norm() <= 0.01 * (before[name] - expected[name]).norm() + 1e-6, name
