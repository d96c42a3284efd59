"""The processor of text, which every family's extends: a conversation in, a sample or its size out."""

import hashlib
import json
import re
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import fields
from functools import cached_property
from types import MappingProxyType
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from megatron_dhp.batch.sample import Frame, Sample
from megatron_dhp.config.refusals import flag
from megatron_dhp.data.conversation import Conversation, Json
from megatron_dhp.data.media.files import MediaInfo
from megatron_dhp.data.processors.pixels import Shown
from megatron_dhp.data.processors.template import ChatTemplate, find_template
from megatron_dhp.data.processors.tokenizer import Tokenizer, any_of
from megatron_dhp.data.settings import DataSettings
from megatron_dhp.errors import DHPError
from megatron_dhp.hf_checkpoint import Checkpoint
from megatron_dhp.planner.prefixes import shortest_prefix
from megatron_dhp.planner.sizes import SampleSize

if TYPE_CHECKING:
    from transformers import TokenizersBackend

_HALF_A_PAIR = re.compile("[\ud800-\udfff]")
_SHORTEST_OPENING, _USUAL_OPENING = 16, 128  # tokens


class Draft(NamedTuple):
    """A sample whose text is not tokenised yet."""

    stretches: list[str]  # of its text, with one token for each frame; those at odd places are supervised
    leading_tokens: int  # BOS, where the text lacks it
    other_tokens: int  # the rest of the frames'
    vision_tokens: int
    patches: int
    first_medium: Shown | None


class Measured(NamedTuple):
    size: SampleSize
    opening: bytes  # the ids of its first tokens, before any supervised one; empty if too few to be worth sharing


def _opening_length(prompt: int, tokens: int) -> int:
    """Every rank tokenises the samples whose openings agree. So a system prompt too short to share is not enough."""
    if prompt < _SHORTEST_OPENING or max(prompt, _USUAL_OPENING) < shortest_prefix(tokens):
        return 0
    rounded_down = 1 << (shortest_prefix(prompt).bit_length() - 1)  # alike for all questions on one long text
    return min(prompt, max(_USUAL_OPENING, rounded_down))


class Processor:
    """Describes samples from their text and what the index knows of their media, which it never opens. It pickles.

    A family that sees images extends `VisionProcessor`.
    """

    family: str
    sampling_settings: tuple[str, ...] = ()  # the image_* and video_* fields of DataSettings that it follows
    markers: Mapping[str, str] = MappingProxyType({})  # what the chat template writes for each kind of medium
    media_tokens: tuple[str, ...] = ()  # those that frame a picture or stand for it
    feature_tokens: tuple[str, ...] = ()  # those of them that the encoder's features replace

    def __init__(self, checkpoint: Checkpoint, settings: DataSettings) -> None:
        for name in (field.name for field in fields(settings) if field.name.startswith(("image_", "video_"))):
            if name not in self.sampling_settings and (value := getattr(settings, name)) is not None:
                raise DHPError(f"{flag(name)} {value} means nothing to a {checkpoint.model_type} model: remove it")
        self.name = checkpoint.name
        self.context_length = _context_length(checkpoint)
        self._tokenizer = Tokenizer(checkpoint)
        if missing := sorted(set(self.media_tokens) - self._tokenizer.added.keys()):
            raise DHPError(f"the tokenizer of {self.name} lacks {', '.join(missing)}: use the model's own")
        self._media_tokens, self._markers = any_of(self.media_tokens), any_of(self.markers.values())
        plain_markers = [marker for marker in self.markers.values() if not self._media_tokens.search(marker)]
        self._tokenizer.reserve([*self.media_tokens, *plain_markers])
        self._template_source = find_template(checkpoint, of_processor=bool(self.markers))
        self._template = None
        if self._template_source is not None:
            parts = {kind: self.template_part(kind) for kind in self.markers}
            try:
                self._template = ChatTemplate(self._template_source, self._tokenizer, parts)
            except DHPError as error:
                raise DHPError(f"{self.name}: {error}; use the model's own template") from None

    @property
    def tokenizer(self) -> "TokenizersBackend":
        return self._tokenizer.transformers

    @cached_property
    def digest(self) -> str:
        """Identifies whatever decides a sample. Checkpoints record it, so it is made of values and no names."""
        text = _digest([self._template_source, *self._tokenizer.meaning()])
        return _digest([self.family, text, *self.media_settings()])

    def check_media(self, conversation: Conversation) -> None:
        """Refuses media that the model cannot take, before any file is opened."""
        for medium in conversation.media:
            if medium.kind not in self.markers:
                raise DHPError(f"{self.name} takes no {medium.kind}s: remove the {medium.kind}, or use another model")

    def draft(self, conversation: Conversation, infos: Sequence[MediaInfo], frame_cap: int | None = None) -> Draft:
        """The sample as far as `measure` needs it. Whatever makes it unusable is raised here."""
        shown = self.show(conversation, infos, frame_cap)
        leading, stretches = self._text(conversation, shown)
        text = "".join(stretches)
        if not text.isascii() and _HALF_A_PAIR.search(text):
            raise DHPError("the text holds half of a \\uD800-\\uDFFF pair, as in a cut emoji: remove it")
        if conversation.document and not conversation.context and self._is_one_token(leading, text):
            raise DHPError("the sample is a single token, so nothing predicts it: add text")
        if not shown:
            return Draft(stretches, len(leading), 0, 0, 0, None)
        views = [view for one in shown for view in one.views]
        vision = sum(view.tokens for view in views)
        patches = sum(view.patches for view in views)
        return Draft(stretches, len(leading), vision - len(views), vision, patches, shown[0])

    def measure(self, drafts: Sequence[Draft]) -> list[Measured]:
        """The sizes of the samples that `describe` gives, at less cost."""
        measured = []
        encoded = self._tokenizer.encode_all([draft.stretches for draft in drafts])
        for (ids, runs), draft in zip(encoded, drafts, strict=True):
            tokens, prompt = draft.leading_tokens + len(ids) + draft.other_tokens, runs[0].start if runs else 0
            starts_supervised = bool(runs) and draft.leading_tokens + prompt == 0  # nothing predicts the first token
            size = SampleSize(tokens, draft.vision_tokens, draft.patches, sum(map(len, runs)) - starts_supervised)
            measured.append(Measured(size, array("q", ids[: _opening_length(prompt, len(ids))]).tobytes()))
        return measured

    def describe(
        self, name: str, conversation: Conversation, infos: Sequence[MediaInfo], frame_cap: int | None = None
    ) -> Sample:
        """The whole sample but for its pixels. `frame_cap` is the most frames that a video may have."""
        shown = self.show(conversation, infos, frame_cap)
        leading, stretches = self._text(conversation, shown)
        tokens, supervised = self._tokenizer.encode(stretches)
        tokens, supervised = np.insert(tokens, 0, leading), np.pad(supervised, (len(leading), 0))
        supervised[0] = False  # nothing predicts it
        views = [(view, one.video) for one in shown for view in one.views]
        places = np.flatnonzero(np.isin(tokens, [self._tokenizer.added[token] for token in self.feature_tokens]))
        repeats = np.ones(len(tokens), np.int64)
        repeats[places] = [view.tokens for view, _ in views]
        starts = (repeats.cumsum() - repeats)[places].tolist()
        frames = tuple(
            Frame(start, view.tokens, view.patches, (len(view.pictures), *view.size), video, view.time)
            for start, (view, video) in zip(starts, views, strict=True)
        )
        tokens = tokens.repeat(repeats)
        return Sample(name, tokens, supervised.repeat(repeats), self.positions(len(tokens), frames), frames)

    def show(self, conversation: Conversation, infos: Sequence[MediaInfo], frame_cap: int | None = None) -> list[Shown]:
        """Each medium of the conversation as the model sees it."""
        self.check_media(conversation)
        return []

    def positions(self, length: int, frames: Sequence[Frame]) -> np.ndarray:
        """int64 [axes, length]: the rotary position of each token."""
        return np.arange(length, dtype=np.int64)[None]

    def template_part(self, kind: str) -> Json:
        """The part of a message's content for which the chat template writes this kind's marker."""
        return {"type": kind}

    def media_settings(self) -> list[object]:
        """For the digest: whatever decides the tokens and pixels of media, as JSON."""
        return []

    def normalize(self, pixels: torch.Tensor, dtype: torch.dtype, video: bool | None = None) -> torch.Tensor:
        """uint8 [n, pictures, height, width, 3] to the vision tower's `pixel_values`. `video` is `Frame.video`."""
        raise DHPError(f"{self.name} takes no pictures: use a vision-language model")

    def model_inputs(self, frames: Sequence[Frame], values: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        """What transformers' model takes of one sample's frames, from what `normalize` made of each."""
        return {"pixel_values": torch.cat(list(values))} if frames else {}

    def _text(self, conversation: Conversation, shown: Sequence[Shown]) -> tuple[list[int], list[str]]:
        """The ids that go before the text, and the text in stretches, of which those at odd places are supervised."""
        if conversation.document is not None:
            context = self._tokenizer.escape(conversation.context, self._media_tokens)
            stretches = [context, self._document(conversation.document)]
        elif self._template is None:
            raise DHPError(
                f'{self.name} has no chat template: add a chat_template.jinja to it, or write {{"text": ...}} rows'
            )
        else:
            stretches = self._template.render(conversation)
            if not self.markers:  # a tokenizer leaves BOS to the template, where a processor adds it
                return [], stretches
            stretches[::2] = self._insert_media(stretches[::2], conversation, shown)
        bos = self.tokenizer.bos_token
        return [] if bos and (stretches[0] or stretches[1]).startswith(bos) else self._tokenizer.leading, stretches

    def _is_one_token(self, leading: list[int], document: str) -> bool:
        eos = self.tokenizer.eos_token
        return not leading and (document == eos if eos else len(self._tokenizer.encode([document])[0]) == 1)

    def _document(self, text: str) -> str:
        """Plain text ends with EOS. Its special tokens are tokens, since it may be a chat that is rendered already."""
        text, eos = self._tokenizer.escape(text, self._media_tokens), self.tokenizer.eos_token or ""
        return text if text.rstrip().endswith(eos) else text + eos

    def _insert_media(self, stretches: list[str], conversation: Conversation, shown: Sequence[Shown]) -> list[str]:
        written = [marker for stretch in stretches for marker in self._markers.findall(stretch)]
        if written != [self.markers[medium.kind] for medium in conversation.media]:
            raise DHPError(
                f"the chat template must write {' or '.join(self.markers.values())} once for each medium, and does not"
            )
        texts = (one.text for one in shown)
        return [self._markers.sub(lambda _: next(texts), stretch) for stretch in stretches]


def _context_length(checkpoint: Checkpoint) -> int | None:
    text = checkpoint.text
    length, rotary = (
        text.get("max_position_embeddings"),
        text.section("rope_scaling") or text.section("rope_parameters"),
    )
    if length and rotary.get("rope_type", rotary.get("type")) == "yarn":  # configs leave the trained length standing
        return max(length, int(rotary.get("factor", 1) * rotary.get("original_max_position_embeddings", length)))
    return length


def _digest(values: list[object]) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()
