"""DPO in Megatron's loop, against transformers' model beside a frozen copy of itself."""

import copy
import json
import re
import shutil
from functools import partial

import pytest
import torch
from torch.nn.functional import logsigmoid

from megatron_dhp.data.corpus import open_corpus
from megatron_dhp.data.processors import load_processor
from megatron_dhp.data.settings import DataSettings
from tests import ranks
from tests.families.variants import write_variant
from tests.finetune import spies
from tests.finetune.jobs import (
    ADAM_EPSILON,
    MOST_FRAMES,
    OVERLAP,
    PP2,
    SEED,
    TP2,
    assert_same_training,
    entry_point,
    flags_for,
    refusals,
    train,
)
from tests.finetune.reference import load_model, model_inputs
from tests.finetune.test_lora import ALPHA, LORA, RANK, our_name
from tests.finetune.test_plans import record, write_manifest

PAIRS, BETA, RATE = 3, 0.2, 2e-4  # of a step
DPO = ["--objective", "dpo", "--dpo-beta", BETA, "--global-batch-size", PAIRS, "--lr", RATE]


def write_pairs(path, media, count):
    clips = sorted(media.glob("*.mp4"), key=lambda clip: clip.stat().st_size)
    images, records = sorted(media.glob("*.png")), []
    for n in range(count):
        kinds = [("<video>", {"video": str(clips[-1 - n // 3])}), ("<image>", {"image": str(images[0])}), ("", {})]
        tag, medium = kinds[n % 3]
        chosen = record(f"{tag}What moves in scene {n}?", "A red ball moves left. " * (1 + n % 2), **medium)
        records.append(chosen | {"rejected_response": "Nothing at all. " * (1 + n % 3)})
    return write_manifest(path, records)


@pytest.fixture(scope="module")
def pairs(manifest, tmp_path_factory):
    return write_pairs(tmp_path_factory.mktemp("pairs") / "pairs.jsonl", manifest.parent / "media", 14)


def pairs_in(folder, data):
    settings = DataSettings(video_max_frames=MOST_FRAMES, objective="dpo")
    return open_corpus([(None, str(data))], load_processor(str(folder), settings), settings, progress=False)


def plain_dpo(folder, data, steps, without=(), validates=False, adapt=None, rate=RATE):
    """Each step's loss, gradient norm, margin and accuracy; with `validates`, then the loss of all pairs."""
    model, corpus = load_model(folder), pairs_in(folder, data)
    frozen = copy.deepcopy(model)
    if adapt:
        adapt(model)
    learning = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(learning, rate, eps=ADAM_EPSILON)

    def log_probability(scorer, index):
        inputs = model_inputs(corpus, index, model.config)
        labels = inputs.pop("labels")[0, 1:]
        of_tokens = scorer(**inputs).logits[0, :-1].log_softmax(-1).gather(1, labels.clamp(min=0)[:, None])
        return of_tokens[labels != -100].sum()

    def margins_of(samples):
        with torch.no_grad():
            before = torch.stack([log_probability(frozen, index) for index in samples])
        gains = torch.stack([log_probability(model, index) for index in samples]) - before
        return BETA * (gains[::2] - gains[1::2])

    results = []
    for step in range(steps):
        margins = margins_of([n for n in corpus.order(step * PAIRS, PAIRS, SEED).tolist() if n // 2 not in without])
        for parameter in learning:
            parameter.grad = torch.zeros_like(parameter)
        (loss := -logsigmoid(margins).mean()).backward()
        norm = torch.nn.utils.clip_grad_norm_(learning, 1.0).item()
        optimizer.step()
        figures = {"margin": margins.mean().item(), "accuracy": (margins > 0).float().mean().item()}
        results.append({"loss": loss.item(), "grad_norm": norm, **figures})
    with torch.no_grad():
        return results, -logsigmoid(margins_of(range(len(corpus)))).mean().item() if validates else None


@pytest.fixture(scope="module")
def expected(checkpoint, pairs):
    return plain_dpo(checkpoint(), pairs, 4, validates=True)


def test_one_rank_equals_transformers_in_training_and_validation(checkpoint, pairs, expected, tmp_path):
    run = train(1, flags_for(checkpoint(), pairs, tmp_path / "log", *DPO, "--valid-data-path", pairs, steps=4))
    assert_same_training(run.steps, expected[0])
    for step, plain in list(zip(run.steps, expected[0], strict=True))[1:]:  # the first margins are rounding
        assert step["metrics"]["margin"] == pytest.approx(plain["margin"], abs=1e-4)
        assert step["metrics"]["accuracy"] == pytest.approx(plain["accuracy"])
    assert float(re.search(r"dpo loss value: (\S+)", run.output)[1]) == pytest.approx(expected[1], rel=1e-4)
    assert re.search(r"validation after step 4 \| loss \S+ \| margin \S+ \| accuracy", run.output)


def test_three_ranks_equal_it_and_more_steps_on_others_keep_the_reference(checkpoint, pairs, expected, tmp_path):
    folders = ["--save", tmp_path / "saved", "--load", tmp_path / "saved", "--dist-ckpt-optim-fully-reshardable"]
    flags = partial(flags_for, checkpoint(), pairs, tmp_path / "log", *DPO, *OVERLAP, *folders)
    first = train(3, flags(steps=3))
    assert_same_training(first.steps, expected[0][:3])
    assert any(len(group["ranks"]) > 1 for group in first.groups())
    assert any(group.get("prefixes") for group in first.groups())
    assert "reference 3/3" in first.output, "it scored pairs that it does not use"

    more = train(4, flags(*TP2, *PP2, "--sequence-parallel", "--override-opt-param-scheduler", steps=4))
    assert_same_training(more.steps, expected[0])
    assert "reference 1/1" in more.output


def test_experts_train_without_their_balance_loss(pairs, tmp_path):
    model = write_variant(tmp_path / "model", "qwen3_vl_moe", {"router_aux_loss_coef": 0.5})
    run = train(2, flags_for(model, pairs, tmp_path / "log", *DPO, "--expert-model-parallel-size", 2, steps=2))
    assert_same_training(run.steps, plain_dpo(model, pairs, 2)[0])


def test_a_resume_never_takes_another_model_for_the_reference(checkpoint, pairs, manifest, tmp_path):
    def flags(name, steps, *extra, model=None):
        folders = ["--save", tmp_path / name, "--load", tmp_path / name, "--override-opt-param-scheduler"]
        return flags_for(model or checkpoint(), pairs, tmp_path / "log", *DPO, *folders, *extra, steps=steps)

    train(1, flags("first", 1))
    train(1, flags("other", 1, "--export-hf", tmp_path / "tuned"))
    assert "has not the weights it began with" in refusals(1, flags("first", 2, model=tmp_path / "tuned"))[0]

    # A second stage starts from the first's weights, which are then its reference.
    second = ["--pretrained-checkpoint", tmp_path / "first"]
    train(1, flags("second", 1, *second))
    staged = train(1, flags("second", 2, *second))
    assert_same_training(staged.steps, plain_dpo(tmp_path / "tuned", pairs, 2)[0])
    fewer = write_pairs(tmp_path / "fewer.jsonl", manifest.parent / "media", 4)
    assert "that it began with are gone" in refusals(1, flags("second", 3, "--data-path", fewer, "--restart-data"))[0]
    (tmp_path / "second/dhp_reference.safetensors").write_bytes(b"cut short")
    assert "cannot read the run's reference" in refusals(1, flags("second", 3))[0]


def note_adapters():
    from megatron_dhp.finetune import job

    def note(result, model, *args):
        start.update({name: each.detach().clone() for name, each in model.adapters.named_parameters("adapters")})

    start = {}
    spies._around(job, "add_adapters", after=note)
    return start


def test_under_lora_the_reference_is_the_model_without_its_adapters(checkpoint, pairs, tmp_path):
    peft = pytest.importorskip("peft")
    extra = [*DPO, *LORA, "--lora-targets", "q_proj", "down_proj", "--lora-train-projector", "--lr", 1e-3]
    flags = partial(flags_for, checkpoint(), pairs, tmp_path / "log", *extra, "--override-opt-param-scheduler")
    (start,) = train(1, flags("--save", tmp_path / "saved", steps=1), note_adapters).values

    def adapt(model):
        targets = ["q_proj", "down_proj"]
        peft.inject_adapter_in_model(peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=targets), model)
        for name, parameter in model.named_parameters():
            parameter.requires_grad_("lora_" in name or "merger" in name)
            if "lora_A" in name:
                parameter.data.copy_(start[our_name(name)])

    resumed = train(1, flags("--load", tmp_path / "saved", steps=3))
    assert "reference 2/2" in resumed.output
    assert_same_training(resumed.steps, plain_dpo(checkpoint(), pairs, 3, adapt=adapt, rate=1e-3)[0])


def test_neither_a_towers_dropout_nor_a_non_persistent_checkpoint_moves_the_reference(checkpoint, pairs, tmp_path):
    model, saved = shutil.copytree(checkpoint("internvl"), tmp_path / "model"), tmp_path / "saved"
    config = json.loads((model / "config.json").read_text())
    config["vision_config"].update(hidden_dropout_prob=0.3, attention_dropout=0.3, projection_dropout=0.3)
    (model / "config.json").write_text(json.dumps(config))
    extra = ["--non-persistent-ckpt-type", "global", "--non-persistent-save-interval", 1, "--save", saved]
    flags = flags_for(model, pairs, tmp_path / "log", *DPO, *extra, "--load", saved, steps=2)
    ranks.launch(entry_point, 1, [*flags, "--exit-interval", "1"], timeout=120)
    assert not list(saved.glob("iter_*"))
    resumed = train(1, flags)
    assert "resumed from the non-persistent checkpoint of step 1" in resumed.output
    assert_same_training(resumed.steps, plain_dpo(model, pairs, 2)[0])


def test_a_pair_whose_media_broke_has_no_loss(checkpoint, manifest, tmp_path):
    media = shutil.copytree(manifest.parent / "media", tmp_path / "media")
    data = write_pairs(tmp_path / "pairs.jsonl", media, 3)
    plain, _ = plain_dpo(checkpoint(), data, 1, without=[0])
    clip = max(media.glob("*.mp4"), key=lambda clip: clip.stat().st_size)
    flags = flags_for(checkpoint(), data, tmp_path / "log", *DPO, "--broken-media", "mask", steps=1)
    run = train(1, flags, partial(spies.break_file_after_indexing, clip))
    assert_same_training(run.steps, plain)
    assert "1 pair(s) have no loss" in run.output
