"""The estimate of costs, against the usual counts and against what was measured on an H100."""

from dataclasses import replace

import pytest

from megatron_dhp.planner import (
    Group,
    ModelShape,
    Problem,
    VisionShape,
    activation_bytes_per_token,
    estimate_cost,
    group_seconds,
)

SHAPE = ModelShape(layers=36, hidden=4096, ffn_hidden=12288, heads=32, kv_heads=8, head_dim=128, vocab=151936)
VISION = VisionShape(layers=27, hidden=1152, ffn_hidden=4304, patch_width=1536, patches_per_frame=2048)


def test_estimates_follow_the_usual_counts():
    cost = estimate_cost(SHAPE, "h100")
    per_token = cost.seconds_per_token + cost.seconds_per_supervised_token
    assert per_token * 500e12 == pytest.approx(6 * 7.57e9, rel=0.01)  # Qwen3-8B, less its embedding
    assert cost.ring_bytes_per_token == 3 * 36 * 2 * 1024 * 2
    halved = estimate_cost(replace(SHAPE, tensor_parallel=2), "h100")
    assert halved.seconds_per_token_squared == pytest.approx(cost.seconds_per_token_squared / 2)
    assert cost.seconds_per_token / 2 < halved.seconds_per_token < cost.seconds_per_token


def test_tp_ranks_share_the_frames():
    whole, halved = (estimate_cost(replace(SHAPE, vision=VISION, tensor_parallel=tp), "h100") for tp in (1, 2))
    assert halved.seconds_per_patch == pytest.approx(whole.seconds_per_patch / 2)
    assert halved.tokens_per_patch == pytest.approx(whole.tokens_per_patch, rel=0.01)


def test_recompute_and_freezing_trade_time_and_memory():
    full = replace(SHAPE, vision=VISION)
    recomputed = replace(full, recompute=True)
    frozen = replace(full, vision=replace(VISION, trainable=False))
    assert estimate_cost(recomputed, "a100").seconds_per_token > 1.25 * estimate_cost(full, "a100").seconds_per_token
    assert activation_bytes_per_token(recomputed) < activation_bytes_per_token(full) / 3
    assert estimate_cost(frozen, "a100").seconds_per_patch < estimate_cost(full, "a100").seconds_per_patch / 3
    assert 0 < estimate_cost(frozen, "a100").tokens_per_patch < estimate_cost(full, "a100").tokens_per_patch / 10


def test_the_new_terms_add_up_to_megatrons_own_recompute():
    plain, again = (estimate_cost(replace(SHAPE, tensor_parallel=2, recompute=each), "h100") for each in (False, True))
    assert plain.seconds_per_token + plain.recompute_seconds_per_token == pytest.approx(again.seconds_per_token)
    half = estimate_cost(replace(SHAPE, tensor_parallel=2, recompute=True, spared_layers=18), "h100")
    for name in ("seconds_per_token", "seconds_per_token_squared", "ring_seconds_per_token", "a2a_bytes_per_token"):
        assert getattr(half, name) == pytest.approx((getattr(plain, name) + getattr(again, name)) / 2)
    assert again.ring_seconds_per_token == pytest.approx(plain.ring_seconds_per_token * 4 / 3)


def test_only_a_trained_encoder_has_a_backward_pass():
    shares = [
        estimate_cost(replace(SHAPE, vision=replace(VISION, trainable=each)), "h100").encoder_backward_share
        for each in (False, True)
    ]
    assert shares == [0, pytest.approx(2 / 3, abs=0.02)]


@pytest.mark.parametrize(("degree", "a2a", "speed"), [(3, 1, 1.02), (8, 1, 0.84), (8, 8, 1.04)])
def test_the_work_beside_the_kernel_is_as_measured_on_an_h100(degree, a2a, speed):
    """One layer of flash3 on 60,000 tokens, as a share of the speed of 188 ms. Alone it had 119%; no link was used."""
    measured = (0.188 / speed - 0.188 / 1.19) / degree
    cost = replace(estimate_cost(replace(SHAPE, layers=1), "h100"), bytes_per_second_within_node=1e18)
    problem = Problem(ranks=8, max_tokens_per_rank=60000, kv_heads=8, cost=replace(cost, seconds_per_micro_batch=0))
    alone, split = (
        group_seconds(problem, [[60000]], Group(tuple(range(size)), (0,), heads))
        for size, heads in ((1, 1), (degree, a2a))
    )
    assert split - alone / degree == pytest.approx(measured, rel=0.22)
