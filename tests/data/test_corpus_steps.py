"""What a worker hands to its rank."""

import numpy as np

from megatron_dhp.batch.packing import RankPosition
from megatron_dhp.batch.steps import StepPlanner
from megatron_dhp.data.corpus_steps import CorpusSteps
from tests.data.helpers import corpus_of, llava, video_record, write_image, write_video
from tests.engine.calibration.test_fit import problem_on


def test_frames_of_many_shapes_arrive_in_one_block_of_shared_memory(tmp_path, qwen):
    write_video(tmp_path / "clip.mp4")
    images = [write_image(tmp_path / f"{n}.png", 64, 64 + 32 * n, n).name for n in range(4)]
    corpus = corpus_of(tmp_path, [video_record(), *(llava("<image>", image=name) for name in images)], qwen)
    steps = CorpusSteps(corpus, seed=0, workers=1)
    steps.open(StepPlanner(problem_on([0]), "default", RankPosition(0)))
    try:
        step = steps.step(0, len(corpus))
    finally:
        steps.close()

    (batch,), (group,) = step.micro_batches, step.plan.groups()
    assert len(batch.pixels) == 5 and len({run.frames.untyped_storage().data_ptr() for run in batch.pixels}) == 1
    indices = corpus.order(0, len(corpus), 0)[list(group.samples)]
    arrived = [frame for run in batch.pixels for frame in run.frames.numpy()]
    for (member, number), frame in zip(batch.route.encoded, arrived, strict=True):
        np.testing.assert_array_equal(frame, corpus.decode(indices[member], [number])[0])
