"""SmolVLM's token ids and pixels are those of transformers' processor, for tiny and published checkpoints."""

import random

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoProcessor
from transformers.video_utils import load_video

from megatron_dhp.data.processors import load_processor, pixels
from megatron_dhp.data.settings import DataSettings
from megatron_dhp.demo.tiny import write_tiny_model
from tests.data.helpers import corpus_of, picture, problem_of, published, said, video_record, write_image, write_video
from tests.data.test_processors import edit_json, messages
from tests.ranks import skip_training_if_quick

IMAGES, VIDEOS = "HuggingFaceTB/SmolVLM-256M-Instruct", "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


def folder_of(model, tmp_path):
    if "/" not in model:
        return write_tiny_model(tmp_path / "model", model)
    skip_training_if_quick()
    return published(model)


def check(folder, cases, root, settings=None, **options):
    """Returns the corpus of these cases."""
    theirs = AutoProcessor.from_pretrained(folder)
    corpus = corpus_of(root, [{"messages": case} for case in cases], load_processor(folder, settings))
    for index, case in enumerate(cases):
        parts = [part for turn in case if isinstance(turn["content"], list) for part in turn["content"]]
        media = {"images": [[Image.open(root / part["image"]) for part in parts if "image" in part]]}
        if videos := [load_video(str(root / part["video"]), backend="pyav") for part in parts if "video" in part]:
            frames, facts = map(list, zip(*videos, strict=True))
            media = {"videos": [frames], "video_metadata": facts, "do_sample_frames": True}
        typed = [
            {**turn, "content": [{"type": "text", "text": turn["content"]}]}
            if isinstance(turn["content"], str)
            else turn
            for turn in case
        ]
        text = theirs.apply_chat_template(typed, tokenize=False)
        inputs = theirs(text=[text], return_tensors="pt", **media, **options)
        sample = corpus.sample(index)
        np.testing.assert_array_equal(sample.tokens, inputs["input_ids"][0])
        covered = [token for frame in sample.frames for token in range(frame.start, frame.start + frame.tokens)]
        assert covered == np.flatnonzero(sample.tokens == theirs.image_token_id).tolist()
        decoded = torch.from_numpy(np.stack(corpus.decode(index, range(len(sample.frames)))))
        ours = corpus.processor.normalize(decoded, torch.float32, bool(videos))
        # Before torch 2.12, transformers resizes bicubically in place of Lanczos.
        if torch.__version__ >= "2.12":
            torch.testing.assert_close(ours, inputs["pixel_values"][0], rtol=0, atol=1e-6)
        assert (ours - inputs["pixel_values"][0]).abs().mean() < 0.03
    return corpus


@pytest.mark.parametrize("model", ["idefics3", "smolvlm", IMAGES, VIDEOS])
def test_images(model, tmp_path):
    chance, folder = random.Random(0), folder_of(model, tmp_path)
    sizes = [(333, 700), (600, 90)]
    if "/" not in model:
        sizes += [(1, 1), (64, 64), (1, 300), *((chance.randint(5, 400), chance.randint(5, 400)) for _ in range(20))]
    names = [write_image(tmp_path / f"{n}.png", *size).name for n, size in enumerate(sizes)]
    several = [*messages("See", names[0], "and", names[1]), *messages("More?", answer="No.")]
    corpus = check(folder, [several, *(messages(name, "What?") for name in names[1:])], tmp_path)
    assert said(corpus, 0) == " It is red.<end_of_utterance> No.<end_of_utterance>"
    check(folder, [several], tmp_path, DataSettings(image_max_tiles=1), do_image_splitting=False)


@pytest.mark.parametrize(("tiles", "along"), [(2, 2), (5, 2), (6, 3), (9, 4), (25, 5)])
def test_the_limit_on_tiles_takes_the_largest_grid_within_it(tiles, along, tmp_path):
    case = messages(write_image(tmp_path / "a.png", 100, 200).name, "What?")
    folder, settings = folder_of("idefics3", tmp_path), DataSettings(image_max_tiles=tiles)
    edit_json(folder / "preprocessor_config.json", size={"longest_edge": 64 * 4})
    check(folder, [case], tmp_path, settings, size={"longest_edge": 64 * along})


@pytest.mark.parametrize("model", ["smolvlm", VIDEOS])
def test_videos(model, tmp_path):
    clips = [(26, 10, (90, 130))] + (
        [] if "/" in model else [(2, 10, (64, 64)), (77, 30, (47, 33)), (150, 2, (32, 48))]
    )
    cases = [
        messages(write_video(tmp_path / f"{n}.mp4", frames, size, "mpeg4", rate).name, "What?")
        for n, (frames, rate, size) in enumerate(clips)
    ]
    check(folder_of(model, tmp_path), cases, tmp_path)


def test_a_checkpoint_without_a_video_processor_refuses_videos(tmp_path):
    assert "takes no videos" in problem_of(tmp_path, video_record(), load_processor(folder_of("idefics3", tmp_path)))


@pytest.mark.parametrize("resample", range(6))
def test_every_filter_that_transformers_names(resample):
    pixel_format = pixels.PixelFormat.from_config(pixels.ConfigSection({"resample": int(resample)}, ""), (0,), (1,))
    for height, width in ((20, 33), (90, 150)):
        expected = np.asarray(Image.fromarray(picture(50, 70)).resize((width, height), resample), int)
        assert np.abs(pixel_format.resize(picture(50, 70), (height, width)) - expected).max() <= 2
