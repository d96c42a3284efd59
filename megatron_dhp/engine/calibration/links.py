"""The speed of the pool's links, with all ranks sending at once."""

from collections.abc import Sequence

import torch

from megatron_dhp.engine.calibration.rig import Rig

_BYTES_ON_CPU, _BYTES = 4 << 20, 64 << 20
_REPEATS = 5


def measure_links(rig: Rig, node_of: Sequence[int]) -> dict[str, float]:
    """The cost model's rates, for those kinds of link that the pool has."""
    nodes = [[rank for rank, own in enumerate(node_of) if own == node] for node in sorted(set(node_of))]
    rings = {
        "bytes_per_second_within_node": nodes,
        "bytes_per_second_between_nodes": [
            [ranks[place] for ranks in nodes if place < len(ranks)] for place in range(max(map(len, nodes)))
        ],
    }
    return {name: _rate(rig, kind) for name, kind in rings.items() if max(map(len, kind)) > 1}


def _rate(rig: Rig, rings: Sequence[Sequence[int]]) -> float:
    pool = rig.session.pool
    group = pool.view(next(ring for ring in rings if pool.rank in ring))
    following, preceding = (group.rank() + 1) % group.size(), (group.rank() - 1) % group.size()
    size = _BYTES_ON_CPU if pool.device.type == "cpu" else _BYTES
    sent, received = torch.zeros(2, size, dtype=torch.uint8, device=pool.device)

    def pass_on() -> None:
        for _ in range(_REPEATS):
            group.exchange({following: sent}, {preceding: received}).wait()

    return size * _REPEATS / min(rig.time(pass_on) for _ in range(3))
