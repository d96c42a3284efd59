"""A cluster that exists only on paper: what training would find on it, for the builder of its problem."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from megatron_dhp.errors import DHPError
from megatron_dhp.planner import DEVICES, ModelShape
from megatron_dhp.planner.builder import Parallelism
from megatron_dhp.planner.memory import DeviceMemory, adapter_bytes, state_bytes
from megatron_dhp.planner.models import Model
from megatron_dhp.planner.problem import MOST_RANKS


@dataclass(frozen=True, kw_only=True)
class Cluster:
    device: str  # a key of DEVICES
    devices: int
    devices_per_node: int = 8
    pipeline_stages: int = 1
    virtual_stages: int = 1
    expert_parallel: int = 1
    overlaps_data_parallel: bool = False

    def pool_size(self, shape: ModelShape) -> int:
        return self.devices // (shape.tensor_parallel * self.pipeline_stages)

    def parallelism(self, shape: ModelShape) -> Parallelism:
        """The pools in Megatron's default order of ranks: TP within the pool, and the pool within a stage."""
        self._check(shape)
        tp, ranks = shape.tensor_parallel, self.pool_size(shape)
        firsts = [stage * ranks * tp + tp_rank for stage in range(self.pipeline_stages) for tp_rank in range(tp)]
        return Parallelism(
            pools=[[(first + rank * tp) // self.devices_per_node for rank in range(ranks)] for first in firsts],
            pipeline_stages=self.pipeline_stages,
            virtual_stages=self.virtual_stages,
            sequence_parallel=tp > 1,
            overlaps_data_parallel=self.overlaps_data_parallel,
        )

    def memory(self, model: Model, stage_layers: Sequence[int]) -> DeviceMemory | None:
        """That of the stage with least to spare, under the distributed optimizer. On a CPU it sets no limit."""
        if self.device == "cpu":
            return None
        capacity = DEVICES[self.device].memory_bytes
        taken = max(self._state_bytes(model, stage, layers) for stage, layers in enumerate(stage_layers))
        return DeviceMemory(capacity, capacity - taken)

    def _state_bytes(self, model: Model, stage: int, layers: int) -> float:
        shape, ranks = model.shape, self.pool_size(model.shape)
        tp, width = shape.tensor_parallel, shape.bytes_per_value
        ends = (stage == 0) + (stage == self.pipeline_stages - 1)
        embeddings = (min(ends, 1) if model.tied_embeddings else ends) * shape.embedding_weights
        experts = model.expert_weights * layers / shape.layers
        dense = layers * shape.stored_layer_weights(model.experts) - experts + embeddings
        taken = state_bytes(dense / tp, width, trainable=shape.trainable, shards=ranks) + adapter_bytes(
            shape, layers, ranks
        )
        shards = max(1, ranks / self.expert_parallel)
        taken += state_bytes(experts / tp / self.expert_parallel, width, trainable=shape.trainable, shards=shards)
        if shape.vision and stage == 0:  # every TP rank has a whole copy
            taken += state_bytes(shape.vision.weights, width, trainable=shape.vision.trainable, shards=ranks)
        return taken

    def tensor_parallel_sizes(self, shape: ModelShape) -> list[int]:
        """Those that keep a TP group within a node, and that the model and the cluster allow."""
        sizes = []
        for tp in range(1, min(self.devices_per_node, shape.heads) + 1):
            with suppress(DHPError):
                self._check(replace(shape, tensor_parallel=tp))
                sizes += [tp] if self.devices_per_node % tp == 0 else []
        return sizes

    def _check(self, shape: ModelShape) -> None:
        tp, stages = shape.tensor_parallel, self.pipeline_stages
        if self.devices % (tp * stages):
            raise DHPError(
                f"--world-size {self.devices} is not a multiple of TP {tp} x PP {stages}; change one of them"
            )
        if self.pool_size(shape) > MOST_RANKS:
            raise DHPError(f"--world-size {self.devices} gives pools over the limit of {MOST_RANKS} ranks; lower it")
        if shape.heads % tp or (shape.kv_heads % tp and tp % shape.kv_heads):
            raise DHPError(
                f"TP {tp} does not divide the model's {shape.heads} heads and {shape.kv_heads} KV heads; lower it"
            )
        if shape.delta and shape.delta.key_heads % tp:
            raise DHPError(f"TP {tp} does not divide the {shape.delta.key_heads} key heads of the delta nets; lower it")
        if self.virtual_stages > 1 and stages == 1:
            raise DHPError(f"--virtual-stages {self.virtual_stages} needs a pipeline; set --pp above 1")
        if (chunks := stages * self.virtual_stages) > shape.layers:
            raise DHPError(f"{chunks} pipeline chunks exceed the model's {shape.layers} layers; lower --pp")
