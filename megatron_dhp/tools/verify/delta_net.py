"""Gated delta net layers over real groups, compared with the recurrence token by token."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from torch import Tensor

from megatron_dhp.errors import DHPError
from megatron_dhp.runtime.delta.kernels import DeltaWorkload
from megatron_dhp.runtime.delta.reference import RESULT_NAMES, DeltaReference
from megatron_dhp.runtime.delta.select import select_delta_kernel
from megatron_dhp.runtime.groups import RankPool
from megatron_dhp.runtime.transport import Transfer
from megatron_dhp.tools.verify.checks import from_all_ranks
from megatron_dhp.tools.verify.parity import shapes_to_check, tiled_group
from megatron_dhp.tools.verify.report import Finding

_CHECK = "delta net"
_SAMPLE_LENGTHS = (7, 1, 270, 2, 33)  # shorter than the convolution, and pieces of several tiles


class _DeafLink:
    def start(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> Transfer:
        for target in receives.values():
            target.zero_()
        return Transfer()


def _deaf_pool(rank: int, size: int, like: RankPool) -> RankPool:
    return RankPool(range(size), rank, [0] * size, like.device, _DeafLink())


def delta_net_findings(
    pool: RankPool, workload: DeltaWorkload, most_sizes: int, *, communicate: bool = True
) -> Iterator[Finding]:
    """The kernel, a control, and groups of each size. These layers treat all a2a x ring shapes of a size alike."""
    choice, refusal = None, ""
    try:
        choice = select_delta_kernel(workload)
    except DHPError as error:
        refusal = str(error)
    if (refusal := max(from_all_ranks(refusal))) or choice is None:
        yield Finding(_CHECK, "kernel", "FAILED", "none fits", error_text=refusal)
        return
    names, reasons = zip(*from_all_ranks((choice.kernel.name, choice.passed_over)), strict=True)
    yield Finding(_CHECK, "kernel", "ok", " and ".join(sorted(set(names))), error_text=max(reasons))
    reference = DeltaReference(_SAMPLE_LENGTHS, workload)
    errors = reference.errors(_deaf_pool(1, 2, pool).view([0, 1]), choice.kernel)
    caught = all(from_all_ranks(len(reference.faults(errors)) == len(errors)))
    detail = f"{'caught' if caught else 'not caught'}: out is off by {errors[0]:.0e}"
    yield Finding(_CHECK, "communication turned off", "ok" if caught else "FAILED", detail)
    pool = pool if communicate else _deaf_pool(pool.rank, pool.size, pool)
    for shape in shapes_to_check(pool.size, 1, most_sizes):
        errors = reference.errors(tiled_group(pool, shape), choice.kernel)
        yield _judged(f"group of {math.prod(shape)}", reference, from_all_ranks(errors))


def _judged(case: str, reference: DeltaReference, errors_by_rank: Sequence[Sequence[float]]) -> Finding:
    worst = np.max(errors_by_rank, axis=0).tolist()
    figures = dict(zip(RESULT_NAMES, worst, strict=True))
    if faults := reference.faults(worst):
        first = next(rank for rank, errors in enumerate(errors_by_rank) if reference.faults(errors))
        return Finding(_CHECK, case, "FAILED", f"first on rank {first}: {', '.join(faults)}", figures)
    return Finding(_CHECK, case, "ok", "  ".join(f"{name} {error:.0e}" for name, error in figures.items()), figures)
