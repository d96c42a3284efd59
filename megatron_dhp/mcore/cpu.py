"""Lets Megatron, which assumes CUDA, train on CPU ranks over gloo. Never loaded in a GPU or NPU run."""

import contextlib
import copy
import functools
import importlib.util
import itertools
import os
from collections import defaultdict
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from megatron_dhp.mcore.cpu_overheads import GLOO_HOOK, keep_freed_memory
from megatron_dhp.mcore.patching import Hook, Patches

# Megatron's arguments that must have these values here: the others need CUDA or Transformer Engine.
ARGUMENTS = {
    "distributed_backend": "gloo",
    "transformer_impl": "local",
    "use_cpu_initialization": True,
    "apply_rope_fusion": False,
    "no_persist_layer_norm": True,
    "gradient_accumulation_fusion": False,
    "masked_softmax_fusion": False,
    "bias_gelu_fusion": False,
    "bias_swiglu_fusion": False,
    "bias_dropout_fusion": False,
    "moe_grouped_gemm": False,
    "moe_permute_fusion": False,
}

_FACTORIES = (
    *("tensor", "as_tensor", "arange", "linspace", "eye", "rand", "randn", "randint", "randperm", "empty_strided"),
    *(f"{kind}{like}" for kind in ("empty", "zeros", "ones", "full") for like in ("", "_like")),
)
_patches = Patches("Megatron")
_enabled = False


def enable() -> None:
    """Puts Megatron on the CPU, for as long as the process lasts. It is safe to repeat."""
    global _enabled
    if _enabled:
        return
    _enabled = True
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")  # Megatron checks it under TP and CP
    _patches.apply(_HOOKS)  # first, so that Megatron is imported by an unchanged torch
    torch.compiler.set_stance("force_eager")  # Megatron's fused functions would compile for every pack size
    keep_freed_memory()
    _redirect_tensors()
    _stand_in_for_cuda()
    latent = importlib.import_module("megatron.core.transformer.multi_latent_attention")
    if vars(latent).get("QuantizedTensor", object) is None:  # Transformer Engine's class, which it tests tensors for
        _patches.set(latent, "QuantizedTensor", type("QuantizedTensor", (), {}))


def _is_cuda(device: object) -> bool:
    return type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith("cuda"))


def _on_cpu(factory: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(factory)
    def make(*args: object, **kwargs: object) -> Any:
        if _is_cuda(kwargs.get("device")):
            kwargs["device"] = "cpu"
        kwargs.pop("pin_memory", None)
        return factory(*args, **kwargs)

    return make


def _redirect_tensors() -> None:
    """Makes tensors meant for CUDA on the CPU. A torch function mode would be slower, and is off in backward."""
    # `with torch.device(...)` lists the factories at its first use. Were ours listed, it would do nothing, and
    # transformers would load models with their rotary tables unset.
    with torch.device("meta"):
        torch.empty(0)
    for name in _FACTORIES:
        _patches.set(torch, name, _on_cpu(getattr(torch, name)))
    _patches.set(torch.Tensor, "new_empty", _on_cpu(torch.Tensor.new_empty))  # in expert parallelism
    move, type_name = _on_cpu(torch.Tensor.to), torch.Tensor.type

    def to(tensor: torch.Tensor, *args: object, **kwargs: object) -> torch.Tensor:
        return move(tensor, *(("cpu", *args[1:]) if args and _is_cuda(args[0]) else args), **kwargs)

    def type_(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = type_name(tensor, *args, **kwargs)
        # Megatron's optimizers recognise parameters by this name.
        return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result

    _patches.set(torch.Tensor, "to", to)
    _patches.set(torch.Tensor, "type", type_)
    for owner, name in ((torch.Tensor, "cuda"), (torch.Tensor, "pin_memory"), (torch.nn.Module, "cuda")):
        _patches.set(owner, name, lambda self, *args, **kwargs: self)
    _patches.set(torch.Tensor, "record_stream", do_nothing)


def do_nothing(*args: object, **kwargs: object) -> None:
    return None


class _Ordered:
    """A stream or an event. Work on a CPU is done in order, so there is never anything to wait for."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    wait = wait_stream = wait_event = record = synchronize = do_nothing

    def record_event(self, event: object = None) -> "_Ordered":
        return _Ordered()


def _stand_in_for_cuda() -> None:
    stream = _Ordered()
    answers: dict[str, Any] = {
        "current_device": 0,
        "device_count": int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        "is_available": False,  # also on a machine with too few GPUs for the ranks
        "is_current_stream_capturing": False,
        "get_device_properties": SimpleNamespace(major=8, minor=0, total_memory=1 << 34, name="cpu"),
        "get_device_capability": (8, 0),
        "memory_stats": defaultdict(int),
        **dict.fromkeys(("current_stream", "default_stream"), stream),
        **dict.fromkeys(("synchronize", "set_device", "empty_cache"), None),
        **dict.fromkeys(("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"), 0),
        "device_memory_used": 0,
    }
    for name, answer in answers.items():
        _patches.set(torch.cuda, name, lambda *args, answer=answer, **kwargs: answer)
    _patches.set(torch.cuda, "Stream", _Ordered)
    _patches.set(torch.cuda, "Event", _Ordered)
    _patches.set(torch.cuda, "stream", lambda stream: contextlib.nullcontext())
    _patches.set(torch.cuda, "manual_seed", torch.default_generator.manual_seed)
    _patches.set(torch.cuda, "get_rng_state", _get_rng_state)
    _patches.set(torch.cuda, "set_rng_state", _set_rng_state)
    _patches.set(torch.cuda, "FloatTensor", torch.FloatTensor)
    _patches.set(
        torch.cuda,
        "nvtx",
        SimpleNamespace(**{**vars(torch.cuda.nvtx), "range_push": do_nothing, "range_pop": do_nothing}),
    )


def _get_rng_state(*args: object, **kwargs: object) -> torch.Tensor:
    return torch.get_rng_state()


def _set_rng_state(state: torch.Tensor, *args: object, **kwargs: object) -> None:
    torch.set_rng_state(state)


def initialize_without_cuda(initialize: Callable[..., Any], *args: object, **kwargs: object) -> Any:
    return initialize(*args, **{**kwargs, "allow_no_cuda": True})


def _norm_under_sequence_parallelism(
    new: Callable[..., Any], cls: type, config: Any, *args: object, **kwargs: object
) -> Any:
    """Builds torch's norm with its gradients summed over TP, which is all that sequence parallelism asks of it."""
    unsplit = copy.copy(config)
    unsplit.sequence_parallel = False
    norm = new(cls, unsplit, *args, **kwargs)
    for parameter in norm.parameters():
        parameter.sequence_parallel = config.sequence_parallel
    return norm


def _attend_by_sample(
    attend: Callable[..., Any], module: Any, *tensors: Any, packed_seq_params: Any = None, **kwargs: Any
) -> Any:
    """Megatron's plain attention on each sample of a pack in turn, so that packed data has a baseline here."""
    if packed_seq_params is None:
        return attend(module, *tensors, **kwargs)
    bounds = packed_seq_params.cu_seqlens_q_padded
    bounds = (packed_seq_params.cu_seqlens_q if bounds is None else bounds).tolist()
    outputs = []
    for begin, end in itertools.pairwise(sorted(set(bounds))):
        future = torch.full((1, 1, end - begin, end - begin), "causal" in module.attn_mask_type.name).triu(1)
        outputs.append(attend(module, *(t[begin:end, None].contiguous() for t in tensors[:3]), future, **kwargs))
    return torch.cat(outputs)[:, 0]


def _gather_unevenly(
    gather: Callable[..., Any], outputs: list[torch.Tensor], own: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    if all(output.shape == own.shape for output in outputs):
        return gather(outputs, own, *args, **kwargs)
    group = args[0] if args else kwargs.get("group")
    outputs[torch.distributed.get_rank(group)].copy_(own)
    for rank, output in enumerate(outputs):
        torch.distributed.broadcast(output, group=group, group_src=rank)
    return None


def _reduce_unless_alone(reduce: Callable[..., Any], tensor: Any, group: Any = None, **options: object) -> Any:
    return tensor if group is not None and group.size() == 1 else reduce(tensor, group, **options)


def _compile_data_helpers(original: Callable[..., Any], *args: object, **kwargs: object) -> None:
    """Builds the index helpers of a checkout's GPT datasets. A wheel has them."""
    datasets = "megatron.core.datasets"
    buildable = torch.distributed.get_rank() == 0 and importlib.util.find_spec("pybind11")
    if buildable and not importlib.util.find_spec(f"{datasets}.helpers_cpp"):
        importlib.import_module(f"{datasets}.utils").compile_helpers()
    torch.distributed.barrier()


def _to_host(original: Callable[..., Any], tensor: Any, as_numpy: bool = False, record_stream: bool = False) -> Any:
    return tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor


def _exact_norm(
    original: Callable[..., Any], chunk_size: int, flag: object, tensor_lists: list[list[torch.Tensor]], *args: object
) -> tuple[torch.Tensor, None]:
    """The CPU's fp32 `norm` keeps a running sum, which falls 0.3% short over a real model's embedding."""
    squares = sum(tensor.norm(dtype=torch.float64).item() ** 2 for tensors in tensor_lists for tensor in tensors)
    return torch.tensor([squares**0.5], dtype=torch.float32), None


_NEEDS_DEVICE = "it needs a CUDA device"
_HOOKS = (
    GLOO_HOOK,
    Hook("megatron.core.optimizer.clip_grads:l2_norm_impl", _exact_norm, "it rounds too much on a CPU"),
    Hook("megatron.core.transformer.moe.moe_utils:maybe_move_tensor_to_cpu", _to_host, "it converts only CUDA tensors"),
    Hook("megatron.training.training:initialize_megatron", initialize_without_cuda, "it demands CUDA"),
    Hook("megatron.training.initialize:_compile_dependencies", _compile_data_helpers, "it builds CUDA kernels"),
    Hook(
        "megatron.core.transformer.dot_product_attention:DotProductAttention.forward",
        _attend_by_sample,
        "it refuses packed samples",
    ),
    Hook(
        "megatron.core.tensor_parallel.layers:reduce_from_tensor_model_parallel_region",
        _reduce_unless_alone,
        "on one rank it returns a view, to which ungrouped experts cannot add their bias",
    ),
    Hook(
        "megatron.core.tensor_parallel.inference_layers:is_inference_column_parallel_linear",
        lambda original, module: False,
        "its classes are Transformer Engine's",
        optional=True,
    ),
    Hook("torch.distributed:all_gather", _gather_unevenly, "gloo wants equal sizes, and TP over experts has others"),
    Hook("megatron.training.training:set_jit_fusion_options", do_nothing, _NEEDS_DEVICE),
    Hook("megatron.training.training:warmup_training_kernels", do_nothing, _NEEDS_DEVICE, optional=True),
    Hook("megatron.training.inprocess_restart:maybe_force_nccl_backend_init", do_nothing, _NEEDS_DEVICE, optional=True),
    Hook("megatron.core.tensor_parallel.random:_get_cuda_rng_state", _get_rng_state, _NEEDS_DEVICE),
    Hook(
        "megatron.core.tensor_parallel.random:_set_cuda_rng_state",
        lambda original, *args, **kwargs: _set_rng_state(*args, **kwargs),
        _NEEDS_DEVICE,
    ),
    Hook(
        "megatron.core.models.backends:WrappedTorchNorm.__new__",
        _norm_under_sequence_parallelism,
        "it refuses sequence parallelism",
    ),
)
