"""Questions on one video, in Megatron's loop, against transformers' model on whole samples."""

from collections import Counter
from functools import partial

import pytest

from megatron_dhp.batch.packing import RankPosition
from megatron_dhp.batch.steps import StepPlanner
from megatron_dhp.data.corpus import BrokenMediaError, Corpus
from megatron_dhp.data.corpus_steps import CorpusSteps
from megatron_dhp.planner import Group, Plan
from megatron_dhp.tools.report import read_run
from tests.data.helpers import chat, llava, write_image, write_manifest, write_video
from tests.finetune.jobs import BATCH, PP2, TP2, assert_same_gradients, assert_same_training, flags_for, train
from tests.finetune.reference import corpus_of
from tests.planner.cases import problem_of

SYSTEM = "Answer as briefly as you can, and never say what you do not see. " * 3


@pytest.fixture(scope="module")
def questions(tmp_path_factory):
    """One step. The last clip has the first one's size, so its placeholders are the same too."""
    folder = tmp_path_factory.mktemp("questions")
    write_video(folder / "a.mp4", frames=60)
    write_video(folder / "b.mp4", frames=60, codec="mpeg4")
    write_image(folder / "a.png")
    records = [
        llava("<video>\nWhat moves?", "Blocks.", video="a.mp4"),
        llava("<video>\nWhat moves?", "Nothing that has a name.", video="a.mp4"),
        llava("<video>\nWhere to?", "To the right.", video="a.mp4"),
        llava("<video>\nAnd <image>?", "A still.", video="a.mp4", image="a.png"),
        *(chat(question, "No.", system=SYSTEM) for question in ("Is it day?", "Does it rain here?")),
        llava("Hello", "Good day."),
        llava("<video>\nWhat moves?", "Blocks.", video="b.mp4"),
    ]
    assert len(records) == BATCH
    return write_manifest(folder, records)


def on_one_group(shapes, spy):
    """The steps take turns at these groups, each of which gets all that the step has."""
    from megatron_dhp.planner import units

    make_step = CorpusSteps.make_step

    def planned_so(source, planner, place):
        shape = shapes[place[0] // BATCH % len(shapes)]
        units.solve = lambda problem, sizes, *unused: Plan([[Group(samples=range(len(sizes)), **shape)]])
        return make_step(source, planner, place)

    CorpusSteps.make_step, units._TOLERANCES, units._CLEAR_GAIN = planned_so, (0.0,), 0
    return spy()


RING = dict(ranks=(0, 1, 2))
LAYOUTS = {
    "3-ranks": (3, [], [RING | dict(one_exchange=True, recompute=3), RING, dict(ranks=(2, 0), a2a=2, recompute=1)]),
    "tp2-pp2": (4, [*TP2, *PP2, "--sequence-parallel"], [dict(ranks=(0,))]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_training_matches_transformers(layout, checkpoint, questions, oracle, tmp_path):
    count, extra, shapes = LAYOUTS[layout]
    reference, log = oracle(checkpoint(), questions, steps=3), tmp_path / "log"
    budget = ["--dhp-max-tokens-per-rank", 4000, "--dhp-recompute", "auto"]
    flags = flags_for(checkpoint(), questions, log, *extra, *budget, steps=3)
    run = train(count, flags, partial(on_one_group, shapes, reference.spy))
    assert_same_training(run.steps, reference.steps)
    assert_same_gradients(run, reference)
    assert all(sorted(len(prefix["samples"]) for prefix in group["prefixes"]) == [2, 4] for group in run.groups())
    assert read_run(log, 2).plan.saved_tokens == run.steps[1]["saved_tokens"] > 0


@pytest.mark.parametrize(
    ("family", "extra", "reason"),
    [
        ("qwen3_vl_moe", [], "the experts' balance loss"),
        ("qwen3_5", [], "the model has gated delta nets"),
        ("qwen3_vl", ["--dhp-share-prefixes", "off"], "--dhp-share-prefixes (dhp.share_prefixes) is off"),
    ],
)
def test_the_log_says_why_nothing_is_shared(family, extra, reason, checkpoint, questions, tmp_path):
    run = train(1, flags_for(checkpoint(family), questions, tmp_path / "log", *extra, steps=1))
    assert f"shared prefixes: computed for each sample, as {reason}" in run.output
    assert run.steps[0]["saved_tokens"] == 0


def step_of(corpus, ranks, rank, **options):
    planner = StepPlanner(problem_of(ranks, budget=1100 // ranks), "default", RankPosition(rank), shares_prefixes=True)
    return CorpusSteps(corpus, seed=0, workers=1, **options).make_step(planner, (0, BATCH))


def test_each_frame_is_decoded_once_and_a_broken_one_masks_its_family(checkpoint, questions, monkeypatch):
    corpus, decoded, decode = corpus_of(checkpoint(), questions), Counter(), Corpus.decode

    def counted(corpus, index, frames):
        decoded.update(corpus.media_keys(index)[frame] for frame in frames)
        return decode(corpus, index, frames)

    monkeypatch.setattr(Corpus, "decode", counted)
    for rank in range(2):
        step_of(corpus, 2, rank)
    assert decoded == Counter({key for index in range(BATCH) for key in corpus.media_keys(index)})

    order = corpus.order(0, BATCH, 0)
    for lost, masked in ((corpus.media_keys(0)[1], {0, 1, 2, 3}), (corpus.media_keys(3)[-1], {3})):

        def failing(corpus, index, frames, lost=lost):
            if any(corpus.media_keys(index)[frame] == lost for frame in frames):
                raise BrokenMediaError("cut short")

        monkeypatch.setattr(Corpus, "decode", failing)
        assert set(order[list(step_of(corpus, 1, 0, mask_broken=True).broken)]) == masked
