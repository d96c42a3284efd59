"""Lets Megatron's own multi-latent attention run on a CPU, as the oracle for whole jobs."""

import torch
from torch.nn.functional import scaled_dot_product_attention


def stand_in_for_the_engines_attention():
    """An observer. Megatron's plain attention takes no head sizes, so torch's does its work."""
    from megatron.core.transformer.dot_product_attention import DotProductAttention

    def build(self, *, attn_mask_type, softmax_scale=None, **unused):
        torch.nn.Module.__init__(self)
        self.attn_mask_type, self.scale = attn_mask_type, softmax_scale

    def attend(self, query, key, value, mask, **unused):
        inputs = [each.movedim(0, 2) for each in (query, key, value)]
        return scaled_dot_product_attention(*inputs, is_causal=True, scale=self.scale).movedim(2, 0).flatten(2)

    DotProductAttention.__init__, DotProductAttention.forward = build, attend
    DotProductAttention.sharded_state_dict = lambda *args, **kwargs: {}
