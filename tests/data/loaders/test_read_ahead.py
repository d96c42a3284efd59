"""The read-ahead source on bare gloo ranks: a pool of two, under TP 2 or PP 2."""

import numpy as np
import pytest
import torch
import torch.distributed as dist

from megatron_dhp.batch.packing import RankPosition
from megatron_dhp.batch.sample import Frame
from megatron_dhp.batch.steps import StepPlanner
from megatron_dhp.data.loaders.adapters import LoadedSample
from megatron_dhp.data.loaders.read_ahead import LoaderSteps
from megatron_dhp.data.loaders.thread import ReadAheadThread
from megatron_dhp.errors import DHPError
from megatron_dhp.planner import ModelShape, Problem, estimate_cost
from tests import ranks

READERS, END = 2, 28


def sample(number):
    """Token t of sample n is 1000 n + t + 1, and a frame's pixels hold its place."""
    length = 9 + number * 7 % 30
    tokens = 1000 * number + 1 + np.arange(length)
    frames = [Frame(2 * f, 2, 8, (1, 2, 4)) for f in range(number % 4)]
    pixels = [torch.full((8, 3), 4 * number + f, dtype=torch.bfloat16) for f in range(len(frames))]
    columns = {"tokens": tokens, "labels": tokens, "loss_mask": tokens > 0, "position_ids": np.stack([tokens] * 3)}
    return LoadedSample(columns, frames, pixels)


class Loader:
    def __init__(self, reader):
        self.state = {"next": reader}

    def __next__(self):
        if self.state["next"] >= END:
            raise StopIteration
        self.state["next"] += READERS
        return sample(self.state["next"] - READERS)

    def save_state(self):
        return self.state

    def restore_state(self, state):
        self.state = dict(state)


def seen(step):
    tokens, frames = [], []
    for batch in step.micro_batches:
        assert (batch.columns["position_ids"] == batch.columns["tokens"]).all()
        assert (batch.columns["loss_mask"] == (batch.sample_of_row >= 0)).all()
        tokens += batch.columns["tokens"][batch.sample_of_row >= 0].tolist()
        frames += [int(frame[0, 0]) for pixels in batch.pixels for frame in pixels.frames]
        assert len(batch.frames) == sum(len(pixels.frames) for pixels in batch.pixels)
    return tokens, frames


def job(by_stage):
    dist.init_process_group("gloo")
    pool_rank, other = divmod(dist.get_rank(), 2)
    cost = estimate_cost(
        ModelShape(layers=2, hidden=32, ffn_hidden=64, heads=2, kv_heads=2, head_dim=16, vocab=64), "cpu"
    )
    problem = Problem(ranks=2, node_of=(0, 0), max_tokens_per_rank=26, kv_heads=2, cost=cost, pack_multiple=2)
    place = {"first_stage": other == 0} if by_stage else {"tp_rank": other, "tp_size": 2}
    thread = ReadAheadThread(torch.device("cpu"), None)

    def source(start, state=None, readers=READERS):
        loader = None if other else Loader(pool_rank)
        steps = LoaderSteps(loader, thread, readers=readers, start=start, samples_per_item=2, checkpointed=True)
        if state:
            steps.restore_state(state)
        steps.open(StepPlanner(problem, "default", RankPosition(pool_rank, **place)))
        return steps

    first = source(0)
    first.step(0, 4)
    assert other or first.state_before_read_ahead() == {"next": 4 + pool_rank} != first.loader.state
    # A step, its replay, a larger one, one after a skip, and a smaller one.
    results = [(asked, seen(first.step(*asked))) for asked in [(0, 4), (0, 4), (4, 6), (16, 6), (22, 2)]]
    state = first.save_state()
    # A restart may replay the step that was running.
    results.append(((22, 2), seen(source(22, first.save_state(22)).step(22, 2))))
    resumed = source(24, state)
    results.append(((24, 4), seen(resumed.step(24, 4))))
    with pytest.raises(DHPError, match="train loader ran out after 28 samples"):
        resumed.step(28, 4)
    with pytest.raises(DHPError, match="each of 2 data-parallel ranks, and this run has 4"):
        source(24, state, readers=4)
    thread.close()
    return results


@pytest.mark.parametrize("by_stage", [False, True], ids=["tp2", "pp2"])
def test_every_token_and_frame_arrives_once(by_stage):
    for steps in zip(*ranks.run(job, 4, by_stage), strict=True):
        start, count = steps[0][0]
        numbers = range(start, start + count)
        tokens, frames = zip(*(found for _, found in steps), strict=True)
        assert tokens[0] == tokens[1] and tokens[2] == tokens[3]
        assert sorted(tokens[0] + tokens[2]) == [token for n in numbers for token in sample(n).columns["tokens"]]
        assert sorted(frame for held in frames for frame in held) == [4 * n + f for n in numbers for f in range(n % 4)]
        assert not by_stage or frames[1] == frames[3] == []
