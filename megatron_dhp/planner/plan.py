"""A plan is a value: which ranks run which samples, in each micro-batch of a step."""

import hashlib
import json
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise

from typing_extensions import Self

from megatron_dhp.config.values import Count, Switch, Whole, brief, convert, field_kinds
from megatron_dhp.errors import DHPError
from megatron_dhp.planner.sizes import SampleSize, Sizes, UnitSize


@dataclass(frozen=True, slots=True)
class Prefix:
    """The rows with which a family of samples all begin. It holds whole frames, and no row with a loss."""

    samples: tuple[Whole, ...]
    tokens: Count
    vision_tokens: Whole = 0
    patches: Whole = 0

    @property
    def saved_tokens(self) -> int:
        return self.tokens * (len(self.samples) - 1)

    def family_size(self, members: Sequence[SampleSize]) -> UnitSize:
        """From the sizes of its whole samples."""
        shared = (self.tokens, self.vision_tokens, self.patches, 0)
        repeats = len(members) - 1
        counts = [sum(column) - repeats * own for *column, own in zip(*members, shared, strict=True)]
        squares = sum(member.tokens**2 for member in members) - repeats * self.tokens**2
        return UnitSize.summed(counts, 1 + len(members), squares / counts[0] ** 2)


def pack_of(sizes: Sizes, samples: Sequence[int], prefixes: Sequence[Prefix]) -> list[SampleSize]:
    """What these samples of a step bring to a group: a size for each family, and one for each other sample."""
    shared = {sample for prefix in prefixes for sample in prefix.samples}
    families = [prefix.family_size([SampleSize.of(sizes[n]) for n in prefix.samples]) for prefix in prefixes]
    return [*families, *(SampleSize.of(sizes[sample]) for sample in samples if sample not in shared)]


@dataclass(frozen=True, slots=True)
class Group:
    """Ranks that share a pack. Consecutive sets of `a2a` ranks exchange heads, and a ring runs across the sets."""

    ranks: tuple[Whole, ...]
    samples: tuple[Whole, ...]  # places in the step's global batch, in the order of the pack
    a2a: Count = 1
    recompute: Whole = 0  # layers of the whole model; a chunk of n layers recomputes its first ceil(n x that share)
    one_exchange: Switch = False  # the ring's members swap all their keys at once, not step by step
    prefixes: tuple[Prefix, ...] = ()  # each is computed once for its samples

    def __post_init__(self) -> None:
        # A step builds thousands of groups, so they skip the converter.
        object.__setattr__(self, "ranks", _indices("ranks", self.ranks))
        object.__setattr__(self, "samples", _indices("samples", self.samples))
        if type(self.a2a) is not int or self.a2a < 1 or len(self.ranks) % self.a2a:
            raise DHPError(f"a group of {len(self.ranks)} ranks has the a2a size {self.a2a!r}; use a divisor")
        if type(self.recompute) is not int or self.recompute < 0:
            raise DHPError(f"a group's recompute is {self.recompute!r}; give a number of layers, from 0 up")
        if type(self.one_exchange) is not bool:
            raise DHPError(f"a group's one_exchange is {self.one_exchange!r}; give true or false")
        if self.prefixes:
            shared = [sample for prefix in self.prefixes for sample in prefix.samples]
            if len(set(shared) & set(self.samples)) < len(shared) or min(len(p.samples) for p in self.prefixes) < 2:
                raise DHPError(
                    f"a group of the samples {brief(self.samples)} has prefixes for {brief(shared)}; give each prefix "
                    "two or more of the group's samples, and no sample two prefixes"
                )

    def pack(self, sizes: Sizes) -> list[SampleSize]:
        """`sizes` are those of the whole step."""
        return pack_of(sizes, self.samples, self.prefixes)

    @property
    def saved_tokens(self) -> int:
        return sum(prefix.saved_tokens for prefix in self.prefixes)

    @property
    def degree(self) -> int:
        return len(self.ranks)

    @property
    def ring(self) -> int:
        return len(self.ranks) // self.a2a

    def to_json(self) -> dict[str, object]:
        document: dict[str, object] = {"ranks": list(self.ranks), "a2a": self.a2a, "samples": list(self.samples)}
        if self.recompute:
            document["recompute"] = self.recompute
        if self.one_exchange:
            document["one_exchange"] = True
        if self.prefixes:
            document["prefixes"] = [asdict(prefix) | {"samples": list(prefix.samples)} for prefix in self.prefixes]
        return document

    @classmethod
    def from_json(cls, document: object) -> Self:
        """Reads `to_json`'s form. Other keys are ignored: a run's log adds its own."""
        fields = convert(dict[str, object], document, "a group")
        return convert(cls, {key: fields[key] for key in field_kinds(cls) if key in fields}, "a group")


@dataclass(frozen=True, slots=True)
class Plan:
    """The groups of a micro-batch share no rank, and a rank that is in none is idle. Each sample is in one group."""

    micro_batches: tuple[tuple[Group, ...], ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "micro_batches", tuple(tuple(groups) for groups in self.micro_batches))
        if not self.micro_batches or not all(self.micro_batches):
            raise DHPError("a plan needs at least one micro-batch, and at least one group in each")
        for number, groups in enumerate(self.micro_batches):
            if (rank := _repeated([rank for group in groups for rank in group.ranks])) is not None:
                raise DHPError(f"rank {rank} is in two groups of micro-batch {number}; a rank runs one at a time")
        if (sample := _repeated([sample for group in self.groups() for sample in group.samples])) is not None:
            raise DHPError(f"sample {sample} is in two groups; a plan places each sample once")

    def groups(self) -> list[Group]:
        return [group for groups in self.micro_batches for group in groups]

    @property
    def saved_tokens(self) -> int:
        """The tokens that are not computed, because another sample's prefix stands for them."""
        return sum(group.saved_tokens for group in self.groups())

    def group_of(self, rank: int, micro_batch: int) -> Group | None:
        """The rank's group in this micro-batch; None where it is idle."""
        return next((group for group in self.micro_batches[micro_batch] if rank in group.ranks), None)

    def recompute_in(self, micro_batch: int) -> int:
        """The most layers that a group of this micro-batch recomputes. Under `lock_step` idle ranks do the same."""
        return max(group.recompute for group in self.micro_batches[micro_batch])

    def digest(self) -> str:
        """A short hash, by which ranks compare their plans."""
        return hashlib.sha256(json.dumps(self.to_json()).encode()).hexdigest()[:16]

    def to_json(self) -> list[list[dict[str, object]]]:
        """The value of "micro_batches" in a plans file or a run's log."""
        return [[group.to_json() for group in groups] for groups in self.micro_batches]

    @classmethod
    def from_json(cls, document: object) -> Self:
        """Takes the list of micro-batches, or a step that has it under "micro_batches"."""
        batches = document.get("micro_batches") if isinstance(document, Mapping) else document
        listed = convert(list[list[dict[str, object]]], batches, "micro_batches")
        return cls(tuple(tuple(map(Group.from_json, groups)) for groups in listed))


def _indices(name: str, values: Iterable[int]) -> tuple[int, ...]:
    try:
        indices = tuple(map(operator.index, values))
    except TypeError:
        indices = ()
    if not indices or min(indices) < 0 or len(set(indices)) != len(indices):
        raise DHPError(f"a group's {name} are {brief(values)}; give one or more different whole numbers, from 0 up")
    return indices


def _repeated(values: list[int]) -> int | None:
    if len(set(values)) == len(values):
        return None
    return next(value for value, following in pairwise(sorted(values)) if value == following)
