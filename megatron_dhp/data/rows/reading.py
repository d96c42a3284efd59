"""From a manifest's record to the samples that it stands for, as the settings ask."""

import hashlib
import json
from reprlib import repr as brief
from typing import NamedTuple

from megatron_dhp.data.conversation import IMAGE_SUFFIXES, Conversation, Json
from megatron_dhp.data.rows.columns import Columns, renamed
from megatron_dhp.data.rows.embedded import BYTES, holds_media
from megatron_dhp.data.rows.layouts import MEDIA_KEYS, TURNS_KEYS, read_conversation
from megatron_dhp.data.rows.pairs import read_pair
from megatron_dhp.data.rows.values import Fields, fields_of, is_blank
from megatron_dhp.errors import DHPError

_QUESTION_KEYS = (*TURNS_KEYS, "query", "question", "prompt", "instruction")


class Reading(NamedTuple):
    """How the rows of one manifest are read."""

    most_tiles: int | None = None  # for the images of a row together, as a meta file sets it
    pairs: bool = False
    columns: Columns = ()
    prompt: str | None = None
    names_files: bool = False  # "file_name" is a row's medium, as in the metadata of an image or video folder

    @property
    def sides(self) -> int:
        """The samples of each row."""
        return 2 if self.pairs else 1

    @property
    def digest(self) -> str:
        """Of the flags among these. Empty under the defaults, which indexes and checkpoints have always had."""
        flags = [self.pairs, self.columns, self.prompt]
        return hashlib.sha256(json.dumps(flags).encode()).hexdigest()[:8] if any(flags) else ""

    def samples(self, record: Json, has_bytes: bool = False) -> list[Conversation]:
        """`has_bytes` asks to look for a table's bytes in the text, which once for each row is enough."""
        if not isinstance(record, dict):
            raise DHPError(f"a sample must be a JSON object, not {brief(record)}")
        row = renamed(record, self.columns) if self.columns else fields_of(record)
        if self.names_files and isinstance(name := row.get("file_name"), str):
            is_picture = name.lower().endswith((*IMAGE_SUFFIXES, ".gif"))
            row |= {} if any(row.get(key) for key in MEDIA_KEYS) else {"image" if is_picture else "video": name}
        if self.prompt and all(is_blank(row.get(key)) for key in _QUESTION_KEYS):
            row["instruction" if "output" in row or not is_blank(row.get("input")) else "query"] = self.prompt
        samples = read_pair(row, self.most_tiles) if self.pairs else [read_conversation(row, self.most_tiles)]
        if len(row) > 1:
            _refuse_unshown_media(row, samples[0])
        for sample in samples if has_bytes else ():
            _refuse_bytes_as_text(sample)
        return samples

    def names_in(self, record: Json) -> list[str]:
        """The names on either side of --columns that the record has."""
        keys = {key.strip().lower() for key in record} if self.columns and isinstance(record, dict) else ()
        return [name for names in self.columns for name in names if name in keys]


def _refuse_unshown_media(row: Fields, sample: Conversation) -> None:
    key = next((key for key, value in row.items() if key not in TURNS_KEYS and holds_media(value)), None)
    if key and not sample.media:
        raise DHPError(
            f'"{key[:40]}" holds a picture that would not be shown: pass --columns {key[:40]}=image (or =video), '
            f"or leave it out with --columns {key[:40]}="
        )


def _refuse_bytes_as_text(sample: Conversation) -> None:
    for text in (sample.context, sample.document, *(part for turn in sample.turns for part in turn.parts)):
        if isinstance(text, str) and BYTES in text:
            raise DHPError("the sample has bytes where text belongs: store that column as strings")
