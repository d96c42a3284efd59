"""The keys by which shared prefixes are found, against the tokens and the pixels themselves."""

from itertools import combinations

import numpy as np
import pytest

from tests.data.helpers import chat, corpus_of, llava, video_record, write_image, write_video


def test_which_openings_are_the_same(tmp_path, qwen):
    write_video(tmp_path / "clip.mp4", 40), write_image(tmp_path / "a.png"), write_image(tmp_path / "b.png", number=1)
    long = "A long story. " * 20
    kinds = [
        [llava("<image>Why?", image="a.png"), llava("<image>Who?", "No.", image=str(tmp_path / "a.png"))],
        [llava("<image>Why?", image="b.png")],
        [llava("See <image>Why?", image="a.png")],
        [llava("<image>Why?", image="a.png", max_pixels=1024, min_pixels=1024)],
        [video_record(), llava("<video>Else?", video="clip.mp4")],
        [video_record(end=2)],
        [video_record(start=2)],
        [chat(long + "Why?", "So."), chat(long + "Who?", "She.")],
        [chat("Please name a bird with a crest.", answer) for answer in ("A cockatoo.", "A hoopoe.")],
        [chat("Please name a bird with no crest.", "A wren.")],
    ]
    corpus = corpus_of(tmp_path, [*(row for kind in kinds for row in kind), {"text": long}, chat("Hi", long)], qwen)
    *keys, document, short = corpus.opening_keys(range(len(corpus))).tolist()
    numbers = [number for number, kind in enumerate(kinds) for _ in kind]
    assert [list(dict.fromkeys(keys)).index(key) for key in keys] == numbers
    assert all(keys) and document == short == 0


def test_a_system_prompt_that_is_too_short_to_share_makes_no_samples_alike(tmp_path, qwen):
    system, text = "Be brief. " * 20, "A long story. " * 2000
    records = [
        chat(first + text + question, "So.", system=system)
        for first, question in [("1", "Why?"), ("1", "And who?"), ("2", "Why?")]
    ]
    corpus = corpus_of(tmp_path, [*records, chat("Why?", text, system=system)], qwen)
    one, same_text, other_text, long_answer = corpus.opening_keys(range(4)).tolist()
    assert (corpus.sample(0).tokens[:128] == corpus.sample(2).tokens[:128]).all()
    assert 0 != one == same_text != other_text and long_answer == 0


def test_thinning_changes_the_opening(tmp_path, qwen):
    write_video(tmp_path / "clip.mp4", 100)
    records = [llava("<video>Why?", answer, video="clip.mp4") for answer in ("A.", "B.", "Long. " * 10)]
    corpus = corpus_of(tmp_path, records, qwen, most_tokens=150, long_samples="thin")
    keys, frames = corpus.opening_keys(range(3)), [len(corpus.sample(index).frames) for index in range(3)]
    assert frames[0] == frames[1] > frames[2] and keys[0] == keys[1] != keys[2] and keys.dtype == np.uint64


@pytest.mark.parametrize("family", ["qwen3_vl", "internvl"])
def test_frames_have_one_key_where_they_have_the_same_pixels(family, tmp_path, processors):
    write_video(tmp_path / "clip.mp4", 40)
    write_image(tmp_path / "a.png", 64, 128), write_image(tmp_path / "b.png", 64, 128, 1)
    records = [video_record(), video_record(end=2), video_record(start=2), video_record(nframes=4)]
    records += [llava("<image><image>", image=names) for names in (["a.png", "b.png"], ["b.png", "b.png"])]
    corpus = corpus_of(tmp_path, records, processors[family])
    frames = [
        frame
        for index in range(len(corpus))
        for frame in zip(
            corpus.media_keys(index), corpus.decode(index, range(len(corpus.sample(index).frames))), strict=True
        )
    ]
    assert len({key for key, _ in frames}) < len(frames)
    for (key, pixels), (other_key, others) in combinations(frames, 2):
        assert (key == other_key) == np.array_equal(pixels, others)
