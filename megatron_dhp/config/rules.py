"""The rules that a run must meet, applied before any group exists.

They read Megatron's own names from any object that has them: its arguments, a `TransformerConfig`, or the few flags
that `megatron-dhp check` parses. A rule whose inputs are absent is passed over.
"""

import importlib.metadata
import math
import re
from collections.abc import Iterator
from typing import Any

from megatron_dhp.config.dhp import DHPConfig, describe
from megatron_dhp.config.kernels import KERNEL_NAMES
from megatron_dhp.config.unsupported import unsupported_features
from megatron_dhp.errors import DHPError

COMM_TYPES = ("p2p", "all_gather", "a2a", "a2a+p2p")
HIERARCHICAL = "a2a+p2p"
_SIZES = "--hierarchical-context-parallel-sizes"
# The first Transformer Engine that runs each type at all, and the first that runs it on packed samples.
_ENGINE_FOR_TYPE = {HIERARCHICAL: (1, 12)}
_ENGINE_FOR_PACKED_TYPE = {"a2a": (2, 10), "all_gather": (2, 18), HIERARCHICAL: (2, 19)}


def validate(settings: Any, dhp: DHPConfig | None = None, *, world_size: int | None = None) -> None:
    """Raise one `DHPError` that lists every broken rule."""
    found = list(problems(settings, dhp or DHPConfig(), world_size))
    if found:
        raise DHPError("this configuration is refused:\n" + "\n".join(f"  - {problem}" for problem in found))


def problems(settings: Any, dhp: DHPConfig, world_size: int | None) -> Iterator[str]:
    bad_sizes = list(_parallel_sizes(settings, world_size))
    yield from bad_sizes
    yield from missing_hierarchy(settings)
    if dhp.kernel not in KERNEL_NAMES:
        yield f"{describe('kernel')} is {dhp.kernel!r}: choose one of {', '.join(KERNEL_NAMES)}."
    if not bad_sizes:
        yield from _static_context_parallelism(settings)
    if dhp.enabled:
        yield from unsupported_features(settings)
        yield from _mindspeed(settings)
        if not bad_sizes:
            yield from _planner_limits(settings, dhp, world_size)
    else:
        yield from _transformer_engine(settings)


def missing_hierarchy(settings: Any) -> Iterator[str]:
    if HIERARCHICAL in comm_types(settings) and not _hierarchy(settings):
        yield (
            f"--cp-comm-type has {HIERARCHICAL} but {_SIZES} is not set. Older stacks then turn context-parallel "
            "communication off and train on broken gradients: give the sizes as A2A RING, whose product is "
            f"--context-parallel-size ({_size(settings, 'context')}), or use p2p."
        )


def comm_types(settings: Any) -> list[str]:
    given = getattr(settings, "cp_comm_type", None) or "p2p"
    return [given] if isinstance(given, str) else list(given)


def kv_heads_per_rank(settings: Any) -> int | None:
    """Megatron repeats a KV head where TP outnumbers them, so a rank has at least one."""
    heads = getattr(settings, "num_query_groups", None)
    if heads is None or not getattr(settings, "group_query_attention", True):
        heads = getattr(settings, "num_attention_heads", None)
    return None if heads is None else max(1, heads // _size(settings, "tensor_model"))


def static_a2a_size(settings: Any) -> int | None:
    """The all-to-all size that the static configuration asks for, if it asks for one."""
    if sizes := _hierarchy(settings):
        return sizes[0]
    return _size(settings, "context") if "a2a" in comm_types(settings) else None


def _hierarchy(settings: Any) -> Any:
    return getattr(settings, "hierarchical_context_parallel_sizes", None)


def _size(settings: Any, kind: str) -> int:
    size = getattr(settings, f"{kind}_parallel_size", None)
    return 1 if size is None else size


def _is_count(value: object) -> bool:
    return type(value) is int and value > 0


def _parallel_sizes(settings: Any, world_size: int | None) -> Iterator[str]:
    sizes = {
        f"--{kind.replace('_', '-')}-parallel-size": _size(settings, kind)
        for kind in ("tensor_model", "pipeline_model", "context")
    }
    given = sizes if world_size is None else {**sizes, "the world size": world_size}
    wrong = {name: size for name, size in given.items() if not _is_count(size)}
    for name, size in wrong.items():
        yield f"{name} is {size!r}: give a positive whole number."
    if not wrong and world_size is not None and world_size % math.prod(sizes.values()):
        product = " x ".join(f"{name} {size}" for name, size in sizes.items())
        yield f"{world_size} ranks cannot be divided by {product}: change a size or the number of ranks."


def _static_context_parallelism(settings: Any) -> Iterator[str]:
    types, sizes, degree = comm_types(settings), _hierarchy(settings), _size(settings, "context")
    for unknown in sorted({repr(kind) for kind in types if kind not in COMM_TYPES}):
        yield f"--cp-comm-type has the unknown type {unknown}: choose among {', '.join(COMM_TYPES)}."
    layers = getattr(settings, "num_layers", None)
    if layers is not None and len(types) not in (1, layers):
        yield f"--cp-comm-type lists {len(types)} types for {layers} layers: give one type, or one for each layer."

    a2a_sizes = {"--context-parallel-size under --cp-comm-type a2a": degree} if "a2a" in types else {}
    if sizes:
        if not isinstance(sizes, list | tuple) or len(sizes) != 2 or not all(map(_is_count, sizes)):
            yield f"{_SIZES} is {sizes!r}: give two positive whole numbers, the a2a size and then the ring size."
        else:
            a2a_sizes[f"the first of {_SIZES}"] = sizes[0]
            if sizes[0] * sizes[1] != degree:
                yield (
                    f"{_SIZES} {sizes[0]} {sizes[1]} make {sizes[0] * sizes[1]} ranks, but --context-parallel-size "
                    f"is {degree}: make their product equal to it."
                )
        if HIERARCHICAL not in types:
            yield (
                f"{_SIZES} is {sizes!r}, but no layer uses it (--cp-comm-type is {' '.join(map(str, types))}): "
                f"add --cp-comm-type {HIERARCHICAL}, or drop the sizes."
            )
    for source, a2a in a2a_sizes.items():
        yield from _a2a_divides_heads(settings, a2a, source)

    length = getattr(settings, "seq_length", None)
    if length is not None and degree > 1 and length % (2 * degree):
        yield (
            f"--seq-length {length} is not divisible by 2 x --context-parallel-size = {2 * degree}: "
            f"use {length + -length % (2 * degree)}."
        )


def _a2a_divides_heads(settings: Any, a2a: int, source: str) -> Iterator[str]:
    heads = kv_heads_per_rank(settings)
    if heads is not None and heads % a2a:
        allowed = ", ".join(str(size) for size in range(1, heads + 1) if heads % size == 0)
        yield (
            f"the a2a size {a2a} ({source}) does not divide the {heads} KV heads of a tensor-parallel rank: "
            f"use an a2a size among {allowed}, and let the ring take the other ranks."
        )


def _planner_limits(settings: Any, dhp: DHPConfig, world_size: int | None) -> Iterator[str]:
    if dhp.a2a_size is not None:
        yield from _a2a_divides_heads(settings, dhp.a2a_size, describe("a2a_size"))
        sizes = _hierarchy(settings)
        if isinstance(sizes, list | tuple) and sizes and _is_count(sizes[0]) and dhp.a2a_size > sizes[0]:
            yield f"{describe('a2a_size')} is {dhp.a2a_size}, over the bound {sizes[0]} that {_SIZES} sets: lower it."
    if world_size is None:
        return
    pool = world_size // _size(settings, "tensor_model") // _size(settings, "pipeline_model")
    for name in ("a2a_size", "static_degree"):
        if (getattr(dhp, name) or 1) > pool:
            yield f"{describe(name)} is {getattr(dhp, name)}, but the DP x CP pool has {pool} ranks: lower it."


def _mindspeed(settings: Any) -> Iterator[str]:
    """Only MindSpeed has this setting. Above CP 1 it wraps attention and cuts batches by its own static groups."""
    algorithm, degree = getattr(settings, "context_parallel_algo", None), _size(settings, "context")
    if algorithm is not None and degree != 1:
        yield (
            f"--context-parallel-size {degree} turns on MindSpeed's own {algorithm}, which cannot run beside --dhp: "
            "set it to 1. DHP still forms groups from all data-parallel ranks."
        )


def _transformer_engine(settings: Any) -> Iterator[str]:
    """Without DHP, static context parallelism runs inside Transformer Engine."""
    if getattr(settings, "transformer_impl", "transformer_engine") != "transformer_engine":
        return
    installed = transformer_engine_version()
    if installed is None or _size(settings, "context") == 1:
        return
    packed = any(getattr(settings, name, None) for name in ("sft", "use_varlen_dataset", "sequence_packing_scheduler"))
    version = tuple(int(part) for part in re.findall(r"\d+", installed)[:2])
    for kind, needed in (_ENGINE_FOR_PACKED_TYPE if packed else _ENGINE_FOR_TYPE).items():
        if kind in comm_types(settings) and version < needed:
            yield (
                f"--cp-comm-type {kind}{' on packed samples' if packed else ''} needs Transformer Engine "
                f"{needed[0]}.{needed[1]} or newer, and {installed} is installed: upgrade it, use p2p, or add --dhp."
            )


def transformer_engine_version() -> str | None:
    try:
        return importlib.metadata.version("transformer_engine")
    except importlib.metadata.PackageNotFoundError:
        return None
