"""Manifests as people save them, and samples that are wrong."""

import json
import re

import pytest

from megatron_dhp.data.manifest import MAX_RECORD_BYTES
from megatron_dhp.errors import DHPError
from tests.data.helpers import corpus_of, llava, open_manifest, text_of, video_record, write_image, write_video

RECORDS = [llava('Brackets ]} and "quotes" \\', "é\u2028🙂"), llava("Two"), llava("Three")]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]
FILES = {
    "no last newline": ("\n".join(LINES).encode(), "3"),
    "BOM, CRLF, blank lines": (("\r\n \r\n".join(LINES) + "\r\n\r\n").encode("utf-8-sig"), "5"),
    "files joined with their BOMs": (b"".join((line + "\n").encode("utf-8-sig") for line in LINES), "3"),
    "CR": ("\r".join(LINES).encode(), "3"),
    "UTF-16": ("\r\n".join(LINES).encode("utf-16"), "3"),
    "UTF-16, big-endian array": (f"\ufeff[{','.join(LINES)}]".encode("utf-16-be"), "1 (entry 3)"),
    "array on one line": (json.dumps(RECORDS).encode(), "1 (entry 3)"),
    "indented array": (json.dumps(RECORDS, indent=2).encode("utf-8-sig"), "26 (entry 3)"),
    "trailing comma": (("[\n" + ",\n".join(LINES) + ",\n]\n").encode(), "4 (entry 3)"),
    "indented objects": ("\n".join(json.dumps(record, indent=2) for record in RECORDS).encode(), "25"),
}


@pytest.mark.parametrize("form", FILES)
def test_forms_of_a_file(form, tmp_path, qwen):
    content, place = FILES[form]
    (tmp_path / "data.json").write_bytes(content)
    corpus = open_manifest(tmp_path / "data.json", qwen)
    assert len(corpus) == 3 and corpus.name(2) == f"{tmp_path}/data.json:{place}"
    assert "Three" in text_of(corpus, 2)
    assert text_of(corpus, 0) == (
        '<|im_start|>user\nBrackets ]} and "quotes" \\<|im_end|>\n<|im_start|>assistant\né\u2028🙂<|im_end|>\n'
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no usable sample"),
        (b"[ ]", "no usable sample"),
        (f"[{LINES[1]},\n".encode(), ":2: the array has no closing"),
        (f"[{LINES[1]},\n{LINES[1][:-3]}".encode(), ":2: .*never closes"),
        (b"[]\n[]", ":2: text follows"),
        (b"[" * 10**6, ":1: .*nests deeper"),
        (b'[{"text": "' + b"x" * MAX_RECORD_BYTES + b'"}]', ":1: .*over the limit of 16 MiB"),
        (LINES[1].encode("utf-16-le"), "rare encoding"),
        (b"\x1f\x8b\x08\x00", "compressed"),
        (LINES[0].encode("cp1252", "ignore"), ":1: .*not UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_that_cannot_be_read(content, message, tmp_path, qwen):
    (tmp_path / "data.json").write_bytes(content)
    with pytest.raises(DHPError, match=message):
        open_manifest(tmp_path / "data.json", qwen)


def test_every_bad_sample_is_named_with_its_line(tmp_path, qwen):
    write_image(tmp_path / "a.png"), write_image(tmp_path / "thin.png", 1, 300), write_video(tmp_path / "clip.mp4")
    user, answer = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}
    cases = [
        ('{"conversations": [', "not valid JSON"),
        ("7", "must be a JSON object"),
        ('{"image": "a.png", "image": "b.png"}', "given twice"),
        ('{"id": ' + "[" * 10**5, "nests deeper"),
        (json.dumps(llava("x" * MAX_RECORD_BYTES)), "over the limit of 16 MiB"),
        ({"question": "Hi"}, "needs a list of turns"),
        ({"messages": [user]}, "no assistant turn"),
        ({"messages": [{**user, "role": "robot"}, answer]}, "role 'robot'"),
        ({"messages": [user, {**user, "role": "system"}, answer]}, "only the first"),
        ({"messages": [user, {**answer, "reasoning_content": "Hm."}]}, 'drop "reasoning_content"'),
        (llava(answer=None), "turn 2 holds None"),
        (llava(answer=[{"type": "image", "image": "a.png"}]), "assistant turn holds an image"),
        (llava([{"type": "audio", "audio": "a.wav"}]), "turn 1 holds"),
        (llava(answer="\ud83d"), "half of a"),
        (llava("<image>"), "mismatch: 1 <image> in the user's turns for 0"),
        (llava("<image><image>", image="a.png"), "mismatch: 2 <image> in the user's turns for 1"),
        (llava("<image>", images=["a.png", "a.png"]), "mismatch: 1 <image> in the user's turns for 2"),
        (llava("<image><image>", images=["x.png", "y.png"]), r"x\.png' is missing.*y\.png' is missing"),
        (llava("<image>", image=3), "given as 3"),
        (llava("<image>", image="a\0.png"), "cannot be the name"),
        (llava("<image>", image="thin.png"), "200:1"),
        (video_record(start=2, end=1), "end after the start"),
        (video_record(start="soon"), "'soon'"),
        (video_record(end=float("nan")), "nan"),
        (video_record(["a.png", "a.png"], start=1), "needs their rate"),
    ]
    records = [llava(), *(record for record, _ in cases)]
    with pytest.raises(DHPError, match=rf"(?s){len(cases)} bad sample.*--bad-samples skip.*train.jsonl:2: .*5 more"):
        corpus_of(tmp_path, records, qwen)

    corpus = open_manifest(tmp_path / "train.jsonl", qwen, bad_samples="skip")
    assert len(corpus) == 1 and f"{len(cases)} skipped as bad" in corpus.summary()[-1]
    for line, (problem, (_, message)) in enumerate(zip(corpus.problems(), cases, strict=True), 2):
        assert re.search(f"train.jsonl:{line}: .*{message}", problem)
