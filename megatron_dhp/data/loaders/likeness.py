"""Finds the samples of a step that begin alike, though they lie on different ranks.

Each sample's header carries a few cheap checksums. Only where those collide are all its rows and pixels hashed.
"""

import hashlib
import zlib
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np
import torch

from megatron_dhp.batch.marks import marks_of, shareable_rows
from megatron_dhp.data.loaders.adapters import LoadedSample
from megatron_dhp.data.loaders.thread import ReadAheadThread
from megatron_dhp.errors import DHPError, describe_failure
from megatron_dhp.planner.prefixes import Marks, shortest_prefix

# (rows, their checksum) for each power of two that a prefix worth sharing may be rounded down to.
Opening: TypeAlias = tuple[tuple[int, int], ...]
_Hashed: TypeAlias = dict[Hashable, tuple[torch.Tensor, bytes]]  # frames and their digests, by memory
_GLANCED_VALUES = 1021  # of the first frame


def opening_of(sample: LoadedSample) -> Opening:
    tokens, most = sample.columns["tokens"], shareable_rows(sample.columns)
    if (least := shortest_prefix(len(tokens))) > most:
        return ()
    glance, start = b"", most
    if sample.frames:
        start, first = min((frame.start, number) for number, frame in enumerate(sample.frames))
        values = torch.as_tensor(sample.pixels[first]).reshape(-1)
        glance = _bytes_of(values[:: 1 + len(values) // _GLANCED_VALUES]).tobytes()
    lengths = (1 << power for power in range(least.bit_length() - 1, most.bit_length()))
    return tuple((rows, zlib.crc32(tokens[:rows].tobytes() + (glance if start < rows else b""))) for rows in lengths)


def gather_marks(
    thread: ReadAheadThread, openings: Sequence[Opening], held: Mapping[int, LoadedSample]
) -> dict[int, Marks]:
    """Those of the step's samples that may begin like another. It communicates only if there are some."""
    counts = Counter(entry for opening in openings for entry in opening)
    if not (alike := {number for number, opening in enumerate(openings) if any(counts[each] > 1 for each in opening)}):
        return {}
    known: _Hashed = {}
    found: dict[int, Marks] | str
    try:
        found = {
            number: marks_of(sample.columns, sample.frames, partial(_identity, sample, known))
            for number, sample in held.items()
            if number in alike
        }
    except Exception as error:
        found = describe_failure(error)
    marks: dict[int, Marks] = {}
    for told in thread.gather(found):
        if isinstance(told, str):
            raise DHPError(told)
        marks |= told
    return marks


def _identity(sample: LoadedSample, known: _Hashed, frame: int) -> bytes:
    """The answers to one prompt often hold the very same memory, which is then hashed once."""
    pixels = torch.as_tensor(sample.pixels[frame])
    form = f"{pixels.dtype} {list(pixels.shape)}"
    memory = (pixels.device, pixels.data_ptr(), pixels.stride(), form)
    if memory not in known:
        # The tensor is kept: one that is made on demand would be freed, and another would get its address.
        known[memory] = pixels, form.encode() + hashlib.sha256(_bytes_of(pixels).data).digest()
    return known[memory][1]


def _bytes_of(values: torch.Tensor) -> np.ndarray:
    dense = values.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
    return dense.view(torch.uint8).numpy()
