"""Writes small captioned clips and images, whose lengths have the long tail of real video data."""

import io
import json
import os
import random
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megatron_dhp.errors import DHPError
from megatron_dhp.files import read_lines
from megatron_dhp.outputs import OutputKind, check_output, write_output

_COLOURS = {"red": (220, 40, 40), "green": (40, 190, 70), "blue": (50, 90, 230), "yellow": (235, 215, 50)}
_GROUNDS = {"black": (15, 15, 15), "white": (240, 240, 240)}
_SHAPES = ("square", "disc", "diamond")
_MOVES = {"left": (0, -1), "right": (0, 1), "up": (-1, 0), "down": (1, 0)}
WORDS = (*_COLOURS, *_GROUNDS, *_SHAPES, *_MOVES, "moves", "on", "is", "it", "this", "colour", "a")

_FPS = 4
# Of every 16 samples, as (kind, least and most seconds): most are short, and a few hold most of the tokens.
_MIX = (
    *[("text", 0, 0)] * 2,
    *[("image", 0, 0)] * 4,
    *[("video", 1, 5)] * 6,
    *[("video", 6, 20)] * 2,
    *[("video", 52, 60)] * 2,
)
_CAPTION = re.compile(f"A ({'|'.join(_COLOURS)}) ({'|'.join(_SHAPES)})")
_ROW_WORDS = {
    *WORDS,
    *("what", "its", "media", "png", "mp", "text", "image", "video", "type"),
    *("messages", "role", "user", "assistant", "content", "conversations", "from", "human", "gpt", "value"),
}


def _is_demo_row(line: str) -> bool:
    words = re.findall(r"[^\W\d]+", line.replace("\\n", " ").lower())
    return bool(_CAPTION.search(line)) and _ROW_WORDS.issuperset(words)


DEMO_MANIFEST = OutputKind("a manifest of the demo's", lambda path: all(map(_is_demo_row, read_lines(path))))


class _Scene(NamedTuple):
    colour: str
    shape: str
    ground: str
    move: str


def write_demo_data(
    folder: str | os.PathLike[str],
    samples: int = 96,
    seed: int = 0,
    *,
    mix: Sequence[tuple[str, float, float]] = _MIX,
    clip_sizes: Sequence[tuple[int, int]] = ((128, 128), (96, 160)),
) -> Path:
    """Write samples and return their manifest. One seed gives the same samples, and asking for more adds to them."""
    if samples < 1:
        raise DHPError(f"cannot write {samples} samples: ask for 1 or more")
    folder, chance = Path(folder), random.Random(seed)
    records, kinds, manifest = [], list(mix), folder / "train.jsonl"
    check_output(manifest, DEMO_MANIFEST)
    encoders: dict[Path, Callable[[], bytes]] = {}
    for number in range(samples):
        if number % len(kinds) == 0:
            chance.shuffle(kinds)
        kind, shortest, longest = kinds[number % len(kinds)]
        scene = _Scene(*(chance.choice(list(options)) for options in (_COLOURS, _SHAPES, _GROUNDS, _MOVES)))
        thing = f"A {scene.colour} {scene.shape}"
        if kind == "text":
            path, turns = "", [f"{thing}. Its colour?", f"It is {scene.colour}."]
        elif kind == "image":
            path, turns = f"media/{number:04}.png", ["What is this?", f"{thing} on {scene.ground}."]
            size = chance.choice([(64, 64), (96, 128), (192, 160), (240, 320)])
            encoders[folder / path] = partial(_encode_image, scene, size)
        else:
            path, turns = f"media/{number:04}.mp4", ["What is this?", f"{thing} moves {scene.move} on {scene.ground}."]
            size, frames = chance.choice(clip_sizes), round(_FPS * chance.uniform(shortest, longest))
            encoders[folder / path] = partial(_encode_clip, scene, size, frames)
        if number % 3 == 0 and path:
            turns += ["Its colour?", f"It is {scene.colour}."]
        records.append((_llava_record if number % 2 else _messages_record)(kind, path, turns))
    # Media are known as ours by the manifest beside them, so it is written first.
    had_manifest = manifest.is_file() and manifest.stat().st_size > 0
    medium = OutputKind("a picture or clip of the demo's", lambda _: had_manifest)
    for target in encoders:
        check_output(target, medium)
    with write_output(manifest, DEMO_MANIFEST) as file:
        file.writelines(json.dumps(record) + "\n" for record in records)
    for target, encode in encoders.items():
        with write_output(target, medium, "wb") as file:
            file.write(encode())
    return manifest


def _llava_record(kind: str, path: str, turns: list[str]) -> dict[str, object]:
    values = [f"<{kind}>\n{turns[0]}" if path else turns[0], *turns[1:]]
    conversation = [{"from": ("human", "gpt")[place % 2], "value": value} for place, value in enumerate(values)]
    return {**({kind: path} if path else {}), "conversations": conversation}


def _messages_record(kind: str, path: str, turns: list[str]) -> dict[str, object]:
    question = [{"type": kind, kind: path}, {"type": "text", "text": turns[0]}] if path else turns[0]
    contents = [question, *turns[1:]]
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": item} for n, item in enumerate(contents)]}


def _sprite(scene: _Scene, size: tuple[int, int]) -> np.ndarray:
    y, x = (np.abs(np.arange(side) - side / 2) / (min(size) / 4) for side in size)
    y = y[:, None]
    distance = {"square": np.maximum(y, x), "disc": np.hypot(y, x), "diamond": y + x}[scene.shape]
    return np.where(distance[..., None] < 1, _COLOURS[scene.colour], _GROUNDS[scene.ground]).astype(np.uint8)


def _encode_image(scene: _Scene, size: tuple[int, int]) -> bytes:
    from PIL import Image

    Image.fromarray(_sprite(scene, size)).save(encoded := io.BytesIO(), "PNG")
    return encoded.getvalue()


def _encode_clip(scene: _Scene, size: tuple[int, int], frames: int) -> bytes:
    import av
    from av.video.reformatter import VideoReformatter

    picture, encoded, reformatter = _sprite(scene, size), io.BytesIO(), VideoReformatter()
    with av.open(encoded, "w", format="mp4") as container:
        stream = container.add_stream("mpeg4", rate=_FPS)  # every build of FFmpeg has this encoder
        codec = stream.codec_context
        codec.height, codec.width = size
        codec.thread_count, codec.bit_rate = 1, 40_000
        for _ in range(frames):
            frame = av.VideoFrame.from_ndarray(picture, format="rgb24")
            container.mux(stream.encode(reformatter.reformat(frame, format="yuv420p")))
            picture = np.roll(picture, [6 * step for step in _MOVES[scene.move]], axis=(0, 1))
        container.mux(stream.encode())
    return encoded.getvalue()
