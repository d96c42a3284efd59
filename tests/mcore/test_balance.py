"""The balance loss across two pipeline stages whose rows have 16 bits, against transformers' function."""

import pytest
import torch

from tests import ranks

LAYERS, EXPERTS, TOP_K, LENGTHS, SUPERVISED = 3, 6, 2, (700, 41), (5, 30)


def two_stages(dtype):
    from types import SimpleNamespace

    from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

    from megatron_dhp.mcore.balance import BalanceLoss

    torch.manual_seed(0)
    of_row = torch.tensor([1] * LENGTHS[0] + [0] * 3 + [2] * LENGTHS[1])
    mask = torch.zeros(len(of_row))
    mask[: SUPERVISED[0]] = mask[-SUPERVISED[1] :] = 1
    logits = (torch.randn(LAYERS, len(of_row), EXPERTS) + torch.randn(LAYERS, 1, EXPERTS)).requires_grad_()
    expected = sum(
        count * load_balancing_loss_func(tuple(logits[:, of_row == number]), EXPERTS, TOP_K)
        for number, count in enumerate(SUPERVISED, 1)
    )
    first, last = (
        BalanceLoss(0.5, layers=LAYERS, experts=EXPERTS, of_row=of_row, tokens=torch.tensor([1, *LENGTHS]))
        for _ in range(2)
    )
    hidden = torch.ones(len(of_row), 1, 20, dtype=dtype, requires_grad=True)
    sent = first.hand_on(first.attach(hidden, logits[0], TOP_K, of_row))
    received = sent.detach().requires_grad_()
    output = last.take_from(received)
    for layer in logits[1:]:
        output = last.attach(output, layer, TOP_K, of_row)
    alone = SimpleNamespace(size=lambda: 1)
    found = last.settle(mask, alone, alone)
    output.sum().backward()
    sent.backward(received.grad)
    (gradient,) = torch.autograd.grad(0.5 * expected, logits)
    return found.item(), expected.item(), ((logits.grad - gradient).norm() / gradient.norm()).item(), hidden.grad


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sums_cross_a_stage_exactly(dtype):
    ((found, expected, error, hidden_gradient),) = ranks.run(two_stages, 1, dtype)
    assert found == pytest.approx(expected, rel=1e-5) and error < 1e-5
    assert (hidden_gradient == 1).all()
