"""The rules that a run must meet, applied before any group exists.

They read Megatron's own names from any object that has them: its arguments, a `TransformerConfig`, or the few flags
that `megatron-dhp check` parses. A rule whose inputs are absent is passed over.
"""

import importlib.metadata
import math
import re
from collections.abc import Iterator, Sequence

from megatron_dhp.config.dhp import DHPConfig
from megatron_dhp.config.refusals import Refusal, Spelling
from megatron_dhp.config.unsupported import unsupported_features
from megatron_dhp.config.values import LARGEST_COUNT, Count, wanted

COMM_TYPES = ("p2p", "all_gather", "a2a", "a2a+p2p")
HIERARCHICAL = "a2a+p2p"
_TP, _PP, _CP = "tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size"
_EP, _ETP = "expert_model_parallel_size", "expert_tensor_parallel_size"
_TYPE, _SIZES = "cp_comm_type", "hierarchical_context_parallel_sizes"
_LARGEST_SUGGESTED_A2A = 128
_OWN_MEMORY_SETTINGS = (
    *("recompute_granularity", "recompute_activations", "moe_layer_recompute"),
    *("cpu_offloading", "cpu_offloading_num_layers", "fine_grained_activation_offloading"),
    *("recompute_activation_function", "recompute_norm", "swap_attention"),  # MindSpeed's
)
# The first Transformer Engine that runs each type at all, and the first that runs it on packed samples.
_ENGINE_FOR_TYPE = {HIERARCHICAL: (1, 12)}
_ENGINE_FOR_PACKED_TYPE = {"a2a": (2, 10), "all_gather": (2, 18), HIERARCHICAL: (2, 19)}


def validate(settings: object, dhp: DHPConfig | None = None, *, world_size: int | None = None) -> None:
    """Raise one `DHPError` that lists every broken rule."""
    Spelling.of_arguments(settings).refuse(broken_rules(settings, dhp or DHPConfig(), world_size))


def require_hierarchy(settings: object) -> None:
    """Apply the one rule that guards gradients even where DHP is off and nothing else is checked."""
    Spelling.of_arguments(settings).refuse(missing_hierarchy(settings))


def broken_rules(settings: object, dhp: DHPConfig, world_size: int | None) -> Iterator[Refusal]:
    bad_sizes = list(_parallel_sizes(settings, world_size))
    yield from bad_sizes
    yield from missing_hierarchy(settings)
    if not bad_sizes:
        yield from _static_context_parallelism(settings)
    if dhp.enabled:
        yield from unsupported_features(settings)
        yield from _mindspeed(settings)
        yield from _one_kind_of_recompute(settings, dhp)
        if not bad_sizes:
            yield from _planner_limits(settings, dhp, world_size)
    else:
        yield from _transformer_engine(settings)


def freezing_refusals(settings: object, *, has_encoder: bool) -> Iterator[Refusal]:
    """The rules of pretrain_vlm.py on what it may freeze."""
    frozen = "freeze_language_model"
    if not getattr(settings, frozen, False):
        return
    keeps_optimizer = getattr(settings, "save", None) and not getattr(settings, "no_save_optim", False)
    if not has_encoder:
        yield Refusal(frozen, True, "which leaves nothing of the text model in {hf_model} to train")
    elif getattr(settings, "freeze_encoder", False) and getattr(settings, "freeze_projector", False):
        reason = "so with {freeze_encoder} and {freeze_projector} the model's parts are all frozen"
        yield Refusal(frozen, True, reason, "drop one of them")
    elif keeps_optimizer and _size(settings, "pipeline_model_parallel_size") > 1:
        reason = "which leaves the later pipeline stages without an optimizer, and Megatron cannot checkpoint that"
        yield Refusal(frozen, True, reason, "add {no_save_optim} {no_load_optim}, or use TP in place of PP")


def sharing_refusals(settings: object, world_size: int | None, *, has_delta_nets: bool) -> Iterator[Refusal]:
    """The rules of pretrain_vlm.py on how ranks share its checkpoint's experts and delta nets."""
    if any(_parallel_sizes(settings, world_size)):
        return
    tp, ep, experts = _size(settings, _TP), _size(settings, _EP), getattr(settings, "num_experts", None)
    etp = tp if getattr(settings, _ETP, None) is None else _size(settings, _ETP)
    if not (_is_count(ep) and _is_count(etp)):
        yield Refusal(*((_ETP, etp) if _is_count(ep) else (_EP, ep)), remedy=f"give {wanted(Count)}")
    elif ep > 1 and not experts:
        yield Refusal(_EP, ep, "but the model in {hf_model} has no experts", "drop it")
    elif experts:
        if experts % ep:
            yield Refusal(_EP, ep, f"which does not divide the {experts} experts", "use a divisor")
        if (width := getattr(settings, "moe_ffn_hidden_size", None)) and width % etp:
            yield Refusal(_ETP, etp, f"which does not divide an expert's width of {width}", "use a divisor")
        if world_size and world_size % (ep * etp * (pp := _size(settings, _PP))):
            reason = f"and {world_size} ranks cannot be divided by that x {{{_ETP}}} {etp} x {{{_PP}}} {pp}"
            yield Refusal(_EP, ep, reason, "change a size or the number of ranks")
    heads = getattr(settings, "linear_num_key_heads", None)
    if has_delta_nets and heads and heads % tp:
        yield Refusal(_TP, tp, f"which does not divide the {heads} key heads of the delta nets", "use a divisor")


def idle_planner_settings(dhp: DHPConfig) -> Iterator[Refusal]:
    """Settings that pretrain_vlm.py would replace with those of static CP."""
    reason = "which chooses how DHP plans, but {dhp} is not given"
    if not dhp.enabled and dhp.solver != "default":
        yield Refusal("dhp_solver", dhp.solver, reason, "add it")
    if not dhp.enabled and dhp.a2a_size is not None:
        yield Refusal("dhp_a2a_size", dhp.a2a_size, reason, "add it")


def missing_hierarchy(settings: object) -> Iterator[Refusal]:
    if HIERARCHICAL in comm_types(settings) and not _hierarchy(settings):
        yield Refusal(
            _SIZES,
            None,
            "but {cp_comm_type} has a2a+p2p. Older stacks then turn context-parallel communication off and train on "
            "broken gradients",
            "give the a2a size and the ring size, whose product is {context_parallel_size}, or use p2p",
        )


def comm_types(settings: object) -> list[str]:
    given = getattr(settings, _TYPE, None) or "p2p"
    return [given] if isinstance(given, str) else list(given)


def kv_heads_per_rank(settings: object) -> int | None:
    """The KV heads of a tensor-parallel rank. Megatron repeats a head where TP outnumbers them, so at least one."""
    heads = getattr(settings, "num_query_groups", None)
    if heads is None or not getattr(settings, "group_query_attention", True):
        heads = getattr(settings, "num_attention_heads", None)
    return None if heads is None else max(1, heads // _size(settings, _TP))


def static_a2a_size(settings: object) -> int | None:
    """The all-to-all size that the static configuration asks for, if it asks for one."""
    if sizes := _hierarchy(settings):
        return sizes[0]
    return _size(settings, _CP) if "a2a" in comm_types(settings) else None


def transformer_engine_version() -> str | None:
    try:
        return importlib.metadata.version("transformer_engine")
    except importlib.metadata.PackageNotFoundError:
        return None


def _hierarchy(settings: object) -> Sequence[int] | None:
    return getattr(settings, _SIZES, None)


def _size(settings: object, name: str) -> int:
    size = getattr(settings, name, None)
    return 1 if size is None else size


def _is_count(value: object) -> bool:
    return type(value) is int and 0 < value <= LARGEST_COUNT


def _is_pair_of_counts(sizes: object) -> bool:
    return isinstance(sizes, list | tuple) and len(sizes) == 2 and all(map(_is_count, sizes))


def _parallel_sizes(settings: object, world_size: int | None) -> Iterator[Refusal]:
    sizes = {name: _size(settings, name) for name in (_TP, _PP, _CP)}
    given = sizes if world_size is None else {**sizes, "world_size": world_size}
    wrong = {name: size for name, size in given.items() if not _is_count(size)}
    for name, size in wrong.items():
        yield Refusal(name, size, remedy=f"give {wanted(Count)}")
    if not wrong and world_size is not None and world_size % math.prod(sizes.values()):
        others = " x ".join(f"{{{name}}} {sizes[name]}" for name in (_TP, _PP))
        reason = f"and {world_size} ranks cannot be divided by that x {others}"
        yield Refusal(_CP, sizes[_CP], reason, "change a size or the number of ranks")


def _static_context_parallelism(settings: object) -> Iterator[Refusal]:
    types, degree = comm_types(settings), _size(settings, _CP)
    for unknown in dict.fromkeys(str(kind) for kind in types if kind not in COMM_TYPES):
        yield Refusal(_TYPE, unknown, "an unknown type", f"choose among {', '.join(COMM_TYPES)}")
    layers = getattr(settings, "num_layers", None)
    if layers is not None and len(types) not in (1, layers):
        yield Refusal(_TYPE, types, f"{len(types)} types for {layers} layers", "give one type, or one for each layer")
    if "a2a" in types:
        yield from _a2a_divides_heads(settings, degree, _CP, degree, " under {cp_comm_type} a2a")
    yield from _hierarchy_fits(settings)
    length = getattr(settings, "seq_length", None)
    if length is not None and degree > 1 and length % (2 * degree):
        reason = f"which is not divisible by 2 x {{context_parallel_size}} = {2 * degree}"
        yield Refusal("seq_length", length, reason, f"use {length + -length % (2 * degree)}")


def _hierarchy_fits(settings: object) -> Iterator[Refusal]:
    if not (sizes := _hierarchy(settings)):
        return
    if not _is_pair_of_counts(sizes):
        yield Refusal(_SIZES, sizes, remedy="give two positive whole numbers, the a2a size and then the ring size")
    else:
        if math.prod(sizes) != (degree := _size(settings, _CP)):
            reason = f"which make {math.prod(sizes)} ranks, but {{context_parallel_size}} is {degree}"
            yield Refusal(_SIZES, sizes, reason, "make their product equal to it")
        yield from _a2a_divides_heads(settings, sizes[0], _SIZES, sizes)
    if HIERARCHICAL not in comm_types(settings):
        yield Refusal(_SIZES, sizes, "but no layer uses it", "set {cp_comm_type} to a2a+p2p, or drop the sizes")


def _a2a_divides_heads(settings: object, a2a: int, setting: str, value: object, when: str = "") -> Iterator[Refusal]:
    heads = kv_heads_per_rank(settings)
    if heads is not None and heads % a2a:
        allowed = ", ".join(str(size) for size in range(1, _LARGEST_SUGGESTED_A2A + 1) if heads % size == 0)
        yield Refusal(
            setting,
            value,
            f"and the a2a size {a2a}{when} does not divide the {heads} KV heads of a tensor-parallel rank",
            f"use an a2a size among {allowed}, and let the ring take the other ranks",
        )


def _planner_limits(settings: object, dhp: DHPConfig, world_size: int | None) -> Iterator[Refusal]:
    if dhp.a2a_size is not None:
        yield from _a2a_divides_heads(settings, dhp.a2a_size, "dhp_a2a_size", dhp.a2a_size)
        sizes = _hierarchy(settings)
        if sizes and _is_pair_of_counts(sizes) and dhp.a2a_size > sizes[0]:
            reason = f"over the bound {sizes[0]} that {{hierarchical_context_parallel_sizes}} sets"
            yield Refusal("dhp_a2a_size", dhp.a2a_size, reason, "lower it")
    if world_size is None:
        return
    pool = world_size // _size(settings, _TP) // _size(settings, _PP)
    for name, size in (("dhp_a2a_size", dhp.a2a_size), ("dhp_static_degree", dhp.static_degree)):
        if size and size > pool:
            yield Refusal(name, size, f"but the DP x CP pool has {pool} ranks", "lower it")


def own_memory_setting(settings: object) -> str | None:
    """The setting by which Megatron itself drops or moves activations, if the job has one."""
    return next((name for name in _OWN_MEMORY_SETTINGS if getattr(settings, name, None)), None)


def _one_kind_of_recompute(settings: object, dhp: DHPConfig) -> Iterator[Refusal]:
    if dhp.recompute == "auto" and (name := own_memory_setting(settings)):
        reason = "which cannot be used with {dhp_recompute} auto, as both would decide what a layer keeps"
        yield Refusal(name, getattr(settings, name), reason, "drop one of them")


def _mindspeed(settings: object) -> Iterator[Refusal]:
    """Refuse CP above 1 under MindSpeed, which then wraps attention and cuts batches by its own static groups."""
    is_mindspeed = getattr(settings, "context_parallel_algo", None) is not None
    if is_mindspeed and (degree := _size(settings, _CP)) != 1:
        yield Refusal(
            _CP,
            degree,
            "which turns on MindSpeed's own {context_parallel_algo}, and that cannot run beside {dhp}",
            "set it to 1. DHP still forms groups from all data-parallel ranks",
        )


def _transformer_engine(settings: object) -> Iterator[Refusal]:
    """Refuse a type that the installed Transformer Engine lacks: without DHP, it runs context parallelism."""
    if getattr(settings, "transformer_impl", "transformer_engine") != "transformer_engine":
        return
    installed = transformer_engine_version()
    if installed is None or _size(settings, _CP) == 1:
        return
    packed = any(getattr(settings, name, None) for name in ("sft", "use_varlen_dataset", "sequence_packing_scheduler"))
    version = tuple(int(part) for part in re.findall(r"\d+", installed)[:2])
    for kind, needed in (_ENGINE_FOR_PACKED_TYPE if packed else _ENGINE_FOR_TYPE).items():
        if kind in comm_types(settings) and version < needed:
            yield Refusal(
                _TYPE,
                kind,
                f"which{' on packed samples' if packed else ''} needs Transformer Engine {needed[0]}.{needed[1]} or "
                f"newer, and {installed} is installed",
                "upgrade it, use p2p, or turn on {dhp}",
            )
