"""Everything about a run that a plan depends on, apart from the step's samples."""

import dataclasses
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from typing_extensions import Self

from megatron_dhp.config.values import LARGEST_COUNT, Between, Count, Switch, Whole, check_fields, convert
from megatron_dhp.errors import DHPError
from megatron_dhp.planner.cost import CostModel
from megatron_dhp.planner.load import rank_load, sample_loads
from megatron_dhp.planner.sizes import SampleSize, SizeTable

FORMAT_VERSION = 1
# The limits lie well above any cluster, and keep the planner's own time and memory in bounds.
MOST_RANKS, _MOST_RANKS_IN_A_NODE, _MOST_CHUNKS = 65536, 1024, 1024
_MOST_DEVICES = 2**20  # ranks x pipeline stages
_MOST_IN_A_WAVE = 2**16  # micro_batch_multiple x model chunks
MOST_PASSES = 2**26  # in a step: micro-batches x model chunks x ranks

_Ranks = Annotated[int, Between(1, MOST_RANKS)]
_Small = Annotated[int, Between(1, 1024)]
_Layers = Annotated[int, Between(0, 2**16)]


@dataclass(frozen=True, kw_only=True)
class Problem:
    """A pool of ranks, the rules that its groups must keep, and what their work costs."""

    ranks: _Ranks  # the DP x CP pool of one pipeline stage
    max_tokens_per_rank: Count  # in one micro-batch, with padding and the charge for patches; nothing recomputed
    kv_heads: _Small  # of one TP rank
    cost: CostModel
    node_of: tuple[Whole, ...] = ()  # the node of each rank; left out, they share one
    pipeline_stages: _Small = 1
    virtual_stages: _Small = 1  # model chunks on each stage
    micro_batch_multiple: _Small = 1
    lock_step: Switch = False  # all ranks meet in collectives in every micro-batch, as under expert parallelism
    sync_ends: Switch = False  # all ranks run the first and the last micro-batch
    pack_multiple: Count = 1  # a rank's rows are padded to it
    max_a2a: Count | None = None
    fixed_a2a: Count | None = None  # the a2a size of every group of more than one rank
    static_degree: Count | None = None  # for the static solver; None takes the best that fits
    layers: _Layers = 0  # of the language model; 0: unknown, or the sum of stage_layers
    stage_layers: tuple[_Layers, ...] = ()  # of each pipeline stage; left out, all work is spread evenly
    may_recompute: Switch = True  # a group may run layers twice, to hold more rows

    def __post_init__(self) -> None:
        check_fields(self)
        object.__setattr__(self, "node_of", self.node_of or (0,) * self.ranks)
        if len(self.node_of) != self.ranks:
            raise DHPError(f"node_of has {len(self.node_of)} entries; give one for each of the {self.ranks} ranks")
        if _MOST_RANKS_IN_A_NODE < (most := max(Counter(self.node_of).values())) < self.ranks:
            raise DHPError(f"a node has {most} ranks, over the limit of {_MOST_RANKS_IN_A_NODE}; name the real nodes")
        for factors, product, limit in (
            ("pipeline_stages x virtual_stages", self.chunks, _MOST_CHUNKS),
            ("pipeline_stages x ranks", self.pipeline_stages * self.ranks, _MOST_DEVICES),
            ("model chunks x micro_batch_multiple", self.chunks * self.micro_batch_multiple, _MOST_IN_A_WAVE),
        ):
            if product > limit:
                raise DHPError(f"{factors} is {product}, over the limit of {limit}; lower one of them")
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
        self._check_layers()

    def _check_layers(self) -> None:
        if not (split := list(self.stage_layers)):
            return
        if len(split) != self.pipeline_stages:
            raise DHPError(
                f"stage_layers has {len(split)} entries; give one for each of the {self.pipeline_stages} stages"
            )
        object.__setattr__(self, "layers", self.layers or sum(split))
        if not self.layers or sum(split) != self.layers:
            raise DHPError(f"stage_layers is {split}; give counts that add up to the model's layers ({self.layers})")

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

    @property
    def chunks(self) -> int:
        """The parts of the model that a micro-batch passes through, one after another."""
        return self.pipeline_stages * self.virtual_stages if self.pipeline_stages > 1 else 1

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
        return [1, *self._degrees_above_one()]

    def _degrees_above_one(self) -> range:
        unit = self.fixed_a2a or 1
        return range(max(unit, 2), self.ranks + 1, unit)

    def allowed_shapes(self) -> list[tuple[int, int]]:
        """Every (a2a, ring) that a plan may use, by rising degree."""
        return [(a2a, degree // a2a) for degree in self.degrees() for a2a in self.a2a_sizes(degree)]

    @property
    def most_recompute(self) -> int:
        """The most layers that a group may recompute: none unless it is allowed and saves memory."""
        return self.layers if self.may_recompute and self.cost.recomputed_memory_share < 1 else 0

    def may_exchange(self, ranks: Sequence[int], a2a: int = 1) -> bool:
        """Whether a group's ring may run as one exchange, for which only the ranks of a node are connected."""
        priced = self.cost.exchange_tokens_per_key is not None
        return priced and len(ranks) > 2 * a2a and len({self.node_of[rank] for rank in ranks}) == 1

    def tokens_per_row(self, degree: int, a2a: int = 1, recompute: int = 0, one_exchange: bool = False) -> float:
        """What each of a rank's rows takes of its budget: less under recompute, more with the ring's keys gathered."""
        kept = 1 - recompute / self.layers * (1 - self.cost.recomputed_share(a2a)) if recompute else 1.0
        return kept + degree // a2a * (self.cost.exchange_tokens_per_key or 0.0) if one_exchange else kept

    def least_tokens_per_row(self, degree: int) -> float:
        """`tokens_per_row` under the most recompute, in the leanest shape that a group of `degree` ranks may have."""
        return self.tokens_per_row(degree, 1 if degree == 1 else self.fixed_a2a or 1, self.most_recompute)

    def load(
        self, pack: Iterable[Sequence[int]], degree: int, a2a: int = 1, recompute: int = 0, one_exchange: bool = False
    ) -> int:
        """What a pack of sample sizes takes of each rank's budget, in a group of `degree` ranks."""
        return self._load(pack, degree, self.tokens_per_row(degree, a2a, recompute, one_exchange))

    def least_load(self, pack: Iterable[Sequence[int]], degree: int) -> int:
        """The `load` under the most recompute."""
        return self._load(pack, degree, self.least_tokens_per_row(degree))

    def _load(self, pack: Iterable[Sequence[int]], degree: int, per_row: float) -> int:
        return rank_load(
            pack,
            degree,
            tokens_per_patch=self.cost.tokens_per_patch,
            pack_multiple=self.pack_multiple,
            tokens_per_row=per_row,
            tokens_per_sample_in_group=self.cost.tokens_per_sample_in_group,
        )

    def loads_alone(self, sizes: SizeTable, degree: int) -> np.ndarray:
        """The `load` of each sample, alone in its pack, with nothing recomputed."""
        return self._loads(sizes, degree, 1.0)

    def least_loads_alone(self, sizes: SizeTable, degree: int) -> np.ndarray:
        """The `least_load` of each sample, alone in its pack."""
        return self._loads(sizes, degree, self.least_tokens_per_row(degree))

    def _loads(self, sizes: SizeTable, degree: int, per_row: float) -> np.ndarray:
        charge, multiple = self.cost.tokens_per_patch, self.pack_multiple
        loads = sample_loads(sizes, degree, tokens_per_patch=charge, pack_multiple=multiple, tokens_per_row=per_row)
        return loads + (degree > 1) * self.cost.tokens_per_sample_in_group * sizes.pieces

    def least_recompute(
        self, pack: Sequence[Sequence[int]], degree: int, a2a: int = 1, one_exchange: bool = False
    ) -> int | None:
        """The fewest recomputed layers with which a pack fits such a group; None if no count does."""

        def fits(recompute: int) -> bool:
            return self.load(pack, degree, a2a, recompute, one_exchange) <= self.max_tokens_per_rank

        least = 0 if fits(0) else bisect_left(range(self.most_recompute + 1), True, lo=1, key=fits)
        return least if least <= self.most_recompute else None

    def min_degree(self, size: Sequence[int]) -> int | None:
        """The smallest group that holds the sample, under the most recompute; None if the pool does not."""
        if self.least_load([size], 1) <= self.max_tokens_per_rank:
            return 1
        wider, budget = self._degrees_above_one(), self.max_tokens_per_rank
        place = bisect_left(wider, True, key=lambda degree: self.least_load([size], degree) <= budget)
        return wider[place] if place < len(wider) else None

    def fits(self, size: Sequence[int]) -> bool:
        return self.min_degree(size) is not None

    def holds(self, sizes: SizeTable) -> np.ndarray:
        """Whether each sample `fits`. Among groups of several ranks the widest has the least load."""
        loads = np.minimum(self.least_loads_alone(sizes, 1), self.least_loads_alone(sizes, self.degrees()[-1]))
        return loads <= self.max_tokens_per_rank

    def longest_sample(self) -> int:
        """The tokens of the longest sample without patches that the pool holds."""
        lengths = range(1, LARGEST_COUNT + 1)
        return bisect_left(lengths, True, key=lambda tokens: not self.fits(SampleSize(tokens)))

    def to_json(self) -> dict[str, object]:
        lists = {"node_of": list(self.node_of), "stage_layers": list(self.stage_layers)}
        return {"version": FORMAT_VERSION, **dataclasses.asdict(self), **lists}

    @classmethod
    def from_json(cls, document: object) -> Self:
        """Reads `to_json`'s form. `ranks_per_node` may stand for `node_of`, and the version may be left out."""
        fields = convert(dict[str, object], document, "the problem")
        if (version := convert(Count, fields.pop("version", FORMAT_VERSION), "version")) != FORMAT_VERSION:
            raise DHPError(f"the problem has version {version}, and this release reads 1; upgrade megatron-dhp")
        per_node = convert(Count | None, fields.pop("ranks_per_node", None), "ranks_per_node")
        if per_node and "node_of" in fields:
            raise DHPError("the problem has both ranks_per_node and node_of; keep one")
        problem = convert(cls, fields, "the problem")
        if per_node is None:
            return problem
        return dataclasses.replace(problem, node_of=tuple(rank // per_node for rank in range(problem.ranks)))
