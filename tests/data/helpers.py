"""Media and manifests for the tests."""

import json
import os
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from megatron_dhp.data.corpus import open_corpus
from megatron_dhp.data.settings import DataSettings
from megatron_dhp.errors import DHPError
from megatron_dhp.hf_checkpoint import open_checkpoint


def picture(height, width, number=0):
    """Coloured blocks, different for every number."""
    blocks = np.random.default_rng(height + width).integers(0, 256, (height // 8 + 1, width // 8 + 1, 3), np.uint8)
    canvas = np.roll(blocks.repeat(8, 0).repeat(8, 1)[:height, :width], number, axis=1)
    canvas[:4] = 5 * number % 256
    return np.ascontiguousarray(canvas)


def write_image(path, height=64, width=64, number=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(picture(height, width, number)).save(path)
    return path


def write_video(
    path, frames=20, size=(64, 64), codec="libx264", rate=10, times=None, rotation=0, muxer=None, **options
):
    """`times` are in milliseconds, `muxer` holds the container's options and `options` the encoder's."""
    with av.open(str(path), "w", options=muxer or {}) as container:
        stream = container.add_stream(codec, rate=rate, options={"g": "10", **options})
        stream.codec_context.height, stream.codec_context.width = size
        stream.codec_context.thread_count = 1
        if times is not None:
            stream.codec_context.time_base = Fraction(1, 1000)
        if rotation:
            stream.set_display_rotation(rotation)
        for number in range(frames):
            frame = av.VideoFrame.from_ndarray(picture(*size, number), format="rgb24")
            if times is not None:
                frame.pts, frame.time_base = times[number], Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def every_frame(path):
    """The oracle for seeking: decoding from the start."""
    with av.open(str(path)) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


def llava(question="What?", answer="This.", **keys):
    return {**keys, "conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]}


def video_record(video="clip.mp4", **keys):
    return llava("<video>\nWhat?", video=video, **keys)


def write_manifest(folder, records, name="train.jsonl"):
    lines = [record if isinstance(record, str) else json.dumps(record) for record in records]
    (folder / name).write_text("\n".join(lines) + "\n", encoding="utf-8")
    return folder / name


def open_manifest(path, processor, most_tokens=None, **settings):
    limit = most_tokens and (lambda sizes: sizes[:, 0] <= most_tokens)
    settings = DataSettings(**{"index_workers": 1, **settings})
    return open_corpus([(1, str(path))], processor, settings, limit=limit, limit_name="the pool", progress=False)


def corpus_of(folder, records, processor, **options):
    return open_manifest(write_manifest(folder, records), processor, **options)


def text_of(corpus, index):
    return corpus.processor.tokenizer.decode(corpus.sample(index).tokens)


def pictures_of(corpus, index):
    return np.concatenate(corpus.decode(index, range(len(corpus.sample(index).frames))))


def chat(*turns, system=None, **keys):
    """Questions and answers in turn. Each is a text, a list of parts, or the keys of a whole message."""
    messages = [
        {"role": ("user", "assistant")[number % 2], **(turn if isinstance(turn, dict) else {"content": turn})}
        for number, turn in enumerate(turns)
    ]
    return {**keys, "messages": [{"role": "system", "content": system}, *messages] if system else messages}


def said(corpus, index):
    """The supervised text, whose tokens the index must have counted."""
    sample = corpus.sample(index)
    assert corpus.size_table([index])[0].supervised_tokens == sample.supervised[1:].sum()
    return corpus.processor.tokenizer.decode(sample.tokens[sample.supervised])


def deny_writing(folder, monkeypatch):
    """As on a read-only mount. A mode would not stop root."""
    access = os.access
    monkeypatch.setattr(
        os, "access", lambda path, mode: access(path, mode) and not (mode & os.W_OK and os.path.samefile(path, folder))
    )


def problem_of(folder, record, processor):
    """Why this record is refused."""
    with pytest.raises(DHPError, match=r"(?s)1 bad sample.*train\.jsonl:1: ") as refusal:
        corpus_of(folder, [record], processor)
    return str(refusal.value)


def published(name):
    """The folder of a published checkpoint's small files."""
    try:
        return open_checkpoint(name).folder
    except DHPError as error:
        pytest.skip(f"the hub cannot be reached: {error}")
