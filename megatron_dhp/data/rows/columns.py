"""--columns: other names for the keys of a row."""

import difflib
import re
from typing import TypeAlias

from megatron_dhp.data.conversation import Json
from megatron_dhp.data.rows.layouts import MEDIA_KEYS, SYSTEM_KEYS, TURNS_KEYS
from megatron_dhp.data.rows.media import OPTION_KEYS
from megatron_dhp.data.rows.values import Fields, fields_of, is_blank, unquoted
from megatron_dhp.errors import DHPError

Columns: TypeAlias = tuple[tuple[str, str], ...]  # their name and ours, which is empty for a column to leave out

# The key under which a table's row has the names of its classes, which its own columns hold as numbers.
CLASS_NAMES = "(class names)"

_TARGETS = (
    *("query", "response", "instruction", "input", "output", "prompt", "completion", "question", "history", "text"),
    *("chosen", "rejected", "rejected_response", "rejected_messages", "rejected_images", "rejected_videos"),
    *("rejected_tools", "tools", "chat_template_kwargs", *TURNS_KEYS, *SYSTEM_KEYS, *sorted(MEDIA_KEYS)),
)


def parse_columns(text: str | None) -> Columns:
    """From THEIRS=OURS with commas between, or from ms-swift's JSON object, in which "_" leaves a column out."""
    if text is None:
        return ()
    if text.lstrip().startswith("{"):
        written = [[theirs, str(ours or "")] for theirs, ours in unquoted(text, "--columns").items()]
    else:
        written = [re.split("[=:]", entry, maxsplit=1) for entry in re.split("[,;]", text) if entry.strip()]
    columns: dict[str, str] = {}
    for entry in written:
        if len(entry) != 2 or not entry[0].strip():
            raise DHPError(f"--columns has {entry[0][:60]!r}: write THEIRS=OURS, as in caption=response,photo=image")
        theirs, ours = entry[0].strip().lower(), entry[1].strip().lower().strip("_")
        if ours and ours not in _TARGETS and ours not in OPTION_KEYS:
            (near,) = difflib.get_close_matches(ours, _TARGETS, 1, cutoff=0)
            raise DHPError(
                f"--columns {theirs}={ours[:60]}: the second name must be a key of a row, such as {near}. To leave "
                f"the column out, write {theirs}="
            )
        if theirs in columns or (ours and ours not in MEDIA_KEYS and ours in columns.values()):
            raise DHPError(f"--columns names {theirs if theirs in columns else ours} twice: keep one")
        columns[theirs] = ours
    return tuple(columns.items())


def renamed(record: Fields, columns: Columns) -> Fields:
    """A column replaces the one whose name it takes. Several that become images or videos are joined, in order."""
    row = fields_of(record)
    names = row[CLASS_NAMES] if isinstance(row.get(CLASS_NAMES), dict) else {}
    taken = [(ours, names.get(theirs, row.pop(theirs))) for theirs, ours in columns if theirs in row]
    given: Fields = {}
    for ours, value in taken:
        if ours in given:
            given[ours] = [*_as_list(given[ours]), *_as_list(value)]
        elif ours:
            given[ours] = value
    return row | given


def _as_list(value: Json) -> list[Json]:
    return value if isinstance(value, list) else [] if is_blank(value) else [value]
