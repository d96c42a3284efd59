"""Mixture-of-experts models in an unmodified script."""

import re

import pytest

from tests.scripts.jobs import SFT, assert_same_steps, baseline, from_step, train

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
    run = train(4, f"{flags} {from_step(tmp_path, 1)} {layout} --dhp-max-tokens-per-rank 40", tmp_path / "log")
    assert_same_steps(run, expected, [2, 3, 4])
    assert run.degrees() == {1, 2}
    assert "auxiliary loss" not in run.output


def expert_statistics():
    """For each step, the tokens that the rank's first router counted, and the auxiliary losses that it made."""
    from megatron.core.transformer.moe.router import TopKRouter
    from megatron.training import training

    steps, losses = [], []
    finalize, attach = training.finalize_model_grads, TopKRouter.attach_and_log_load_balancing_loss

    def spy_on_loss(router, activation, weight, loss, *args, **kwargs):
        losses.append(loss.item() / weight)
        return attach(router, activation, weight, loss, *args, **kwargs)

    def spy_on_step(model, *args, **kwargs):
        router = next(module for module in model[0].modules() if isinstance(module, TopKRouter))
        steps.append((int(router.local_tokens_per_expert.sum()), losses[:]))
        losses.clear()
        return finalize(model, *args, **kwargs)

    training.finalize_model_grads, TopKRouter.attach_and_log_load_balancing_loss = spy_on_step, spy_on_loss
    return steps


BALANCED = f"""
    {EXPERTS} {SFT} --moe-aux-loss-coeff 0.01 --train-iters 3 --global-batch-size 1 --context-parallel-size 4
    --expert-model-parallel-size 2 --dhp-max-tokens-per-rank 16
"""


def assert_padding_is_not_counted(run):
    for number, step in enumerate(run.plans):
        assert sum(seen[number][0] for seen in run.seen) == 2 * sum(size[0] for size in step["sizes"])
        assert step["grad_norm"] > 0
    batches = [batch for step in run.plans for batch in step["micro_batches"]]
    assert any(sum(len(group["ranks"]) for group in batch) < 4 for batch in batches), "no rank ran a filler"
    assert max(run.degrees()) >= 3
    assert "warning: the MoE auxiliary loss (aux_loss)" in run.output


def test_padding_and_fillers_stay_out_of_the_statistics(tmp_path):
    run = train(4, BALANCED, tmp_path / "log", observer=expert_statistics)
    assert_padding_is_not_counted(run)
    logged = [float(value) for value in re.findall(r"load_balancing_loss: (\S+)", run.output)]
    # A rank's loss is its share of its group's, which the log counts once for each member.
    for number, step in enumerate(run.plans):
        total = 0
        for rank, seen in enumerate(run.seen):
            for turn, batch in enumerate(step["micro_batches"]):
                degree = next((len(group["ranks"]) for group in batch if rank in group["ranks"]), 1)
                total += degree * sum(seen[number][1][2 * turn : 2 * turn + 2]) / 2
        assert logged[number] == pytest.approx(total / 4 / len(step["micro_batches"]), rel=1e-3)


def lengths_5_and_7_on_groups_of_2_3_and_5():
    import itertools

    import numpy as np

    import megatron_dhp
    from megatron_dhp.batch import steps
    from megatron_dhp.planner import Group, Plan

    def adapter(item):
        columns = [{"tokens": np.arange(n), "labels": np.arange(n) + 1, "loss_mask": np.ones(n)} for n in (5, 7)]
        return [megatron_dhp.LoadedSample(each) for each in columns]

    degrees = itertools.cycle([2, 3, 5])
    steps.solve = lambda *unused: Plan([[Group(range(next(degrees)), (0, 1))]])
    megatron_dhp.install(adapter=adapter)
    return expert_statistics()


def test_expert_counts_are_those_of_the_real_tokens_in_any_group(tmp_path):
    flags = f"{EXPERTS} {SFT} --train-iters 3 --global-batch-size 1 --context-parallel-size 5 --seq-length 90"
    observer = lengths_5_and_7_on_groups_of_2_3_and_5
    run = train(5, f"{flags} --dhp-max-tokens-per-rank 16", tmp_path / "log", observer=observer)
    assert run.degrees() == {2, 3, 5}
    assert [sum(seen[step][0] for seen in run.seen) for step in range(3)] == [12 * 2] * 3
