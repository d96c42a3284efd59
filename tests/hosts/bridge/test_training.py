"""Bridge's own `pretrain` under DHP, against the same recipe on one rank without the plugin."""

import functools
import json

import pytest

TP2 = {"model.tensor_model_parallel_size": 2, "model.sequence_parallel": True}
PP2 = {"model.pipeline_model_parallel_size": 2}
RECOMPUTE = {
    "model.recompute_granularity": "full",
    "model.recompute_method": "uniform",
    "model.recompute_num_layers": 1,
}
AUTO = {"dhp.recompute": "auto"}  # with counts that vary from group to group
OVERLAP = {
    "optimizer.use_distributed_optimizer": True,
    "ddp.overlap_grad_reduce": True,
    "ddp.overlap_param_gather": True,
}
DECENTRALIZED = {"dist.use_decentralized_pg": True, "dist.use_gloo_process_groups": False}
HIERARCHY = {
    "model.context_parallel_size": 4,
    "model.cp_comm_type": "a2a+p2p",
    "model.hierarchical_context_parallel_sizes": [2, 2],
}
PACKED = {"dataset.packed": True, "train.micro_batch_size": 3}


@pytest.fixture(scope="module")
def start(bridge, tmp_path_factory):
    """Settings that start a family from one checkpoint, which plain Bridge wrote."""

    @functools.cache
    def write(family):
        folder = str(tmp_path_factory.mktemp(family))
        settings = {"checkpoint.save": folder, "train.train_iters": 1, "validation.eval_iters": 0}
        bridge.run("jobs.train", 1, family, "vlm" if family.startswith("qwen") else "gpt", settings, False)
        return {"checkpoint.pretrained_checkpoint": folder}

    return write


@pytest.fixture(scope="module")
def reference(bridge, start):
    @functools.cache
    def run(family, **data):
        step = "vlm" if family.startswith("qwen") else "gpt"
        return bridge.run("jobs.train", 1, family, step, start(family) | data, False)[0].value

    return run


@pytest.fixture
def train(bridge, start, tmp_path):
    def run(ranks, family, step, settings):
        log = tmp_path / "steps.jsonl"
        outcomes = bridge.run("jobs.train", ranks, family, step, start(family) | {"dhp.step_log": str(log)} | settings)
        logged = [json.loads(line) for line in log.read_text().splitlines()]
        groups = [group for entry in logged for batch in entry["micro_batches"] for group in batch]
        shapes = {(group["a2a"], len(group["ranks"]) // group["a2a"]) for group in groups}
        return outcomes[-1].value | {"logged": logged, "shapes": shapes, "output": "".join(o.output for o in outcomes)}

    return run


def assert_same(run, expected, steps=(1, 2, 3, 4)):
    assert tuple(run["steps"]) == steps
    for step in steps:
        assert run["steps"][step] == pytest.approx(expected["steps"][step], rel=1e-4), f"step {step}"
    assert run["validation"] and run["validation"] == pytest.approx(expected["validation"], rel=1e-4)


def test_gpt_on_bridges_sft_data_with_a_skipped_step_and_replays(train, reference, tmp_path):
    words = [str(number * 37 % 101) for number in range(200)]
    rows = [(words[n : n + 2 + n % 3], words[n + 9 : n + 9 + (60, 3, 7, 18, 2)[n % 5]]) for n in range(30)]
    for split in ("training", "validation"):
        lines = [json.dumps({"input": " ".join(prompt), "output": " ".join(answer)}) for prompt, answer in rows]
        (tmp_path / f"{split}.jsonl").write_text("\n".join(lines) + "\n")
    data = {"dataset": str(tmp_path), "train.iterations_to_skip": (2,)}
    # Bridge's recipes come with a loss for each micro-batch, averaged in the collective.
    recipe = {"model.calculate_per_token_loss": False, "ddp.average_in_collective": True}
    replay = {"rerun_state_machine.rerun_mode": "report_determinism_stats", "dhp.max_tokens_per_rank": 30}
    run = train(3, "gpt", "gpt", data | recipe | replay)
    assert_same(run, reference("gpt", **data), steps=(1, 3, 4))
    assert {(1, 1), (1, 3)} <= run["shapes"]
    assert [(entry["step"], entry["loss"]) for entry in run["logged"]] == [(n, s[0]) for n, s in run["steps"].items()]
    assert run["operations"] < reference("gpt", **data)["operations"]  # padding is not counted


def test_gpt_on_decentralized_groups_with_a_hierarchy(train, reference):
    run = train(
        4, "gpt", "gpt", DECENTRALIZED | HIERARCHY | PACKED | {"dhp.max_tokens_per_rank": 20, "dhp.a2a_size": 2}
    )
    assert_same(run, reference("gpt"))
    assert (2, 2) in run["shapes"] and run["hierarchy"] == [[2, 3], [1, 3]]


def test_experts_on_bridges_pretraining_data_under_virtual_pipelining(train, reference):
    layout = {"model.virtual_pipeline_model_parallel_size": 2, "model.expert_model_parallel_size": 2}
    run = train(4, "moe", "gpt", PP2 | AUTO | layout | {"dataset": "mock", "dhp.max_tokens_per_rank": 50})
    assert_same(run, reference("moe", dataset="mock"))
    assert all(a2a * ring == 2 for a2a, ring in run["shapes"])


def test_qwen3_vl_computes_a_clip_once_for_its_answers(train, reference):
    alike = {"dataset.alike": True}
    run = train(2, "qwen", "qwen", alike | {"dhp.max_tokens_per_rank": 72, "dhp.share_prefixes": True})
    assert_same(run, reference("qwen", **alike))
    assert all(entry["saved_tokens"] >= 2 * 45 for entry in run["logged"])


def test_qwen3_vl_with_recompute_and_overlap(train, reference):
    """The reference does not recompute: Bridge's own recomputed tower loses the deepstack gradients."""
    run = train(3, "qwen", "qwen", RECOMPUTE | OVERLAP | {"dhp.max_tokens_per_rank": 48})
    assert_same(run, reference("qwen"))
    assert len(run["shapes"]) > 1


def test_qwen3_vl_on_packs_under_tensor_and_sequence_parallelism(train, reference):
    settings = {"model.context_parallel_size": 2, "dhp.max_tokens_per_rank": 70, "vlm.recompute_encoder": True}
    run = train(4, "qwen", "vlm", TP2 | PACKED | AUTO | settings)
    assert_same(run, reference("qwen"))
    assert len(run["shapes"]) > 1 and run["second passes"]
    assert "on supervised rows only" in run["output"]


def test_qwen3_vl_in_a_pipeline_with_a_frozen_tower(train, reference):
    frozen = {"model.freeze_vision_model": True}
    run = train(4, "qwen", "vlm", PP2 | DECENTRALIZED | frozen | {"dhp.max_tokens_per_rank": 70})
    assert_same(run, reference("qwen", **frozen))


def test_qwen3_5_with_vision_and_overlap(train, reference):
    run = train(3, "qwen3.5", "qwen", OVERLAP | AUTO | {"ddp.bucket_size": 100, "dhp.max_tokens_per_rank": 40})
    assert_same(run, reference("qwen3.5"))
    assert (1, 3) in run["shapes"] and "on supervised rows only" in run["output"] and "mtp_1 loss" in run["output"]


def test_qwen3_5_with_experts_in_a_pipeline(train, reference):
    run = train(4, "moe3.5", "gpt", PP2 | RECOMPUTE | {"dhp.max_tokens_per_rank": 40})
    assert_same(run, reference("moe3.5"))
    assert len(run["shapes"]) > 1


def test_gpt_oss_with_recompute_and_overlap(train, reference):
    run = train(3, "gpt_oss", "gpt", OVERLAP | AUTO | {"ddp.bucket_size": 100, "dhp.max_tokens_per_rank": 28})
    assert_same(run, reference("gpt_oss"))
    assert (1, 3) in run["shapes"] and run["second passes"]


def test_gemma_3(train, reference):
    run = train(2, "gemma3_text", "gpt", AUTO | {"dhp.max_tokens_per_rank": 40})
    assert_same(run, reference("gemma3_text"))
    assert len(run["shapes"]) > 1 and run["second passes"]


def test_latent_attention_and_prediction_with_recompute_on_all_to_alls(train, reference):
    layout = {"model.context_parallel_size": 2, "dhp.max_tokens_per_rank": 20, "dhp.a2a_size": 2}
    run = train(4, "deepseek", "gpt", RECOMPUTE | OVERLAP | layout)
    assert_same(run, reference("deepseek"))
    assert (2, 2) in run["shapes"] and "mtp_1 loss" in run["output"]


def test_lora_on_a_builders_model(train, reference):
    model = {"builder": True, "lora": True}
    run = train(2, "gpt", "gpt", model | AUTO | {"dhp.max_tokens_per_rank": 40})
    assert_same(run, reference("gpt", **model))
    assert run["second passes"]


def test_qwen3_vl_in_bf16_up_to_a_planned_exit(bridge, start, reference, tmp_path):
    log = tmp_path / "steps.jsonl"
    settings = {"mixed_precision": "bf16_mixed", "train.exit_interval": 2, "dhp.step_log": str(log)}
    outcomes = bridge.launch("jobs.train", 2, "qwen", "vlm", start("qwen") | settings | {"dhp.max_tokens_per_rank": 70})
    assert all(outcome.error.endswith("SystemExit: 0\n") for outcome in outcomes), outcomes[0].error
    losses = [json.loads(line)["loss"] for line in log.read_text().splitlines()]
    assert losses == pytest.approx([reference("qwen")["steps"][step][0] for step in (1, 2)], rel=0.02)


def test_a_loaders_state_survives_the_read_ahead_with_dhp_or_without(bridge, train, reference, tmp_path):
    saved = str(tmp_path / "saved")
    stream = {"dataset.dataloader_type": "external", "validation.eval_interval": 100}
    settings = stream | {"checkpoint.save_interval": 2, "dhp.max_tokens_per_rank": 40, "model.context_parallel_size": 2}
    expected = reference("gpt", **stream)
    assert_same(train(2, "gpt", "gpt", settings | {"checkpoint.save": saved}), expected)
    resume = {"checkpoint.load": saved, "checkpoint.ckpt_step": 2, "checkpoint.load_rng": False}
    assert_same(train(3, "gpt", "gpt", settings | resume | {"model.context_parallel_size": 3}), expected, steps=(3, 4))
    assert_same(bridge.run("jobs.train", 1, "gpt", "gpt", stream | resume, False)[0].value, expected, steps=(3, 4))
    bridge.run("configs.a_checkpoint_reloads_and_its_cleared_sizes_are_caught", 1, saved)


def test_a_sample_that_fits_nowhere_ends_every_rank(bridge):
    outcomes = bridge.launch("jobs.train", 2, "gpt", "gpt", {"dhp.max_tokens_per_rank": 8})
    assert all("DHPError" in outcome.error and "70 tokens" in outcome.error for outcome in outcomes)
