"""The layer split, against trying every split."""

import itertools
import random
from dataclasses import replace

import pytest

from megatron_dhp.errors import DHPError
from megatron_dhp.planner import ModelShape, VisionShape, estimate_cost
from megatron_dhp.planner.builder import Parallelism
from megatron_dhp.planner.layer_split import (
    StageMemory,
    busiest_stage_share,
    choose_stage_layers,
    chunk_layers,
    stage_layout,
)

SHAPE = ModelShape(layers=28, hidden=2048, ffn_hidden=6144, heads=16, kv_heads=8, head_dim=128, vocab=151936)
ENCODER = VisionShape(layers=24, hidden=1024, ffn_hidden=4096, patch_width=1536, patches_per_frame=1024)
COST = replace(
    estimate_cost(SHAPE, "h100"),
    seconds_per_token=1,
    seconds_per_token_squared=0.01,
    seconds_per_vision_token=0.1,
    seconds_per_patch=0.2,
    seconds_per_supervised_token=0.5,
)


def stage_work(sizes, split):
    work = [sum(t + 0.01 * t * t for t, _, _, _ in sizes) * count / sum(split) for count in split]
    work[0] += sum(0.1 * vision + 0.2 * patches for _, vision, patches, _ in sizes)
    work[-1] += sum(0.5 * supervised for _, _, _, supervised in sizes)
    return work


@pytest.mark.parametrize("seed", range(40))
def test_no_split_has_a_less_busy_stage(seed):
    draw = random.Random(seed).randint
    stages, virtual = draw(1, 4), draw(1, 2)
    layers = stages * virtual + draw(0, 9)
    most = [-(-layers // stages) + draw(0, 4) for _ in range(stages)]
    lengths = [(draw(0, 50) * (seed % 3 > 0), draw(1, 30)) for _ in range(5)]
    sizes = [(vision + text, vision, 4 * vision, draw(0, text)) for vision, text in lengths]
    splits = [s for s in itertools.product(*(range(virtual, top + 1) for top in most)) if sum(s) == layers]
    chosen = choose_stage_layers(COST, sizes, layers, stages, virtual_stages=virtual, most_layers=most)
    work = stage_work(sizes, chosen)
    assert chosen in splits and max(work) == pytest.approx(min(max(stage_work(sizes, split)) for split in splits))
    assert busiest_stage_share(COST, sizes, chosen) == pytest.approx(max(work) / sum(work))
    chunks = chunk_layers(chosen, virtual)
    assert min(chunks) >= 1 and tuple(sum(chunks[stage::stages]) for stage in range(stages)) == chosen


def test_the_chunks_with_the_encoder_and_the_output_layer_get_the_smaller_shares():
    assert stage_layout((3, 4, 5), 2) == "E,t*1|t*2|t*3|t*2|t*2|t*2,L"


def test_too_few_layers_are_refused():
    with pytest.raises(DHPError, match="3 layers are too few for 2 pipeline stages of 2 virtual stages each"):
        choose_stage_layers(COST, [(9,)], 3, 2, virtual_stages=2)


def test_a_stage_gains_layers_only_where_memory_allows():
    def most(budget, recompute=True, shape=SHAPE, capacity=80e9, experts=None):
        parallelism = Parallelism(pools=[[0]], pipeline_stages=2, plans_recompute=recompute)
        memory = StageMemory(shape=shape, parallelism=parallelism, experts=experts, capacity_bytes=capacity)
        return memory.most_layers(budget)

    # The first stage is the fullest, with two micro-batches in flight.
    assert most(None, recompute=False)[0] == most(30000)[0] == 14 < most(None)[0] < 14 / 0.75
    assert most(30000)[1] > 20 and most(1000)[0] > 20
    # Where weights fill the device, the last stage gains only what the encoder takes on the first.
    tight = most(1, shape=replace(SHAPE, vision=ENCODER), capacity=24e9)
    assert tight == (14, 14 + ENCODER.weights // SHAPE.layer_weights)
    # A device stores also the experts that a token skips.
    assert most(1000, shape=replace(SHAPE, moe_top_k=1), experts=6) == (14, 14)
