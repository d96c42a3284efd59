"""Datasets as they are published. Each must give the samples of a plain manifest that names the same media as files."""

import base64
import gzip
import json
import pickle
import sys
import tracemalloc
from contextlib import closing
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from megatron_dhp.cli import main
from megatron_dhp.data import manifest, tables
from megatron_dhp.data.corpus import open_corpus
from megatron_dhp.data.settings import DataSettings
from megatron_dhp.data.workers import ForkPool
from megatron_dhp.errors import DHPError
from tests.data.helpers import (
    chat,
    corpus_of,
    llava,
    open_manifest,
    pictures_of,
    problem_of,
    said,
    text_of,
    video_record,
    write_image,
    write_manifest,
    write_video,
)

ROWS = 7


def turns(number):
    return chat(f"Question {number}, é?", f"Secret {number}.")["messages"]


@pytest.fixture(scope="module")
def plain(tmp_path_factory, qwen):
    """The corpus to compare with, and its rows as `datasets` stores them."""
    folder = tmp_path_factory.mktemp("plain")
    files = [write_image(folder / f"{n}.{('png', 'jpg')[n % 2]}", 64, 64 + 32 * (n % 3), n) for n in range(ROWS)]
    corpus = corpus_of(folder, [{"image": file.name, "messages": turns(n)} for n, file in enumerate(files)], qwen)
    images = [{"bytes": file.read_bytes(), "path": "gone.png"} for file in files]
    return corpus, [{"id": n, "image": image, "messages": turns(n)} for n, image in enumerate(images)]


def assert_same(corpus, expected):
    assert len(corpus) == len(expected)
    for index in np.random.default_rng(0).permutation(len(corpus)).tolist():
        assert (text_of(corpus, index), said(corpus, index)) == (text_of(expected, index), said(expected, index))
        if expected.sample(index).frames:
            np.testing.assert_array_equal(pictures_of(corpus, index), pictures_of(expected, index))


def write_arrow(table, path, new=pa.ipc.new_stream, **options):
    with new(str(path), table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, max_chunksize=3)


def write_gzip(table, path):
    rows = [{**row, "image": base64.b64encode(row["image"]["bytes"]).decode()} for row in table.to_pylist()]
    path.write_bytes(gzip.compress("\r\n".join(map(json.dumps, rows)).encode("utf-8-sig")))


def with_categories(table):
    return table.append_column("source", pa.array(["web"] * ROWS).dictionary_encode())


WRITERS = {
    "parquet": lambda table, path: pq.write_table(table, path, row_group_size=3),
    "bare parquet": lambda table, path: pq.write_table(table, path, compression="none", use_dictionary=False),
    "arrow stream": write_arrow,
    "arrow stream with a dictionary": lambda table, path: write_arrow(with_categories(table), path),
    "arrow file": lambda table, path: write_arrow(with_categories(table), path, pa.ipc.new_file),
    "compressed arrow": lambda table, path: write_arrow(table, path, pa.ipc.new_file, compression="lz4"),
    "gzip": write_gzip,
}


@pytest.mark.parametrize("blocks", ["small", "large"])
@pytest.mark.parametrize("form", WRITERS)
def test_each_format_and_what_its_index_holds(form, blocks, plain, tmp_path, qwen, monkeypatch):
    monkeypatch.setattr(tables, "_SLICE_ROWS", 2)
    if blocks == "large":
        monkeypatch.setattr(tables, "_QUICK_BLOCKS", ())
    expected, rows = plain
    WRITERS[form](pa.Table.from_pylist(rows), path := tmp_path / "data")
    path.chmod(0o600)
    corpus = pickle.loads(pickle.dumps(open_manifest(path, qwen)))
    assert_same(corpus, expected)
    assert corpus.name(4) == f"{path}:5" and len(set(corpus.opening_keys(range(ROWS)))) == ROWS

    (index,) = tmp_path.glob(".dhp-index/*.index")
    is_mapped = form in ("arrow stream", "arrow file")
    holds_text = form in ("gzip", "arrow stream with a dictionary") or (blocks == "large" and not is_mapped)
    assert (b"Secret" in index.read_bytes()) == holds_text and index.stat().st_mode & 0o777 == 0o600
    holds_pictures = base64.b64encode(rows[5]["image"]["bytes"]) in index.read_bytes()
    assert holds_pictures == (holds_text and form != "bare parquet")


def test_a_dataset_that_was_saved_to_disk(plain, tmp_path, qwen):
    expected, rows = plain
    (tmp_path / "dataset_dict.json").write_text('{"splits": ["train", "test"]}')
    for split, shards in {"train": [rows[:4], rows[4:]], "test": [rows[1:2]]}.items():
        (folder := tmp_path / split).mkdir()
        names = [f"data-{number:05d}-of-{len(shards):05d}.arrow" for number in range(len(shards))]
        (folder / "state.json").write_text(json.dumps({"_data_files": [{"filename": name} for name in names]}))
        for name, shard in zip([*names, "data-00000-of-00009.arrow"], [*shards, rows], strict=True):
            write_arrow(pa.Table.from_pylist(shard), folder / name)  # the last is left from an earlier save
    for folder in (tmp_path, tmp_path / "train"):
        assert_same(open_manifest(folder, qwen), expected)
    assert said(open_manifest(f"{tmp_path}:test", qwen), 0) == said(expected, 1)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_pairs_in_a_table_through_forked_workers(plain, tmp_path, qwen):
    expected, rows = plain
    pairs = [{**row, "rejected_response": "No.", "rejected_images": None} for row in rows * 3]
    pq.write_table(pa.Table.from_pylist(pairs), tmp_path / "pairs.parquet", row_group_size=4)
    corpus = open_manifest(tmp_path / "pairs.parquet", qwen, objective="dpo", index_workers=2)
    with closing(ForkPool(lambda index: (said(corpus, index), pictures_of(corpus, index)), 1)) as pool:
        for index, answer in ((18, "Secret 2."), (19, "No.")):
            text, pictures = pool.submit(index).result(timeout=60)
            assert text == answer + "<|im_end|>" and np.array_equal(pictures, pictures_of(expected, 2))


def test_a_tables_types_do_not_reach_the_text(tmp_path, qwen):
    rounds = [{"user": "Hi", "assistant": "Hello", "source": "web"}]
    content = pa.array([json.dumps(turn) for turn in chat("Hi", "Hello")["messages"]], pa.json_())
    columns = {
        "json": pa.ListArray.from_arrays([0, 2], content),
        "lists": pa.array([{"from": ["human", "gpt"], "value": ["Hi", "Hello"]}]),
        "rounds": pa.array([rounds]),
        "maps": pa.array([chat("Hi", "Hello")["messages"]], pa.large_list(pa.map_(pa.string(), pa.string()))),
    }
    for name, column in columns.items():
        seen = pa.array([1_700_000_000_123_456_789], pa.timestamp("ns"))
        table = pa.table({"Messages": column, "seen": seen, "day": [datetime(2024, 1, 2).date()], "hash": [b"\xff\0"]})
        pq.write_table(table.append_column("took", pa.array([1_500_000_001], pa.duration("ns"))), tmp_path / name)
        corpus = open_manifest(tmp_path / name, qwen)
        assert text_of(corpus, 0) == qwen.tokenizer.apply_chat_template(chat("Hi", "Hello")["messages"], tokenize=False)

    results = [[*turns(0), {"role": "tool", "content": None, "value": {key: 1}}, turns(1)[1]] for key in "ab"]
    pq.write_table(pa.table({"messages": results}), tmp_path / "nulls")
    record = json.loads(next(tables.scan_table(str(tmp_path / "nulls"), is_parquet=True)).text)
    assert record["messages"][2] == {"role": "tool", "value": {"a": 1}}


def test_embedded_media_in_every_spelling(tmp_path, qwen):
    image, clip = write_image(tmp_path / "a.png").read_bytes(), write_video(tmp_path / "clip.mp4", 40).read_bytes()
    bare, video = base64.b64encode(image).decode(), base64.b64encode(clip).decode()
    url = "data:image/png;base64," + bare
    spellings = [bare, url, [url], {"bytes": bare}, base64.encodebytes(image).decode(), bare.rstrip("=")]
    records = [llava("<image>What?", image=spelling) for spelling in spellings]
    records += [llava(f"<img>{bare}</img>What?")]
    records += [llava([{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}])]
    same = [llava("<image>What?", image="a.png")] * len(records)
    records += [video_record(video, start=1), video_record([bare, url, {"bytes": bare}])]
    same += [video_record(start=1), video_record(["a.png"] * 3)]
    corpus = corpus_of(tmp_path, records, qwen)
    assert_same(corpus, open_manifest(write_manifest(tmp_path, same, "same.jsonl"), qwen))
    assert len({tuple(corpus.media_keys(index)) for index in range(len(corpus))}) == 3

    assert "not valid base64" in problem_of(tmp_path, llava(image=url + "!?"), qwen)
    assert "bytes that the sample holds" in problem_of(tmp_path, llava(image=bare[:120]), qwen)
    assert "--columns photo=image" in problem_of(tmp_path, llava(photo=bare), qwen)


def test_columns_and_a_prompt(plain, tmp_path, qwen):
    pictures = [row["image"] for row in plain[1][:2]]
    table = pa.table({"Photo": pictures, "other": pictures[::-1], "caption": ["One.", "Two."], "label": [0, 1]})
    pq.write_table(table, path := tmp_path / "captions.parquet")
    fingerprints = set()
    for columns in ("photo=image, Caption=response,label=", '{"Photo": "image", "caption": "output", "label": "_"}'):
        corpus = open_manifest(path, qwen, columns=columns, prompt="Describe.")
        assert said(corpus, 1) == "Two.<|im_end|>" and "<|vision_end|>Describe.<|im_end|>" in text_of(corpus, 1)
        np.testing.assert_array_equal(pictures_of(corpus, 1), pictures_of(plain[0], 1))
        fingerprints.add(corpus.fingerprint)
    corpus = open_manifest(path, qwen, columns="photo=images,other=images,caption=response,label=", prompt="Describe.")
    assert corpus.media_keys(0) == corpus.media_keys(1)[::-1] and corpus.fingerprint not in fingerprints

    for columns, message in {
        "label=": "--columns, as in question=query",
        "caption": "write THEIRS=OURS",
        "caption=reponse": "such as response",
        "caption=response,label=response": "names response twice",
        "photo=image,caption=response,label=,foto=video": "names 'foto', which no row",
        "photo=image,caption=response,label=,sytem=": "names 'sytem', which no row",
        "photo=image,caption=text,label=": "--columns text=response",
    }.items():
        with pytest.raises(DHPError, match=message):
            open_manifest(path, qwen, columns=columns, prompt="Describe.")
    pq.write_table(pa.table({"query": ["Hi"], "response": [b"Hello"]}), path)
    with pytest.raises(DHPError, match="bytes where text belongs"):
        open_manifest(path, qwen)


def test_no_column_is_passed_over_for_a_flag(tmp_path, qwen):
    path = write_manifest(tmp_path, [{"query": "Sky?", "response": "Old.", "better": "New."}])
    with pytest.raises(DHPError, match="names 'beter', which no row"):
        open_manifest(path, qwen, columns="beter=response")
    held_out = open_corpus([(None, str(path))], qwen, DataSettings(columns="answer=response,hint="), split="valid")
    assert said(held_out, 0) == "Old.<|im_end|>"

    with pytest.raises(DHPError, match="Name other keys with --columns"):
        corpus_of(tmp_path, [{"input": "Bonjour", "response": "Hello"}], qwen, prompt="Translate.")
    pair = {"input": "Bonjour", "chosen": "Hello", "rejected": "Bye"}
    assert "Translate.\nBonjour" in text_of(corpus_of(tmp_path, [pair], qwen, prompt="Translate.", objective="dpo"), 0)


@pytest.mark.parametrize("form", ["parquet", "arrow stream"])
def test_a_class_is_learnt_by_its_name(form, tmp_path, qwen):
    features = {"Label": {"names": ["cat", "dog"], "_type": "ClassLabel"}, "query": {"_type": "Value"}}
    noted = {"huggingface": json.dumps({"info": {"features": features}})}
    WRITERS[form](pa.table({"query": ["What?"] * 3, "Label": [1, 0, -1]}, metadata=noted), path := tmp_path / "data")
    corpus = open_manifest(path, qwen, columns="label=response", bad_samples="skip")
    assert [said(corpus, index) for index in range(len(corpus))] == ["dog<|im_end|>", "cat<|im_end|>"]


def test_an_answer_of_html_has_no_placeholders(plain, tmp_path, qwen):
    page = '<img src="a.png"><video controls>'
    row = {"images": [plain[1][0]["image"]], "texts": [{"user": "Write it.", "assistant": page, "source": "web"}]}
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "data")
    assert said(open_manifest(tmp_path / "data", qwen, columns="texts=messages"), 0) == page + "<|im_end|>"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_line_past_the_limit_is_not_held_whole(encoding, tmp_path, monkeypatch):
    monkeypatch.setattr(manifest, "MAX_RECORD_BYTES", 2**14), monkeypatch.setattr(manifest, "_BLOCK", 2**12)
    (path := tmp_path / "long.jsonl").write_bytes(("€" * 2**20 + "\r\n" * 2**14 + "{}").encode(encoding))
    tracemalloc.start()
    try:
        *_, last = manifest.scan_records(str(path))
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()
    assert last.line == 2**14 + 1 and manifest.read_record(str(path), last.offset, last.length) == b"{}"


def test_what_index_prints_of_a_dataset_cannot_act_on_the_terminal(plain, tmp_path, checkpoints, capsys):
    row = {"query": "What?", "response": "This.", "\x1b[2J": plain[1][0]["image"]}
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "\x1b[1m.parquet")
    for ending in ("", ":train"):
        assert main(["index", f"{tmp_path}{ending}", "--hf-model", str(checkpoints["qwen3_vl"])]) == 2
        printed = "".join(capsys.readouterr())
        assert "\x1b" not in printed and ("\\x1b[2j" in printed or ending)


def test_a_pyarrow_that_cannot_be_imported_is_named(tmp_path, qwen, monkeypatch):
    write_shards(tmp_path, ["a.parquet"])
    monkeypatch.setitem(sys.modules, tables.__name__, None)
    with pytest.raises(DHPError, match=r"a\.parquet: .*pyarrow<26"):
        open_manifest(tmp_path, qwen)


def test_an_index_is_as_closed_as_its_manifests_folder(tmp_path, qwen):
    write_shards(tmp_path, ["home/a.jsonl.gz"])
    (tmp_path / "home/a.jsonl.gz").chmod(0o644)
    for folder, cache, expected in (
        (0o700, "a", 0o600),
        (0o750, "b", 0o640),
        (0o711, "c", 0o644),
        (0o700, "home", 0o644),
    ):
        (tmp_path / "home").chmod(folder)
        corpus = open_manifest(tmp_path / "home/a.jsonl.gz", qwen, index_cache=str(tmp_path / cache))
        (index,) = (tmp_path / cache).glob("*.index")
        assert len(corpus) == 1 and index.stat().st_mode & 0o777 == expected


def test_an_image_folder(tmp_path, qwen):
    write_image(tmp_path / "train" / "a.png")
    write_manifest(tmp_path / "train", [{"file_name": "a.png", "text": "A grid."}], "metadata.jsonl")
    with pytest.raises(DHPError, match="--columns text=response and --prompt"):
        open_manifest(tmp_path, qwen)
    corpus = open_manifest(tmp_path, qwen, columns="text=response", prompt="Describe.")
    assert said(corpus, 0) == "A grid.<|im_end|>" and pictures_of(corpus, 0).shape == (1, 64, 64, 3)


def write_shards(folder, names):
    """Each has one row, whose answer is its name."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        row = {"instruction": "Which?", "input": "", "output": name}
        if name.endswith(".parquet"):
            pq.write_table(pa.Table.from_pylist([row]), folder / name)
        else:
            text = json.dumps(row).encode("utf-16")
            (folder / name).write_bytes(gzip.compress(text) if name.endswith(".gz") else text)


HUB = ["data/train-00000-of-00002.parquet", "data/train-00001-of-00002.parquet", "data/test-00000-of-00001.parquet"]
TAKEN = [
    (HUB, "", "train", HUB[:2]),
    (HUB, "", "test", HUB[2:]),
    (HUB, ":Test", "train", HUB[2:]),
    (HUB, "/data/*-00000-*", "train", [HUB[2], HUB[0]]),
    (HUB, "", "valid", "not clear which .* valid data: .*data:test, .*data:train"),
    (HUB[1:], "", "train", "one of 2 shards, but 1 are there"),
    (["a.parquet", "b.jsonl", "c.jsonl.gz", "dataset_info.json", "._a.parquet"], "", "valid", slice(3)),
    (["train/a.jsonl", "train/b.jsonl", "validation/a.jsonl"], "", "valid", ["validation/a.jsonl"]),
    (["train.jsonl", "extra.jsonl"], "", "train", "not clear"),
    (["train.jsonl", "extra.jsonl"], ":train", "train", ["train.jsonl"]),
    (["en/train.parquet", "fr/train.parquet"], "", "train", "en:train, .*fr:train"),
    (["train_sft-00000-of-00001.parquet", "train_gen-00000-of-00001.parquet"], "", "train", ":train_gen, .*:train_sft"),
    (["train_sft-00000-of-00001.parquet", "train_gen-00000-of-00001.parquet"], ":train_sft", "train", slice(1)),
    (["notes.txt"], "", "train", "holds no manifest"),
    (HUB[2:], "", "train", "not clear which .* train data: .*data:test$"),
    (HUB[2:], "", "valid", slice(1)),
    (HUB[:2], "", "valid", "not clear which .* valid data: .*data:train$"),
    (["trainset.jsonl", "testset.jsonl", "myHoldout.jsonl"], "", "train", slice(1)),
    (["training_set_train.jsonl", "training_set_test.jsonl"], "", "train", ":training_test, .*:training_train"),
    (["sft-00000-of-00001.parquet", "probe-00000-of-00001.parquet"], "", "train", ":probe, .*:sft"),
    (["sft-00000-of-00001.parquet", "probe-00000-of-00001.parquet"], ":sft", "train", slice(1)),
    (["more/data-00000-of-00001.parquet", "train/data-00000-of-00001.parquet"], "", "train", "/more, .*:train"),
    (["more/data-00000-of-00001.parquet", "train/data-00000-of-00001.parquet"], ":more", "train", slice(1)),
    (["extra.jsonl", "test.jsonl"], "", "train", r"one of \S*/extra.jsonl, \S*:test$"),
    (["train.jsonl.gz", "train.parquet"], "", "train", "may hold the same rows"),
]


@pytest.mark.parametrize(("names", "ending", "split", "expected"), TAKEN, ids=range(len(TAKEN)))
def test_which_files_of_a_folder_are_taken(names, ending, split, expected, tmp_path, qwen):
    def answers():
        settings = DataSettings(index_workers=1)
        corpus = open_corpus([(None, f"{tmp_path}{ending}")], qwen, settings, progress=False, split=split)
        assert corpus.name(0).endswith(said(corpus, 0).removesuffix("<|im_end|>") + ":1")
        return [said(corpus, index).removesuffix("<|im_end|>") for index in range(len(corpus))]

    write_shards(tmp_path, names)
    if isinstance(expected, str):
        with pytest.raises(DHPError, match=expected):
            answers()
    else:
        assert answers() == answers() == (names[expected] if isinstance(expected, slice) else expected)


def test_a_shard_that_is_added_or_changed_is_seen(tmp_path, qwen):
    write_shards(tmp_path, ["a.parquet", "b.parquet"])
    corpus = open_manifest(tmp_path, qwen)
    assert "2 samples in 2 files" in corpus.summary()[0]
    write_shards(tmp_path, ["c.parquet"])
    assert len(open_manifest(tmp_path, qwen)) == 3
    (tmp_path / "c.parquet").replace(tmp_path / "b.parquet")
    with pytest.raises(DHPError, match=r"b\.parquet:1: the manifest has changed"):
        corpus.sample(1)
    assert said(open_manifest(tmp_path, qwen), 1) == "c.parquet<|im_end|>"


def test_files_that_are_not_whole(plain, tmp_path, qwen, monkeypatch):
    table, path = pa.Table.from_pylist(plain[1]), tmp_path / "data"
    for form in ("parquet", "arrow stream", "arrow file", "gzip"):
        WRITERS[form](table, path)
        path.write_bytes(path.read_bytes()[:-200])
        with pytest.raises(DHPError, match="fetch it"):
            open_manifest(path, qwen)
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(DHPError, match="git lfs pull"):
        open_manifest(path, qwen)
    monkeypatch.setattr(tables, "MAX_EMBEDDED_BYTES", 10)
    pq.write_table(table, path)
    with pytest.raises(DHPError, match=r"data:1: the sample is over the limit"):
        open_manifest(path, qwen)


def test_index_takes_a_blend_as_training_does(tmp_path, checkpoints, capsys):
    write_shards(tmp_path, ["a.parquet", "b/b.jsonl.gz"])
    first, second, model = str(tmp_path / "a.parquet"), str(tmp_path / "b"), str(checkpoints["qwen3_vl"])
    assert main(["index", "3", first, "1", second, "--hf-model", model]) == 0
    assert "a.parquet: 1 samples, 75.0% of the stream" in capsys.readouterr().out
    assert main(["index", "3", first, second, "--hf-model", model]) == 2
    assert "a weight before each" in capsys.readouterr().err
