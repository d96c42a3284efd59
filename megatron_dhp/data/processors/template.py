"""Renders a conversation with a checkpoint's chat template, and finds the answers in the text.

Nothing here knows any chat format. An answer is what the template adds to the prompt that inference would give it.
"""

from collections.abc import Mapping, Sequence
from datetime import date
from typing import TypeAlias

from megatron_dhp.data.conversation import Conversation, Json, Turn
from megatron_dhp.data.processors.tokenizer import Tokenizer, any_of
from megatron_dhp.errors import DHPError
from megatron_dhp.files import read_text
from megatron_dhp.hf_checkpoint import Checkpoint

_Message: TypeAlias = dict[str, Json]

# Some templates write today's date. A sample must be the same on every rank and after a resume, so it is Llama's own.
_TODAY = date(2024, 7, 26)
_TRIAL_TEXTS = {"system": "Sy0stem", "user": "Que0stion", "assistant": "An0swer", "tool": "Re0sult"}


def find_template(checkpoint: Checkpoint, *, of_processor: bool) -> str | None:
    """The template that transformers would take: the processor's, which has more places, or the tokenizer's."""
    file = checkpoint.folder / "chat_template.jinja"
    found = [read_text(file) if file.is_file() else None]
    if of_processor:
        found.insert(0, checkpoint.json("chat_template.json").get("chat_template"))
        found.append(checkpoint.json("processor_config.json").get("chat_template"))
    template = next(filter(None, found), None) or checkpoint.json("tokenizer_config.json").get("chat_template")
    if isinstance(template, list):
        template = next((entry.get("template") for entry in template if entry.get("name") == "default"), None)
    return template if isinstance(template, str) else None


class ChatTemplate:
    """Learns how the template frames an answer from trial conversations, and has the tokenizer reserve those tokens.

    `media_parts` gives, for "image" and "video", the part of a message's content that stands for one.
    """

    def __init__(self, source: str, tokenizer: Tokenizer, media_parts: Mapping[str, Json]) -> None:
        self._source, self._tokenizer, self._media_parts = source, tokenizer, media_parts
        self._variables = {**tokenizer.transformers.special_tokens_map, "tools": None, "documents": None}
        self._takes_strings = True  # some templates read a list of parts only, and pass over a string in silence
        self._takes_strings = bool(self._trial("user", "assistant"))
        question, answer = (self._trial_message(role) for role in ("user", "assistant"))
        prompt, whole = self._apply([question], prompt=True), self._apply([question, answer])
        lead, found, closing = whole.removeprefix(prompt).partition(_TRIAL_TEXTS["assistant"])
        if not (whole.startswith(prompt) and found and closing and _TRIAL_TEXTS["user"] in prompt):
            raise DHPError("the chat template does not write a question, its generation prompt, the answer and an end")
        self._opening = prompt.removeprefix(self._apply([question]))
        self._lead = lead  # what it puts before an answer of its own accord, such as an empty block of reasoning
        added = any_of(token for token in tokenizer.added if token.strip())
        end_of_turn = added.search(closing)
        self._trailer = closing[end_of_turn.end() :] if end_of_turn else ""  # generation has stopped before it
        trials = {
            "system": self._trial("system", "user", "assistant"),
            "tool": self._trial("user", "assistant", "tool", "assistant"),
        }
        self._dropped_roles = {role for role, text in trials.items() if text == ""}
        # The tokens of reasoning are the author's to write, also where the prompt opens the block.
        framing = set(added.findall(prompt + closing + (trials["system"] or "")))
        tokenizer.reserve(framing - {token for end in added.findall(lead) for token in (end, end.replace("/", ""))})

    def render(self, conversation: Conversation) -> list[str]:
        """The text in stretches, of which those at odd places are supervised. Reserved tokens in it are escaped."""
        messages = [self._message(turn) for turn in conversation.turns]
        extras = self._extras(conversation.extras)
        text = self._apply(messages, extras)
        stretches, done = [], 0
        for place, turn in enumerate(conversation.turns):
            if turn.supervised:
                begin, end = self._find_answer(text, messages, place, extras)
                stretches += [text[done:begin], text[begin:end]]
                done = end
        return [*stretches, text[done:]]

    def _find_answer(
        self, text: str, messages: Sequence[_Message], place: int, extras: Mapping[str, Json]
    ) -> tuple[int, int]:
        """Where an answer lies in the whole text, provided that it stands there as it would at inference."""
        so_far = text if place == len(messages) - 1 else self._apply(messages[: place + 1], extras)
        if place:
            prompt = self._apply(messages[:place], extras, prompt=True)
        else:  # templates cannot render a conversation of no turns
            prompt = "".join(so_far.partition(self._opening)[:2]) if self._opening else ""
        if not so_far.startswith(prompt) or len(so_far) == len(prompt):
            raise DHPError(
                f"the chat template does not write turn {place + 1} after the prompt that it would have at inference: "
                "put a user's or a tool's turn before it, or join it to the answer before it"
            )
        answer = so_far[len(prompt) :].removesuffix(self._trailer)
        if text.startswith(prompt):
            for written in (answer, answer.removeprefix(self._lead)):
                if text.startswith(written, len(prompt)):
                    return len(prompt), len(prompt) + len(written)
        raise DHPError(
            f"the chat template rewrites turn {place + 1} or its context once later turns follow, as by dropping its "
            'reasoning: end a sample of its own with that answer, and give it "loss": false in this one'
        )

    def _message(self, turn: Turn) -> _Message:
        if turn.role in self._dropped_roles:
            raise DHPError(f"the chat template would drop the {turn.role} turn: write it into a user's turn")
        escape = self._tokenizer.escape
        content: Json
        if self._takes_strings and all(isinstance(part, str) for part in turn.parts):
            content = escape("".join(map(str, turn.parts)))
        else:
            content = [
                {"type": "text", "text": escape(part)} if isinstance(part, str) else self._media_parts[part.kind]
                for part in turn.parts or [""]
            ]
        return {"role": turn.role, "content": content, **self._extras(turn.extras)}

    def _extras(self, extras: Mapping[str, Json]) -> dict[str, Json]:
        for key in extras:
            if key not in self._source:
                raise DHPError(f'the chat template would drop "{key}": write it into the text, or remove it')
        return {key: self._escape(value) for key, value in extras.items()}

    def _escape(self, value: Json) -> Json:
        if isinstance(value, dict):
            return {self._tokenizer.escape(key): self._escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._escape(item) for item in value]
        return self._tokenizer.escape(value) if isinstance(value, str) else value

    def _apply(
        self, messages: Sequence[_Message], extras: Mapping[str, Json] | None = None, *, prompt: bool = False
    ) -> str:
        # What `apply_chat_template` calls in the end. That would copy the messages each time, and take no function.
        from transformers.utils.chat_template_utils import _compile_jinja_template

        variables = {**self._variables, **(extras or {})}
        try:
            return _compile_jinja_template(self._source).render(
                variables, messages=messages, add_generation_prompt=prompt, strftime_now=_TODAY.strftime
            )
        except Exception as error:  # a template may raise anything
            raise DHPError(f"the chat template fails: {error}") from None

    def _trial_message(self, role: str) -> _Message:
        text = _TRIAL_TEXTS[role]
        return {"role": role, "content": text if self._takes_strings else [{"type": "text", "text": text}]}

    def _trial(self, *roles: str) -> str | None:
        """The text of turns with these roles: empty if the template loses one of them, None if it refuses them."""
        try:
            text = self._apply([self._trial_message(role) for role in roles])
        except DHPError:
            return None
        return text if all(_TRIAL_TEXTS[role] in text for role in roles) else ""
