"""Lets Bridge be imported and its own models be built with no GPU and no Transformer Engine."""

import builtins
import importlib
import importlib.util
import itertools
import os
import sys
import types

import torch

ABSENT = ("transformer_engine", "modelopt", "nvidia_resiliency_ext", "datasets")


class Anything(types.ModuleType):
    """A module whose lower-case names are such modules, and whose other names are empty classes."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, Anything(name) if name.islower() else type(name, (torch.nn.Module,), {}))
        return getattr(self, name)

    def __call__(self, *args, **kwargs):
        return None


def import_bridge():
    if site := os.environ.get("MEGATRON_DHP_BRIDGE_SITE"):
        sys.path.append(site)
    from megatron.core.extensions import transformer_engine as engine

    for name, value in list(vars(engine).items()):
        if name.startswith("TE") and type(value).__name__ == "MagicMock":  # Bridge derives from these
            setattr(engine, name, type(name, (torch.nn.Module,), {}))
    absent, real_import = [name for name in ABSENT if importlib.util.find_spec(name) is None], builtins.__import__

    def import_for_bridge(name, scope=None, locals=None, fromlist=(), level=0):
        # Only Bridge sees them: Megatron would take a Transformer Engine that it can import for a real one.
        if (
            not level
            and name.partition(".")[0] in absent
            and (scope or {}).get("__name__", "").startswith("megatron.bridge")
        ):
            return Anything(name)
        return real_import(name, scope, locals, fromlist, level)

    builtins.__import__ = import_for_bridge
    importlib.import_module("megatron.bridge.training.pretrain")
    importlib.import_module("megatron_dhp.hosts.bridge.hooks")
    sys.modules["megatron.bridge.training.initialize"].compile_helpers = lambda: None


class FrameAttention(torch.nn.Module):
    """Full attention within each span of a pack, as Transformer Engine gives the tower."""

    def __init__(self, **unused):
        super().__init__()

    def forward(self, query, key, value, mask, packed_seq_params, **unused):
        spans = itertools.pairwise(packed_seq_params.cu_seqlens_q.tolist())
        attend = torch.nn.functional.scaled_dot_product_attention
        parts = [attend(*(t[begin:end].transpose(0, 1) for t in (query, key, value))) for begin, end in spans]
        return torch.cat(parts, dim=1).transpose(0, 1).flatten(1)


def local_gemma_layer(config):
    """Gemma 3's own attention classes, over Megatron's plain attention and between plain projections."""
    from megatron.bridge.models.gemma import gemma3_provider as gemma
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer.dot_product_attention import DotProductAttention

    gemma.Gemma3TEDotProductAttention.__bases__ = (DotProductAttention,)
    own = gemma.gemma3_layer_spec(config).submodules.self_attention
    spec = get_gpt_layer_local_spec(qk_layernorm=True, normalization="RMSNorm")
    attention = spec.submodules.self_attention
    attention.module, attention.params = own.module, own.params
    attention.submodules.core_attention = own.submodules.core_attention
    return spec


def use_local_layers():
    from megatron.bridge.models.qwen.modeling_qwen35 import hybrid
    from megatron.bridge.models.qwen_vl import qwen3_vl_provider
    from megatron.bridge.models.qwen_vl.modelling_qwen3_vl import model
    from megatron.bridge.peft import utils
    from megatron.core import tensor_parallel
    from megatron.core.models.gpt import gpt_layer_specs
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer.enums import AttnMaskType
    from megatron.core.transformer.torch_norm import WrappedTorchNorm

    from tests.delta_nets import local_hybrid_stack

    def tower_layer():
        spec = get_gpt_layer_local_spec()
        spec.submodules.self_attention.params["attn_mask_type"] = AttnMaskType.no_mask
        spec.submodules.self_attention.submodules.core_attention = FrameAttention
        return spec

    def language_layer(num_experts, qk_layernorm, **unused):
        return get_gpt_layer_local_spec(num_experts, qk_layernorm=qk_layernorm, normalization="RMSNorm")

    qwen3_vl_provider.get_gpt_layer_with_transformer_engine_spec = language_layer
    model.get_vit_layer_with_transformer_engine_spec = tower_layer
    predicting = gpt_layer_specs.get_gpt_mtp_block_spec
    gpt_layer_specs.get_gpt_mtp_block_spec = lambda *args, use_transformer_engine, **more: predicting(
        *args, False, **more
    )
    utils.HAVE_TE = False  # PEFT takes Megatron's placeholders for the real classes
    model.TENorm = WrappedTorchNorm
    hybrid.hybrid_stack_spec = local_hybrid_stack(hybrid.hybrid_stack_spec)
    hybrid.TESpecProvider = lambda: types.SimpleNamespace(layer_norm=lambda for_qk: WrappedTorchNorm)
    model.TEColumnParallelLinear = tensor_parallel.ColumnParallelLinear
    model.TERowParallelLinear = tensor_parallel.RowParallelLinear
