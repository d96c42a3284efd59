import base64
import io
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

from megatron_dhp.cli import main
from megatron_dhp.data.marked import first_sample_lines
from megatron_dhp.data.processors import load_processor
from megatron_dhp.demo.tiny import write_tiny_model
from tests.data.helpers import (
    chat,
    corpus_of,
    every_frame,
    llava,
    picture,
    video_record,
    write_image,
    write_manifest,
    write_video,
)

MARKUP = '</pre></mark><script>alert(1)</script><img src="x" onerror="y"> &amp; {0}'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.pictures, self.texts = [], [], {}
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        if tag == "img":
            content = base64.b64decode(dict(attributes)["src"].partition(";base64,")[2], validate=True)
            self.pictures.append(np.asarray(Image.open(io.BytesIO(content))))

    def handle_endtag(self, tag):
        self.tags.append("/" + tag)

    def handle_data(self, text):
        self.texts.setdefault(self.tags[-1] if self.tags else "", []).append(text)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(write_tiny_model(tmp_path_factory.mktemp("model")))


def test_the_page_has_the_frames_their_times_and_the_supervised_text(model, tmp_path):
    write_video(tmp_path / "clip.mp4", 40), write_image(tmp_path / "<b>.png")
    records = [llava(), video_record(nframes=4), llava("<image>" + MARKUP, MARKUP + "\x1b", image="<b>.png"), "{"]
    (manifest := write_manifest(tmp_path, records, "<i>.jsonl")).chmod(0o600)
    for _ in range(2):
        assert main(["preview", str(manifest), "--hf-model", model, "--rows", "2-3", "-o", f"{tmp_path}/p.html"]) == 0
    page = Page(tmp_path / "p.html")
    assert page.texts["mark"] == ["marked", "This.<|im_end|>", MARKUP + "\\x1b<|im_end|>"]
    assert page.texts["figcaption"] == ["0.00 s", "1.30 s", "2.60 s", "3.90 s"]
    expected = [*(every_frame(tmp_path / "clip.mp4")[number] for number in (0, 13, 26, 39)), picture(64, 64)]
    np.testing.assert_array_equal(page.pictures, expected)
    assert not {"script", "b", "i"} & set(page.tags) and "1 left out as bad" in page.texts["pre"][0]
    assert (tmp_path / "p.html").stat().st_mode & 0o777 == 0o600


def test_a_pair_shows_its_frames_once(model, tmp_path):
    write_video(tmp_path / "clip.mp4", 40)
    manifest = write_manifest(tmp_path, [video_record(rejected_response="That.")])
    flags = ["--objective", "dpo", "--frames", "2", "--hf-model", model, "-o", f"{tmp_path}/p.html"]
    assert main(["preview", str(manifest), *flags]) == 0
    page = Page(tmp_path / "p.html")
    assert page.texts["mark"][1:] == ["This.<|im_end|>", "That.<|im_end|>"] and len(page.pictures) == 4
    assert [title.rpartition(" ")[2] for title in page.texts["h2"]] == ["chosen", "rejected"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--rows", "2"], "train.jsonl:2: not valid JSON"),
        (["--rows", "1,3"], "goes up to 3, but the data has 2 rows"),
        (["--rows", "0"], "give numbers from 1"),
        (["--rows", "1-99999999"], "limit of 1,000"),
        (["-o", "train.jsonl"], "is not a preview"),
    ],
)
def test_what_is_refused(flags, message, model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_manifest(tmp_path, [llava(), "{"])
    assert main(["preview", "train.jsonl", "--hf-model", model, *flags]) == 2
    assert message in capsys.readouterr().err and not list(tmp_path.glob("*.html"))


def test_the_lines_for_a_runs_log(model, tmp_path):
    write_image(tmp_path / "a.png")
    records = [chat("<image>Hi\x1b[2J", "Hello.", image="a.png"), chat("x" * 5000, "The end.")]
    corpus = corpus_of(tmp_path, records, load_processor(model))
    assert first_sample_lines(corpus, 0)[1] == (
        "  <|im_start|>user\\n<|vision_start|>(<|image_pad|> x 4)<|vision_end|>Hi\\x1b[2J<|im_end|>\\n"
        "<|im_start|>assistant\\n[[Hello.<|im_end|>]]\\n"
    )
    title, text = first_sample_lines(corpus, 1)
    assert "train.jsonl:2" in title and len(text) < 1300 and "[[The end.<|im_end|>]]" in text
