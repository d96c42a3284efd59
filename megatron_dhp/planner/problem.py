"""Everything about a run that a plan depends on, apart from the step's samples."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from typing_extensions import Self

from megatron_dhp.errors import DHPError
from megatron_dhp.planner.checks import fields_from_json, whole_number
from megatron_dhp.planner.cost import CostModel
from megatron_dhp.planner.memory import rank_load, sample_loads
from megatron_dhp.planner.sizes import SizeTable

FORMAT_VERSION = 1
LARGEST_POOL = 65536

_COUNTS = (
    "ranks",
    "max_tokens_per_rank",
    "kv_heads",
    "pipeline_stages",
    "virtual_stages",
    "micro_batch_multiple",
    "pack_multiple",
)
_OPTIONAL_COUNTS = ("max_a2a", "fixed_a2a", "static_degree")


@dataclass(frozen=True, kw_only=True)
class Problem:
    """A pool of ranks, the rules that its groups must keep, and what their work costs."""

    ranks: int  # the DP x CP pool of one pipeline stage
    max_tokens_per_rank: int  # in one micro-batch, with padding and the charge for patches
    kv_heads: int  # of one TP rank
    cost: CostModel
    node_of: tuple[int, ...] = ()  # the node of each rank; left out, they share one
    pipeline_stages: int = 1
    virtual_stages: int = 1  # model chunks on each stage
    micro_batch_multiple: int = 1
    lock_step: bool = False  # all ranks meet in collectives in every micro-batch, as under expert parallelism
    sync_ends: bool = False  # all ranks run the first and the last micro-batch
    pack_multiple: int = 1  # a rank's rows are padded to it
    max_a2a: int | None = None
    fixed_a2a: int | None = None  # the a2a size of every group of more than one rank
    static_degree: int | None = None  # for the static solver; None takes the best that fits

    def __post_init__(self) -> None:
        for name in _COUNTS + _OPTIONAL_COUNTS:
            if name in _COUNTS or getattr(self, name) is not None:
                object.__setattr__(self, name, whole_number(name, getattr(self, name)))
        for name in ("lock_step", "sync_ends"):
            if not isinstance(getattr(self, name), bool):
                raise DHPError(f"{name} is {getattr(self, name)!r}; give true or false")
        check_pool(self.ranks)
        if not isinstance(self.node_of, Iterable) or isinstance(self.node_of, str):
            raise DHPError(f"node_of is {self.node_of!r}; give a list with the node of each rank")
        nodes = tuple(whole_number("an entry of node_of", node, least=0) for node in self.node_of)
        if nodes and len(nodes) != self.ranks:
            raise DHPError(f"node_of has {len(nodes)} entries; give one for each of the {self.ranks} ranks")
        object.__setattr__(self, "node_of", nodes or (0,) * self.ranks)
        if self.pack_multiple > self.max_tokens_per_rank:
            raise DHPError(
                f"max_tokens_per_rank is {self.max_tokens_per_rank}, but packs are padded to a multiple of "
                f"{self.pack_multiple}; raise it"
            )
        if self.virtual_stages > 1 and self.micro_batch_multiple < self.pipeline_stages:
            raise DHPError(
                f"micro_batch_multiple is {self.micro_batch_multiple}, too few to interleave virtual stages; "
                f"set it to pipeline_stages ({self.pipeline_stages}) or more"
            )
        self._check_shapes()

    def _check_shapes(self) -> None:
        if (a2a := self.fixed_a2a) is not None:
            if self.kv_heads % a2a:
                raise DHPError(
                    f"the a2a size {a2a} does not divide a TP rank's {self.kv_heads} KV heads; use a divisor"
                )
            if a2a > self.ranks:
                raise DHPError(f"the a2a size {a2a} is larger than the pool of {self.ranks} ranks; lower it")
            if self.max_a2a is not None and a2a > self.max_a2a:
                raise DHPError(f"the a2a size {a2a} is over its upper bound of {self.max_a2a}; change one of them")
        if (degree := self.static_degree) is not None:
            if degree > self.ranks:
                raise DHPError(f"the static degree {degree} is larger than the pool of {self.ranks} ranks; lower it")
            if not self.a2a_sizes(degree):
                raise DHPError(
                    f"the static degree {degree} is not a multiple of the a2a size {a2a}; change one of them"
                )

    def a2a_sizes(self, degree: int) -> list[int]:
        """The a2a sizes that a group of `degree` ranks may have; none if there may be no such group."""
        if degree == 1:
            return [1]
        if self.fixed_a2a is not None:
            return [] if degree % self.fixed_a2a else [self.fixed_a2a]
        largest = min(degree, self.kv_heads, self.max_a2a or degree)
        return [a2a for a2a in range(1, largest + 1) if degree % a2a == 0 and self.kv_heads % a2a == 0]

    def degrees(self) -> list[int]:
        """The sizes that a group may have, in rising order."""
        unit = self.fixed_a2a or 1
        return [1, *range(max(unit, 2), self.ranks + 1, unit)]

    def allowed_shapes(self) -> list[tuple[int, int]]:
        """Every (a2a, ring) that a plan may use, by rising degree."""
        return [(a2a, degree // a2a) for degree in self.degrees() for a2a in self.a2a_sizes(degree)]

    def load(self, pack: Iterable[Sequence[int]], degree: int) -> int:
        """What a pack of sample sizes takes of each rank's budget, in a group of `degree` ranks."""
        return rank_load(pack, degree, tokens_per_patch=self.cost.tokens_per_patch, pack_multiple=self.pack_multiple)

    def loads_alone(self, sizes: SizeTable, degree: int) -> np.ndarray:
        """The `load` of each sample, alone in its pack."""
        charge = self.cost.tokens_per_patch
        return sample_loads(sizes, degree, tokens_per_patch=charge, pack_multiple=self.pack_multiple)

    def min_degree(self, size: Sequence[int]) -> int | None:
        """The smallest group that holds the sample; None if the pool does not."""
        if self.load([size], 1) <= self.max_tokens_per_rank:
            return 1
        return next((d for d in self.degrees() if self.load([size], d) <= self.max_tokens_per_rank), None)

    def fits(self, size: Sequence[int]) -> bool:
        return self.min_degree(size) is not None

    def holds(self, sizes: SizeTable) -> np.ndarray:
        """Whether each sample `fits`. Among groups of several ranks the widest has the least load."""
        loads = np.minimum(self.loads_alone(sizes, 1), self.loads_alone(sizes, self.degrees()[-1]))
        return loads <= self.max_tokens_per_rank

    def longest_sample(self) -> int:
        """The tokens of the longest sample without patches that the pool holds."""
        rows = self.max_tokens_per_rank // self.pack_multiple * self.pack_multiple
        return max(rows, rows // 2 * 2 * self.degrees()[-1])

    def to_json(self) -> dict[str, Any]:
        return {"version": FORMAT_VERSION, **dataclasses.asdict(self), "node_of": list(self.node_of)}

    @classmethod
    def from_json(cls, document: Any) -> Self:
        """Reads `to_json`'s form. `ranks_per_node` may stand for `node_of`, and the version may be left out."""
        if not isinstance(document, Mapping):
            raise DHPError(f"the problem must be an object of keys and values, not {type(document).__name__}")
        rest = dict(document)
        if (version := rest.pop("version", FORMAT_VERSION)) != FORMAT_VERSION:
            raise DHPError(f"the problem has version {version!r}, and this release reads 1; upgrade megatron-dhp")
        per_node = rest.pop("ranks_per_node", None)
        fields = fields_from_json(cls, "the problem", rest)
        if per_node is not None:
            if "node_of" in fields:
                raise DHPError("the problem has both ranks_per_node and node_of; keep one")
            fields["node_of"] = even_nodes(fields["ranks"], per_node)
        return cls(**{**fields, "cost": CostModel.from_json(fields["cost"])})


def even_nodes(ranks: int, ranks_per_node: int) -> tuple[int, ...]:
    """`node_of` for nodes that are filled one after another."""
    ranks, ranks_per_node = whole_number("ranks", ranks), whole_number("ranks_per_node", ranks_per_node)
    check_pool(ranks)
    return tuple(rank // ranks_per_node for rank in range(ranks))


def check_pool(ranks: int) -> None:
    if ranks > LARGEST_POOL:
        raise DHPError(f"ranks is {ranks}; the planner takes pools of up to {LARGEST_POOL}")
