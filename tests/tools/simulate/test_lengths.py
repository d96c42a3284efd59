"""Tables of lengths, as people save them."""

import os
from pathlib import Path

import numpy as np
import pytest
import yaml

from megatron_dhp import DHPError
from megatron_dhp.cli import main
from megatron_dhp.data.processors import load_processor
from megatron_dhp.data.settings import DataSettings
from megatron_dhp.demo.tiny import write_tiny_model
from megatron_dhp.planner import SizeTable
from megatron_dhp.planner.models import load_model
from megatron_dhp.tools.simulate.lengths import Lengths, TableSampling, limit_lengths, load_lengths
from tests.data.helpers import corpus_of, llava, video_record, write_image, write_video


def sizes_of(folder, text, model="qwen3-vl-8b", encoding="utf-8", **sampling):
    path = folder / "lengths.csv"
    path.write_bytes(text.encode(encoding))
    return load_lengths(str(path), load_model(model), TableSampling(**sampling)).sizes.array[:, :3].tolist()


@pytest.mark.parametrize(
    "text",
    [
        "1200\n35\n",
        "# made today\n1.2e3\n\n35",
        "tokens\n1200\n35\n",
        '\ufeffid,Tokens\r\na,"1,200"\r\nb,35.0\r\n,\r\n',
        "Lengths in tokens\n\nid;Seq Len\na;1.200\nb;35\n",
        "id\tlength\na b\t1 200\nc\t35\n",
        "Lengths\nid|numTokens\nlength|1'200\nb|35\n",
        "name,tokens\n#1 cat,1200\n# a comment, of course\n# 2 dog,35\n",
        "tokens\n#made today\n1200\n#900\n35\n",
        "text_tokens,time_added\n1200,2020-01-01\n35,2020-01-02 10:00\n",
        "#,tokens\n1,1200\n2,35\n",
        "# tokens\n1200\n35\n",
        "prompt_tokens,total_tokens\n5,1200\n7,35\n",
        "video,text_tokens\n1.mp4,1200\n2.mp4,35\n",
        "[[1200], [35, 0]]",
        "[1200, 35]",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_spellings_of_one_table(tmp_path, text, encoding):
    text = text.lstrip("\ufeff") if encoding == "utf-16" else text
    assert sizes_of(tmp_path, text, encoding=encoding) == [[1200, 0, 0], [35, 0, 0]]


@pytest.mark.parametrize(
    "text",
    [
        "duration_ms,text_tokens\n90000,7\n1500,7\n",
        "Duration (min);text_tokens\n1,5;7\n0,025;7\n",
        "durationMs\ttext_tokens\n90,000.0\t7\n1,500\t7\n",
        "length_s;text_tokens\n90,000;7\n1,5;7\n",
        "seconds,text_tokens\n0:01:30,7\n1.500,7\n",
        "frames,fps,text_tokens\n2700,30,7\n45,30,7\n",
    ],
)
def test_spellings_of_durations(tmp_path, text):
    expected = sizes_of(tmp_path, "duration_s,text_tokens\n90,7\n1.5,7\n")
    assert sizes_of(tmp_path, text) == expected and all(size[1] for size in expected)


@pytest.mark.parametrize("family", ["qwen3_vl", "internvl", "smolvlm"])
def test_a_table_is_sized_as_its_media_would_be_in_training(family, tmp_path):
    clips, images = [(3, 64, 96), (35, 90, 130), (900, 150, 170)], [(30, 40), (333, 700)]
    records = [
        video_record(write_video(tmp_path / f"{n}.avi", frames, size, "mpeg4", 5).name)
        for n, (frames, *size) in enumerate(clips)
    ]
    records += [llava("<image>", image=write_image(tmp_path / f"{n}.png", *size).name) for n, size in enumerate(images)]
    folder, settings = write_tiny_model(tmp_path / "model", family), DataSettings(video_fps=3, video_max_frames=90)
    trained = corpus_of(tmp_path, records, load_processor(folder, settings)).sizes(range(len(records)))
    rows = [(frames / 5, 5, *size) for frames, *size in clips] + [("", "", *size) for size in images]
    text = "duration,fps,height,width\n" + "".join(",".join(map(str, row)) + "\n" for row in rows)
    np.testing.assert_array_equal(np.array(sizes_of(tmp_path, text, str(folder), data=settings))[:, 1:], trained[:, 1:])


def test_a_preset_has_the_published_budget(tmp_path):
    """The first two are what transformers' processor gives for 16 and 64 frames of 1280 x 720."""
    (tmp_path / "a.csv").write_text("duration\n8\n32\n3600\n")
    lengths = load_lengths(str(tmp_path / "a.csv"), load_model("qwen3-vl-8b"), TableSampling())
    assert lengths.sizes.vision_tokens.tolist() == [7040, 11648, 384 * 7 * 4]
    assert any("shrank 2 video(s)" in note and "smallest 224 x 128" in note for note in lengths.notes)


@pytest.mark.parametrize("name", ["qwen3-vl-2b", "qwen3-vl-4b", "qwen3-vl-8b", "internvl3-2b", "internvl3-8b"])
def test_a_recipes_longest_videos_fill_its_length(name, tmp_path):
    recipe = yaml.safe_load((Path(__file__).parents[3] / "configs" / f"{name}.yaml").read_text())
    settings = DataSettings(**{key: value for key, value in recipe["vlm"].items() if key.startswith("video_")})
    rows = [f"{seconds},{size},2000" for size in ("3840,2160", "640,480") for seconds in (30, 150, 380, 3600, 36000)]
    sizes = sizes_of(tmp_path, "\n".join(["duration,width,height,text_tokens", *rows]), name, data=settings)
    shares = np.array(sizes)[:, 0].reshape(2, -1) / recipe["model"]["seq_length"]
    assert shares.max() <= 1 and shares[:, -2:].min() > 0.75 and shares[:, 0].max() < 0.6


def test_tokens_per_frame_go_before_the_models_sizes(tmp_path):
    slow = {"data": DataSettings(video_fps=1, video_max_frames=8), "tokens_per_frame": 10}
    assert sizes_of(tmp_path, "seconds,text_tokens\n4,1\n100,1\n", **slow) == [[41, 40, 160], [81, 80, 320]]


def test_the_frames_of_a_file_are_sampled(tmp_path):
    clip = "frames,width,height,text_tokens\n300,640,320,1\n,448,448,1\n"
    assert [size[1] for size in sizes_of(tmp_path, clip, source_fps=30)] == [10 * 200, 196]
    assert [size[1] for size in sizes_of(tmp_path, clip, "internvl3-8b", source_fps=30)] == [20 * 256, 256]


def test_what_is_not_text_is_vision(tmp_path):
    assert sizes_of(tmp_path, "tokens,text_tokens\n100,30\n") == [[100, 70, 280]]


@pytest.mark.parametrize(
    ("text", "supervised", "assumed"),
    [
        ("tokens,supervised_tokens\n100,7\n", 7, False),
        ("Duration;Text tokens;Loss Tokens\n20;30;7\n", 7, False),
        ("[[100, 70, 280, 7]]", 7, False),
        ("tokens,vision_tokens\n100,70\n", 30, True),
        ("duration,text_tokens\n20,30\n", 30, True),  # but not the video's timestamps
        ("tokens,supervised_tokens\n100,\n", 100, True),
        ("[100]", 100, True),
    ],
)
def test_supervised_tokens_are_given_or_said_to_be_all_text(tmp_path, text, supervised, assumed):
    (tmp_path / "a.csv").write_text(text)
    lengths = load_lengths(str(tmp_path / "a.csv"), load_model("qwen3-vl-8b"), TableSampling())
    assert lengths.sizes[0].supervised_tokens == supervised
    assert any("all text as supervised" in note for note in lengths.notes) == assumed


def test_a_thinned_video_keeps_its_answer():
    lengths = Lengths(SizeTable.checked([[1000, 900, 3600, 40], [1000, 0, 0, 1000]]), str)
    thinned = limit_lengths(lengths, np.array([500, 500]), "thin", "the pool")
    assert thinned.sizes.array.tolist() == [[500, 450, 1800, 40], [500, 0, 0, 500]]


def test_a_table_on_a_pipe_loses_no_row():
    source, sink = os.pipe()
    os.write(sink, b"5\n" * 5000), os.close(sink)
    assert len(load_lengths(f"/dev/fd/{source}", load_model("qwen3-vl-8b"), TableSampling()).sizes) == 5000
    os.close(source)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header"),
        ("tokens\n", "no rows"),
        ("price\n12\n", "no header"),
        ("tokens\n12\nmany\n", r"csv:3: tokens is 'many'"),
        ("id,tokens\na,5\nTotal,5\n", "csv:3: the row 'Total'"),
        ("tokens\n-3\n", "csv:2"),
        ("tokens\n1.5\n", "whole number"),
        ("tokens\n1,200\n", "2 cells under 1"),
        ("tokens,length\n1,2\n", "two columns mean tokens"),
        ("id,tokens\na,\n", "csv:2: the sample comes to 0 tokens"),
        ("tokens,vision_tokens\n5,6\n", "csv:2"),
        ('duration\n"1,200"\n', "reads two ways"),
        ("id;duration\na;1.200\n", "csv:2: duration is '1.200', which reads two ways; write 1.2 or 1200"),
        ("tokens\n12.000\n", "reads two ways"),
        ("id;duration\na;1.5\nb;2,5\n", "csv:3.*another decimal mark"),
        ("duration_min\n1:30\n", "csv:2"),
        ("clip_len,text_tokens\n20,5\n", "csv:1: the column 'clip_len' may bear on"),
        ("duration,resolution\n20,1280x720\n", "'resolution' may bear on"),
        ("text_tokens,answer_tokens\n20,5\n", "'answer_tokens' may bear on"),
        ("# price\n20\n", "no header"),
        ("duration,unit\n20000,ms\n", "'unit' may change what a row means"),
        ("tokens,Count\n100,500\n", "'Count' may change what a row means"),
        ("duration,tokens\n20,5\n", "beside duration_s, 'tokens' may or may not"),
        ("length,fps\n20,5\n", "'length' may or may not"),
        ("duration,width\n20,5\n", "only one of width and height"),
        ("width,height\n20,\n", "csv:2: there is only one"),
        ("duration\n2e9\n", "csv:2: it is over the limit"),
        ("width,height\n99999,99999\n", "csv:2: .*over the limit"),
        ("tokens,supervised_tokens\n5,6\n", "csv:2: .* fewer than its 6 supervised"),
        ("tokens,num_supervised\n5,3\n", "'num_supervised' may bear on"),
        ("tokens\n1e999\n", "csv:2"),
    ],
)
def test_bad_tables_name_the_line(tmp_path, text, message):
    with pytest.raises(DHPError, match=message):
        sizes_of(tmp_path, text)


def test_a_flag_without_effect_is_refused(tmp_path):
    with pytest.raises(DHPError, match="--video-max-pixels has no effect"):
        sizes_of(tmp_path, "seconds\n5\n", "internvl3-2b", data=DataSettings(video_max_pixels=100))


@pytest.mark.parametrize("cell", ["#DIV/0!", "#N/A", "#NAME?"])
def test_a_spreadsheets_error_is_no_comment(cell, tmp_path, capsys):
    (tmp_path / "lengths.csv").write_text(f"tokens\n100\n{cell}\n200\n")
    assert main(["simulate", str(tmp_path / "lengths.csv"), "--json", "--skip-megatron"]) == 2
    assert f"lengths.csv:3: tokens is '{cell}'" in capsys.readouterr().err
