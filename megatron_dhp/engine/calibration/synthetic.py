"""A trial as one rank's micro-batch, packed and routed by the code that real samples go through."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from megatron_dhp.batch.packing import MicroBatch, Pixels, columns_of, filler, pack
from megatron_dhp.batch.routing import route_frames
from megatron_dhp.batch.sample import Frame, Sample
from megatron_dhp.batch.steps import StepPlanner
from megatron_dhp.engine.calibration.trials import Trial
from megatron_dhp.planner import VisionShape


class Picture(NamedTuple):
    """A typical frame, and its pixels as the model's encoder takes them."""

    frame: Frame
    pixels: torch.Tensor
    dealt_over_tp: bool  # or else a TP group encodes each frame together


def synthetic_batch(trial: Trial, place: StepPlanner, picture: Picture | None, vocab: int) -> MicroBatch:
    """Only the first stage needs a `picture`."""
    multiple, frame = place.problem.pack_multiple, picture.frame if picture else None
    group = next((group for group in trial.groups if place.rank in group.ranks), None)
    if group is None:
        return filler(place.rank, multiple)
    chance = np.random.default_rng(group.ranks[0])  # alike on the ranks that share the pack
    samples = []
    for length, vision, _ in trial.sizes:
        starts = range(length - vision, length, frame.tokens) if frame else ()
        frames = tuple(replace(frame, start=start) for start in starts if frame)
        tokens = chance.integers(max(1, vocab // 2), size=length)  # the vocabulary's end may be padding
        samples.append(Sample("synthetic", tokens, np.ones(length, bool), np.arange(length)[None], frames))
    batch = pack(group, place.rank, [columns_of(sample) for sample in samples], multiple)
    if picture is None or not place.first_stage:
        return batch
    route = route_frames(samples, batch.layout, *((place.tp_rank, place.tp_size) if picture.dealt_over_tp else (0, 1)))
    if route is None or not (count := len(route.encoded)):
        return replace(batch, route=route)
    pixels = Pixels(torch.stack([picture.pixels] * count), picture.frame.video)
    return replace(batch, route=route, pixels=(pixels,), frames=(picture.frame,) * count)


def typical_picture(model: Sequence[Any], vision: VisionShape) -> Picture | None:
    """From the module that has `typical_frame`, if this stage has one. `patch_dtype` says that it takes patches."""
    towers = [module for chunk in model for module in chunk.modules() if hasattr(module, "typical_frame")]
    if not towers:
        return None
    frame, chance = towers[0].typical_frame(vision.patches_per_frame), torch.Generator().manual_seed(0)
    if dtype := getattr(towers[0], "patch_dtype", None):
        return Picture(frame, torch.randn(frame.patches, vision.patch_width, generator=chance).to(dtype), False)
    return Picture(frame, torch.randint(256, (*frame.shape, 3), generator=chance, dtype=torch.uint8), True)
