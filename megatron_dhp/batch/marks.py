"""Where a sample's prefix may end, with a digest of all that comes before, by which samples are compared."""

import hashlib
from collections.abc import Callable, Sequence

import numpy as np

from megatron_dhp.batch.packing import Columns
from megatron_dhp.batch.sample import Frame
from megatron_dhp.planner.prefixes import Marks, shortest_prefix

# Beside the ends of frames and of the prompt, marks lie on a grid that loses at most 1/64 of a long prefix.
_MARKS_FOR_A_DOUBLING, _FINEST_GRID = 64, 4
_DIGEST_BYTES = 32


def shareable_rows(columns: Columns) -> int:
    """Those before the first with a loss. The last row is always the sample's own."""
    carries_loss: np.ndarray = columns["loss_mask"] != 0
    return int(carries_loss.argmax()) if carries_loss.any() else len(carries_loss) - 1


def marks_of(columns: Columns, frames: Sequence[Frame], identity: Callable[[int], bytes]) -> Marks:
    """`identity` gives bytes for a frame's number, which are equal only for equal pixels."""
    rows = shareable_rows(columns)
    table = np.hstack([_bytes_by_row(columns[name][..., :rows]) for name in sorted(columns)])
    waiting = sorted(range(len(frames)), key=lambda number: (frames[number].start, number), reverse=True)
    text, media, hashed, vision_tokens, patches = hashlib.sha256(), bytes(_DIGEST_BYTES), 0, 0, 0
    digests: list[bytes] = []
    sizes: list[tuple[int, int, int]] = []
    for place in _places(rows, frames):
        while waiting and (frame := frames[waiting[-1]]).start < place:
            media = hashlib.sha256(media + repr(frame).encode() + identity(waiting.pop())).digest()
            vision_tokens, patches = vision_tokens + frame.tokens, patches + frame.patches
        text.update(table[hashed:place].tobytes())
        hashed = place
        digests.append(hashlib.sha256(text.digest() + media).digest())
        sizes.append((place, vision_tokens, patches))
    joined = np.frombuffer(b"".join(digests), np.uint8)
    return Marks(joined.reshape(-1, _DIGEST_BYTES), np.array(sizes, np.int64).reshape(-1, 3))


def _bytes_by_row(column: np.ndarray) -> np.ndarray:
    width = int(np.prod(column.shape[:-1]))
    return column.reshape(width, column.shape[-1]).T.copy().view(np.uint8)


def _places(rows: int, frames: Sequence[Frame]) -> list[int]:
    """They depend only on what comes before them, but for the last. None lies inside a frame."""
    may_end: np.ndarray = np.zeros(rows + 1, bool)
    first, step = 0, _FINEST_GRID
    while first <= rows:
        stop = 2 * _MARKS_FOR_A_DOUBLING * step
        may_end[first:stop:step] = True
        first, step = stop, 2 * step
    may_end[[rows, *(end for frame in frames if (end := frame.start + frame.tokens) <= rows)]] = True
    for frame in frames:
        may_end[frame.start + 1 : frame.start + frame.tokens] = False
    may_end[: shortest_prefix(0)] = False
    return np.flatnonzero(may_end).tolist()
