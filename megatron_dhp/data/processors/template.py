"""Renders a conversation with a checkpoint's chat template, and finds the answers in the text.

Nothing here knows any chat format. An answer is what the template adds to the prompt that inference would give it.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import date
from functools import cache
from itertools import count
from reprlib import repr as brief
from typing import TypeAlias

from megatron_dhp.data.conversation import Conversation, Json, Turn
from megatron_dhp.data.processors.tokenizer import Tokenizer, any_of
from megatron_dhp.data.rows.values import unquoted
from megatron_dhp.errors import DHPError
from megatron_dhp.files import read_text
from megatron_dhp.hf_checkpoint import Checkpoint

_Message: TypeAlias = dict[str, Json]

# Some templates write today's date. A sample must be the same on every rank and after a resume, so it is Llama's own.
_TODAY = date(2024, 7, 26)
_TRIAL_TEXTS = {"system": "Sy0stem", "user": "Que0stion", "assistant": "An0swer", "tool": "Re0sult"}
_TRIAL_ARGUMENTS = '{"a0rgument": 1}'
_OWN_VARIABLES = ("messages", "add_generation_prompt", "strftime_now")
_TAG = re.compile(r"</?\w+>")

_MOST_FORMS = 1024
_BLANK = "\ufdd2%d\ufdd3"  # stands for a text, between two characters that Unicode keeps for a program's own use
_BLANKS_TO_FIELDS = str.maketrans({"{": "{{", "}": "}}", "\ufdd2": "{", "\ufdd3": "}"})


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


@cache
def _renderer(source: str) -> Callable[[dict[str, object]], str]:
    """What `apply_chat_template` calls in the end. That would copy the messages each time, and take no function."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    template = _compile_jinja_template(source)
    known = dict(template.globals)  # `render` would spend half of its time on merging these
    return lambda variables: "".join(template.root_render_func(template.new_context(known | variables, shared=True)))


class ChatTemplate:
    """Learns how the template frames an answer from trial conversations, and has the tokenizer reserve those tokens.

    `media_parts` gives, for "image" and "video", the part of a message's content that stands for one.
    """

    def __init__(self, source: str, tokenizer: Tokenizer, media_parts: Mapping[str, Json]) -> None:
        self._source, self._tokenizer, self._media_parts = source, tokenizer, media_parts
        self._variables = {**tokenizer.transformers.special_tokens_map, "tools": None, "documents": None}
        self._words = set(re.findall(r"\w+", source))
        self._known_forms: dict[tuple[object, ...], list[str]] = {}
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
        self._earlier_opening = self._opening_of_earlier_answers(question)
        self._dropped_roles = {role for role, text in trials.items() if text == ""}
        self._takes_quoted_arguments = self._writes_quoted_arguments(question, answer)
        # The tokens of reasoning are the author's to write, also where the prompt opens or holds their block.
        framing = set(added.findall(prompt + closing + (trials["system"] or "")))
        block = lead + (self._opening.removeprefix(self._earlier_opening) if self._earlier_opening else "")
        tokenizer.reserve(framing - {token for end in added.findall(block) for token in (end, end.replace("/", ""))})

    def render(self, conversation: Conversation) -> list[str]:
        """The text in stretches, of which those at odd places are supervised. Reserved tokens in it are escaped."""
        turns, variables = conversation.turns, self._required(conversation.extras)
        messages = [self._message(turn) for turn in turns]
        text = self._apply(messages, variables)
        # Finding an answer takes two more renderings. Most samples of one shape differ in their texts alone.
        if not variables and not any(turn.extras or turn.labels for turn in turns):
            texts = [self._tokenizer.escape(part) for turn in turns for part in turn.parts if isinstance(part, str)]
            stretches = [form.format(*texts) for form in self._forms(turns)]
            if stretches and "".join(stretches) == text:
                return stretches
        return self._cut(text, turns, messages, variables)

    def _forms(self, turns: Sequence[Turn]) -> list[str]:
        """The stretches of a conversation of this shape, with a format field for each text. Empty if it has none."""
        shape = tuple(
            (turn.role, turn.supervised, *["" if isinstance(part, str) else part.kind for part in turn.parts])
            for turn in turns
        )
        if shape not in self._known_forms:
            if len(self._known_forms) >= _MOST_FORMS:
                self._known_forms.clear()
            self._known_forms[shape] = self._learn_forms(turns)
        return self._known_forms[shape]

    def _learn_forms(self, turns: Sequence[Turn]) -> list[str]:
        numbers = count()
        blanks = [
            replace(turn, parts=[_BLANK % next(numbers) if isinstance(part, str) else part for part in turn.parts])
            for turn in turns
        ]
        messages = [self._message(turn) for turn in blanks]
        try:
            stretches = self._cut(self._apply(messages), blanks, messages, {})
        except DHPError:
            return []
        return [stretch.translate(_BLANKS_TO_FIELDS) for stretch in stretches]

    def _cut(
        self, text: str, turns: Sequence[Turn], messages: Sequence[_Message], variables: Mapping[str, Json]
    ) -> list[str]:
        stretches, done = [], 0
        for place, turn in enumerate(turns):
            if turn.supervised:
                so_far = text if place == len(turns) - 1 else self._apply(messages[: place + 1], variables)
                if place:
                    prompt = self._apply(messages[:place], variables, prompt=True)
                else:  # templates cannot render a conversation of no turns
                    prompt = "".join(so_far.partition(self._opening)[:2]) if self._opening else ""
                start, answer = self._find_answer(text, prompt, so_far, turn.number)
                self._require_whole(turn, answer)
                stretches += [text[done:start], answer]
                done = start + len(answer)
        return [*stretches, text[done:]]

    def _find_answer(self, text: str, prompt: str, so_far: str, number: int) -> tuple[int, str]:
        """Where the answer to `prompt` stands in the text, and how. Later turns may take only empty reasoning away."""
        if not so_far.startswith(prompt) or len(so_far) == len(prompt):
            raise DHPError(
                f"the chat template does not write turn {number} after the prompt that it would have at inference: "
                "put a user's or a tool's turn before it, and give it the reasoning that the prompt asks for; "
                '"chat_template_kwargs" may change that, as {"enable_thinking": true} does'
            )
        answer = so_far[len(prompt) :].removesuffix(self._trailer)
        if text.startswith(prompt):
            for written in (answer, answer.removeprefix(self._lead)):
                if text.startswith(written, len(prompt)):
                    return len(prompt), written
        if self._earlier_opening:
            context = "".join(prompt.rpartition(self._earlier_opening)[:2])
            if text.startswith(context + (written := answer.removeprefix(self._lead))):
                return len(context), written
        raise DHPError(
            f"the chat template rewrites turn {number} or its context once later turns follow, as by dropping its "
            'reasoning: end a sample of its own with that answer, and give it "loss": false in this one'
        )

    def _require_whole(self, turn: Turn, answer: str) -> None:
        """Refuses an answer of which the template leaves something out. It may respace it, and rewrite its tags."""
        for text in (*turn.parts, turn.extras.get("reasoning_content", "")):
            for piece in _TAG.split(str(text)):
                if self._tokenizer.escape(piece.strip()) not in answer:
                    raise DHPError(
                        f"the chat template would drop {brief(piece.strip())} from turn {turn.number}: remove it, or "
                        "use a checkpoint whose template writes it"
                    )

    def _message(self, turn: Turn) -> _Message:
        if turn.role in self._dropped_roles:
            raise DHPError(f"the chat template would drop the {turn.role} turn: write it into a user's turn")
        texts = [self._tokenizer.escape(part) for part in turn.parts if isinstance(part, str)]
        content: Json
        if self._takes_strings and len(texts) == len(turn.parts):
            content = "".join(texts)
        else:
            escaped = iter(texts)
            content = [
                {"type": "text", "text": next(escaped, "")} if isinstance(part, str) else self._media_parts[part.kind]
                for part in turn.parts or [""]
            ]
        message: _Message = {"role": turn.role, "content": content}
        if turn.extras or turn.labels:
            message |= {key: self._escape(value) for key, value in turn.labels.items()}
            message |= self._required(turn.extras if self._takes_quoted_arguments else _unquoted_calls(turn.extras))
        return message

    def _required(self, extras: Mapping[str, Json]) -> dict[str, Json]:
        """These values, escaped, provided that the template has a use for each."""
        for key in extras:
            if key in _OWN_VARIABLES or key.endswith("_token") or key not in self._words:
                raise DHPError(f'the chat template would drop "{key[:40]}": write it into the text, or remove it')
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
        given = {"messages": messages, "add_generation_prompt": prompt, "strftime_now": _TODAY.strftime}
        try:
            return _renderer(self._source)({**self._variables, **(extras or {}), **given})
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

    def _opening_of_earlier_answers(self, question: _Message) -> str:
        """Set if it is the generation prompt's start, as where only the last answer has a block of reasoning."""
        text = (self._trial("user", "assistant", "user") or "").removeprefix(self._apply([question]))
        opening = text.partition(_TRIAL_TEXTS["assistant"])[0]
        return opening if self._opening.startswith(opening) and opening != self._opening else ""

    def _writes_quoted_arguments(self, question: _Message, answer: _Message) -> bool:
        """OpenAI's layout has a call's arguments as a string of JSON, which many templates would quote again."""
        call: Json = {"type": "function", "function": {"name": "f", "arguments": _TRIAL_ARGUMENTS}}
        try:
            return _TRIAL_ARGUMENTS in self._apply([question, {**answer, "tool_calls": [call]}])
        except DHPError:
            return False


def _unquoted_calls(value: Mapping[str, Json]) -> dict[str, Json]:
    """A turn's extras, a call or its function, with arguments as objects."""
    plain = dict(value)
    if isinstance(calls := plain.get("tool_calls"), list):
        plain["tool_calls"] = [_unquoted_calls(call) if isinstance(call, dict) else call for call in calls]
    if isinstance(function := plain.get("function"), dict):
        plain["function"] = _unquoted_calls(function)
    if "arguments" in plain:
        plain["arguments"] = unquoted(plain["arguments"] or {}, 'a tool call\'s "arguments"')
    return plain
