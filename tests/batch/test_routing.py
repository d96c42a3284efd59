"""Frames are dealt once, evenly, and their features arrive on the rows that hold their tokens."""

import random

import numpy as np

from megatron_dhp.batch.routing import route_frames
from megatron_dhp.batch.sample import Frame, Sample
from megatron_dhp.planner.load import rank_load, sample_loads
from megatron_dhp.runtime.layout import PackLayout


def sample_with(frame_tokens, gap=2):
    frames, length = [], gap
    for tokens in frame_tokens:
        frames.append(Frame(length, tokens, 4 * tokens, (2, 32, 32 * tokens), video=True))
        length += tokens + gap
    return Sample("sample", np.zeros(length, int), np.zeros(length, bool), np.zeros((1, length), int), tuple(frames))


def routes_of(samples, degree, tp):
    layouts = [PackLayout([len(s.tokens) for s in samples], degree, index, tp) for index in range(degree)]
    return layouts, [
        [route_frames([s.frames for s in samples], layout, tp_rank, tp) for layout in layouts] for tp_rank in range(tp)
    ]


def test_every_feature_reaches_the_row_of_its_token():
    chance = random.Random(0)
    for _ in range(150):
        samples = [
            sample_with(chance.choices([1, 3, 8], k=chance.randint(n == 0, 6))) for n in range(chance.randint(1, 4))
        ]
        degree, tp = chance.randint(1, 5), chance.choice([1, 2])
        layouts, routes = routes_of(samples, degree, tp)
        offsets = np.cumsum([0, *(len(s.tokens) for s in samples)])

        def tokens_of(places, samples=samples, offsets=offsets):
            frames = [(offsets[s], samples[s].frames[f]) for s, f in places]
            return np.array([offset + frame.start + i for offset, frame in frames for i in range(frame.tokens)], int)

        everything = [(s, f) for s, sample in enumerate(samples) for f in range(len(sample.frames))]
        assert sorted(place for row in routes for route in row for place in route.encoded) == everything
        for index, layout in enumerate(layouts):
            arrived = np.full(layout.rows, -1)
            for row in routes:
                sent = [np.split(tokens_of(r.encoded)[r.send_order], np.cumsum(r.send_counts))[index] for r in row]
                assert tuple(map(len, sent)) == row[index].receive_counts
                arrived[row[index].receive_rows] = np.concatenate(sent)
            is_vision = np.isin(layout.source(), tokens_of(everything))
            assert (routes[0][index].is_vision == is_vision).all()
            assert (arrived == np.where(is_vision, layout.source(), -1)).all()


def test_loads_of_many_samples_are_those_of_each_alone():
    chance = np.random.default_rng(0)
    sizes = chance.integers(1, 5000, (200, 3))
    for degree, multiple in [(1, 1), (1, 4), (3, 1), (7, 2)]:
        options = {"tokens_per_patch": 0.37, "pack_multiple": multiple}
        assert sample_loads(sizes, degree, **options).tolist() == [rank_load([s], degree, **options) for s in sizes]


def test_a_ranks_encoder_input_falls_as_its_group_grows():
    clip = [sample_with([16] * 90)]
    for degree, tp in [(1, 1), (2, 1), (3, 1), (5, 1), (3, 2)]:
        shares = [[frame for _, frame in route.encoded] for row in routes_of(clip, degree, tp)[1] for route in row]
        assert {len(share) for share in shares} == {90 // (degree * tp)}
        assert all(share == list(range(share[0], share[-1] + 1)) for share in shares), "a rank would seek twice"
