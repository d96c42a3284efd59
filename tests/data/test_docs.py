"""The examples of docs/data.md run."""

import re
import shlex
from dataclasses import fields
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from megatron_dhp.cli import main
from megatron_dhp.config.refusals import flag
from megatron_dhp.data.settings import DataSettings
from megatron_dhp.demo.tiny import write_tiny_model
from tests.data.helpers import llava, write_image, write_manifest, write_video

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "data.md").read_text(encoding="utf-8")


def test_the_examples(tmp_path, checkpoints, monkeypatch):
    page = PAGE.replace("Qwen/Qwen3-VL-2B-Instruct", str(checkpoints["qwen3_vl"]))
    bash, rows, meta, python = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    Path("train.jsonl").write_text(rows), Path("meta.json").write_text(meta)
    Path("clips").mkdir()
    write_video("clips/a.mp4", 40), write_image(tmp_path / "a.jpg"), write_image(tmp_path / "b.jpg")
    assert main(shlex.split(bash)[1:]) == 0 == main(shlex.split(bash.replace("train.jsonl", "meta.json"))[1:])
    exec(python, names := {})
    assert len(names["corpus"]) == 5 and names["sizes"].shape == (16, 3)


def test_the_commands_of_the_other_pages(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model = write_tiny_model(tmp_path / "exported", "qwen3_vl", weights=True)
    write_manifest(tmp_path, [llava(), llava("<image>", image=write_image(tmp_path / "a.png").name)])
    pq.write_table(pa.table({"photo": [Path("a.png").read_bytes()], "caption": ["A grid."]}), "captions.parquet")
    pages = "".join((DOCS / name).read_text(encoding="utf-8") for name in ("datasets.md", "preview.md"))
    for command in re.findall(r"```bash\n(.*?)```", pages.replace("Qwen/Qwen3-VL-2B-Instruct", str(model)), re.DOTALL):
        assert main(shlex.split(command)[1:]) == 0
    assert Path("preview.html").exists() and "of 2 answer(s)" in capsys.readouterr().out


def test_every_flag_is_documented():
    pages = PAGE + "".join((DOCS / name).read_text(encoding="utf-8") for name in ("media.md", "datasets.md"))
    assert [field.name for field in fields(DataSettings) if f"`{flag(field.name)}" not in pages] == []
