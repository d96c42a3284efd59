"""The corpus in a training run: limits, order, workers, and files that break."""

import argparse
import multiprocessing
import os
import pickle
import tracemalloc

import numpy as np
import pytest
import torch

from megatron_dhp.data.corpus import BrokenMediaError, open_corpus
from megatron_dhp.data.order import stream_order
from megatron_dhp.data.settings import DataSettings, add_data_arguments
from megatron_dhp.errors import DHPError
from tests.data.conftest import FAMILIES
from tests.data.helpers import (
    corpus_of,
    every_frame,
    llava,
    open_manifest,
    pictures_of,
    text_of,
    video_record,
    write_image,
    write_manifest,
    write_video,
)


@pytest.fixture
def long_tail(tmp_path):
    write_video(tmp_path / "clip.mp4", 60, codec="mpeg4", rate=2)
    return write_manifest(tmp_path, [llava(), video_record(), llava("x" * 500), video_record(end=2)])


def test_over_long_samples_stop_the_run_unless_skipped(long_tail, qwen):
    for settings in ({}, {"bad_samples": "skip", "long_samples": "stop"}):
        with pytest.raises(DHPError, match=r"(?s)2 sample\(s\) too long for the pool.*jsonl:2: too long.*jsonl:3: "):
            open_manifest(long_tail, qwen, 200, **settings)
    with pytest.raises(DHPError, match=r"(?s)1 sample\(s\) too long.*jsonl:3: "):
        open_manifest(long_tail, qwen, 200, long_samples="thin")
    for settings in ({"long_samples": "skip"}, {"bad_samples": "skip"}):
        corpus = open_manifest(long_tail, qwen, 200, **settings)
        assert [corpus.name(index)[-1] for index in range(len(corpus))] == ["1", "4"]
        assert "2 skipped as too long for the pool" in corpus.summary()[-1]


@pytest.mark.parametrize("family", FAMILIES)
def test_thinning_keeps_as_many_frames_as_fit(family, long_tail, processors):
    whole = open_manifest(long_tail, processors[family])
    for most in (200, 300, 150, 200):  # the same rows are over each limit, so a cached answer must not be reused
        corpus = open_manifest(long_tail, processors[family], most, long_samples="thin", bad_samples="skip")
        sample = corpus.sample(1)
        assert most - 26 < len(sample.tokens) <= most
        totals = [sum(frame.tokens for frame in sample.frames), sum(frame.patches for frame in sample.frames)]
        assert corpus.size_table([1])[0] == (len(sample.tokens), *totals, sample.supervised.sum())
        assert len(pictures_of(corpus, 1)) == sum(frame.shape[0] for frame in sample.frames)
        assert text_of(corpus, 2) == text_of(whole, 3)
        assert "1 thinned to fit the pool" in corpus.summary()[-1]
    if family == "qwen3_vl":
        np.testing.assert_array_equal(pictures_of(corpus, 1)[-1], every_frame(long_tail.parent / "clip.mp4")[-1])


def test_a_file_that_breaks_is_named_and_changes_no_size(long_tail, qwen):
    corpus = open_manifest(long_tail, qwen)
    before = text_of(corpus, 1)
    for damage in (lambda path: path.write_text("x"), os.remove):
        damage(long_tail.parent / "clip.mp4")
        assert text_of(corpus, 1) == before
        with pytest.raises(BrokenMediaError, match=r"train.jsonl:2: .*clip.mp4"):
            corpus.decode(1, [20])


@pytest.mark.parametrize("size", [(64, 64), (96, 64)])
def test_a_file_that_is_replaced_stops_the_job_and_cannot_be_masked(size, tmp_path, qwen):
    def write(size, frames, number):
        write_video(tmp_path / "clip.mp4", frames, size, codec="mpeg4")
        write_image(tmp_path / "a.png", *size, number), write_image(tmp_path / "frames" / "2.png", *size, number)

    write((64, 64), 60, 0), write_image(tmp_path / "frames" / "1.png")
    corpus = corpus_of(tmp_path, [video_record(), llava("<image>", image="a.png"), video_record("frames")], qwen)
    write(size, 5, 1)
    for index, name in enumerate(["clip.mp4", "a.png", "2.png"]):
        with pytest.raises(DHPError, match=rf"jsonl:{index + 1}: .*{name}' has changed") as failure:
            pictures_of(corpus, index)
        assert not isinstance(failure.value, BrokenMediaError)


def test_a_nodes_own_copy_of_the_media_is_used_if_it_is_alike(tmp_path, qwen, monkeypatch):
    monkeypatch.setattr("megatron_dhp.data.index.source._CLOCK_SLACK", 0)
    names = [write_image(tmp_path / name).name for name in ("a.png", "b.png")]
    expected = pictures_of(corpus_of(tmp_path, [llava("<image>", image=name) for name in names], qwen), 0)
    os.utime(tmp_path / "a.png", (1e9, 1e9)), write_image(tmp_path / "b.png", 96)
    later = open_corpus([(1, str(tmp_path / "train.jsonl"))], qwen, DataSettings(), check_media=False)
    np.testing.assert_array_equal(pictures_of(later, 0), expected)
    with pytest.raises(DHPError, match=r"b\.png' has changed"):
        pictures_of(later, 1)


def test_a_manifest_edited_during_the_run_is_noticed(long_tail, qwen):
    corpus = open_manifest(long_tail, qwen)
    pickled = pickle.dumps(corpus)
    long_tail.write_text(long_tail.read_text().replace("This.", "That.", 1))
    open_manifest(long_tail, qwen)
    with pytest.raises(DHPError, match=r"jsonl:1: the manifest has changed"):
        corpus.sample(0)
    with pytest.raises(DHPError, match="built again while in use"):
        pickle.loads(pickled)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_and_a_pickle_read_the_same(tmp_path, qwen):
    write_video(tmp_path / "clip.mp4", 12, (350, 500), "mpeg4")
    corpus = corpus_of(tmp_path, [llava("<video><|im_end|>", video="clip.mp4")], qwen)
    context, threads = multiprocessing.get_context("fork"), torch.get_num_threads()
    results = context.Queue()
    torch.set_num_threads(2)
    try:
        expected = corpus.sample(0).tokens, pictures_of(corpus, 0)
        context.Process(
            target=lambda: results.put((corpus.sample(0).tokens, pictures_of(corpus, 0))), daemon=True
        ).start()
        np.testing.assert_equal(results.get(timeout=60), expected)
    finally:
        torch.set_num_threads(threads)
    copy = pickle.loads(pickle.dumps(corpus))
    np.testing.assert_equal((copy.sample(0).tokens, pictures_of(copy, 0)), expected)


def test_opening_keeps_no_records_in_memory(tmp_path, qwen):
    manifest = write_manifest(tmp_path, [llava(id="x" * 2000)] * 2000)
    open_manifest(manifest, qwen)
    tracemalloc.start()
    try:
        assert len(open_manifest(manifest, qwen, 100)) == 2000
        assert tracemalloc.get_traced_memory()[1] < 2000 * 200
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("length", [1, 2, 3, 16, 17, 1000])
def test_each_epoch_is_a_fresh_permutation(length):
    epochs = stream_order([length], [1], 0, 3 * length, seed=5).reshape(3, length)
    assert (np.sort(epochs) == np.arange(length)).all()
    if length > 3:
        other_seed = stream_order([length], [1], 0, length, seed=6)
        assert len({tuple(epoch) for epoch in (*epochs, other_seed, range(length))}) == 5


def test_the_shuffle_is_even():
    epochs = stream_order([5], [1], 0, 5 * 12_000, seed=0).reshape(-1, 5)
    counts = np.unique(epochs, axis=0, return_counts=True)[1]
    assert len(counts) == 120 and counts.min() > 60 and counts.max() < 140


def test_blends_follow_the_weights_however_the_stream_is_cut():
    lengths, weights = [7, 500, 40], [0.5, 3, 1.5]
    for start in (0, 10**12):
        whole = stream_order(lengths, weights, start, 1000, seed=1)
        pieces = [stream_order(lengths, weights, start + first, 8, seed=1) for first in range(0, 1000, 8)]
        np.testing.assert_array_equal(np.concatenate(pieces), whole)
        sources = np.searchsorted(np.cumsum(lengths), whole, side="right")
        for window in sources.reshape(-1, 50):
            np.testing.assert_allclose(np.bincount(window), [5, 30, 15], atol=1)
    whole = stream_order(lengths, weights, 0, 1000, seed=1)
    assert sorted(whole[whole >= 507][:40]) == list(range(507, 547))


def test_the_order_never_changes():
    """A run that resumes under a later release must go on with the same samples."""
    assert stream_order([10, 1000], [1, 2], 12345, 8, seed=1234).tolist() == [569, 806, 8, 701, 965, 1, 370, 467]


def test_weights(tmp_path, qwen):
    paths = [str(write_manifest(tmp_path, [llava()] * count, f"{count}.jsonl")) for count in (2, 6)]

    def blend(*weights):
        return open_corpus(list(zip(weights, paths, strict=True)), qwen, DataSettings(), progress=False)

    assert sorted(blend(None, None).order(0, 8, seed=0)) == list(range(8))
    assert np.count_nonzero(blend(3, 1).order(0, 8, seed=0) < 2) == 6
    assert blend(1, 3).fingerprint == blend(None, None).fingerprint != blend(3, 1).fingerprint
    for weights in ((0, 1), (1, -1), (1, None), (float("nan"), 1)):
        with pytest.raises(DHPError, match="weight"):
            blend(*weights)


def test_parts_keep_their_lines_whatever_is_skipped(tmp_path, qwen):
    manifest = write_manifest(tmp_path, [llava("x" * (200 if line < 3 else 1)) for line in range(10)])
    for most_tokens, trained in ((None, 8), (100, 5)):
        corpus = open_manifest(manifest, qwen, most_tokens, long_samples="skip")
        train, valid = corpus.part(0, 0.8), corpus.part(0.8, 1)
        assert len(train) == trained and train.fingerprint != corpus.fingerprint
        assert sorted(valid.name(index) for index in valid.order(0, 2, seed=0)) == [f"{manifest}:10", f"{manifest}:9"]
    with pytest.raises(DHPError, match="the valid share holds no usable sample of the 10"):
        corpus.part(0.99, 1, "the valid share")


def test_flags():
    parser = add_data_arguments(argparse.ArgumentParser())

    def parse(*words):
        return DataSettings.from_arguments(parser.parse_args(words))

    assert parse() == DataSettings()
    assert parse("--video-max-pixels", "2e6", "--video-fps", "0.5") == DataSettings(
        video_max_pixels=2_000_000, video_fps=0.5
    )
    for words in (["--video-fps", "0"], ["--video-fps", "inf"], ["--video-max-frames", "2.5"], ["--index-workers=-1"]):
        with pytest.raises(DHPError, match=words[0].partition("=")[0]):
            parse(*words)
    with pytest.raises(DHPError, match="--bad-samples is 'ignore'"):
        DataSettings(bad_samples="ignore")
