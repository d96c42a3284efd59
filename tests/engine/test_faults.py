from dataclasses import replace

import pytest
import torch

from megatron_dhp.engine.faults import MaskedSamples, screen_losses
from megatron_dhp.errors import DHPError


def with_broken(step, count):
    return replace(step, broken={number: f"clip {number} is gone" for number in range(count)})


def test_a_few_masked_samples_are_told_and_training_goes_on(step):
    masked = MaskedSamples()
    lines = [line for number in range(400) for line in masked.add(with_broken(step, number % 2))]
    assert len(lines) == 200 and lines[-1] == "masked out a sample (200 so far): clip 0 is gone"


@pytest.mark.parametrize(("good_steps", "most_steps"), [(0, 1), (5000, 13)])
def test_a_folder_that_vanishes_stops_the_run_however_long_it_has_been(step, good_steps, most_steps):
    masked = MaskedSamples()
    for _ in range(good_steps):
        masked.add(step)
    with pytest.raises(DHPError, match=r"could not be read.*clip 7 is gone"):
        for _ in range(most_steps):
            masked.add(with_broken(step, 8))


def test_a_masked_row_adds_nothing_whatever_it_holds():
    losses = torch.tensor([[1.0, torch.nan, torch.inf, 5.0, 2.0]], requires_grad=True)
    mask = torch.tensor([[1.0, 0, 0, 0, 0.5]])
    screened, not_finite = screen_losses(losses, mask)
    total = (screened * mask).sum()
    total.backward()
    assert total == 2 and torch.equal(losses.grad, mask) and not not_finite.any()
    assert screen_losses(losses, torch.ones(1, 5))[1].tolist() == [[False, True, True, False, False]]
