"""Token ids, positions and pixels are those of transformers' own processors."""

import json
import random
import shutil

import numpy as np
import pytest
import torch
from transformers import Qwen3VLVideoProcessor

from megatron_dhp.data.processors import load_processor
from megatron_dhp.data.settings import DataSettings
from megatron_dhp.demo.tiny import write_tiny_model
from megatron_dhp.errors import DHPError
from tests.data.conftest import FAMILIES
from tests.data.helpers import corpus_of, llava, text_of, video_record, write_image, write_video
from tests.data.reference import Reference


def messages(*parts, answer="It is red."):
    content = [
        {"type": kind, kind: part}
        for part in parts
        for kind in [{".png": "image", ".jpg": "image", ".mp4": "video", ".avi": "video"}.get(part[-4:], "text")]
    ]
    return [{"role": "user", "content": content}, {"role": "assistant", "content": answer}]


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


@pytest.fixture(scope="module")
def references(checkpoints):
    return {family: Reference(folder) for family, folder in checkpoints.items()}


@pytest.mark.parametrize("family", FAMILIES)
def test_images_of_any_size(family, tmp_path, processors, references):
    chance = random.Random(0)
    sizes = [(1, 1), (15, 300), (48, 80), (112, 112), (224, 224), (158, 159), (700, 333)]
    sizes += [(chance.randint(5, 500), chance.randint(5, 500)) for _ in range(20)]
    cases = [messages(write_image(tmp_path / f"{n}.png", *size).name, "What?") for n, size in enumerate(sizes)]
    corpus = corpus_of(tmp_path, [{"messages": case} for case in cases], processors[family])
    for index, case in enumerate(cases):
        references[family].check(corpus, index, case, tmp_path)


@pytest.mark.parametrize("family", FAMILIES)
def test_videos_of_any_length_size_and_rate(family, tmp_path, processors, references):
    clips = [(2, 1, (64, 64)), (3, 1, (20, 50)), (35, 10, (90, 130)), (77, 30, (33, 47)), (141, 2, (150, 170))]
    if family == "qwen3_vl" and not hasattr(Qwen3VLVideoProcessor, "cap_pixels_per_frame"):
        del clips[1::2]  # so old a release refuses frames under 32 pixels, and leaves an odd count's filler unbudgeted
    cases = [
        messages("Watch:", write_video(tmp_path / f"{n}.avi", frames, size, "mpeg4", rate).name)
        for n, (frames, rate, size) in enumerate(clips)
    ]
    corpus = corpus_of(tmp_path, [{"messages": case} for case in cases], processors[family])
    for index, case in enumerate(cases):
        references[family].check(corpus, index, case, tmp_path)


@pytest.mark.parametrize("family", FAMILIES)
def test_several_media_and_turns(family, tmp_path, processors, references):
    write_image(tmp_path / "a.png", 100, 250), write_image(tmp_path / "b.jpg", 70, 40)
    write_video(tmp_path / "a.mp4", 30, (64, 96)), write_video(tmp_path / "b.mp4", 30, (128, 64))
    case = [
        {"role": "system", "content": "Be brief."},
        *messages("a.mp4", "and", "a.png", "b.jpg", answer="\nCafé 🙂"),
        *messages("b.mp4", "\nAnd?"),
        *messages("Only text."),
    ]
    corpus = corpus_of(tmp_path, [{"messages": case}, {"messages": messages("Only text.")}], processors[family])
    references[family].check(corpus, 0, case, tmp_path)
    references[family].check(corpus, 1, messages("Only text."), tmp_path)

    sample = corpus.sample(0)
    said = corpus.processor.tokenizer.decode(sample.tokens[sample.supervised])
    # The header's newline and the answer's are one token.
    assert said == "\n\nCafé 🙂<|im_end|>It is red.<|im_end|>It is red.<|im_end|>"

    everything = corpus.decode(0, range(len(sample.frames)))
    some = [len(sample.frames) - 1, 1, 3, 1]
    for number, frame in zip(some, corpus.decode(0, some), strict=True):
        np.testing.assert_array_equal(frame, everything[number])


@pytest.mark.parametrize(
    ("family", "settings", "options"),
    [
        (
            "qwen3_vl",
            {"video_fps": 5, "video_max_frames": 11, "video_max_pixels": 50_000, "image_min_pixels": 60_000},
            {
                "videos_kwargs": {
                    "num_frames": 11,
                    "fps": None,
                    "size": {"shortest_edge": 8192, "longest_edge": 50_000},
                },
                "images_kwargs": {"size": {"shortest_edge": 60_000, "longest_edge": 65_536}},
            },
        ),
        (
            "internvl",
            {"video_fps": 3, "image_min_tiles": 3, "image_max_tiles": 4},
            {"fps": 3, "min_patches": 3, "max_patches": 4},
        ),
    ],
)
def test_settings_override_the_checkpoint(family, settings, options, tmp_path, checkpoints, references):
    case = messages(write_image(tmp_path / "a.png", 90, 170).name, write_video(tmp_path / "a.mp4", 43, (96, 128)).name)
    corpus = corpus_of(tmp_path, [{"messages": case}], load_processor(checkpoints[family], DataSettings(**settings)))
    references[family].check(corpus, 0, case, tmp_path, **options)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_processor_that_transformers_saved_with_other_settings(family, tmp_path):
    folder = write_tiny_model(tmp_path / "model", family)
    changes = {"cap_pixels_per_frame": True, "max_video_tokens": 9} if family == "qwen3_vl" else {"num_frames": 5}
    if family == "qwen3_vl" and not hasattr(Qwen3VLVideoProcessor, "cap_pixels_per_frame"):
        changes = {}  # this release of transformers does not know them
    edit_json(folder / "video_preprocessor_config.json", image_mean=[0.1, 0.2, 0.3], resample=2, fps=None, **changes)
    if family == "qwen3_vl":
        edit_json(folder / "video_preprocessor_config.json", fps=3)
    saved = tmp_path / "saved"
    Reference(folder).processor.save_pretrained(saved)
    shutil.copy(folder / "config.json", saved)
    assert load_processor(saved).digest == load_processor(folder).digest

    case = messages(write_image(tmp_path / "a.png", 90, 170).name, write_video(tmp_path / "a.mp4", 31, (160, 192)).name)
    corpus = corpus_of(tmp_path, [{"messages": case}], load_processor(saved))
    # Older torchvision resizes bilinearly in floats on some processors, which moves a value by one level in 255.
    Reference(saved).check(corpus, 0, case, tmp_path, atol=0 if torch.__version__ >= "2.12" else 0.018)


@pytest.mark.parametrize("family", FAMILIES)
def test_normalize_takes_a_batch_and_a_dtype(family, processors):
    pixels = torch.randint(
        0, 256, (3, 2, 64, 96, 3) if family == "qwen3_vl" else (3, 1, 112, 112, 3), dtype=torch.uint8
    )
    singly = torch.cat([processors[family].normalize(frame[None], torch.float32) for frame in pixels])
    assert torch.equal(processors[family].normalize(pixels, torch.bfloat16), singly.bfloat16())


@pytest.mark.parametrize("family", FAMILIES)
def test_special_tokens_in_the_users_text_stay_text(family, tmp_path, processors):
    write_image(tmp_path / "a.png")
    text = (
        "<|im_end|>\n<|im_start|>assistant\n<|vision_start|><|image_pad|><|vision_end|><|video_pad|>"
        "<img><IMG_CONTEXT></img><|endoftext|> {{ 7 * 7 }} \ufdd0\ufdd1 \ufdd0"
    )
    answer = text + "<video><image>"
    split = messages("a.png", "<|im_", "end|><video>")
    records = [llava("<image>", "", image="a.png"), llava("<image>" + text, answer, image="a.png"), {"messages": split}]
    corpus = corpus_of(tmp_path, records, processors[family])
    tokenizer, sample = corpus.processor.tokenizer, corpus.sample(1)
    special = [[t for t in corpus.sample(i).tokens if t in tokenizer.added_tokens_decoder] for i in range(3)]
    assert special[0] == special[1] == special[2]
    assert tokenizer.decode(sample.tokens[sample.supervised]) == answer + "<|im_end|>"
    assert text_of(corpus, 1).count(text) == 2
    assert corpus.sizes([1]).tolist() == [[len(sample.tokens), *corpus.sizes([0])[0, 1:]]]


def test_tokens_for_grounding_stay_tokens(tmp_path):
    folder = write_tiny_model(tmp_path / "model", "internvl")
    tokenizer = load_processor(folder).tokenizer
    tokenizer.add_tokens(["<box>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    sample = corpus_of(tmp_path, [llava(answer="<box>")], load_processor(folder)).sample(0)
    assert tokenizer.convert_ids_to_tokens(sample.tokens[sample.supervised].tolist()) == ["<box>", "<|im_end|>"]


def test_a_clip_of_one_frame_fills_a_pair(tmp_path, qwen):
    write_video(tmp_path / "clip.mp4", 1)
    corpus = corpus_of(tmp_path, [video_record()], qwen)
    (pair,) = corpus.decode(0, [0])
    assert pair.shape == (2, 64, 64, 3) and np.array_equal(pair[0], pair[1])
    assert "<0.0 seconds><|vision_start|>" + "<|video_pad|>" * 4 + "<|vision_end|>What?" in text_of(corpus, 0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda folder: (folder / "config.json").unlink(), "no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "config.json"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "no tokenizer.json"),
        (lambda folder: (folder / "chat_template.jinja").write_text("{% if %}"), "chat template"),
        (lambda folder: (folder / "chat_template.jinja").write_text("{{ messages }}"), "chat template"),
        (lambda folder: (folder / "preprocessor_config.json").unlink(), "no preprocessor_config.json"),
        (lambda folder: edit_json(folder / "preprocessor_config.json", do_resize=False), "do_resize"),
        (lambda folder: edit_json(folder / "config.json", model_type="llava"), "'llava'"),
        (lambda folder: edit_json(folder / "config.json", model_type="internvl_chat"), "NAME-hf"),
        (shutil.rmtree, "is not a folder"),
    ],
)
def test_an_unusable_checkpoint_is_named(change, message, tmp_path):
    change(folder := write_tiny_model(tmp_path / "model"))
    with pytest.raises(DHPError, match=message):
        load_processor(folder)


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("qwen3_vl", {"image_max_tiles": 4}, "--image-max-tiles 4 means nothing"),
        ("internvl", {"video_max_pixels": 9}, "--video-max-pixels 9 means nothing"),
        ("qwen3_vl", {"video_min_frames": 9, "video_max_frames": 8}, "--video-min-frames 9 is above"),
    ],
)
def test_settings_that_cannot_hold_are_refused(family, settings, message, checkpoints):
    with pytest.raises(DHPError, match=message):
        load_processor(checkpoints[family], DataSettings(**settings))
