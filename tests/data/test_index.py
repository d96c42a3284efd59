"""The cached index: when it is built, by how many at once, and what an interruption leaves."""

import json
import mmap
import multiprocessing
import os
import re
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest

from megatron_dhp.cli import main
from megatron_dhp.data.corpus import open_corpus
from megatron_dhp.data.index import store
from megatron_dhp.data.index.store import VERSION, SizeIndex
from megatron_dhp.data.manifest import scan_records
from megatron_dhp.data.media import reader
from megatron_dhp.data.processors import load_processor
from megatron_dhp.data.settings import DataSettings
from megatron_dhp.errors import DHPError
from tests.data.helpers import (
    corpus_of,
    deny_writing,
    llava,
    open_manifest,
    said,
    video_record,
    write_image,
    write_manifest,
    write_video,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
FORK = multiprocessing.get_context("fork")


@pytest.fixture
def probed(monkeypatch):
    """The media that were opened for sizing."""
    names, probe = [], reader.probe_medium
    monkeypatch.setattr(
        reader, "probe_medium", lambda medium, *rest: names.append(medium.source) or probe(medium, *rest)
    )
    return names


@pytest.fixture
def images(tmp_path):
    """A manifest of 40 images, enough to be shared among workers."""
    names = [write_image(tmp_path / f"{number}.png", 64, 64 + 4 * number).name for number in range(40)]
    return write_manifest(tmp_path, [llava("<image>", image=name) for name in names])


def all_sizes(corpus):
    return corpus.sizes(range(len(corpus)))


def test_only_what_changed_is_looked_at_again(tmp_path, qwen, checkpoints, probed):
    write_video(tmp_path / "clip.mp4", 40), write_image(tmp_path / "a.png")
    records = [video_record(), llava("<image>", image="a.png"), llava("<image>", image="late.png")]
    manifest = write_manifest(tmp_path, records)

    def vision_tokens(processor=qwen):
        probed.clear()
        return all_sizes(open_manifest(manifest, processor, bad_samples="skip"))[:, 1].tolist(), probed

    assert vision_tokens() == ([16, 4], ["clip.mp4", "a.png", "late.png"])
    assert vision_tokens() == ([16, 4], [])
    write_image(tmp_path / "late.png")
    assert vision_tokens() == ([16, 4, 4], ["late.png"])
    write_video(tmp_path / "clip.mp4", 60)
    assert vision_tokens() == ([24, 4, 4], ["clip.mp4"])
    write_manifest(tmp_path, [llava(), *records[:2]])
    assert vision_tokens() == ([0, 24, 4], [])
    assert vision_tokens(load_processor(checkpoints["qwen3_vl"], DataSettings(video_fps=1))) == ([0, 12, 4], [])
    (tmp_path / "a.png").unlink()
    assert vision_tokens() == ([0, 24], ["a.png"])


@pytest.mark.parametrize("workers", [1, 2])
def test_a_change_to_any_file_is_seen(workers, images, qwen, monkeypatch):
    monkeypatch.setattr("megatron_dhp.data.index.cache._PATH_BYTES", 200)
    open_manifest(images, qwen)
    for number in (0, 17, 39):
        write_image(images.parent / f"{number}.png", 256, 256)
        assert open_manifest(images, qwen, index_workers=workers).sizes([number])[0, 1] == 64


def test_a_frame_added_to_a_folder_is_seen(tmp_path, qwen):
    for count in (2, 3):
        for number in range(count):
            if not (path := tmp_path / "frames" / f"{number}.png").exists():
                write_image(path)
        manifest = tmp_path / "train.jsonl" if count == 3 else write_manifest(tmp_path, [video_record("frames")])
        assert len(open_manifest(manifest, qwen).sample(0).frames) == count - 1


def test_a_failure_of_the_system_is_not_remembered(images, qwen, monkeypatch):
    def fail(path):
        raise OSError(5, "Input/output error")

    with monkeypatch.context() as patch, pytest.raises(DHPError, match="Input/output error"):
        patch.setattr(reader, "probe_image", fail)
        open_manifest(images, qwen)
    assert len(open_manifest(images, qwen)) == 40


def test_an_index_that_is_damaged_or_of_another_version_is_built_again(images, qwen):
    expected = all_sizes(open_manifest(images, qwen))
    (path,) = images.parent.glob(".dhp-index/*.index")
    whole = path.read_bytes()
    for content in (
        b"",
        whole[:-9],
        whole.replace(b'"rules"', b'"other"'),
        whole.replace(f'"version": {VERSION}'.encode(), b'"version": 0'),
    ):
        path.write_bytes(content)
        np.testing.assert_array_equal(all_sizes(open_manifest(images, qwen)), expected)
        assert path.read_bytes() == whole


@pytest.mark.parametrize("cache", [".dhp-index", "chosen"])
@pytest.mark.parametrize(("writable", "column"), [(True, "supervised"), (False, "supervised"), (True, "openings")])
def test_an_index_without_a_later_column_gains_it(cache, writable, column, images, qwen, tmp_path, probed, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "own"))
    place = {"index_cache": tmp_path / cache} if cache == "chosen" else {}
    with monkeypatch.context() as patch:
        patch.setattr(store, "COLUMNS", [name for name in store.COLUMNS if name != column])
        old = open_manifest(images, qwen, **place)
    (path,) = (tmp_path / cache).glob("*.index")
    stored = path.read_bytes()
    if not writable:
        deny_writing(path.parent, monkeypatch)
    probed.clear()
    new = open_manifest(images, qwen, **place)
    assert set(new.size_table(range(40)).supervised_tokens) == {len("This.") + 1}
    assert new.fingerprint == old.fingerprint and probed == [] and new.opening_keys(range(40)).all()
    assert (path.read_bytes() != stored) == writable
    monkeypatch.setattr("megatron_dhp.data.index.cache.build_index", None)  # once is enough
    assert open_manifest(images, qwen, **place).fingerprint == old.fingerprint


def edit_in_secret(manifest):
    before = manifest.stat()
    time.sleep(0.02)  # a tick of the file system's clock
    manifest.write_text(manifest.read_text().replace("This.", "That."))
    os.utime(manifest, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_an_edit_that_keeps_size_and_time_is_seen_and_a_faithful_copy_is_not_indexed_again(tmp_path, qwen):
    manifest = write_manifest(tmp_path, [llava()])
    open_manifest(manifest, qwen)
    (index,) = tmp_path.glob(".dhp-index/*.index")
    built = index.stat().st_ino
    os.replace(shutil.copy2(manifest, tmp_path / "copy"), manifest)
    assert said(open_manifest(manifest, qwen), 0) == "This.<|im_end|>" and index.stat().st_ino == built
    edit_in_secret(manifest)
    assert said(open_manifest(manifest, qwen), 0) == "That.<|im_end|>"


def test_starting_again_helps_where_the_file_system_shows_no_change(tmp_path, qwen, monkeypatch):
    monkeypatch.setattr(SizeIndex, "is_untouched", lambda *_: True)
    open_manifest(manifest := write_manifest(tmp_path, [llava()]), qwen)
    edit_in_secret(manifest)
    with pytest.raises(DHPError, match="start the job again"):
        open_manifest(manifest, qwen).sample(0)
    assert said(open_manifest(manifest, qwen), 0) == "That.<|im_end|>"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_the_index_is_as_private_as_its_manifest_and_holds_no_text(encoding, tmp_path, processors):
    (manifest := tmp_path / "train.jsonl").write_text(json.dumps(llava("Secret?", "Secret.")), encoding)
    for mode, processor in zip((0o644, 0o600), processors.values(), strict=True):
        manifest.chmod(mode)
        assert said(open_manifest(manifest, processor), 0) == "Secret.<|im_end|>"
        assert {path.stat().st_mode & 0o777 for path in tmp_path.glob(".dhp-index/*.index")} == {mode}
    assert not any(b"Secret" in path.read_bytes() for path in tmp_path.glob(".dhp-index/*"))


def test_scanning_keeps_no_pages_of_the_manifest(tmp_path):
    def resident_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    manifest = write_manifest(tmp_path, [{"text": "x" * 2**16}] * 2**9)
    before = resident_bytes()
    assert max(resident_bytes() for _ in scan_records(str(manifest))) - before < manifest.stat().st_size / 3


def test_the_summary_says_how_far_videos_were_shrunk(tmp_path, checkpoints):
    write_video(tmp_path / "clip.mp4", 40, (128, 256), "mpeg4", rate=2)
    settings = DataSettings(video_min_pixels=1, video_max_pixels=4 * 128 * 256)
    records = [video_record(end=seconds) for seconds in (2, 8, 20, 8)]
    corpus = corpus_of(tmp_path, records, load_processor(checkpoints["qwen3_vl"], settings))
    assert [corpus.sample(index).frames[0].shape[1:] for index in range(3)] == [(128, 256), (64, 128), (32, 64)]
    assert corpus.summary()[-1] == (
        "  3 video(s) shrunk to fit --video-max-pixels: the median to 128 x 64, the smallest to 64 x 32 "
        f"({tmp_path}/train.jsonl:3)"
    )


def test_the_command_refuses_a_model_that_training_refuses(images, checkpoints, tmp_path, capsys):
    config = shutil.copytree(checkpoints["qwen3_vl"], tmp_path / "model") / "config.json"
    config.write_text(json.dumps({**json.loads(config.read_text()), "model_type": "qwen3_omni_moe"}))
    assert main(["index", str(images), "--hf-model", str(config.parent)]) == 2
    assert "'qwen3_omni_moe', which no family trains" in capsys.readouterr().err


def test_where_the_index_goes(images, qwen, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "own"))
    (tmp_path / ".dhp-index").touch()  # as good as a read-only folder, also for root
    open_manifest(images, qwen), open_manifest(images, qwen, index_cache=tmp_path / "chosen")
    assert sorted(path.parent.name for path in tmp_path.rglob("*.index")) == ["chosen", "index"]
    with pytest.raises(DHPError, match="writable --index-cache"):
        open_manifest(images, qwen, index_cache=images)


def test_workers_change_nothing_and_the_fingerprint_follows_the_content(images, qwen, tmp_path_factory):
    copy = shutil.copytree(images.parent, tmp_path_factory.mktemp("moved") / "data") / images.name
    alone, shared = open_manifest(images, qwen), open_manifest(copy, qwen, index_workers=3)
    np.testing.assert_array_equal(all_sizes(alone), all_sizes(shared))
    assert alone.fingerprint == shared.fingerprint
    assert alone.fingerprint != open_manifest(images, qwen, most_tokens=30, long_samples="skip").fingerprint
    copy.write_text(copy.read_text().replace("This.", "That.", 1))
    assert alone.fingerprint != open_manifest(copy, qwen).fingerprint


@pytest.mark.parametrize("locks", [True, False])
def test_several_processes_build_at_once(locks, images, qwen, monkeypatch):
    if not locks:
        monkeypatch.setattr("filelock.FileLock.acquire", lambda *_, **__: os.close(-1))
    results, together = FORK.Queue(), FORK.Barrier(4)

    def build():
        together.wait()
        results.put(open_manifest(images, qwen).fingerprint)

    processes = [FORK.Process(target=build, daemon=True) for _ in range(4)]
    for process in processes:
        process.start()
    assert {results.get(timeout=60) for _ in processes} == {open_manifest(images, qwen).fingerprint}
    assert [path.suffix for path in images.parent.glob(".dhp-index/*") if path.suffix != ".lock"] == [".index"]


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_build_leaves_no_file_and_no_worker(ending, images, qwen):
    receiver, sender = FORK.Pipe(duplex=False)

    def build():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        reader.probe_medium = lambda *_: sender.send_bytes(b"working") or time.sleep(60)
        open_manifest(images, qwen, index_workers=2)

    (process := FORK.Process(target=build)).start()
    sender.close()
    for _ in range(2):
        assert receiver.poll(30) and receiver.recv_bytes()
    os.kill(process.pid, ending)
    assert receiver.poll(30)
    with pytest.raises(EOFError):  # every process that held the pipe has ended
        receiver.recv_bytes()
    process.join()
    assert [path.suffix for path in images.parent.glob(".dhp-index/*")] == [".lock"]
    assert len(open_manifest(images, qwen)) == 40


def test_a_worker_that_dies_is_an_error_and_no_hang(images, qwen, monkeypatch):
    monkeypatch.setattr(reader, "probe_medium", lambda *_: os._exit(1))
    with pytest.raises(DHPError, match=r"a worker died between .*train.jsonl:1 and"):
        open_manifest(images, qwen, index_workers=2)


def test_a_later_rank_can_leave_the_media_alone(images, qwen):
    first = open_manifest(images, qwen)
    (images.parent / "3.png").unlink()
    later = open_corpus([(1, str(images))], qwen, DataSettings(), check_media=False)
    assert later.fingerprint == first.fingerprint


def test_the_command_reports_every_problem_and_then_the_lengths(tmp_path, checkpoints, capsys):
    write_video(tmp_path / "clip.mp4", 100)
    records = [llava(), video_record(), *[video_record("gone.mp4")] * 30, llava("<image>")]
    words = ["index", str(write_manifest(tmp_path, records)), "--hf-model", str(checkpoints["qwen3_vl"])]
    assert main([*words, "--max-tokens", "1e2"]) == 2
    out, err = capsys.readouterr()
    lines = out.splitlines()
    assert [line.split(":")[1] for line in lines[:32]] == [str(number) for number in range(2, 34)]
    assert "too long for --max-tokens 100" in lines[0] and "mismatch" in lines[31] and "median" in lines[33]
    assert "31 bad sample(s)" in err and "1 sample(s) too long" in err

    assert main([*words, "--max-tokens", "100", "--bad-samples", "skip", "--long-samples", "thin"]) == 0
    out = capsys.readouterr().out
    tokens = int(re.search(r"(\d+) tokens in all", out)[1])
    assert "1 thinned to fit --max-tokens 100" in out and f"{2 * (len('This.') + 1) / tokens:.1%} supervised" in out


def test_the_command_without_a_model_says_whose_lengths_it_gives(images, capsys):
    assert main(["index", str(images)]) == 0
    out = capsys.readouterr().out
    assert "40 samples" in out and "add --hf-model" in out
    assert main(["index", str(images.parent / "gone.jsonl")]) == 2
    assert "gone.jsonl is not a file" in capsys.readouterr().err


def test_damage_inside_a_file_is_found_by_decoding_and_remembered(tmp_path, qwen, capsys):
    data = bytearray(write_image(tmp_path / "a.png", 200, 200).read_bytes())
    data[100:300] = b"\xff" * 200
    (tmp_path / "a.png").write_bytes(data)
    records = [llava("<image>", image="a.png")]
    assert len(corpus_of(tmp_path, records, qwen)) == 1
    assert main(["index", str(tmp_path / "train.jsonl"), "--decode"]) == 2
    assert "train.jsonl:1: cannot read" in capsys.readouterr().out
    with pytest.raises(DHPError, match=r"train.jsonl:2: cannot read"):
        corpus_of(tmp_path, [llava(), *records], qwen)
    for path in tmp_path.glob(".dhp-index/*.index"):  # as if an earlier release had found it
        path.write_bytes(path.read_bytes().replace(b'"rules"', b'"other"'))
    with pytest.raises(DHPError, match=r"train.jsonl:2: cannot read"):
        open_manifest(tmp_path / "train.jsonl", qwen)
