"""The sequences that a loader gave. One may hold several documents, each of which is a sample to the planner."""

from collections.abc import Sequence

import numpy as np

from megatron_dhp.planner import SizeTable


class Sequences:
    """Those of one step. `continues` says of each sample whether it is a later document of the sequence before."""

    def __init__(self, samples: SizeTable, continues: Sequence[bool] = ()) -> None:
        begins = np.ones(len(samples), bool)
        begins[1 : len(continues)] = np.logical_not(continues[1:])
        self.first_samples = np.flatnonzero(begins)
        self.sizes = SizeTable(np.add.reduceat(samples.array, self.first_samples))
        self._of_sample = np.cumsum(begins) - 1

    def __len__(self) -> int:
        return len(self.first_samples)

    def in_pack(self, samples: Sequence[int], sample_of_row: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's sequence among those of a pack's samples, from 1, and their tokens. Number 0 is the padding."""
        present = np.unique(self._of_sample[list(samples)])
        of_row = np.where(sample_of_row < 0, 0, 1 + np.searchsorted(present, self._of_sample[sample_of_row]))
        return of_row, np.append(1, self.sizes.tokens[present])
