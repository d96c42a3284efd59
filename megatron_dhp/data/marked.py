"""A sample's tokens as text that a person can check, with the supervised parts told from the rest."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np

from megatron_dhp.batch.sample import Sample
from megatron_dhp.data.corpus import Corpus
from megatron_dhp.data.escapes import printable
from megatron_dhp.data.processors import Processor

_KINDS: tuple[Literal["context", "supervised", "features"], ...] = ("context", "supervised", "features")
_LOGGED_CHARACTERS = 1200


class Piece(NamedTuple):
    kind: Literal["context", "supervised", "features"]
    text: str  # of features: their token, and how many there are


def pieces_of(sample: Sample, processor: Processor) -> Iterator[Piece]:
    """Decoded from the very tokens that are trained on."""
    kinds = sample.supervised.astype(np.int64)
    for frame in sample.frames:
        kinds[frame.start : frame.start + frame.tokens] = _KINDS.index("features")
    for begin, end in pairwise([0, *(np.flatnonzero(np.diff(kinds)) + 1).tolist(), len(kinds)]):
        kind = _KINDS[kinds[begin]]
        tokens = sample.tokens[begin : begin + 1 if kind == "features" else end].tolist()
        text = processor.tokenizer.backend_tokenizer.decode(tokens, skip_special_tokens=False)
        yield Piece(kind, f"{text} x {end - begin:,}" if kind == "features" else text)


def first_sample_lines(corpus: Corpus, index: int) -> list[str]:
    """Two lines for a log, or four for a pair: the sample's name, and its text with the supervised parts in [[ ]]."""
    forms = {"context": "{}", "supervised": "[[{}]]", "features": "({})"}
    first = index - index % 2 if corpus.pairs else index
    lines = []
    for number, side in enumerate((", chosen", ", rejected") if corpus.pairs else ("",), first):
        sample = corpus.sample(number)
        text = "".join(forms[piece.kind].format(piece.text) for piece in pieces_of(sample, corpus.processor))
        if (left_out := len(text) - _LOGGED_CHARACTERS) > 0:
            half = _LOGGED_CHARACTERS // 2
            text = f"{text[:half]} (... {left_out:,} characters ...) {text[-half:]}"
        counts = f"{len(sample.tokens):,} tokens, of which the {sample.supervised.sum():,} in [[ ]] are supervised"
        lines += [printable(f"{sample.name}{side}: {counts}"), "  " + printable(text)]
    return lines
