"""The coefficients of time and memory."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from typing_extensions import Self

from megatron_dhp.errors import DHPError
from megatron_dhp.planner.checks import fields_from_json, finite_number


@dataclass(frozen=True, kw_only=True)
class CostModel:
    """Forward plus backward through the whole model, all pipeline stages, for one rank of the pool (a TP group).

    `timing.shape_seconds` is the formula. It is linear in every `seconds_per_*` field but for the ring's overlap.
    """

    seconds_per_micro_batch: float
    seconds_per_token: float
    seconds_per_token_squared: float  # causal attention, times a sample's padded length squared
    seconds_per_hop: float  # latency of one ring step, or of the all-to-all, summed over layers and passes
    ring_bytes_per_token: float  # for each ring step, and each token that a rank holds
    a2a_bytes_per_token: float
    bytes_per_second_within_node: float
    bytes_per_second_between_nodes: float
    seconds_per_vision_token: float = 0.0  # on top of seconds_per_token; for sizes that come without patches
    seconds_per_patch: float = 0.0
    seconds_per_sample: float = 0.0  # paid in full by every rank of the sample's group
    seconds_per_step: float = 0.0  # no plan changes it: gradient reduction, for one
    ring_overlap: float = 1.0  # the share of attention's time that can hide a ring transfer
    patches_per_frame: float = 0.0  # a typical frame, which one rank encodes whole; 0 shares patches evenly
    tokens_per_patch: float = 0.0  # the memory of a patch of encoder input, in language tokens

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            is_rate = field.name.startswith("bytes_per_second")
            value = finite_number(f"cost.{field.name}", getattr(self, field.name), positive=is_rate)
            object.__setattr__(self, field.name, value)
        if self.ring_overlap > 1:
            raise DHPError(f"cost.ring_overlap is {self.ring_overlap}; give a share from 0 to 1")

    def to_json(self) -> dict[str, float]:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, document: Any) -> Self:
        return cls(**fields_from_json(cls, "cost", document))
