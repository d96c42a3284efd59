"""Awkward plans, written by hand: whatever the plan, loss and gradients are those of whole samples."""

import json
from collections import Counter
from functools import partial

import pytest

from tests.finetune import spies
from tests.finetune.jobs import OVERLAP, PP2, TP2, assert_same_training, flags_for, train
from tests.finetune.reference import corpus_of
from tests.recomputing import AUTO

# The samples, longest first: a clip with a short answer, a text with a long one, an image, and three short texts.
CLIP, ESSAY, IMAGE, *SHORT = range(6)
ALL = (CLIP, *SHORT[:1], IMAGE, ESSAY, *SHORT[1:])
ON_THREE_RANKS = [
    [[((0,), (CLIP, SHORT[0])), ((1,), (ESSAY, SHORT[1])), ((2,), (IMAGE, SHORT[2]))]],  # 1+1+1
    [[((0, 1), (CLIP, *SHORT)), ((2,), (ESSAY, IMAGE))]],  # 2+1
    [[((0, 1, 2), ALL)]],  # video, text and image in one pack, with cuts inside frames
    # Sizes 2, 1, 3, 1 in turn, with idle ranks: no group or rotary table may leak into another micro-batch.
    [[((1, 2), (ESSAY,), 2)], [((1,), (IMAGE,))], [((2, 0, 1), (CLIP, SHORT[0]))], [((1,), SHORT[1:])]],
    [[((0,), ALL)]],  # two ranks have nothing at all
]
ON_FOUR_RANKS = [
    [[((0, 1, 2), (CLIP,)), ((3,), (ESSAY, IMAGE, *SHORT))]],  # few targets beside many; most ranks have none
    [[((1, 2, 3), (IMAGE,)), ((0,), (ESSAY, *SHORT))], [((0, 1, 2, 3), (CLIP,))]],  # one image on three ranks
    [[((0, 1, 2, 3), ALL, 2)]],
    [[((3, 1, 0, 2), ALL, 4)]],
]


def write_manifest(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def record(question, answer, **media):
    return {"conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": answer}], **media}


@pytest.fixture(scope="module")
def awkward(manifest):
    clip = max(manifest.parent.glob("media/*.mp4"), key=lambda path: path.stat().st_size)
    image = min(manifest.parent.glob("media/*.png"), key=lambda path: path.stat().st_size)
    records = [
        record("<video>?", "red", video=str(clip)),
        record("Go on.", "A red ball moves left on grass. " * 12),
        record("<image>What is it, and what is it on?", "A ball on a lawn.", image=str(image)),
        *(record("?", "x" * length) for length in (1, 2, 5)),
    ]
    return write_manifest(manifest.parent / "awkward.jsonl", records)


@pytest.mark.parametrize(
    ("count", "extra", "plans", "frozen"),
    [
        (4, ["--context-parallel-size", 2], ON_THREE_RANKS + ON_FOUR_RANKS, ()),
        (4, [*OVERLAP, "--recompute-encoder"], ON_THREE_RANKS + ON_FOUR_RANKS, ()),
        (4, ["--freeze-encoder", "--freeze-projector", "--overlap-grad-reduce"], ON_FOUR_RANKS, ("visual",)),
        (6, PP2, ON_THREE_RANKS, ()),
        (6, [*TP2, "--sequence-parallel"], ON_THREE_RANKS, ()),
    ],
    ids=["static-cp2", "overlap-recompute", "frozen-tower", "pp2", "tp2"],
)
def test_any_plan_gives_the_same_training(count, extra, plans, frozen, awkward, checkpoint, oracle, tmp_path):
    batches = tuple((6 * step, 6) for step in range(len(plans)))
    reference = oracle(checkpoint(), awkward, batches=batches, frozen=frozen)
    flags = flags_for(checkpoint(), awkward, tmp_path / "log", "--global-batch-size", 6, *extra, steps=len(plans))
    flags += AUTO.split()  # by default the spies inside the layers would turn it off
    run = train(count, flags, partial(spies.scripted_plans, plans, tmp_path / "decoded"))
    assert_same_training(run.steps, reference.steps)

    corpus = corpus_of(checkpoint(), awkward)
    assert corpus.sizes(range(6))[:, 0].argsort()[::-1][:3].tolist() == [CLIP, ESSAY, IMAGE]
    frames = [f"{index} {frame}" for index in range(6) for frame in range(len(corpus.sample(index).frames))]
    decoded = Counter((tmp_path / "decoded").read_text().splitlines())
    # The first plan is left out, as work ahead of the last step plays it again.
    assert all(decoded[f"{step} {frame}"] == 1 for step in range(1, len(plans)) for frame in frames)
    assert all(all(seen["inside"]) and len(seen["outside"]) == 1 for seen in run.values)
    assert all(seen["formats"] == {"thd"} for seen in run.values)
    assert all(seen["second passes"] for seen in run.values)


def test_a_lone_sample_that_fits_the_pool_only_with_recompute(checkpoint, oracle, tmp_path):
    data = write_manifest(tmp_path / "one.jsonl", [record("?", "x" * 29)])
    flags = ["--global-batch-size", 1, "--dhp-max-tokens-per-rank", 9, "--dhp-recompute", "auto"]
    run = train(4, flags_for(checkpoint(), data, tmp_path / "log", *flags, steps=2))
    assert_same_training(run.steps, oracle(checkpoint(), data, batches=((0, 1), (1, 1))).steps)
    assert run.steps[0]["sizes"] == [[40, 0, 0, 30]]
    assert all(len(group["ranks"]) >= 2 and group["recompute"] for group in run.groups())
    assert "| tokens 40 |" in run.output
