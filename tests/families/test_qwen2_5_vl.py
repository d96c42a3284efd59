"""Qwen2.5-VL against transformers' own processor and model, also with its files laid out as published ones are."""

import json
import random
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import Qwen2_5_VLModel, Qwen2VLVideoProcessor

from megatron_dhp.cli import main
from megatron_dhp.data.conversation import Medium, Sampling
from megatron_dhp.data.media.files import MediaInfo
from megatron_dhp.data.processors import load_processor
from megatron_dhp.data.settings import DataSettings
from megatron_dhp.demo.tiny import write_tiny_model
from tests.data.helpers import corpus_of, write_image, write_video
from tests.data.reference import Reference
from tests.data.test_processors import edit_json, messages
from tests.families.test_decoders import ON_FIVE, ON_ONE, observe
from tests.finetune.jobs import OVERLAP, PP2, TP2, assert_same_gradients, assert_same_training, flags_for, train
from tests.finetune.reference import load_model, model_inputs
from tests.finetune.test_plans import awkward  # noqa: F401

exact_times = pytest.mark.skipif(
    Qwen2_5_VLModel.get_vision_position_ids(None, 0, torch.tensor([2, 1, 1]), time_interval=1.5).is_floating_point(),
    reason="this release of transformers cuts the time between frames to whole seconds",
)


def as_published(folder):
    """One flat config with the old rotary keys, one file for both processors, and the old names of tensors."""
    config = json.loads((folder / "config.json").read_text())
    text = config.pop("text_config")
    rotary = text.pop("rope_parameters")
    old = {"rope_theta": rotary["rope_theta"], "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}
    old |= {"sliding_window": 32768, "use_sliding_window": False, "max_window_layers": 2}
    text.pop("layer_types", None)
    (folder / "config.json").write_text(json.dumps(text | config | old))
    (folder / "video_preprocessor_config.json").unlink()
    if (weights := folder / "model.safetensors").exists():
        tensors = {
            name.replace("model.visual.", "visual.").replace(".language_model.", "."): tensor.clone()
            for name, tensor in load_file(weights).items()
        }
        save_file(tensors, weights, {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def model(checkpoint):
    return checkpoint("qwen2_5_vl", False)


def check(model, cases, folder, settings=None, **options):
    processor, reference = load_processor(model, DataSettings(**settings or {})), Reference(model)
    corpus = corpus_of(folder, [{"messages": case} for case in cases], processor)
    for index, case in enumerate(cases):
        reference.check(corpus, index, case, folder, **options)
    return corpus


def test_images_of_any_size(model, tmp_path):
    chance = random.Random(0)
    sizes = [(1, 1), (15, 300), (112, 112), *((chance.randint(5, 500), chance.randint(5, 500)) for _ in range(8))]
    names = [write_image(tmp_path / f"{n}.png", *size).name for n, size in enumerate(sizes)]
    check(model, [messages(*pair, "What?") for pair in zip(names, reversed(names), strict=True)], tmp_path)


@exact_times
def test_videos_of_any_length_size_and_rate(model, tmp_path):
    clips = [(2, 1, (64, 64)), (3, 1, (20, 50)), (35, 10, (90, 130)), (77, 30, (33, 47)), (141, 2, (150, 170))]
    clips += [(frames, rate, (32, 32)) for frames in (7, 50, 58, 110) for rate in (3, 12, 25)]
    names = [
        write_video(tmp_path / f"{n}.avi", frames, size, "mpeg4", rate).name
        for n, (frames, rate, size) in enumerate(clips)
    ]
    check(model, [messages("Watch:", name, "What?") for name in names], tmp_path)


@exact_times
def test_several_media_give_the_loss_of_transformers_alone(model, tmp_path):
    write_image(tmp_path / "a.png", 100, 250)
    write_video(tmp_path / "a.mp4", 47, (64, 96)), write_video(tmp_path / "b.mp4", 33, (128, 64), rate=7)
    case = [*messages("a.mp4", "b.mp4", "and", "a.png"), *messages("b.mp4", "And?")]
    corpus, theirs = check(model, [case], tmp_path), load_model(model)
    ours = model_inputs(corpus, 0, theirs.config)
    inputs = {key: value for key, value in Reference(model).inputs(case, tmp_path).items() if torch.is_tensor(value)}
    torch.testing.assert_close(theirs(**ours).logits, theirs(**inputs).logits, rtol=1e-5, atol=1e-6)


@exact_times
@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({}, {"fps": 2}),
        ({"video_fps": 5, "video_max_frames": 11}, {"fps": 5, "max_frames": 11}),
        ({"video_max_frame_pixels": 9000}, {"fps": 2, "size": {"shortest_edge": 3136, "longest_edge": 9000}}),
        ({"video_max_pixels": 8 * 5000}, {"fps": 2, "size": {"shortest_edge": 3136, "longest_edge": 5000}}),
        ({"video_min_pixels": 8 * 30000}, {"fps": 2, "size": {"shortest_edge": 30000, "longest_edge": 224 * 224}}),
    ],
)
def test_published_files_under_the_flags(settings, options, tmp_path):
    model = as_published(write_tiny_model(tmp_path / "model", "qwen2_5_vl"))
    case = messages(write_image(tmp_path / "a.png", 90, 170).name, write_video(tmp_path / "a.mp4", 43, (96, 192)).name)
    check(model, [case], tmp_path, settings, videos_kwargs={"do_sample_frames": True, **options})


@exact_times
@pytest.mark.skipif(not hasattr(Qwen2VLVideoProcessor, "cap_pixels_per_frame"), reason="this release has no such cap")
def test_a_checkpoint_that_caps_a_videos_tokens(tmp_path):
    model = write_tiny_model(tmp_path / "model", "qwen2_5_vl")
    edit_json(model / "video_preprocessor_config.json", cap_pixels_per_frame=True, max_video_tokens=40)
    clips = [write_video(tmp_path / f"{frames}.mp4", frames, (160, 192)).name for frames in (20, 45, 130)]
    check(model, list(map(messages, clips)), tmp_path)


@pytest.mark.parametrize(
    ("info", "row", "cap", "pictures", "times"),
    [
        (MediaInfo(56, 56, 1, 30), {}, None, [(0, 0)], [0]),
        (MediaInfo(56, 56, 5), {}, None, [(0, 1), (2, 3), (4, 4)], [0, 2, 4]),  # saved frames, taken to be 2 a second
        (MediaInfo(56, 56, 4, 0.5), {"sample_fps": 0.5}, None, [(0, 1), (2, 3)], [0, 8]),
        (MediaInfo(56, 56, 600, 10), {"nframes": 4}, None, [(0, 150), (300, 450)], [0, 60]),
        (MediaInfo(56, 56, 600, 10), {}, 6, [(0, 100), (200, 300), (400, 500)], [0, 40, 80]),
    ],
)
def test_time_follows_the_frames_that_are_taken(info, row, cap, pictures, times, model):
    views = load_processor(model).sampler.show(Medium("video", "", sampling=Sampling(**row)), info, cap).views
    assert [view.pictures for view in views] == pictures and [view.time for view in views] == times


# name: whether tied, ranks, flags, plans
CASES = {
    "one": (True, 1, [], ON_ONE),
    "groups-of-3-and-5": (False, 5, [*OVERLAP, "--recompute-encoder"], ON_FIVE),
    "tp2-pp2": (True, 4, [*TP2, *PP2, "--sequence-parallel"], ON_ONE),
}


@pytest.mark.parametrize("case", CASES)
def test_any_plan_matches_transformers_and_exports(case, awkward, oracle, tmp_path):  # noqa: F811
    tied, count, extra, plans = CASES[case]
    model = as_published(write_tiny_model(tmp_path / "model", "qwen2_5_vl", weights=True, tied_embeddings=tied))
    reference = oracle(model, awkward, batches=((0, 6),))
    # At a rate of 0 the checkpoint holds what was loaded, so its export must be the source.
    more = ["--global-batch-size", 6, "--lr", 0, "--save", tmp_path / "saved", "--no-save-optim"]
    flags = flags_for(model, awkward, tmp_path / "log", *more, "--dhp-recompute", "auto", *extra, steps=1)
    run = train(count, flags, partial(observe, reference, plans, tmp_path / "decoded"))
    assert_same_training(run.steps, reference.steps)
    assert_same_gradients(run, reference)
    assert any(group.get("recompute") for group in run.groups())

    assert main(["export", str(tmp_path / "saved"), "--output", str(tmp_path / "tuned")]) == 0
    before, after = (load_file(folder / "model.safetensors") for folder in (model, tmp_path / "tuned"))
    assert before.keys() == after.keys() and all(torch.equal(before[name], after[name]) for name in before)
    tokens = torch.arange(200)[None]
    assert torch.equal(*(load_model(folder)(tokens).logits for folder in (model, tmp_path / "tuned")))
    assert load_processor(tmp_path / "tuned").digest == load_processor(model).digest
