"""Lets verl's workers, and the Bridge that they build models with, run in fp32 with no GPU and no Ray cluster."""

import builtins
import importlib
import queue
import sys

import torch

from tests.hosts.bridge.stand_ins import Anything, FrameAttention

# Packages that no test reaches, by who imports them.
UNUSED = {
    "megatron.bridge": ("transformer_engine", "modelopt", "nvidia_resiliency_ext", "datasets", "diffusers", "wandb"),
    "verl": ("datasets", "uvicorn", "fastapi", "torchdata", "zmq"),
}


def import_verl():
    sys.modules["kernels"] = None  # too new for this transformers, which does without
    from megatron.core.extensions import transformer_engine as engine

    for name in [name for name, value in vars(engine).items() if type(value).__name__ == "MagicMock"]:
        if name.startswith("TE"):
            setattr(engine, name, type(name, (torch.nn.Module,), {}))
    real = builtins.__import__

    def import_or_pretend(name, scope=None, locals=None, fromlist=(), level=0):
        importer, package = (scope or {}).get("__name__", ""), name.partition(".")[0]
        pretends = not level and any(importer.startswith(who) and package in names for who, names in UNUSED.items())
        return Anything(name) if pretends else real(name, scope, locals, fromlist, level)

    builtins.__import__ = import_or_pretend
    for module in ("workers.engine_workers", "workers.engine.megatron", "models.mcore.bridge"):
        importlib.import_module(f"verl.{module}")


def use_the_cpu():
    from megatron.core.dist_checkpointing.strategies import filesystem_async
    from verl.models.mcore.patch import apply_patch_megatron_recomputation_backward
    from verl.plugin.platform import get_platform
    from verl.utils.torch_dtypes import PrecisionType

    from megatron_dhp.mcore import cpu

    cpu.enable()
    platform = type(get_platform())
    platform.current_device, platform.communication_backend_name = lambda self: "cpu", lambda self: "gloo"
    PrecisionType.to_dtype = staticmethod(lambda precision: torch.float32)
    torch.cuda.get_device_name, torch.cuda.mem_get_info = lambda *args: "CPU", lambda *args: (1, 1)
    filesystem_async.get_write_results_queue = lambda *args, **kwargs: queue.Queue()  # its own starts a process
    apply_patch_megatron_recomputation_backward()  # as on a GPU
    use_local_layers()


def use_local_layers():
    from megatron.bridge.models import gpt_provider
    from megatron.bridge.models.qwen_vl import qwen3_vl_provider
    from megatron.bridge.models.qwen_vl.modelling_qwen3_vl import model, transformer_block
    from megatron.bridge.peft import utils
    from megatron.core import tensor_parallel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer.enums import AttnMaskType
    from megatron.core.transformer.torch_norm import WrappedTorchNorm

    def full_attention():
        spec = get_gpt_layer_local_spec()
        attention = spec.submodules.self_attention
        attention.params["attn_mask_type"], attention.submodules.core_attention = AttnMaskType.no_mask, FrameAttention
        return spec

    gpt_provider.transformer_engine_layer_spec = gpt_provider.local_layer_spec
    qwen3_vl_provider.get_gpt_layer_with_transformer_engine_spec = lambda **unused: get_gpt_layer_local_spec(
        qk_layernorm=True, normalization="RMSNorm"
    )
    vars(model).update(
        get_vit_layer_with_transformer_engine_spec=full_attention,
        TENorm=WrappedTorchNorm,
        TEColumnParallelLinear=tensor_parallel.ColumnParallelLinear,
        TERowParallelLinear=tensor_parallel.RowParallelLinear,
    )
    transformer_block.TENorm, utils.HAVE_TE = WrappedTorchNorm, False
