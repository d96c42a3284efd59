"""One turn of a row: its role, its content, its tool calls and reasoning, and whether it is supervised."""

import json
from dataclasses import dataclass, field
from reprlib import repr as brief

from megatron_dhp.data.conversation import Json
from megatron_dhp.data.rows.media import KINDS, OTHER_MEDIA_KEYS, Place
from megatron_dhp.data.rows.values import Fields, fields_of, is_blank, one_of, truth, unquoted
from megatron_dhp.errors import DHPError

_CALL = "call"  # a turn that is only a tool call, and becomes part of an answer
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), _CALL),
    **dict.fromkeys(("tool", "observation", "observations", "tool_response", "function_response", "function"), "tool"),
}
_CONTENT_KEYS = ("content", "value", "text")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_LOSS_KEYS = (
    "loss",
    "weight",
    "loss_scale",
    "loss_weight",
    "loss_mask",
    "step_loss_mask",
    "train",
    "training",
    "trainable",
)
_LABEL_KEYS = ("name", "tool_call_id")
_UNFOLLOWED_KEYS = (
    *(kind + ending for kind in (*KINDS, "audio") for ending in ("", "s")),
    *sorted(OTHER_MEDIA_KEYS),
    *("refusal", "mask", "masked", "train_detail", "training_detail", "tools"),
)
_PLAIN_KEYS = frozenset(("role", "from", *_CONTENT_KEYS))
_TEXT_PART_KEYS = frozenset(("type", *_CONTENT_KEYS, "id", "index", "cache_control"))


@dataclass(slots=True)
class WrittenTurn:
    """A turn whose media have places, but no files yet."""

    number: int
    role: str
    is_typed: bool  # its content came in parts, which say where the media go
    parts: list[str | Place] = field(default_factory=list)
    loss: bool | None = None  # if the row says
    extras: Fields = field(default_factory=dict)
    labels: Fields = field(default_factory=dict)


def read_turns(messages: list[dict[str, Json]]) -> list[WrittenTurn]:
    """The turns, with tool calls joined to the answer that they follow, as chat templates take them."""
    turns: list[WrittenTurn] = []
    for number, message in enumerate(messages, 1):
        turn = _read_turn(fields_of(message), number)
        if turn.role == _CALL and turns and turns[-1].role == "assistant":
            if turn.loss not in (None, turns[-1].loss is not False) or "reasoning_content" in turn.extras:
                raise DHPError(
                    f"turn {number} is a tool call, so it is one answer with the turn before it: give its loss and "
                    "its reasoning there"
                )
            _add_calls(turns[-1], turn.extras["tool_calls"])
        else:
            turn.role = "assistant" if turn.role == _CALL else turn.role
            turns.append(turn)
    return turns


def role_of(message: dict[str, Json]) -> str | None:
    return _role(one_of(fields_of(message), ("role", "from"), "a turn"))


def _role(written: Json) -> str | None:
    return _ROLES.get(str(written).strip().lower().replace("-", "_"))


def _read_turn(message: Fields, number: int) -> WrittenTurn:
    name = f"turn {number}"
    written, body = one_of(message, ("role", "from"), name), one_of(message, _CONTENT_KEYS, name)
    role = _role(written)
    if role is None:
        raise DHPError(f"{name} has the role {brief(written)}: use system, user, assistant, function_call or tool")
    if role == "system" and number > 1:
        raise DHPError(f"{name} is a system turn: only the first may be")
    turn = WrittenTurn(number, role, not isinstance(body, str))
    if not message.keys() <= _PLAIN_KEYS:
        _read_other_keys(turn, message)
    if role == _CALL:
        _add_calls(turn, _written_calls(body, name))
    elif isinstance(body, str) or type(body) is int:
        turn.parts.append(str(body))
    elif (parts := _as_parts(body, role)) is not None:
        for part in parts:
            _add_part(turn, part)
    elif role == "tool" and body is not None:
        turn.parts.append(json.dumps(body, ensure_ascii=False))
    elif not (is_blank(body) and "tool_calls" in turn.extras):
        raise DHPError(
            f"{name} holds {brief(body)}, which is neither text nor text, image and video parts: write it as a "
            "string, spelt as the model should read or write it"
        )
    if turn.extras and role not in ("assistant", _CALL):
        raise DHPError(f"{name} is a {role} turn with reasoning or tool calls: move them to an answer")
    return turn


def _read_other_keys(turn: WrittenTurn, message: Fields) -> None:
    name = f"turn {turn.number}"
    if key := next((key for key in _UNFOLLOWED_KEYS if message.get(key)), None):
        raise DHPError(
            f'{name} has "{key}", which cannot be followed on a turn: put text and media in its content, tools at '
            'the top of the sample, and "loss": false on an answer that is not to be learnt'
        )
    if message.get("rejected_response") or (turn.role == "assistant" and message.get("label") is False):
        raise DHPError(f'{name} marks an answer to avoid: keep good answers only, or give this one "loss": false alone')
    for key in (key for key in _LOSS_KEYS if key in message):
        if (loss := truth(message[key])) is None:
            raise DHPError(
                f'{name} has "{key}": {brief(message[key])}, but all supervised tokens weigh the same: give 1 or 0, '
                "and weigh samples by their manifests"
            )
        if loss and turn.role not in ("assistant", _CALL):
            raise DHPError(f'{name} is a {turn.role} turn with "{key}" on, but only answers are learnt: remove the key')
        turn.loss = loss and turn.loss is not False
    if reasoning := one_of(message, _REASONING_KEYS, name):
        _add_reasoning(turn, reasoning)
    if calls := message.get("tool_calls"):
        calls = unquoted(calls, f'"tool_calls" of {name}')
        _add_calls(turn, calls if isinstance(calls, list) else [calls])
    if message.get("function_call"):
        _add_calls(turn, _written_calls(message["function_call"], name))
    turn.labels = {key: message[key] for key in _LABEL_KEYS if message.get(key)}


def _as_parts(body: Json, role: str) -> list[Fields] | None:
    """The parts of a content, or None if it is data, such as a list of boxes or of names."""
    items = body if isinstance(body, list) else [body]
    if not items or not all(isinstance(item, (dict, str)) for item in items):
        return None
    parts = [fields_of(item) if isinstance(item, dict) else {"text": item} for item in items]
    if role == "assistant" and len(parts) > 1 and not any("type" in part for part in parts):
        return None
    for part in parts:
        kind = part.get("type") or next((key for key in (*KINDS, "text") if key in part), "")
        kind = part["type"] = str(kind).lower().removeprefix("input_").removeprefix("output_").removesuffix("_url")
        is_text = kind == "text" and part.keys() <= _TEXT_PART_KEYS
        if not (is_text or kind in (*KINDS, "audio", "reasoning", "thinking") or _ROLES.get(kind) == _CALL):
            return None
    is_strings = all(isinstance(item, str) for item in items)
    return None if is_strings and (len(items) > 1 or role != "user") else parts


def _add_part(turn: WrittenTurn, part: Fields) -> None:
    kind, name = part["type"], f"a part of turn {turn.number}"
    if kind == "audio":
        raise DHPError(f"turn {turn.number} holds audio, which these models do not take: remove it")
    if kind in KINDS:
        if turn.role not in ("user", "tool"):
            raise DHPError(f"the {turn.role} turn holds an image or a video: move it to a user's turn")
        if part.get("text"):
            raise DHPError(f"{name} has both text and a medium: write each as a part of its own")
        turn.parts.append(Place(kind, part))
        return
    value = one_of(part, (*_CONTENT_KEYS, kind), name)
    if _ROLES.get(kind) == _CALL:
        _add_calls(turn, _written_calls(value, name))
    elif type(value) not in (str, int):
        raise DHPError(f"{name} holds {brief(value)}: give text")
    elif kind != "text":
        _add_reasoning(turn, value)
    elif turn.parts and isinstance(turn.parts[-1], str):
        turn.parts[-1] += str(value)
    else:
        turn.parts.append(str(value))


def _add_reasoning(turn: WrittenTurn, text: Json) -> None:
    if not isinstance(text, str) or turn.parts or "reasoning_content" in turn.extras:
        raise DHPError(f"turn {turn.number} has the reasoning {brief(text)}: give one text, before the answer")
    turn.extras["reasoning_content"] = text


def _add_calls(turn: WrittenTurn, calls: list[Json]) -> None:
    turn.extras["tool_calls"] = [*turn.extras.get("tool_calls", ()), *calls]


def _written_calls(body: Json, name: str) -> list[Json]:
    """Calls written as {"name": ..., "arguments": ...}, in the form that chat templates take."""
    calls = unquoted(body, f"the tool call in {name}")
    functions = []
    for call in calls if isinstance(calls, list) and calls else [calls]:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not function.get("name") or function.keys() - {"name", "arguments", "id"}:
            raise DHPError(f'the tool call in {name} is {brief(call)}: give {{"name": ..., "arguments": {{...}}}}')
        functions.append({"name": function["name"], "arguments": function.get("arguments") or {}})
    return [{"type": "function", "function": function} for function in functions]
