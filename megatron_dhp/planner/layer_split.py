"""How many layers each pipeline stage gets, given that the first also has the encoder and the last the output layer."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from megatron_dhp.errors import DHPError
from megatron_dhp.planner.activations import even_split
from megatron_dhp.planner.builder import Parallelism
from megatron_dhp.planner.cost import CostModel
from megatron_dhp.planner.memory import adapter_bytes, state_bytes
from megatron_dhp.planner.shapes import ModelShape
from megatron_dhp.planner.sizes import Sizes, SizeTable

_LEAST_SHARE_OF_BUDGET = 0.75  # that an uneven split must leave, where plans can make up for it by recomputing
_SAFE_FILL = 0.5  # of a device: this much fits, whatever the error of the estimate


def choose_stage_layers(
    cost: CostModel,
    sizes: Sizes,
    layers: int,
    stages: int,
    *,
    virtual_stages: int = 1,
    most_layers: Sequence[int] | None = None,
) -> tuple[int, ...]:
    """The layers of each stage at which the busiest has the least work on these samples.

    Every model chunk gets a layer. `most_layers` limits each stage, as `StageMemory.most_layers` does.
    """
    _require_enough(layers, stages, virtual_stages)
    most = most_layers or [layers] * stages
    if sum(most) < layers:
        raise DHPError(f"stages of at most {list(most)} layers do not hold the model's {layers}; allow them more")
    layer, besides = _work(cost, sizes, layers, stages)
    counts = [virtual_stages] * stages
    for _ in range(layers - sum(counts)):
        with_room = [stage for stage in range(stages) if counts[stage] < most[stage]]
        # Of equals the later stage takes it, which has fewer micro-batches in flight.
        counts[min(with_room, key=lambda s: (besides[s] + counts[s] * layer, counts[s], -s))] += 1
    return tuple(counts)


def even_stage_layers(layers: int, stages: int, virtual_stages: int = 1) -> tuple[int, ...]:
    """The split that is as even as can be. The later stages take what is left over."""
    _require_enough(layers, stages, virtual_stages)
    return even_split(layers, stages)


def busiest_stage_share(cost: CostModel, sizes: Sizes, stage_layers: Sequence[int]) -> float:
    """The share of all work on these samples that falls on the busiest stage, which sets the pipeline's pace."""
    layer, besides = _work(cost, sizes, sum(stage_layers), len(stage_layers))
    work = [other + count * layer for other, count in zip(besides, stage_layers, strict=True)]
    return max(work) / (sum(work) or 1)


def chunk_layers(stage_layers: Sequence[int], virtual_stages: int = 1) -> tuple[int, ...]:
    """The layers of each model chunk, in the model's order. The chunks at its two ends get the smaller shares."""
    by_stage = [even_split(count, virtual_stages) for count in stage_layers]
    by_stage[-1] = by_stage[-1][::-1]
    return tuple(count for turn in zip(*by_stage, strict=True) for count in turn)


def stage_layout(stage_layers: Sequence[int], virtual_stages: int = 1) -> str:
    """The split as the value of Megatron's --pipeline-model-parallel-layout."""
    return layout_of_chunks(chunk_layers(stage_layers, virtual_stages))


def layout_of_chunks(counts: Sequence[int]) -> str:
    return f"E,{'|'.join(f't*{count}' for count in counts)},L"


@dataclass(frozen=True, kw_only=True)
class StageMemory:
    """What the devices of each stage hold, closely enough to compare one split with another."""

    shape: ModelShape
    parallelism: Parallelism
    optimizer_shards: int = 1  # the pool's ranks, under the distributed optimizer
    experts: int | None = None  # of a layer
    expert_parallel: int = 1
    capacity_bytes: float

    def most_layers(self, budget: int | None) -> tuple[int, ...]:
        """For each stage, the most layers with which a job that fits under an even split still fits.

        `budget` is a token budget that the user gave. Any other follows from the memory that the split leaves.
        """
        even = even_split(self.shape.layers, self.parallelism.pipeline_stages)
        if budget is None:
            room = self.capacity_bytes
            rows = min((room - self._state_bytes(s, n)) / self._row_bytes(s, n) for s, n in enumerate(even))
            rows = max(0, rows) * (_LEAST_SHARE_OF_BUDGET if self.parallelism.may_recompute(self.shape) else 1)
        else:
            rows = budget
            room = max(_SAFE_FILL * self.capacity_bytes, *(self._bytes(rows, s, n) for s, n in enumerate(even)))
        counts = range(1, self.shape.layers + 1)
        return tuple(
            max(count, bisect_right(counts, room, key=partial(self._bytes, rows, stage)))
            for stage, count in enumerate(even)
        )

    def _bytes(self, rows: float, stage: int, layers: int) -> float:
        return self._state_bytes(stage, layers) + rows * self._row_bytes(stage, layers)

    def _state_bytes(self, stage: int, layers: int) -> float:
        shape, vision, shards = self.shape, self.shape.vision, self.optimizer_shards
        # The last stage has a copy of its own even where the embeddings are tied.
        is_end = stage in (0, self.parallelism.pipeline_stages - 1)
        of_experts = layers * shape.routed_weights(self.experts)
        others = layers * shape.stored_layer_weights(self.experts) - of_experts + is_end * shape.embedding_weights
        taken = sum(
            state_bytes(
                weights / shape.tensor_parallel / holders,
                shape.bytes_per_value,
                trainable=shape.trainable,
                shards=max(1, shards / holders),
            )
            for weights, holders in ((others, 1), (of_experts, self.expert_parallel))
        )
        if stage == 0 and vision:
            taken += state_bytes(vision.weights, shape.bytes_per_value, trainable=vision.trainable, shards=shards)
        return taken + adapter_bytes(shape, layers, shards)

    def _row_bytes(self, stage: int, layers: int) -> float:
        alike = replace(self.parallelism, stage_layers=[layers] * self.parallelism.pipeline_stages)
        return alike.activations(self.shape).bytes_per_token_on(stage)


def _require_enough(layers: int, stages: int, virtual_stages: int) -> None:
    if layers < stages * virtual_stages:
        virtual = f" of {virtual_stages} virtual stages each" if virtual_stages > 1 else ""
        raise DHPError(f"the model's {layers} layers are too few for {stages} pipeline stages{virtual}; use fewer")


def _work(cost: CostModel, sizes: Sizes, layers: int, stages: int) -> tuple[float, list[float]]:
    """The seconds of one layer, and of what each stage does besides its layers."""
    table = SizeTable.checked(sizes)
    total, squares = table.total(), float(np.square(table.tokens, dtype=float).sum())
    besides = [0.0] * stages
    besides[0] += total.vision_tokens * cost.seconds_per_vision_token + total.patches * cost.seconds_per_patch
    besides[-1] += total.supervised_tokens * cost.seconds_per_supervised_token
    attention = squares * cost.seconds_per_token_squared + float(cost.window_seconds(table.tokens).sum())
    return (total.tokens * cost.seconds_per_token + attention) / layers, besides
