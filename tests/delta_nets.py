"""Lets Megatron's own gated delta net and `HybridModel` run on a CPU, as the oracle for whole jobs."""

from dataclasses import replace
from itertools import pairwise

import torch
from torch.nn.functional import conv1d, silu


def local_layer(experts=None, *, linear=False):
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.ssm.gated_delta_net import GatedDeltaNet, GatedDeltaNetSubmodules
    from megatron.core.transformer import ModuleSpec

    layer = get_gpt_layer_local_spec(experts, qk_layernorm=True, normalization="RMSNorm")
    if linear:
        parts = layer.submodules.self_attention.submodules
        parts = GatedDeltaNetSubmodules(parts.linear_qkv, parts.q_layernorm, parts.linear_proj)
        layer.submodules.self_attention = ModuleSpec(GatedDeltaNet, submodules=parts)
    return layer


def local_hybrid_stack(stack):
    """The stack's spec with local layers in place of Transformer Engine's."""
    from megatron.core.transformer.transformer_layer import TransformerLayerSubmodules

    def half(name, layer, *kept):
        parts = TransformerLayerSubmodules(**{part: getattr(layer.submodules, part) for part in kept})
        return {name: replace(getattr(stack.submodules, name), submodules=parts)}

    mixing, feeding = ("input_layernorm", "self_attention", "self_attn_bda"), ("pre_mlp_layernorm", "mlp", "mlp_bda")
    attention = local_layer()
    layers = half("gdn_layer", local_layer(linear=True), *mixing) | half("attention_layer", attention, *mixing)
    layers |= half("mlp_layer", local_layer(), *feeding) | half("moe_layer", local_layer(4), *feeding)
    norm, block = attention.submodules.input_layernorm, stack.submodules.mtp_block_spec
    (layer,), product = block.submodules.layer_specs, attention.submodules.self_attention.submodules.linear_qkv
    layer = replace(layer, submodules=type(layer.submodules)(norm, norm, norm, eh_proj=product))
    block = replace(block, submodules=replace(block.submodules, layer_specs=[layer]))
    return replace(stack, submodules=type(stack.submodules)(**layers, final_norm=norm, mtp_block_spec=block))


def stand_in_for_fla():
    """An observer. Each sample of a pack goes by itself through torch's convolution and Megatron's torch recurrence."""
    from megatron.core.ssm.gated_delta_net import common, gdn

    def spans(tensor, cu_seqlens):
        return [slice(*ends) for ends in pairwise([0, tensor.shape[1]] if cu_seqlens is None else cu_seqlens.unique())]

    def convolve(x, weight, bias, cu_seqlens=None, **unused):
        samples = [x[:, span].mT for span in spans(x, cu_seqlens)]
        options = dict(padding=weight.shape[1] - 1, groups=len(weight))
        parts = [conv1d(each, weight[:, None], bias, **options)[..., : each.shape[2]] for each in samples]
        return silu(torch.cat(parts, dim=2).mT), None

    def rule(q, k, v, g, beta, cu_seqlens=None, **unused):
        inputs = dict(q=q, k=k, v=v, g=g, beta=beta)
        samples = [{name: each[:, span] for name, each in inputs.items()} for span in spans(q, cu_seqlens)]
        return torch.cat([gdn.torch_chunk_gated_delta_rule(**each)[0] for each in samples], dim=1), None

    common.HAVE_FLA, common.l2norm = True, common.torch_l2norm
    gdn.causal_conv1d, gdn.chunk_gated_delta_rule = convolve, rule
