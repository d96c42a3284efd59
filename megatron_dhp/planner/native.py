"""The default and static solvers, which run in the compiled search. The GIL is released while it runs."""

import ctypes
import os
import subprocess
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np

from megatron_dhp.errors import DHPError
from megatron_dhp.planner.library import SOURCES, build_library, library_name
from megatron_dhp.planner.plan import Group, Plan
from megatron_dhp.planner.problem import Problem
from megatron_dhp.planner.sizes import SizeTable

_PROBLEM_FIELDS = (
    *("ranks", "max_tokens_per_rank", "kv_heads", "pipeline_stages", "virtual_stages", "micro_batch_multiple"),
    *("lock_step", "sync_ends", "pack_multiple", "max_a2a", "fixed_a2a", "static_degree", "layers", "most_recompute"),
)
_COST_FIELDS = (
    *("seconds_per_micro_batch", "seconds_per_token", "seconds_per_token_squared", "seconds_per_hop"),
    *("ring_bytes_per_token", "a2a_bytes_per_token", "bytes_per_second_within_node", "bytes_per_second_between_nodes"),
    *("seconds_per_vision_token", "seconds_per_patch", "seconds_per_sample"),
    *("ring_overlap", "patches_per_frame", "tokens_per_patch"),
    *("seconds_per_supervised_token", "encoder_backward_share", "recompute_seconds_per_token"),
    *("ring_seconds_per_token", "a2a_seconds_per_token", "exchange_seconds_per_token"),
    *("exchange_tokens_per_key", "recomputed_memory_share", "recomputed_memory_share_with_a2a"),
    *("window_tokens", "seconds_per_windowed_square", "halo_bytes_per_token"),
    *("state_bytes_per_sample", "seconds_per_token_in_group", "tokens_per_sample_in_group"),
)


class _ProblemStruct(ctypes.Structure):
    """Mirrors Problem in search/search.h."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in _PROBLEM_FIELDS),
        *((name, ctypes.c_double) for name in _COST_FIELDS),
        ("stage_layers", ctypes.POINTER(ctypes.c_int64)),
    )


def _struct_of(problem: Problem) -> _ProblemStruct:
    costs = {name: getattr(problem.cost, name) for name in _COST_FIELDS}
    costs["recomputed_memory_share_with_a2a"] = problem.cost.recomputed_share(a2a=2)
    if problem.cost.exchange_tokens_per_key is None:
        costs["exchange_tokens_per_key"] = -1
    split = problem.stage_layers
    return _ProblemStruct(
        **{name: int(getattr(problem, name) or 0) for name in _PROBLEM_FIELDS},
        **costs,
        stage_layers=(ctypes.c_int64 * len(split))(*split) if split else None,
    )


def solve_default(problem: Problem, sizes: SizeTable) -> Plan:
    return search(problem, sizes, only_static=False)[0]


def solve_static(problem: Problem, sizes: SizeTable) -> Plan:
    return search(problem, sizes, only_static=True)[0]


def search(problem: Problem, sizes: SizeTable, *, only_static: bool) -> tuple[Plan, float]:
    """A plan and the search's own figure for its time. `sizes` are checked, and have passed `check_fit`."""
    node_of = np.array(problem.node_of, dtype=np.int64)
    by_node = np.argsort(node_of, kind="stable")
    groups = np.empty((len(sizes), 6), dtype=np.int64)
    group_of = np.empty(len(sizes), dtype=np.int64)
    seconds = ctypes.c_double()
    rows = np.stack([sizes.tokens, sizes.vision_tokens, sizes.patches, sizes.supervised_tokens, sizes.pieces], axis=1)
    settings, density = _struct_of(problem), np.ascontiguousarray(sizes.density)
    count = _entry_point()(settings, node_of[by_node], rows, density, len(rows), only_static, groups, group_of, seconds)
    if count < 0:
        raise MemoryError(f"planning {len(sizes)} samples on {problem.ranks} ranks ran out of memory")
    if count == 0:
        raise DHPError("no plan has a finite time; check the cost model, or raise the token budget of a rank")
    return _plan(groups[:count], group_of, tuple(by_node.tolist())), seconds.value + problem.cost.seconds_per_step


def _plan(groups: np.ndarray, group_of: np.ndarray, ranks: tuple[int, ...]) -> Plan:
    samples, ends = np.argsort(group_of, kind="stable").tolist(), np.bincount(group_of).cumsum().tolist()
    packs = [tuple(samples[start:end]) for start, end in pairwise([0, *ends])]
    batches: list[list[Group]] = [[] for _ in range(groups[:, 0].max() + 1)]
    for (batch, first, degree, a2a, recompute, one_exchange), pack in sorted(zip(groups.tolist(), packs, strict=True)):
        batches[batch].append(Group(ranks[first : first + degree], pack, a2a, recompute, bool(one_exchange)))
    return Plan(tuple(map(tuple, batches)))


def load_library() -> ctypes.CDLL:
    """The compiled search. It is built now if the install did not, or the sources have changed."""
    spare = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "megatron-dhp")
    name = library_name()
    try:
        for folder in (SOURCES, spare):
            if (folder / name).is_file():
                return ctypes.CDLL(str(folder / name))
        return ctypes.CDLL(str(build_library(SOURCES if os.access(SOURCES, os.W_OK) else spare)))
    except (OSError, subprocess.CalledProcessError) as error:
        reason = error.stderr.strip()[-500:] if isinstance(error, subprocess.CalledProcessError) else error
        raise DHPError(
            "the default and static solvers need their compiled search, which could not be built or loaded "
            f"({reason}). Install a C compiler (cc, or name one in CC), or use the solver 'paper'"
        ) from error


@cache
def _entry_point() -> "ctypes._NamedFuncPointer":
    function = load_library().dhp_search
    array, number = np.ctypeslib.ndpointer(np.int64, flags="C_CONTIGUOUS"), ctypes.c_int64
    function.argtypes = [
        *(ctypes.POINTER(_ProblemStruct), array, array, np.ctypeslib.ndpointer(np.float64), number, number),
        *(array, array, ctypes.POINTER(ctypes.c_double)),
    ]
    function.restype = number
    return function
