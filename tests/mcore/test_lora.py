"""The norm that an adapter repeats where Transformer Engine has fused it into the product."""

from types import SimpleNamespace

import pytest
import torch

from megatron_dhp.mcore.lora import Adaptation


@pytest.mark.parametrize("zero_centred", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.02)])
def test_the_folded_norm_is_the_products_own(zero_centred, dtype, tolerance):
    torch.manual_seed(0)
    sizes = torch.tensor([0, 1e-3, 1, 1e4])[:, None, None]  # a row of padding may be all zeros
    hidden, first, gain = (x.to(dtype) for x in (torch.randn(4, 1, 32) * sizes, torch.randn(3, 32), torch.randn(32)))
    config = SimpleNamespace(layernorm_epsilon=1e-6, layernorm_zero_centered_gamma=zero_centred)
    exact = hidden.double().requires_grad_()
    expected = torch.rms_norm(exact, (32,), gain.double() + zero_centred, 1e-6) @ first.double().T
    product = SimpleNamespace(layer_norm_weight=gain)
    found = Adaptation(config, None, 1)._first_product(product, hidden.requires_grad_(), first)
    (found.sum() + expected.sum()).backward()
    for ours, reference in ((found, expected), (hidden.grad, exact.grad)):
        assert ((ours - reference).norm(dim=-1) <= tolerance * reference.norm(dim=-1)).all()
