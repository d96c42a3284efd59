"""A checkpoint's tokenizer, with a way to keep users' text apart from the tokens that mark turns and media."""

import importlib.util
import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, groupby
from typing import TYPE_CHECKING

import numpy as np

from megatron_dhp.errors import DHPError
from megatron_dhp.hf_checkpoint import Checkpoint

if TYPE_CHECKING:
    import tokenizers
    from transformers import TokenizersBackend

# Two characters that Unicode keeps for a program's own use. One breaks up a token; with the other it is itself.
_BREAK, _LITERAL = "\ufdd0", "\ufdd1"


def any_of(words: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of these words, as its one group."""
    ordered = sorted(words, key=lambda word: (-len(word), word))
    return re.compile(f"({'|'.join(map(re.escape, ordered)) or '(?!)'})")


def require_packages(names: Iterable[str], purpose: str, extra: str) -> None:
    if missing := [name for name in names if importlib.util.find_spec(name) is None]:
        raise DHPError(f"{purpose} need {', '.join(missing)}: pip install 'megatron-dhp[{extra}]'")


class Tokenizer:
    """Encodes a text in one piece, as transformers does, except that what `escape` has broken up stays plain text."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.transformers = _load(checkpoint)
        self._backend = self.transformers.backend_tokenizer
        self.added: dict[str, int] = self.transformers.get_added_vocab()
        self.leading: list[int] = self.transformers("")["input_ids"]  # what it puts before any text: BOS or nothing
        if self.leading[-1:] == [self.transformers.eos_token_id] and self.leading != [self.transformers.bos_token_id]:
            self.leading.pop()
        self._backend.no_truncation()
        self._backend.no_padding()
        self._reserved: set[str] = set()
        named = self.transformers.special_tokens_map
        self.reserve(named[key] for key in ("bos_token", "eos_token", "pad_token", "unk_token") if key in named)

    def reserve(self, tokens: Iterable[str]) -> None:
        """Have `escape` break up these too. Other added tokens, such as those around boxes, are users' to write."""
        self._reserved.update(token for token in tokens if len(token) > 1)
        self._reserved_pattern = any_of(self._reserved)

    def escape(self, text: str, tokens: re.Pattern[str] | None = None) -> str:
        """Breaks up the reserved tokens in a user's text, or those that `tokens` matches."""
        return (tokens or self._reserved_pattern).sub(_broken, text.replace(_BREAK, _BREAK + _LITERAL))

    def encode_all(self, texts: Sequence[Sequence[str]]) -> Iterator[tuple[list[int], list[range]]]:
        """Each text's ids, and the runs of them that `encode` marks. It spares the offsets, a third of the time."""
        for backend, run in groupby(texts, lambda text: self._backend_for("".join(text))):
            alike, widths = list(run), self._token_bytes
            spared = widths is not None or all(map(_is_whole, alike))
            encode = backend.encode_batch_fast if spared else backend.encode_batch
            encodings = encode(list(map("".join, alike)), add_special_tokens=False)
            for stretches, encoding in zip(alike, encodings, strict=True):
                ids = encoding.ids
                if _is_whole(stretches) or widths is None:
                    yield ids, _marked(encoding, stretches)
                    continue
                ends = list(accumulate(map(widths.__getitem__, ids)))
                edges = list(accumulate(len(stretch.encode()) for stretch in stretches))
                if ends[-1:] == edges[-1:]:
                    yield ids, _runs([0, *ends[:-1]], ends, edges)
                else:  # normalising has changed the text
                    yield ids, _marked(backend.encode("".join(stretches), add_special_tokens=False), stretches)

    def encode(self, stretches: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """The ids of the joined text, and which of them hold any of a stretch at an odd place."""
        text = "".join(stretches)
        encoding = self._backend_for(text).encode(text, add_special_tokens=False)
        marks = np.zeros(len(encoding), bool)
        for run in _marked(encoding, stretches):
            marks[run.start : run.stop] = True
        return np.array(encoding.ids, np.int64), marks

    def meaning(self) -> list[object]:
        """What decides the ids, apart from how it is saved, so that saving it again does not stop a resume."""
        model = json.loads(self._backend.to_str())["model"]
        return [sorted(self.added.items()), self.leading, model.get("vocab"), model.get("merges")]

    def _backend_for(self, text: str) -> "tokenizers.Tokenizer":
        return self._unescaping if _BREAK in text else self._backend

    @cached_property
    def _token_bytes(self) -> dict[int, int] | None:
        """The bytes of text in each token, where tokens are written with a character for each byte."""
        if type(self._backend.decoder).__name__ != "ByteLevel":
            return None
        vocabulary = self._backend.get_vocab().items()
        return {number: len(token.encode() if token in self.added else token) for token, number in vocabulary}

    @cached_property
    def _unescaping(self) -> "tokenizers.Tokenizer":
        """A copy that looks for reserved tokens first, and takes the breaks out of the text that is left."""
        import tokenizers

        state = json.loads(self._backend.to_str())
        for token in state["added_tokens"]:
            token["normalized"] = token["normalized"] and token["content"] not in self._reserved
        steps = [
            {"type": "Replace", "pattern": {"Regex": f"{_BREAK}(?!{_LITERAL})"}, "content": ""},
            {"type": "Replace", "pattern": {"String": _BREAK + _LITERAL}, "content": _BREAK},
        ]
        state["normalizer"] = {"type": "Sequence", "normalizers": [*steps, *filter(None, [state["normalizer"]])]}
        return tokenizers.Tokenizer.from_str(json.dumps(state))


def _broken(token: re.Match[str]) -> str:
    return token[0][0] + _BREAK + token[0][1:]


def _is_whole(stretches: Sequence[str]) -> bool:
    """Whether the text is one marked stretch, as a document is."""
    return len(stretches) == 2 and not stretches[0]


def _marked(encoding: "tokenizers.Encoding", stretches: Sequence[str]) -> list[range]:
    """The tokens that hold any of a stretch at an odd place."""
    if not len(encoding):
        return []
    if _is_whole(stretches):
        return [range(len(encoding))]
    starts, ends = zip(*encoding.offsets, strict=True)
    return _runs(starts, ends, list(accumulate(map(len, stretches))))


def _runs(starts: Sequence[int], ends: Sequence[int], edges: Sequence[int]) -> list[range]:
    """The same from where tokens start and end, and where stretches end. No run is empty or overlaps another."""
    runs, done = [], 0
    for begin, end in zip(edges[::2], edges[1::2], strict=False):
        first = max(done, bisect_right(ends, begin)) if begin else done
        # Some tokenizers give a token of spaces no width, so its start alone does not place it.
        last = max(bisect_left(starts, end), bisect_right(ends, end))
        if first < last:
            runs.append(range(first, done := last))
    return runs


def _load(checkpoint: Checkpoint) -> "TokenizersBackend":
    require_packages(("transformers", "jinja2"), "manifests", "text")
    from transformers import AutoTokenizer, TokenizersBackend

    if not any((checkpoint.folder / name).is_file() for name in ("tokenizer.json", "vocab.json", "tokenizer.model")):
        raise DHPError(f"{checkpoint.name} has no tokenizer.json: copy the tokenizer's files from its base model")
    try:
        tokenizer = AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises the bare class
        raise DHPError(f"cannot load the tokenizer of {checkpoint.name}: {error}") from None
    if not isinstance(tokenizer, TokenizersBackend):
        raise DHPError(f"the tokenizer of {checkpoint.name} does not tell where its tokens lie: add a tokenizer.json")
    return tokenizer
