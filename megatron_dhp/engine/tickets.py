"""What a host's data iterator yields under DHP: places in a split's stream, in place of samples.

The host then counts, skips and replays them as it would samples. They are plain values, since Megatron's rerun
state machine stores them in checkpoints.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from megatron_dhp.errors import DHPError


@dataclass(frozen=True)
class TicketLoader:
    split: str
    start: int
    samples_per_ticket: int  # what the host takes one micro-batch to be, over all data-parallel ranks

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for start in itertools.count(self.start, self.samples_per_ticket):
            yield {"dhp_split": self.split, "start": start, "count": self.samples_per_ticket}


def draw_tickets(data_iterator: Any, number: int) -> tuple[str, int, int]:
    """The split, start and count of the next `number` tickets. Under virtual PP each model chunk has an iterator."""
    iterators = data_iterator if isinstance(data_iterator, list) else [data_iterator]
    drawn = [[next(iterator) for _ in range(number)] for iterator in iterators if iterator is not None]
    first = drawn[0][0] if drawn else None
    if not isinstance(first, dict) or "dhp_split" not in first:
        raise DHPError(
            f"--dhp is on, but the data iterator yields {type(first).__name__} and not DHP's places in the data: "
            "its loader was built around DHP's hooks. Let the host build the loader from your dataset."
        )
    return first["dhp_split"], first["start"], sum(ticket["count"] for ticket in drawn[0])
