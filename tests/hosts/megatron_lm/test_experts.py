"""Mixture-of-experts models in an unmodified script."""

import re

import pytest

from tests.hosts.megatron_lm.jobs import SFT, assert_same_steps, baseline, from_step, train
from tests.recomputing import AUTO, vary_recompute

EXPERTS = """
    --num-layers 2 --num-experts 4 --moe-router-topk 2 --moe-router-score-function sigmoid
    --moe-router-enable-expert-bias --moe-router-bias-update-rate 0.05
"""


def test_expert_parallelism_matches_with_the_bias_and_the_z_loss(documents, tmp_path):
    """The documents have no padding, which the reference would count."""
    data = f"--data-path {documents} --dataloader-inter-document-masking --train-iters 4 --global-batch-size 2"
    flags = f"{EXPERTS} {data} --moe-aux-loss-coeff 0 --moe-z-loss-coeff 0.1"
    # Megatron cannot load an optimizer under another expert layout, so this one has no state.
    flags += " --optimizer sgd --sgd-momentum 0 --lr 0.3 --no-load-optim"
    expected = baseline(f"{flags} --save {tmp_path} --save-interval 1")
    layout = "--expert-model-parallel-size 2 --tensor-model-parallel-size 2 --sequence-parallel"
    layout += f" {AUTO} --dhp-max-tokens-per-rank 40"
    run = train(4, f"{flags} {from_step(tmp_path, 1)} {layout}", tmp_path / "log", observer=vary_recompute)
    assert all(run.seen)
    assert_same_steps(run, expected, [2, 3, 4])
    assert run.degrees() == {1, 2}
    assert logged(run, "z_loss") == pytest.approx(logged(expected, "z_loss")[1:], rel=1e-4)


def logged(run, name):
    values = [float(value) for value in re.findall(rf" {name}: (\S+)", run.output)]
    assert values, f"{name} was not logged"
    return values


BOTH_BALANCES = "--moe-router-load-balancing-type aux_loss seq_aux_loss --moe-aux-loss-coeff 0.5 0.3"


def assert_balances_as_one_rank(documents, folder, layouts, logs_second_step_with_first=False):
    """Without the plugin, each sequence of several documents is one micro-batch."""
    data = f"--data-path {documents} --reset-position-ids --reset-attention-mask --no-masked-softmax-fusion"
    flags = f"{EXPERTS} {BOTH_BALANCES} {data} --transformer-impl local --train-iters 3 --global-batch-size 6"
    flags += " --optimizer sgd --sgd-momentum 0 --lr 0.3 --no-load-optim"
    expected = baseline(f"{flags} --save {folder} --save-interval 1")
    for count, layout, degrees in layouts:
        run = train(count, f"{flags} {from_step(folder, 1)} {layout}", folder / "log")
        assert_same_steps(run, expected, [2, 3])
        assert run.degrees() == degrees
        for name in ("load_balancing_loss", "seq_load_balancing_loss"):
            first, second, third = logged(expected, name)
            if logs_second_step_with_first:  # a run's second line then holds the mean of its two steps
                second = 2 * second - first
                third = (second + third) / 2
            assert logged(run, name) == pytest.approx([second, third], rel=1e-4)
    return run


SPLIT_BY_TP_AND_A_RING = (
    4,
    "--tensor-model-parallel-size 2 --sequence-parallel --expert-model-parallel-size 2 --dhp-max-tokens-per-rank 48",
    {2},
)


def test_the_balance_loss_is_that_of_one_rank(documents, tmp_path):
    packed_and_recomputed = "--pipeline-model-parallel-size 2 --recompute-granularity selective --recompute-modules moe"
    packed_and_recomputed += " --dhp-max-tokens-per-rank 192 --dhp-solver static --dhp-static-degree 1"
    run = assert_balances_as_one_rank(documents, tmp_path, [SPLIT_BY_TP_AND_A_RING, (2, packed_and_recomputed, {1})])
    assert all(len(step["sizes"]) > 6 for step in run.plans), "no sequence had several documents"


def expert_statistics():
    """For each step, the tokens that the rank's first router counted."""
    from megatron.core.transformer.moe.router import TopKRouter
    from megatron.training import training

    steps, finalize = [], training.finalize_model_grads

    def spy_on_step(model, *args, **kwargs):
        router = next(module for module in model[0].modules() if isinstance(module, TopKRouter))
        steps.append(int(router.local_tokens_per_expert.sum()))
        return finalize(model, *args, **kwargs)

    training.finalize_model_grads = spy_on_step
    return steps


def statistics_with_recompute():
    vary_recompute()
    return expert_statistics()


def assert_padding_and_fillers_do_not_count(folder):
    flags = f"{EXPERTS} {SFT} --moe-aux-loss-coeff 0.5 --train-iters 4 --global-batch-size 1"
    flags += " --optimizer sgd --sgd-momentum 0 --lr 0.3 --no-load-optim"
    alone = train(1, f"{flags} --save {folder} --save-interval 1", folder / "log")
    layout = "--context-parallel-size 4 --expert-model-parallel-size 2 --dhp-max-tokens-per-rank 10"
    run = train(
        4, f"{flags} {from_step(folder, 1)} {layout} {AUTO}", folder / "other", observer=statistics_with_recompute
    )
    assert_same_steps(run, alone, [2, 3, 4])
    assert logged(run, "load_balancing_loss") == pytest.approx(logged(alone, "load_balancing_loss")[1:], rel=1e-4)
    for number, step in enumerate(run.plans):
        assert sum(seen[number] for seen in run.seen) == 2 * sum(size[0] for size in step["sizes"])
    batches = [batch for step in run.plans for batch in step["micro_batches"]]
    assert any(sum(len(group["ranks"]) for group in batch) < 4 for batch in batches), "no rank ran a filler"
    assert max(run.degrees()) >= 3


def test_padding_and_fillers_stay_out_of_the_statistics(tmp_path):
    assert_padding_and_fillers_do_not_count(tmp_path)


def lengths_5_and_7_on_groups_of_2_3_and_5():
    import itertools

    import numpy as np

    import megatron_dhp
    from megatron_dhp.planner import Group, Plan, units

    def adapter(item):
        columns = [{"tokens": np.arange(n), "labels": np.arange(n) + 1, "loss_mask": np.ones(n)} for n in (5, 7)]
        return [megatron_dhp.LoadedSample(each) for each in columns]

    degrees = itertools.cycle([2, 3, 5])
    units.solve = lambda *unused: Plan([[Group(range(next(degrees)), (0, 1))]])
    megatron_dhp.install(adapter=adapter)
    return expert_statistics()


def test_expert_counts_are_those_of_the_real_tokens_in_any_group(tmp_path):
    flags = f"{EXPERTS} {SFT} --train-iters 3 --global-batch-size 1 --context-parallel-size 5 --seq-length 90"
    observer = lengths_5_and_7_on_groups_of_2_3_and_5
    run = train(5, f"{flags} --dhp-max-tokens-per-rank 16", tmp_path / "log", observer=observer)
    assert run.degrees() == {2, 3, 5}
    assert [sum(seen[step] for seen in run.seen) for step in range(3)] == [12 * 2] * 3
