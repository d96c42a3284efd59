"""An unmodified GPT script through the launcher, against the same script on one rank without the plugin.

Runs start from the reference's checkpoint, which gives every layout the same weights.
"""

from types import SimpleNamespace

import pytest

from tests.hosts.megatron_lm.jobs import SFT, assert_same_steps, baseline, from_step, train
from tests.hosts.megatron_lm.pretrain_gpt import conversations
from tests.recomputing import AUTO, vary_recompute

# Step 5 is skipped, and the batch doubles after step 3.
COURSE = (
    f"{SFT} --train-iters 7 --override-opt-param-scheduler --iterations-to-skip 5 --step-batch-size-schedule 0:4,1152:8"
)
EVALUATION = "--eval-iters 1 --eval-interval 3 --eval-global-batch-size 4"
BUDGET = "--dhp-max-tokens-per-rank 28"
RECOMPUTE = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    baseline(f"{COURSE} --save {folder} --save-interval 1 --exit-interval 1")
    record = baseline(f"{COURSE} {EVALUATION}")
    return SimpleNamespace(record=record, flags=f"{COURSE} {EVALUATION} {from_step(folder, 1)}")


def forward_calls():
    """Each call's tokens and group."""
    from megatron.core.models.gpt import GPTModel

    calls, forward = [], GPTModel._preprocess

    def spy(model, input_ids, **kwargs):
        if model.training:
            calls.append((input_ids.tolist(), tuple(kwargs["packed_seq_params"].cp_group.global_ranks)))
        return forward(model, input_ids, **kwargs)

    GPTModel._preprocess = spy
    return calls


def test_packed_items_are_split_and_checkpoints_pass_both_ways(reference, tmp_path):
    """Under a static CP of 2, whose group stock RoPE would otherwise use."""
    extra = f"--context-parallel-size 2 {RECOMPUTE} --num-workers 1 --save {tmp_path} --save-interval 3"
    run = train(4, f"{reference.flags} {extra} --dhp-max-tokens-per-rank 20", tmp_path / "log")
    assert_same_steps(run, reference.record, [2, 3])
    assert run.evaluations == pytest.approx(reference.record.evaluations[:1], rel=1e-4)
    assert {1, 3} <= run.degrees()
    # The last token of a conversation predicts nothing.
    lengths = [len(message["content"]) - 1 for item in list(conversations(0))[4:8] for message in item]
    assert [size[0] for size in run.plans[0]["sizes"]] == lengths

    assert_same_steps(baseline(f"{COURSE} {EVALUATION} {from_step(tmp_path, 3)}"), reference.record, [4, 6, 7])


def test_replayed_steps_under_tensor_parallelism(reference, tmp_path):
    extra = "--tensor-model-parallel-size 2 --sequence-parallel --rerun-mode report_stats"
    run = train(4, f"{reference.flags} {extra} {BUDGET}", tmp_path / "log", observer=forward_calls)
    assert_same_steps(run, reference.record, [2, 3, 4, 6, 7])
    assert run.evaluations == pytest.approx(reference.record.evaluations, rel=1e-4)
    assert run.degrees() == {1, 2}
    for calls in run.seen:
        assert calls and all(calls.count(call) == 2 for call in calls)


def test_virtual_pipeline(reference, tmp_path):
    extra = "--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1 --context-parallel-size 2"
    run = train(4, f"{reference.flags} {extra} {AUTO} {BUDGET}", tmp_path / "log", observer=vary_recompute)
    assert all(run.seen)
    assert_same_steps(run, reference.record, [2, 3, 4, 6, 7])
    assert run.evaluations == pytest.approx(reference.record.evaluations, rel=1e-4)
    assert run.degrees() == {1, 2}


def test_fp16_skips_the_steps_that_overflow(tmp_path):
    # The first step overflows however its tokens are grouped, and the scale then falls to a safe one.
    flags = f"{SFT} --train-iters 4 --global-batch-size 6 --fp16 --initial-loss-scale 1e9 --hysteresis 1"
    expected = baseline(flags, observer=steep_backoff)
    run = train(3, f"{flags} {AUTO} {BUDGET}", tmp_path / "log", observer=steep_backoff_and_recompute)
    assert any(run.seen)
    assert expected.steps[1][1] == 0 and expected.steps[2][1] > 0
    assert_same_steps(run, expected, [1, 2, 3, 4], tolerance=5e-3)


def steep_backoff_and_recompute():
    steep_backoff()
    return vary_recompute()


def steep_backoff():
    from megatron.core.optimizer import DynamicGradScaler

    initialise = DynamicGradScaler.__init__
    DynamicGradScaler.__init__ = lambda self, **options: initialise(self, **options | {"backoff_factor": 1e-8})


@pytest.mark.parametrize(
    "masking",
    [
        "--reset-attention-mask --reset-position-ids --eod-mask-loss --position-embedding-type learned_absolute",
        "--dataloader-inter-document-masking --rotary-percent 0.5",
    ],
    ids=["reset", "inter-document"],
)
def test_documents_stay_apart(masking, documents, tmp_path):
    flags = f"--data-path {documents} --train-iters 3 --global-batch-size 4 --micro-batch-size 2 {masking}"
    run = train(2, f"{flags} --dhp-max-tokens-per-rank 48", tmp_path / "log")
    assert_same_steps(run, baseline(flags), [1, 2, 3])
    assert all(len(step["sizes"]) > 4 for step in run.plans)


def test_variable_length_dataset(tmp_path):
    flags = "--use-varlen-dataset --no-create-attention-mask-in-dataloader --train-iters 3 --global-batch-size 3"
    run = train(3, f"{flags} {BUDGET} --dhp-calibrate", tmp_path / "log")
    assert_same_steps(run, baseline(f"{flags} --varlen-sbhd-validation"), [1, 2, 3])
    assert len(run.degrees()) > 1


def groups_of_2_1_3_1():
    from megatron_dhp.planner import Group, Plan, units

    def solve(problem, sizes, *unused):
        turns = [(0, 1), (1,), (1, 2, 0), (1,)]
        return Plan([[Group(ranks, range(turn, len(sizes), 4))] for turn, ranks in enumerate(turns)])

    units.solve = solve


@pytest.mark.parametrize(
    ("count", "layout"),
    [(4, f"--context-parallel-size 2 {RECOMPUTE}"), (8, "--pipeline-model-parallel-size 2")],
    ids=["static-cp2-recompute", "pp2"],
)
def test_no_group_or_rotary_table_outlives_its_micro_batch(count, layout, reference, tmp_path):
    flags = f"{reference.flags} {layout} --exit-interval 3 --eval-iters 0 --dhp-max-tokens-per-rank 400"
    run = train(count, flags, tmp_path / "log", observer=groups_of_2_1_3_1)
    assert_same_steps(run, reference.record, [2, 3])
    assert run.degrees() == {1, 2, 3}
