"""A whole row: where its layout keeps the turns, where its media go, and what fine-tuning cannot follow."""

import re
from reprlib import repr as brief

from megatron_dhp.data.conversation import Conversation, Json, Turn
from megatron_dhp.data.rows.media import (
    KINDS,
    OPTION_KEYS,
    OTHER_MEDIA_KEYS,
    Place,
    as_videos,
    listed_files,
    read_media,
)
from megatron_dhp.data.rows.turns import WrittenTurn, read_turns
from megatron_dhp.data.rows.values import Fields, fields_of, is_blank, one_of, truth, unquoted
from megatron_dhp.errors import DHPError

MAX_TURNS = 2_000

TURNS_KEYS = ("messages", "conversations", "conversation")
_ROUNDS = ({"user", "assistant"}, {"human", "assistant"})
_ANSWER_KEYS = ("completion", "output", "response")
SYSTEM_KEYS = ("system", "system_prompt")
MEDIA_KEYS = frozenset(kind + ending for kind in KINDS for ending in ("", "s"))
_GOOD_ALONE = "for fine-tuning, write the good answer as the last turn, alone"
_PREFERENCES = (
    f"which is for learning from preferences: pass --objective dpo, or {_GOOD_ALONE} (--columns KEY= leaves a key out)"
)
_TOKENS = 'but samples are tokenised here: remove it, and put "loss": false on answers that are not to be learnt'
_SPANS = 'but answers alone are learnt: remove it, and put "loss": false on those that are not to be'
_REFUSED_KEYS = {
    **dict.fromkeys(("chosen", "rejected", "chosen_response", "rejected_response"), _PREFERENCES),
    **{
        f"{side}_{key}": _PREFERENCES if side == "rejected" else f"which is for learning embeddings: {_GOOD_ALONE}"
        for side in ("rejected", "positive", "negative")
        for key in ("messages", "images", "videos", "audios", "tools", "objects")
    },
    **dict.fromkeys(("audio", "audios", "rejected_audios"), "but these models take no audio: remove it"),
    **dict.fromkeys(("mask_history", "train_on_prompt", "train_on_inputs"), _SPANS),
    **dict.fromkeys(("input_ids", "completion_mask", "assistant_masks", "loss_mask"), _TOKENS),
}
_WEIGHT_KEYS = ("weight", "loss_scale", "loss_weight", "sample_weight")
_SWITCHES = {  # what each would mean if it is off
    "label": "marks an answer to avoid",
    "kto_tag": "marks an answer to avoid",
    "loss": "leaves nothing to learn",
    "add_eos": "would leave the answer without its end",
}
_CHECKED_KEYS = frozenset((*_REFUSED_KEYS, *_WEIGHT_KEYS, *_SWITCHES))
# One newline belongs to the mark, since the chat template decides what follows a picture.
_MARK = re.compile(r"(?:<(image|video)>|<img>([^<>\r\n]+)</img>)(?:\r?\n)?")
_FOREIGN_MARK = re.compile(r"<\|?(?:image|img|video)[^<>\n]{0,16}>", re.IGNORECASE)


def read_conversation(row: Fields, most_tiles: int | None = None) -> Conversation:
    """The conversation or the plain text of a row. `most_tiles` is the limit that a meta file sets for its images."""
    messages = written_turns(row)
    if not row.keys().isdisjoint(_CHECKED_KEYS):
        refuse_other_objectives(row, is_document=messages is None)
    if messages is None:
        return Conversation([], document=_document(row))
    if len(messages) > MAX_TURNS:
        raise DHPError(f"the sample has {len(messages):,} turns, over the limit of {MAX_TURNS:,}: split it")
    turns = _with_system(read_turns(messages), one_of(row, SYSTEM_KEYS, "the sample"))
    if isinstance(row.get("completion"), list) and is_blank(one_of(row, TURNS_KEYS, "the sample")):
        for turn in turns:  # as in TRL, only the completion is learnt
            turn.loss = turn.loss if turn.number > len(messages) - len(row["completion"]) else False
    _require_an_answer(turns)
    _refuse_grounding(turns, row.get("objects"))
    variables, for_each_medium = _keyword_arguments(row)
    places = _place_media(turns, listed := {kind: listed_files(row, kind) for kind in KINDS})
    if not places and (key := next((key for key in sorted(row.keys() & OTHER_MEDIA_KEYS) if row[key]), None)):
        raise DHPError(
            f'the sample has "{key}" and no media: write it as "image" or "video", as --columns can, or remove it'
        )
    media = iter(read_media(places, listed, row, for_each_medium, most_tiles) if places else ())
    return Conversation(
        [
            Turn(
                turn.number,
                turn.role,
                [part if isinstance(part, str) else next(media) for part in turn.parts],
                turn.role == "assistant" and turn.loss is not False,
                turn.extras,
                turn.labels,
            )
            for turn in turns
        ],
        variables,
    )


def written_turns(row: Fields) -> list[dict[str, Json]] | None:
    """The turns as they are written, or None for plain text."""
    messages = one_of(row, TURNS_KEYS, "the sample")
    if not is_blank(messages):
        messages = listed_turns(messages)
        if _are_pairs(row.get("history")) and row["history"]:
            raise DHPError('the sample has both a list of turns and a "history": write it as turns, or remove it')
    elif isinstance(row.get("text"), str) and not _restates_alpaca(row):
        if key := next((key for key in _ANSWER_KEYS if row.get(key)), None):
            raise DHPError(f'the sample has both "text", which is learnt throughout, and "{key}": keep one')
        return None
    elif isinstance(row.get("prompt"), list) and isinstance(row.get("completion"), list):
        messages = row["prompt"] + row["completion"]
    elif "instruction" in row and "output" in row:
        messages = [*_after_history(row, _instruction(row)), {"role": "assistant", "content": row["output"]}]
    elif "query" in row and "response" in row:
        messages = [*_after_history(row, row["query"]), {"role": "assistant", "content": row["response"]}]
    if not isinstance(messages, list) or not messages or not all(isinstance(message, dict) for message in messages):
        refuse_other_objectives(row, is_document=False)
        raise DHPError(
            f'the sample needs a list of turns under "messages" or "conversations", or a "text": {brief(row)}. Name '
            "other keys with --columns, as in question=query,answer=response or texts=messages, and give --prompt if "
            "there is no question"
        )
    return messages


def listed_turns(written: Json) -> Json:
    """Also from a string of JSON, from a list for each key, and from a question and its answer in one object."""
    turns = unquoted(written, "the list of turns")
    if isinstance(turns, list) and turns and isinstance(turns[0], dict) and "assistant" not in turns[0]:
        return turns
    is_columns = isinstance(turns, dict) and all(isinstance(column, list) for column in turns.values())
    if is_columns and len(set(map(len, turns.values()))) == 1:
        turns = [dict(zip(turns, values, strict=True)) for values in zip(*turns.values(), strict=True)]
    if isinstance(turns, list) and all(
        isinstance(turn, dict) and turn.keys() - {"source"} in _ROUNDS for turn in turns
    ):
        return [
            {"role": role, "content": turn[role]}
            for turn in turns
            for role in ("user" if "user" in turn else "human", "assistant")
        ]
    return turns


def asked(row: Fields) -> list[dict[str, Json]]:
    """The turns before the answer in a row that has no list of turns. Empty if it has no question."""
    if isinstance(prompt := row.get("prompt"), list) and all(isinstance(turn, dict) for turn in prompt):
        return prompt
    named = one_of(row, ("query", "question", "prompt"), "the sample")
    instruction = _instruction(row)
    if not is_blank(named) and instruction and instruction != named:
        raise DHPError('the sample has a question, and also an "instruction" or "input": keep one')
    question = instruction if is_blank(named) else named
    return [] if is_blank(question) else _after_history(row, question)


def _instruction(row: Fields) -> str:
    return "\n".join(str(row[key]) for key in ("instruction", "input") if not is_blank(row.get(key)))


def _restates_alpaca(row: Fields) -> bool:
    """Whether "text" is the row's own question and answer in a prompt, as in Alpaca's published data."""
    return all(isinstance(row.get(key), str) and row[key].strip() in row["text"] for key in ("instruction", "output"))


def _are_pairs(history: Json) -> bool:
    return isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)


def _after_history(row: Fields, question: Json) -> list[dict[str, Json]]:
    history = unquoted(row.get("history") or [], '"history"')
    if not _are_pairs(history):
        raise DHPError(f'"history" is {brief(history)}: give a list of [question, answer] pairs')
    contents = [*(content for pair in history for content in pair), question]
    return [{"role": ("user", "assistant")[place % 2], "content": content} for place, content in enumerate(contents)]


def _document(row: Fields) -> str:
    if key := next((key for key in (*sorted(MEDIA_KEYS), *SYSTEM_KEYS, "tools") if row.get(key)), None):
        raise DHPError(
            f'a sample of plain "text" has no place for "{key}": write it as "messages", remove the key, or '
            "make it an answer with --columns text=response and --prompt"
        )
    if not row["text"].strip():
        raise DHPError('the "text" is empty, so there is nothing to learn from: remove the sample')
    return row["text"]


def refuse_other_objectives(row: Fields, *, is_document: bool) -> None:
    for key, value in row.items():
        if key in _REFUSED_KEYS and value:
            raise DHPError(f'the sample has "{key}", {_REFUSED_KEYS[key]}')
        if key in _WEIGHT_KEYS and not is_blank(value) and not truth(value):
            raise DHPError(
                f'the sample has "{key}": {brief(value)}, but samples weigh the same: remove or rename the key, and '
                "weigh samples by their manifests"
            )
        # Beside plain text, a number is a class or a score.
        if key in _SWITCHES and truth(value) is False and (value is False or not is_document):
            raise DHPError(
                f'the sample has "{key}": {brief(value)}, which {_SWITCHES[key]}: for fine-tuning remove the sample, '
                f"or rename the key if it means something else, or pass --columns {key}="
            )


def _with_system(turns: list[WrittenTurn], system: Json) -> list[WrittenTurn]:
    if is_blank(system) or (turns[0].role == "system" and turns[0].parts == [system]):
        return turns
    if turns[0].role == "system":
        raise DHPError('the sample has both a "system" key and another system turn: keep one')
    (first,) = read_turns([{"role": "system", "content": system}])
    return [first, *turns]


def _require_an_answer(turns: list[WrittenTurn]) -> None:
    losses = [turn.loss for turn in turns if turn.role == "assistant"]
    if not losses:
        raise DHPError("the sample has no assistant turn, so nothing to learn from: add one")
    if losses.count(False) == len(losses):
        raise DHPError("the loss is off for every answer, so there is nothing to learn from: remove the sample")
    if len(turns) == 1:  # ms-swift's layout for pre-training, which it does not put into the chat template
        raise DHPError('the sample is an answer to nothing: add a question, or write it as {"text": ...}')


def _refuse_grounding(turns: list[WrittenTurn], objects: Json) -> None:
    """ms-swift fills its markers in with boxes, in a format and a scale that it chooses by the model's name."""
    for turn in turns:
        if objects or (turn.role == "assistant" and not turn.is_typed):
            for text in (part for part in turn.parts if isinstance(part, str)):
                if "<ref-object>" in text or ("<bbox>" in text and "</bbox>" not in text):
                    raise DHPError(
                        f"turn {turn.number} has a <ref-object> or <bbox> marker, which is not filled in from "
                        '"objects": write the names and boxes into the text, in the model\'s own format and scale'
                    )


def _keyword_arguments(row: Fields) -> tuple[dict[str, Json], Fields]:
    """The chat template's variables, and the options for each medium that ms-swift keeps among them."""
    variables: Fields = {}
    for key in ("chat_template_kwargs", "mm_processor_kwargs"):
        if row.get(key):
            if not isinstance(given := unquoted(row[key], f'"{key}"'), dict):
                raise DHPError(f'"{key}" is {brief(given)}: give an object')
            variables.update(fields_of(given))
    if tools := one_of(row, ("tools", "functions"), "the sample"):
        tools = unquoted(tools, '"tools"') or []
        tools = [unquoted(tool, "a tool") for tool in (tools if isinstance(tools, list) else [tools])]
        if not all(isinstance(tool, dict) for tool in tools):
            raise DHPError(f'"tools" is {brief(tools)}: give a list of objects, each the JSON schema of a function')
        variables.update({"tools": tools} if tools else {})
    options = {key: variables.pop(key) for key in list(variables) if key in OPTION_KEYS}
    return variables, options


def _place_media(turns: list[WrittenTurn], listed: dict[str, list[Json]]) -> list[Place]:
    """Puts a place into the turns for each mark, and for listed files that have none. Returns them all, in order."""
    any_listed = any(listed.values())
    # Typed parts say where the media go, so their text is only text, unless listed files have no other place.
    in_all_text = any_listed and not any(place.is_open for place in _places(turns))
    for turn in turns:
        if turn.role in ("user", "tool") and (in_all_text or not turn.is_typed):
            turn.parts = [piece for part in turn.parts for piece in _split_at_marks(part)]
    places = _places(turns)
    if not any_listed:
        return places
    marked = [place.kind for place in places if place.is_open]
    listed["video"] = as_videos(listed["video"], marked.count("video"))
    has_marks = {"image": "image" in marked, "video": "video" in marked or (bool(marked) and not listed["image"])}
    if unmarked := [Place(kind, {}) for kind in KINDS if not has_marks[kind] for _ in listed[kind]]:
        _first_question(turns, len(marked) < len(places)).parts[:0] = unmarked
    return _places(turns)


def _first_question(turns: list[WrittenTurn], names_files: bool) -> WrittenTurn:
    """Where files without a placeholder go, as in ms-swift and InternVL, if nothing says that they belong elsewhere."""
    marks = (
        (_MARK if turn.role == "assistant" else _FOREIGN_MARK).search(part)  # an answer may be a page of HTML
        for turn in turns
        for part in turn.parts
        if isinstance(part, str)
    )
    mark = next(filter(None, marks), None)
    question = next((turn for turn in turns if turn.role == "user"), None)
    if mark or names_files or question is None:
        beside = (
            f" beside {mark[0].strip()[:40]}" if mark else " beside others that the turns name" if names_files else ""
        )
        raise DHPError(f"listed files have no place{beside}: give each one <image> or <video> in a user's turn")
    return question


def _places(turns: list[WrittenTurn]) -> list[Place]:
    return [part for turn in turns for part in turn.parts if not isinstance(part, str)]


def _split_at_marks(part: str | Place) -> list[str | Place]:
    if not isinstance(part, str) or "<" not in part:
        return [part]
    first, *rest = _MARK.split(part)
    pieces: list[str | Place] = [first]
    for kind, path, text in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        pieces += [Place(kind, {}) if kind else Place("image", {"path": path.strip()}), text]
    return [piece for piece in pieces if piece]
