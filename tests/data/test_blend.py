"""InternVL's meta file, read as a blend."""

import json
from collections import Counter

import pytest

from megatron_dhp.data.corpus import open_corpus
from megatron_dhp.data.settings import DataSettings
from megatron_dhp.errors import DHPError
from tests.data.helpers import llava, write_image, write_manifest


@pytest.fixture
def blend(tmp_path, processors, monkeypatch):
    """Opens a meta file of two data sets, whose second takes these keys. Each has an `a.png` of its own."""
    for name, width in (("first", 56), ("second", 900)):
        write_image(tmp_path / name / "a.png", 56, width)
        write_manifest(tmp_path, [llava(image="a.png"), llava(image=["a.png"] * 2)] * 5, f"{name}.jsonl")
    monkeypatch.chdir(tmp_path)

    def open_meta(path="meta.json", family="internvl", others=(), indent=2, **keys):
        entries = {
            name: {"root": f"{name}/", "annotation": f"{name}.jsonl", "data_augment": False, "length": 10, **own}
            for name, own in (("first", {}), ("second", keys))
        }
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_text(json.dumps(entries, indent=indent), "utf-8-sig")
        paths = [(1 if others else None, str(tmp_path / path)), *others]
        return open_corpus(paths, processors[family], DataSettings(index_workers=1), progress=False)

    return open_meta


def drawn(corpus, count):
    return Counter(corpus.name(index).rpartition("/")[2] for index in corpus.order(0, count, seed=0))


@pytest.mark.parametrize(("repeats", "rows", "times"), [(1, 10, 1), (3, 10, 3), (0.55, 5, 1), (0, 0, 0)])
def test_an_epoch_holds_each_row_as_often_as_internvl_would(repeats, rows, times, blend):
    expected = {f"first.jsonl:{n + 1}": 1 for n in range(10)} | {f"second.jsonl:{n + 1}": times for n in range(rows)}
    assert drawn(blend(repeat_time=repeats), 10 + rows * times) == expected


def test_a_split_and_a_weight_apply_to_what_the_meta_file_takes(blend, tmp_path):
    assert set(drawn(blend(repeat_time=0.5).part(0.8, 1), 3)) == {"first.jsonl:9", "first.jsonl:10", "second.jsonl:5"}
    other = write_manifest(tmp_path, [llava()], "other.jsonl")
    assert drawn(blend(others=[(1, str(other))], indent=None), 40)["other.jsonl:1"] == 20


def test_each_set_has_its_root_and_its_images_share_its_tiles(blend):
    def tiles(corpus):
        return [len(corpus.sample(index).frames) for index in (0, 10, 11)]

    assert tiles(blend())[1] > 5
    assert tiles(blend(max_dynamic_patch=4)) == [1, 4 + 1, 2 * (2 + 1)]


def test_paths_start_at_the_working_folder_or_the_meta_files(blend, tmp_path, monkeypatch):
    assert len(blend("shell/meta.json")) == 20
    write_manifest(tmp_path / "shell", [llava()], "second.jsonl")
    with pytest.raises(DHPError, match=r"could be .*shell/second\.jsonl or"):
        blend("shell/meta.json")
    monkeypatch.chdir(tmp_path / "first")
    assert len(blend()) == 20


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"data_augment": True}, "set it to false"),
        ({"repeat_time": -1}, "not negative"),
        ({"annotation": "gone.jsonl"}, "gone.jsonl is not a file"),
        ({"annotation": None}, "must be the path"),
        ({"sampling_rate": 0.5}, "cannot be followed"),
        ({"max_dynamic_patch": 4, "family": "qwen3_vl"}, "has no tiles"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(keys, message, blend):
    with pytest.raises(DHPError, match=f"meta.json: in 'second', .*{message}"):
        blend(**keys)
