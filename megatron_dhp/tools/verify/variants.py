"""Sliding windows, sinks, the soft cap and shared prefixes over real groups, compared with their unsplit results."""

import math
from collections.abc import Iterator
from dataclasses import asdict

import numpy as np

from megatron_dhp.errors import DHPError
from megatron_dhp.runtime.groups import RankPool
from megatron_dhp.runtime.kernels import select_kernel
from megatron_dhp.runtime.reference import Reference, Variant
from megatron_dhp.tools.verify.checks import from_all_ranks, judged
from megatron_dhp.tools.verify.parity import attention_errors, shapes_to_check, tiled_group
from megatron_dhp.tools.verify.report import Finding
from megatron_dhp.tools.verify.speed import Heads
from megatron_dhp.tools.verify.stand_ins import cut_off_pool

_SAMPLE_LENGTHS = (7, 1, 290, 40, 2)  # the window covers some, and spans several chunks of another
_WINDOW = 24
_SOFTCAP = 1.0  # low enough to change every score
_MOST_SHAPES = 6


def variant_findings(
    pool: RankPool, heads: Heads, kernel_name: str, most_shapes: int, *, communicate: bool = True
) -> Iterator[Finding]:
    """Each variant on the kernel that training would choose for it. Where there is none, training refuses it."""
    sinks = tuple(np.linspace(-1, 3, heads.heads).tolist())
    variants = {
        "window": Variant(window=_WINDOW, sinks=sinks),
        "soft cap": Variant(softcap=_SOFTCAP, sinks=sinks),
        "prefix": Variant(),
    }
    pool = pool if communicate else cut_off_pool(pool.rank, pool.size, pool.device)
    for check, variant in variants.items():
        kernel, refusal = None, ""
        try:
            kernel = select_kernel(
                kernel_name,
                device=pool.device,
                dtype=heads.dtype,
                head_dim=heads.head_dim,
                windows=variant.window is not None,
                softcap=variant.softcap,
            )
        except DHPError as error:
            refusal = str(error)
        if (refusal := max(from_all_ranks(refusal))) or kernel is None:
            yield Finding(check, "kernel", "skipped", "none has it, so such a model is refused", error_text=refusal)
            continue
        reference = Reference(_SAMPLE_LENGTHS, **asdict(heads), variant=variant)
        for shape in shapes_to_check(pool.size, heads.kv_heads, min(most_shapes, _MOST_SHAPES)):
            errors = attention_errors(
                reference, tiled_group(pool, shape), kernel.for_small_blocks(), cut=check == "prefix"
            )
            case = f"group of {math.prod(shape)}, a2a {shape[0]}, {kernel.name}"
            yield judged(check, case, reference, errors)
