"""Tables of lengths and model configs, as people save them."""

import json

import pytest

from megatron_dhp import DHPError
from megatron_dhp.cli import main
from megatron_dhp.data.settings import DataSettings
from megatron_dhp.planner.models import load_model
from megatron_dhp.tools.simulate.lengths import Sampling, load_lengths


def sizes_of(folder, text, model="qwen3-vl-8b", encoding="utf-8", **sampling):
    path = folder / "lengths.csv"
    path.write_bytes(text.encode(encoding))
    return load_lengths(str(path), load_model(model), Sampling(**sampling)).sizes.array.tolist()


@pytest.mark.parametrize(
    "text",
    [
        "1200\n35\n",
        "# made today\n1.2e3\n\n35",
        "tokens\n1200\n35\n",
        '\ufeffid,Tokens\r\na,"1,200"\r\nb,35.0\r\n,\r\n',
        "Lengths in tokens\n\nid;Seq Len\na;1.200\nb;35\n",
        "id\tlength\na b\t1 200\nc\t35\n",
        "tokens  vision_tokens\n 1200  0\n   35  0\n",
        "[1200, 35]",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_spellings_of_one_table(tmp_path, text, encoding):
    text = text.lstrip("\ufeff") if encoding == "utf-16" else text
    assert sizes_of(tmp_path, text, encoding=encoding) == [[1200, 0, 0], [35, 0, 0]]


def test_durations_and_pixels_become_tokens(tmp_path):
    assert sizes_of(tmp_path, "duration (s);text_tokens\n10,0;7\n1:00;0\n") == [
        [5127, 5120, 20480],
        [30720, 30720, 122880],
    ]
    slow = {"data": DataSettings(video_fps=1, video_max_frames=8), "tokens_per_frame": 10}
    assert sizes_of(tmp_path, "seconds,text_tokens\n4,1\n100,1\n", **slow) == [[41, 40, 160], [81, 80, 320]]
    clip = "frames,width,height,text_tokens\n300,640,320,1\n,448,448,1\n"
    assert [size[1] for size in sizes_of(tmp_path, clip, source_fps=30)] == [10 * 200, 196]
    assert [size[1] for size in sizes_of(tmp_path, clip, "internvl3-8b", source_fps=30)] == [20 * 256, 256]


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
    ],
)
def test_bad_tables_name_the_line(tmp_path, text, message):
    with pytest.raises(DHPError, match=message):
        sizes_of(tmp_path, text)


def test_a_flag_without_effect_is_refused(tmp_path):
    with pytest.raises(DHPError, match="--video-max-pixels has no effect"):
        sizes_of(tmp_path, "5\n", data=DataSettings(video_max_pixels=100))


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("qwen3-vl-2b", 2.13),
        ("qwen3-vl-4b", 4.44),
        ("qwen3-vl-8b", 8.77),
        ("internvl3-2b", 2.09),
        ("internvl3-8b", 7.94),
    ],
)
def test_presets_have_their_published_sizes(name, billions):
    assert load_model(name.upper()).parameters == pytest.approx(billions * 1e9, rel=0.06)  # less the projectors


def test_config_of_a_text_only_mixture(tmp_path):
    config = {"num_hidden_layers": 48, "hidden_size": 2048, "intermediate_size": 6144, "num_attention_heads": 32}
    config |= {"num_key_value_heads": 4, "head_dim": 128, "vocab_size": 151936}
    config |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = load_model(str(tmp_path))
    assert model.parameters == pytest.approx(30.5e9, rel=0.01)  # Qwen3-30B-A3B
    assert (model.shape.active_ffn_hidden, model.shape.vision) == (6144, None)
    del config["hidden_size"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(DHPError, match=r"config\.json: it lacks hidden_size"):
        load_model(str(tmp_path))


@pytest.mark.parametrize("cell", ["#DIV/0!", "#N/A", "#NAME?"])
def test_a_spreadsheets_error_is_no_comment(cell, tmp_path, capsys):
    (tmp_path / "lengths.csv").write_text(f"tokens\n100\n{cell}\n200\n")
    assert main(["simulate", str(tmp_path / "lengths.csv"), "--json", "--skip-megatron"]) == 2
    assert f"lengths.csv:3: tokens is '{cell}'" in capsys.readouterr().err
