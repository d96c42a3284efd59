"""The bench's figures, from a log whose times are known."""

from dataclasses import replace

import pytest

from megatron_dhp.planner.profile import Profile
from megatron_dhp.tools.bench.contest import turns
from megatron_dhp.tools.bench.results import Timed, describe, summarise
from tests.engine.calibration.test_fit import SHAPE, problem_on

TOKENS, SECONDS = 600, {"one_rank": 6.0, "static": 4.0, "paper": 5.0, "default": 3.0, "megatron": 4.5}


def results_of(slowed_by, megatrons_loss=2.0):
    """Calibration met a machine that was 10% slow, and each plan is predicted exactly but for that."""
    timed = []
    for turn in turns(batches=2, rounds=3)[3:]:
        seconds, ranks = SECONDS[turn.solver] * slowed_by(turn), 1 if turn.solver == "one_rank" else 2
        step = {
            "sizes": [[TOKENS, 0, 0]],
            "micro_batches": [[{"ranks": list(range(ranks))}]],
            "problem": replace(problem_on([0] * ranks), max_tokens_per_rank=4 * TOKENS, layers=SHAPE.layers).to_json(),
            "loss": megatrons_loss if turn.solver == "megatron" else 2.0,
            "grad_norm": 1.0,
            "predicted_seconds": 1.1 * SECONDS[turn.solver],
            "schedule_seconds": seconds,
            "plan_wait_seconds": 0.0,
            "data_wait_seconds": 0.0,
        }
        timed.append(Timed(turn, step, seconds))
    return summarise(timed, Profile(shape=SHAPE, cost=problem_on([0]).cost, device="cpu", quality={"slowdown": 1.1}))


def test_the_fastest_runs_see_through_a_disturbance_in_every_round():
    results = results_of(lambda turn: 1.0 if turn.round == turn.batch else 2.0)
    undisturbed = {name: TOKENS / seconds for name, seconds in SECONDS.items()}
    assert results["fastest_runs"]["tokens_per_second"] == pytest.approx(undisturbed, rel=0.05)
    assert results["fastest_runs"]["estimate_error"] == pytest.approx(0)
    assert results["tokens_per_second"]["default"] == pytest.approx(undisturbed["default"] / 1.5)
    assert results["estimate_error"] == pytest.approx(0.45)
    assert "The machine is disturbed" in describe(results)


def test_each_solver_precedes_the_lone_rank_equally_often():
    order = [turn.solver for turn in turns(batches=1, rounds=5) if turn.round is not None]
    assert sorted(order[:5]) == sorted(SECONDS) and order[::5] == ["one_rank"] * 5
    assert sorted(order[4:-1:5]) == ["default", "megatron", "paper", "static"]


def test_the_ratio_to_megatron_is_taken_round_by_round():
    results = results_of(lambda turn: (1 + turn.round) * (1.2 if (turn.solver, turn.round) == ("megatron", 2) else 1))
    assert results["over_megatron"]["speed_up_by_round"] == pytest.approx([1.5, 1.5, 1.8])
    assert "1.50x as fast (1.50 to 1.80 over the rounds)" in describe(results)


@pytest.mark.parametrize("loss", [2.1, None])
def test_another_loss_than_megatrons_gives_no_ratio(loss):
    results = results_of(lambda turn: 1.0, loss)
    assert results["over_megatron"]["speed_up"] is None and "warning: its losses" in describe(results)


def test_a_steady_machine_gets_no_warning():
    results = results_of(lambda turn: 1.1)
    assert results["ranks"] == 2 and results["estimate_error"] == pytest.approx(0)
    assert results["fastest_runs"]["tokens_per_second"] == pytest.approx(results["tokens_per_second"])
    assert "disturbed" not in describe(results)
