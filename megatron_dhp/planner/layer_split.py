"""How many layers each pipeline stage gets, given that the first also has the encoder and the last the output layer."""

import numpy as np

from megatron_dhp.errors import DHPError
from megatron_dhp.planner.cost import CostModel
from megatron_dhp.planner.sizes import Sizes, SizeTable


def choose_stage_layers(
    cost: CostModel, sizes: Sizes, layers: int, stages: int, *, virtual_stages: int = 1
) -> tuple[int, ...]:
    """The layers of each stage at which the busiest has the least work on these samples. No chunk stays empty."""
    if layers < stages * virtual_stages:
        raise DHPError(
            f"the model's {layers} layers are too few for {stages * virtual_stages} pipeline stages"
            f"{', virtual ones included' if virtual_stages > 1 else ''}; use at most {layers}"
        )
    table = SizeTable.checked(sizes)
    total, squares = table.total(), float(np.square(table.tokens, dtype=float).sum())
    layer = (total.tokens * cost.seconds_per_token + squares * cost.seconds_per_token_squared) / layers
    besides = [0.0] * stages
    besides[0] += total.vision_tokens * cost.seconds_per_vision_token + total.patches * cost.seconds_per_patch
    besides[-1] += total.supervised_tokens * cost.seconds_per_supervised_token
    counts = [virtual_stages] * stages
    for _ in range(layers - sum(counts)):
        # Of equals the later stage takes it, which has fewer micro-batches in flight.
        stage = min(range(stages), key=lambda s: (besides[s] + counts[s] * layer, counts[s], -s))
        counts[stage] += 1
    return tuple(counts)
