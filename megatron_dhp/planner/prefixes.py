"""Which samples of a step share which prefix, given where each could be cut."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from megatron_dhp.planner.plan import Prefix

# A prefix under either limit, such as a chat template's first words, saves about what its own kernel call costs.
_FEWEST_TOKENS, _MOST_TIMES_LONGER = 32, 16


class Marks(NamedTuple):
    """The places at which a sample's prefix may end, in rising order. Samples that begin alike have the same ones."""

    digests: np.ndarray  # uint8 [marks, bytes]: of all rows and frames before the place
    sizes: np.ndarray  # int64 [marks, 3]: their tokens, vision tokens and patches

    def in_common(self, other: "Marks") -> int:
        count = min(len(self.digests), len(other.digests))
        differ = (self.digests[:count] != other.digests[:count]).any(axis=1)
        return int(differ.argmax()) if differ.any() else count


def shortest_prefix(tokens: int) -> int:
    """The fewest tokens that are worth sharing, in a sample of so many."""
    return max(_FEWEST_TOKENS, tokens // _MOST_TIMES_LONGER)


@dataclass
class _Subtree:
    """Samples that agree up to some mark, with the best prefixes for them alone."""

    samples: list[int]
    longest: int
    prefixes: list[Prefix] = field(default_factory=list)


class PrefixTree:
    """The samples that have marks, as a tree of their common beginnings."""

    def __init__(self, marks: Mapping[int, Marks], tokens: Sequence[int]) -> None:
        self._marks, self._tokens = marks, tokens
        order = sorted(marks, key=lambda sample: (marks[sample].digests.tobytes(), sample))
        self.place = {sample: place for place, sample in enumerate(order)}  # relatives are neighbours

    def prefixes(self, samples: Sequence[int]) -> list[Prefix]:
        """Those that save most among these samples, where each has one prefix at most."""
        order = sorted((sample for sample in samples if sample in self.place), key=self.place.__getitem__)
        depths = [self._marks[left].in_common(self._marks[right]) for left, right in pairwise(order)]
        forks: list[tuple[int, list[_Subtree]]] = [(0, [])]  # on the way from the root: depth, and finished children
        for sample, depth in zip(order, [*depths, 0], strict=False):
            subtree = _Subtree([sample], self._tokens[sample])
            while forks[-1][0] > depth:
                deeper, children = forks.pop()
                subtree = self._joined(deeper, [*children, subtree])
            if forks[-1][0] < depth:
                forks.append((depth, []))
            forks[-1][1].append(subtree)
        return [prefix for subtree in forks[0][1] for prefix in subtree.prefixes]

    def _joined(self, depth: int, children: Sequence[_Subtree]) -> _Subtree:
        """A child gives up its own, longer prefixes where the common one saves more."""
        tokens, vision_tokens, patches = self._marks[children[0].samples[0]].sizes[depth - 1].tolist()
        members: list[int] = []
        kept: list[Prefix] = []
        for child in children:
            if tokens >= shortest_prefix(child.longest) and len(child.samples) * (tokens + patches) > _saving(
                child.prefixes
            ):
                members += child.samples
            else:
                kept += child.prefixes
        prefixes = [prefix for child in children for prefix in child.prefixes]
        if len(members) > 1:
            prefixes = max(
                prefixes, [*kept, Prefix(tuple(sorted(members)), tokens, vision_tokens, patches)], key=_saving
            )
        samples = [sample for child in children for sample in child.samples]
        return _Subtree(samples, max(child.longest for child in children), prefixes)


def _saving(prefixes: Sequence[Prefix]) -> int:
    return sum((len(prefix.samples) - 1) * (prefix.tokens + prefix.patches) for prefix in prefixes)
