"""A row of a preference pair, as ms-swift, LLaMA-Factory and TRL store it: two conversations, scored on their ends."""

import re
from collections.abc import Sequence
from reprlib import repr as brief
from typing import NamedTuple

from megatron_dhp.data.conversation import Conversation, Json
from megatron_dhp.data.rows.layouts import (
    MEDIA_KEYS,
    SYSTEM_KEYS,
    TURNS_KEYS,
    asked,
    listed_turns,
    read_conversation,
    refuse_other_objectives,
    written_turns,
)
from megatron_dhp.data.rows.media import OTHER_MEDIA_KEYS
from megatron_dhp.data.rows.turns import role_of
from megatron_dhp.data.rows.values import Fields, is_blank, one_of
from megatron_dhp.errors import DHPError

_CHOSEN_KEYS, _REJECTED_KEYS = ("chosen", "chosen_response"), ("rejected", "rejected_response")
# What ms-swift lets the rejected side have of its own, with the keys that each replaces.
_OWN_KEYS = {
    "rejected_images": ("images", "image"),
    "rejected_videos": ("videos", "video"),
    "rejected_tools": ("tools", "functions"),
    "rejected_objects": ("objects",),
}
_USED_KEYS = frozenset(
    (*_CHOSEN_KEYS, *_REJECTED_KEYS, *_OWN_KEYS, *TURNS_KEYS, "rejected_messages", "history", "text")
)
_TURNS_AND_HISTORY = 'the sample has both a list of turns and a "history": write it as turns, or remove it'
_BEGUN_WORD = re.compile(r" \S{0,40}\Z")  # its tokens may differ between the sides, so it must be scored
_RENDERED = re.compile(r"<\|[a-z_]+\|>|\[INST\]|<start_of_turn>")

_Turns = list[dict[str, Json]]


class _Side(NamedTuple):
    prompt: _Turns
    answer: _Turns


def read_pair(row: Fields, most_tiles: int | None) -> list[Conversation]:
    """The chosen conversation, then the rejected one."""
    chosen, rejected = (one_of(row, keys, "the sample") for keys in (_CHOSEN_KEYS, _REJECTED_KEYS))
    own = {key: row[key] for key in _OWN_KEYS if key in row and (row[key] or row.get("rejected_messages"))}
    shared = {key: value for key, value in row.items() if key not in _USED_KEYS}
    if chosen is None:
        sides = _beside_turns(row, rejected, own)
    elif rejected is None or row.get("rejected_messages"):
        raise DHPError('the sample has "chosen", and needs "rejected" beside it, and no "rejected_messages"')
    elif (prompt := _plain_prompt(row, chosen, rejected)) is not None:
        refuse_other_objectives(shared, is_document=True)
        skipped = 0 if "prompt" in row else len(prompt)
        return [Conversation([], context=prompt, document=text[skipped:]) for text in (chosen, rejected)]
    else:
        sides = _after_prompt(row, _as_turns(chosen, "chosen"), _as_turns(rejected, "rejected"))
    replaced = {name for key in own for name in _OWN_KEYS[key]}
    other = {key: value for key, value in shared.items() if key not in replaced}
    other |= {_OWN_KEYS[key][0]: value for key, value in own.items()}
    conversations = []
    for name, keys, side in zip(("chosen", "rejected"), (shared, other), sides, strict=True):
        try:
            _check_side(side)
            conversations.append(
                read_conversation({**keys, "prompt": side.prompt, "completion": side.answer}, most_tiles)
            )
        except DHPError as error:
            raise DHPError(f"on the {name} side, {error}") from None
    return conversations


def _beside_turns(row: Fields, rejected: Json, own: Fields) -> list[_Side]:
    """ms-swift's layout: a row as for fine-tuning, and what the rejected side has in place of its parts."""
    if rejected is None and not row.get("rejected_messages") and not own:
        raise DHPError(
            'the sample is no preference pair: give it "chosen" and "rejected", or "rejected_response" beside its '
            "turns, or drop --objective dpo"
        )
    turns = written_turns(
        {key: value for key, value in row.items() if key not in _USED_KEYS - {*TURNS_KEYS, "history"}}
    )
    chosen = _last_round(turns or [])
    if not row.get("rejected_messages"):
        is_given = rejected is not None and not (own and is_blank(rejected))
        return [chosen, _Side(chosen.prompt, _as_turns(rejected, "rejected_response")) if is_given else chosen]
    if not is_blank(rejected):
        raise DHPError('the sample has both "rejected_messages" and a rejected answer: keep one')
    for key, names in _OWN_KEYS.items():
        if key not in own and (name := next((name for name in names if row.get(name)), None)):
            raise DHPError(f'the sample has "{name}" and "rejected_messages": add "{key}", as [] if that side has none')
    return [chosen, _last_round(_as_turns(listed_turns(row["rejected_messages"]), "rejected_messages"))]


def _last_round(turns: _Turns) -> _Side:
    start = max((number for number, turn in enumerate(turns, 1) if role_of(turn) == "user"), default=0)
    return _Side(turns[:start], turns[start:])


def _plain_prompt(row: Fields, chosen: Json, rejected: Json) -> str | None:
    """The text that both answers continue, if the pair is TRL's plain text and not a question with its answers."""
    chat_keys = (*TURNS_KEYS, *MEDIA_KEYS, *SYSTEM_KEYS, *_OWN_KEYS, *OTHER_MEDIA_KEYS, "tools", "history")
    if not (isinstance(chosen, str) and isinstance(rejected, str)) or any(row.get(key) for key in chat_keys):
        return None
    if isinstance(prompt := row.get("prompt"), str) and prompt:
        continues = _RENDERED.search(prompt) or (chosen[:1].isspace() and rejected[:1].isspace())
        return prompt if continues else None
    if "prompt" in row or asked(row):
        return None
    shortest = min(len(chosen), len(rejected))
    return _BEGUN_WORD.sub("", chosen[: _alike(chosen, rejected, shortest)]) or None


def _alike(chosen: Sequence[object], rejected: Sequence[object], most: int) -> int:
    """How many of their first items are the same."""
    return next((place for place in range(most) if chosen[place] != rejected[place]), most)


def _after_prompt(row: Fields, chosen: _Turns, rejected: _Turns) -> list[_Side]:
    """LLaMA-Factory's and TRL's layouts. Answers that hold their own question go before a "prompt" that restates it."""
    if all(any(role_of(turn) == "user" for turn in side) for side in (chosen, rejected)) and not isinstance(
        row.get("prompt"), list
    ):
        if row.get("history"):
            raise DHPError(_TURNS_AND_HISTORY)
        start = _alike(chosen, rejected, min(len(chosen), len(rejected)) - 1)
        return [_Side(side[:start], side[start:]) for side in (chosen, rejected)]
    if is_blank(turns := one_of(row, TURNS_KEYS, "the sample")):
        prompt = asked(row)
    elif row.get("history"):
        raise DHPError(_TURNS_AND_HISTORY)
    else:
        prompt = _as_turns(listed_turns(turns), "conversations")
    if not prompt:
        raise DHPError(
            'the pair has no question: give it "prompt", "question", "instruction" or a list of turns, or name its '
            "column with --columns NAME=query"
        )
    return [
        _Side(prompt, side[len(prompt) :] if side[: len(prompt)] == prompt else side) for side in (chosen, rejected)
    ]


def _as_turns(value: Json, key: str) -> _Turns:
    if isinstance(value, str):
        return [{"role": "assistant", "content": value}]
    items = value if isinstance(value, list) else [value]
    if not (turns := [item for item in items if isinstance(item, dict)]) or len(turns) < len(items):
        raise DHPError(f'"{key}" is {brief(value)}: give an answer as text, as a turn or as a list of turns')
    return turns


def _check_side(side: _Side) -> None:
    if not side.prompt or role_of(side.prompt[-1]) not in ("user", "tool"):
        raise DHPError("the answer follows no question: end the prompt with a user's or a tool's turn")
    if any(role_of(turn) == "user" for turn in side.answer):
        raise DHPError(
            "a user's turn follows the shared prompt, but the last answer alone is scored: move it into the prompt, "
            'or write the two sides as "messages" and "rejected_messages"'
        )
    if not side.answer:
        raise DHPError("the last question has no answer: add one")
