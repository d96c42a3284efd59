"""Which samples of a loader are found to begin alike."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from megatron_dhp import Frame, LoadedSample
from megatron_dhp.data.loaders.likeness import gather_marks, opening_of
from megatron_dhp.planner.plan import Prefix
from megatron_dhp.planner.prefixes import PrefixTree

FRAMES = [Frame(5 + 30 * n, 30, 120, (1, 60, 60)) for n in range(3)]  # to row 95
PIXELS = torch.rand(3, 60, 60, generator=torch.Generator().manual_seed(0)).bfloat16()


def sample(answer=10, prompt=122, frames=FRAMES, pixels=PIXELS, **changes):
    """`changes` name a row of a column."""
    rows = np.arange(prompt + answer)
    columns = dict(tokens=rows % 7, labels=rows % 5, loss_mask=rows >= prompt, position_ids=np.stack([rows] * 3))
    columns["weight"] = np.zeros(len(rows), np.float16)
    for name, row in changes.items():
        np.atleast_2d(columns[name])[-1, row] += 1
    return LoadedSample(columns, frames, pixels[: len(frames)].clone())


def prefixes(*samples, gathered=None):
    thread = SimpleNamespace(gather=gathered or (lambda value: [value]))
    marks = gather_marks(thread, list(map(opening_of, samples)), dict(enumerate(samples)))
    return PrefixTree(marks, [each.size.tokens for each in samples]).prefixes(range(len(samples)))


def with_pixel_changed(frame):
    pixels = PIXELS.clone()
    pixels[frame, 1, 1] += 1
    return pixels


@pytest.mark.parametrize(
    ("other", "tokens", "frames"),
    [
        (dict(answer=3), 122, 3),
        (dict(answer=1500), 122, 3),
        (dict(prompt=110), 108, 3),
        (dict(loss_mask=101), 100, 3),
        (dict(tokens=95), 95, 3),
        (dict(tokens=94), 65, 2),
        (dict(labels=70), 65, 2),
        (dict(position_ids=97), 96, 3),
        (dict(weight=64), 35, 1),
        (dict(pixels=with_pixel_changed(2)), 65, 2),
        (dict(frames=[FRAMES[0], replace(FRAMES[1], video=True), FRAMES[2]]), 35, 1),
        (dict(frames=FRAMES[:1]), 35, 1),
        (dict(pixels=with_pixel_changed(0)), 0, 0),
        (dict(pixels=PIXELS.view(torch.float16)), 0, 0),
        (dict(answer=2000), 0, 0),
    ],
)
def test_a_prefix_ends_before_any_difference_and_between_frames(other, tokens, frames):
    expected = [Prefix((0, 1), tokens, 30 * frames, 120 * frames)] if tokens else []
    assert prefixes(sample(), sample(**other)) == expected


def test_a_sample_without_any_loss_keeps_a_row():
    assert prefixes(sample(answer=0), sample(answer=0)) == [Prefix((0, 1), 121, 90, 360)]


class DecodedOnDemand:
    """Its frames are freed once they are read, so the next may lie at the same address."""

    def __init__(self, brightness):
        self.brightness = brightness

    def __len__(self):
        return len(FRAMES)

    def __getitem__(self, frame):
        return torch.full((60, 60), self.brightness * frame)


def test_frames_that_are_made_on_demand_are_told_apart():
    videos = [replace(sample(), pixels=DecodedOnDemand(brightness)) for brightness in range(16)]
    assert prefixes(*videos) == [Prefix(tuple(range(16)), 35, 30, 120)]


def test_samples_that_begin_differently_cost_no_message():
    assert not prefixes(sample(), sample(tokens=3), sample(pixels=PIXELS.flip(0)), gathered=pytest.fail)
