"""From a manifest's record to the samples that it stands for, as the settings ask."""

import hashlib
import json
from reprlib import repr as brief
from typing import NamedTuple

from megatron_dhp.data.conversation import Conversation, Json
from megatron_dhp.data.rows.layouts import read_conversation
from megatron_dhp.data.rows.pairs import read_pair
from megatron_dhp.data.rows.values import fields_of
from megatron_dhp.errors import DHPError


class Reading(NamedTuple):
    """How the rows of one manifest are read."""

    most_tiles: int | None = None  # for the images of a row together, as a meta file sets it
    pairs: bool = False

    @property
    def sides(self) -> int:
        """The samples of each row."""
        return 2 if self.pairs else 1

    @property
    def digest(self) -> str:
        """Of what changes a row's text. Empty under the defaults, which indexes and checkpoints have always had."""
        given = {key: value for key, value in self._asdict().items() if value and key != "most_tiles"}
        return hashlib.sha256(json.dumps(given).encode()).hexdigest()[:8] if given else ""

    def samples(self, record: Json) -> list[Conversation]:
        if not isinstance(record, dict):
            raise DHPError(f"a sample must be a JSON object, not {brief(record)}")
        if self.pairs:
            return read_pair(fields_of(record), self.most_tiles)
        return [read_conversation(record, self.most_tiles)]
