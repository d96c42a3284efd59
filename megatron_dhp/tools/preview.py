"""Samples as one page of HTML, which has no script and fetches nothing."""

import base64
import html
import io
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from megatron_dhp.data.conversation import Medium
from megatron_dhp.data.corpus import Corpus
from megatron_dhp.data.escapes import printable
from megatron_dhp.data.marked import pieces_of
from megatron_dhp.data.media.files import MediaInfo
from megatron_dhp.data.processors import VisionProcessor
from megatron_dhp.data.processors.pixels import Shown
from megatron_dhp.outputs import OutputKind

_OPENING = '<!DOCTYPE html>\n<meta charset="utf-8">\n<meta name="generator" content="megatron-dhp preview">\n'
_HEAD = """\
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>megatron-dhp preview</title>
<style>
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif }
body { max-width: 75rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.4rem } h2 { font-size: 1.05rem; margin-bottom: 0 } h2, p, pre { overflow-wrap: anywhere }
section { border-top: 1px solid #8886; margin-top: 1.5rem }
p { margin: .4rem 0 } p, figcaption, .features { color: color-mix(in srgb, currentColor 70%, transparent) }
pre { white-space: pre-wrap; background: #8881; padding: .8rem; border-radius: 6px; max-height: 32rem; overflow: auto }
mark { background: #2da44e44; color: inherit; border-bottom: 2px solid #2da44e }
.features { border: 1px dashed #888; border-radius: 4px; padding: 0 .25em; white-space: nowrap }
.frames { display: flex; flex-wrap: wrap; gap: .6rem }
.frame { display: flex; gap: 2px; max-width: 100% }
figure { margin: 0; min-width: 0 } figcaption { font-size: .8rem }
img { display: block; max-width: 100%; max-height: 24rem } .video img { max-height: 9rem }
</style>
"""
_LOSSLESS_PIXELS = 2**16  # larger pictures go as JPEG, or a page of videos would take hundreds of megabytes


def _is_preview(path: Path) -> bool:
    with open(path, "rb") as file:
        return file.read(len(_OPENING)) == _OPENING.encode()


PREVIEW = OutputKind("a preview", _is_preview)


def page(corpus: Corpus, chosen: Sequence[range], model: str, most_frames: int) -> Iterator[str]:
    """`chosen` has each row's sample or pair."""
    yield _OPENING + _HEAD
    yield f"<h1>The data as {_text(model)} gets it</h1>\n"
    yield '<p>Loss falls on <mark>marked</mark> tokens. <span class="features">Boxes</span> stand for pictures.</p>\n'
    yield f"<pre>{_text(chr(10).join(corpus.summary('left out')))}</pre>\n"
    for samples in chosen:
        yield "<section>\n"
        for index, side in zip(samples, (", chosen", ", rejected") if corpus.pairs else ("",), strict=True):
            sample = corpus.sample(index)
            vision, supervised = sum(frame.tokens for frame in sample.frames), sample.supervised.sum()
            yield f"<h2>{_text(sample.name)}{side}</h2>\n"
            yield f"<p>{len(sample.tokens):,} tokens: {vision:,} of vision, {supervised:,} supervised</p>\n"
            if index == samples[0] or corpus.media_keys(index) != corpus.media_keys(samples[0]):
                yield from _media(corpus, index, most_frames)
            forms = {"context": "{}", "supervised": "<mark>{}</mark>", "features": '<span class="features">{}</span>'}
            pieces = (forms[piece.kind].format(_text(piece.text)) for piece in pieces_of(sample, corpus.processor))
            yield f"<pre>\n{''.join(pieces)}</pre>\n"  # a browser drops the first newline
        yield "</section>\n"


def _media(corpus: Corpus, index: int, most_frames: int) -> Iterator[str]:
    first = 0
    for medium, info, shown in corpus.media(index):
        count = len(shown.views)
        taken = (
            np.linspace(0, count - 1, min(count, most_frames) if shown.video else count).round().astype(int).tolist()
        )
        part = f"; {len(taken)} are shown (--frames)" if len(taken) < count else ""
        yield f"<p>{_text(_describe(medium, info, shown))}{part}</p>\n"
        yield f'<div class="frames {medium.kind}">\n'
        for number, pictures in zip(taken, corpus.decode(index, [first + number for number in taken]), strict=True):
            captions = _captions(corpus, medium, info, shown, number)
            figures = (_figure(*each) for each in zip(pictures, captions, strict=True))
            yield f'<div class="frame">{"".join(figures)}</div>\n'
        yield "</div>\n"
        first += count


def _describe(medium: Medium, info: MediaInfo, shown: Shown) -> str:
    source, view = medium.source, shown.views[0]
    name = source if isinstance(source, str) else "embedded" if isinstance(source, bytes) else "a list of frames"
    if medium.start or medium.end < math.inf:
        name += f", from {medium.start:g} s" + (f" to {medium.end:g} s" if medium.end < math.inf else "")
    unit = "frame(s)" if shown.video else "picture(s)"
    unit = f"group(s) of {len(view.pictures)} frames" if len(view.pictures) > 1 else unit
    return (
        f"{medium.kind.capitalize()} ({name}), {info.width} x {info.height}: seen as {len(shown.views):,} {unit} at "
        f"{view.size[1]} x {view.size[0]}, {view.tokens:,} tokens each"
    )


def _captions(corpus: Corpus, medium: Medium, info: MediaInfo, shown: Shown, number: int) -> list[str]:
    pictures = shown.views[number].pictures
    if not shown.video or not isinstance(corpus.processor, VisionProcessor):
        return [f"tile {number + 1}" if len(shown.views) > 1 else ""] * len(pictures)
    times = info.seconds(pictures, corpus.processor.sampler.rate_of(medium).fps)
    return [f"{time:.2f} s{'' if info.fps else ', assumed'}" for time in times]


def _figure(picture: np.ndarray, caption: str) -> str:
    from PIL import Image  # text needs no vision extra

    kind, stream = "png" if picture[..., 0].size <= _LOSSLESS_PIXELS else "jpeg", io.BytesIO()
    Image.fromarray(picture).save(stream, kind, quality=92, subsampling=0)
    address = f"data:image/{kind};base64,{base64.b64encode(stream.getvalue()).decode()}"
    return f'<figure><img alt="" src="{address}"><figcaption>{caption}</figcaption></figure>'


def _text(text: str) -> str:
    return html.escape(printable(text, but="\n\t"))
