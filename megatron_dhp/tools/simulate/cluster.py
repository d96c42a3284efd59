"""A cluster that exists only on paper: what training would find on it, for the builder of its problem."""

from dataclasses import dataclass

from megatron_dhp.errors import DHPError
from megatron_dhp.planner import DEVICES, ModelShape
from megatron_dhp.planner.builder import Parallelism
from megatron_dhp.planner.memory import DeviceMemory, state_bytes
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

    def memory(self, model: Model) -> DeviceMemory | None:
        """The memory of a first-stage device under the distributed optimizer. On a CPU it sets no limit."""
        if self.device == "cpu":
            return None
        shape, ranks = model.shape, self.pool_size(model.shape)
        slices, width = shape.tensor_parallel * self.pipeline_stages, shape.bytes_per_value
        taken = state_bytes((model.decoder_weights - model.expert_weights) / slices, width, shards=ranks)
        expert_shards = max(1, ranks / self.expert_parallel)
        taken += state_bytes(model.expert_weights / slices / self.expert_parallel, width, shards=expert_shards)
        if shape.vision:  # every TP rank has a whole copy
            taken += state_bytes(shape.vision.weights, width, trainable=shape.vision.trainable, shards=ranks)
        capacity = DEVICES[self.device].memory_bytes
        return DeviceMemory(capacity, capacity - taken)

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
        if self.virtual_stages > 1 and stages == 1:
            raise DHPError(f"--virtual-stages {self.virtual_stages} needs a pipeline; set --pp above 1")
        if (chunks := stages * self.virtual_stages) > shape.layers:
            raise DHPError(f"{chunks} pipeline chunks exceed the model's {shape.layers} layers; lower --pp")
