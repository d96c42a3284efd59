"""`simulate`, as a user runs it."""

import argparse
import json
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from megatron_dhp.cli import main
from megatron_dhp.config.dhp import DHPConfig, add_dhp_arguments
from megatron_dhp.planner.models import load_model
from megatron_dhp.planner.profile import Profile
from tests.planner.cases import COST, long_tail

SMALL = ["--world-size", "12", "--global-batch-size", "24", "--max-tokens-per-rank", "8k", "--steps", "2"]


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("lengths.csv").write_text("tokens\n" + "".join(f"{size.tokens}\n" for size in long_tail(300, 90000)))
    return "lengths.csv"


def simulate(capsys, *flags):
    assert main(["simulate", *map(str, flags), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_simulate_prints_a_table_and_draws(table, capsys):
    assert main(["simulate", table, *SMALL, "--skip-megatron"]) == 0
    out = capsys.readouterr().out
    assert "best static layout" in out
    assert "--dhp --dhp-max-tokens-per-rank 8192" in out
    assert Path("dhp-simulation.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("layout", [[], ["--world-size", 48, "--tp", 2, "--pp", 2, "--virtual-stages", 2]])
def test_dhp_beats_every_peer(table, capsys, layout):
    results = simulate(capsys, table, *SMALL, *layout)["results"]
    assert results.pop("default")["dhp_speed_up"] == 1
    has_schedulers = not version("megatron-core").startswith("0.17.")
    megatrons = {"megatron_static", "megatron_ring", "megatron_dynamic"} if has_schedulers else set()
    assert set(results) == {"static", "paper", *megatrons}
    assert all(result["dhp_speed_up"] > 1 for result in results.values())


def test_megatron_is_held_to_groups_that_divide_the_heads_of_delta_nets(table, capsys):
    job = [table, *SMALL, "--model", "qwen3.5-9b", "--skip-megatron"]
    left_out = simulate(capsys, *job)  # the longest sample needs all 12 ranks
    assert left_out["gain"] is None and any("must divide 16" in note for note in left_out["notes"])
    assert simulate(capsys, *job, "--max-tokens-per-rank", "32k")["gain"]["peer"]["setting"]["degree"] == 4


def test_lora_leaves_room_for_more_tokens(table, capsys):
    job = [table, "--world-size", 8, "--tp", 2, "--global-batch-size", 8, "--steps", 1, "--skip-megatron"]
    full, lora = (simulate(capsys, *job, *flags)["problem"] for flags in ([], ["--lora-rank", 16]))
    assert lora["max_tokens_per_rank"] > 1.3 * full["max_tokens_per_rank"]
    assert lora["cost"]["seconds_per_token"] < full["cost"]["seconds_per_token"]


CLIPS = ["clips.csv", "--world-size", 8, "--global-batch-size", 16, "--steps", 2, "--freeze-encoder"]


@pytest.fixture
def clips(table):
    rows = "".join(f"{size.tokens + 50},{size.tokens},20\n" for size in long_tail(300, 90000))
    Path("clips.csv").write_text("tokens,vision_tokens,supervised_tokens\n" + rows)


def test_each_side_has_its_best_tp_and_keeps_one_that_is_fixed(clips, capsys):
    free = simulate(capsys, *CLIPS, "--skip-megatron")
    fixed = {tp: simulate(capsys, *CLIPS, "--skip-megatron", "--tp", tp) for tp in (2, 4, 8)}
    for side in (lambda each: each["results"]["default"], lambda each: each["gain"]["peer"]):
        assert [side(each)["setup"]["tensor_parallel"] for each in fixed.values()] == list(fixed)
        assert side(free)["step_seconds"] == pytest.approx(min(side(each)["step_seconds"] for each in fixed.values()))


def test_the_gain_is_balance_times_saved_work(clips, table, capsys):
    result = simulate(capsys, *CLIPS)
    gain, dhp = result["gain"], result["results"]["default"]
    megatrons = [each for name, each in result["results"].items() if name.startswith("megatron")] or [gain["peer"]]
    assert gain["speed_up"] == min(each["step_seconds"] for each in megatrons) / dhp["step_seconds"]
    assert gain["balance"] * gain["saved_work"] == pytest.approx(gain["speed_up"])
    assert gain["balance"] >= 1 and gain["saved_work"] > 1.03
    assert gain["peer"]["setup"]["full_logits"] and not gain["peer"]["setup"]["plans_recompute"]
    assert gain["peer"]["extra_share"] > dhp["extra_share"] + 0.03
    # On one rank, text that is supervised throughout leaves nothing to save.
    alone = ["--world-size", 1, "--max-tokens-per-rank", "128k", "--skip-megatron"]
    assert simulate(capsys, table, *SMALL, *alone)["gain"]["saved_work"] == pytest.approx(1)


@pytest.mark.parametrize(("flags", "layers"), [(["--recompute"], 36), (["--dhp-recompute", "off"], 0)])
def test_both_sides_keep_a_fixed_recompute_and_split(clips, capsys, flags, layers):
    result = simulate(
        capsys, *CLIPS, "--world-size", 32, "--pp", 2, "--stage-layers", "20,16", "--skip-megatron", *flags
    )
    for setup in (each["setup"] for each in (*result["results"].values(), result["gain"]["peer"])):
        assert (setup["recomputed_layers"], setup["plans_recompute"], setup["stage_layers"]) == (
            layers,
            False,
            [20, 16],
        )
    assert ("--recompute-granularity" in result["flags"]) == ("--recompute-granularity" in result["megatron_flags"])
    assert ("--recompute-granularity" in result["flags"]) == bool(layers)


def test_the_stage_with_the_encoder_is_advised_fewer_layers(clips, capsys):
    flags = [*CLIPS[:-1], "--world-size", 16, "--pp", 2, "--tp", 4, "--global-batch-size", 32, "--skip-megatron"]
    result = simulate(capsys, *flags)
    first, last = result["problem"]["stage_layers"]
    assert first < last and f"E,t*{first}|t*{last},L" in result["flags"]
    even = simulate(capsys, *flags, "--stage-layers", "18,18")
    assert result["results"]["default"]["step_seconds"] < even["results"]["default"]["step_seconds"]


@pytest.mark.skipif(version("megatron-core").startswith("0.17."), reason="it has no schedulers, nor their flags")
@pytest.mark.parametrize("options", [[], ["--skip-megatron", "--world-size", 24, "--pp", 2, "--virtual-stages", 2]])
def test_megatron_reads_each_sides_flags_as_its_setup(clips, capsys, monkeypatch, options):
    from megatron.core.transformer.pipeline_parallel_layer_layout import PipelineParallelLayerLayout
    from megatron.training.arguments import parse_args

    result = simulate(capsys, *CLIPS, "--tp", 2, *options)
    peer, dhp = result["gain"]["peer"], result["results"]["static" if "static" in result["flags"] else "default"]
    for flags, side in ((result["flags"], dhp), (result["megatron_flags"], peer)):
        monkeypatch.setattr(sys, "argv", ["pretrain", *flags])
        args, setup = parse_args(add_dhp_arguments), side["setup"]
        assert (args.tensor_model_parallel_size, args.sequence_parallel) == (2, True)
        chunks = [36]
        if options:
            layout = PipelineParallelLayerLayout(args.pipeline_model_parallel_layout, 2)
            chunks = [len(layout.get_layer_id_list(pp_rank=stage, vp_stage=vp)) for stage in (0, 1) for vp in (0, 1)]
            assert [sum(chunks[:2]), sum(chunks[2:])] == setup["stage_layers"]
        each = 36 if args.recompute_method == "uniform" else args.recompute_num_layers or 0
        assert setup["recomputed_layers"] == min(36, each * len(chunks))
    assert setup["recomputed_layers"] > 0 and args.max_seqlen_per_dp_cp_rank <= setup["max_tokens_per_rank"]
    ranks = result["problem"]["ranks"] if args.dynamic_context_parallel else args.context_parallel_size
    assert ranks == peer["setting"].get("degree", ranks)
    assert ranks * args.max_seqlen_per_dp_cp_rank >= 50 + max(size.tokens for size in long_tail(300, 90000))


def test_samples_that_only_dhp_holds_give_no_gain_and_say_why(table, capsys):
    Path(table).write_text("60000\n")
    flags = [table, *SMALL, "--world-size", 1, "--model", "qwen3-vl-2b", "--dhp-recompute", "auto", "--skip-megatron"]
    result = simulate(capsys, *flags, "--max-tokens-per-rank", "16k")
    assert result["gain"] is None and "Megatron is left out" in result["notes"][-1]


def test_equal_lengths_are_told_to_stay_static(table, capsys):
    Path(table).write_text("16384\n")
    flags = simulate(capsys, table, *SMALL, "--skip-megatron")["flags"]
    parser = add_dhp_arguments(argparse.ArgumentParser())
    config = DHPConfig.from_arguments(parser.parse_args(flags))
    assert (config.enabled, config.solver, config.static_degree) == (True, "static", 2)


def test_long_samples_are_never_dropped_unasked(table, capsys):
    flags = [table, *SMALL, "--world-size", "4", "--skip-megatron"]
    assert main(["simulate", *flags]) == 2
    assert "too long for 4 ranks at 8,192 tokens a rank; the longest is lengths.csv:" in capsys.readouterr().err
    over = sum(size.tokens > 4 * 8192 for size in long_tail(300, 90000))
    assert f"left out {over} of 300" in str(simulate(capsys, *flags, "--long-samples", "skip")["notes"])
    assert f"shortened {over} of 300" in str(simulate(capsys, *flags, "--long-samples", "thin")["notes"])
    planned = simulate(capsys, *flags, "--dhp-recompute", "auto")
    assert "--dhp-recompute auto" in " ".join(planned["flags"]) and planned["results"]["default"]["extra_share"] > 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model", "gpt-9"], "qwen3-vl-8b"),
        (["--tp", "5"], "not a multiple of TP 5"),
        (["--tp", "3", "--world-size", "48"], "does not divide"),
        (["--virtual-stages", "2"], "needs a pipeline"),
        (["--device", "l40s", "--tp", "1"], "holds no micro-batch"),
        (["--world-size", "7", "--pp", "2"], "not a multiple of TP 1 x PP 2"),
        (["--pp", "2", "--stage-layers", "20,20"], "add up to the model's 36 layers"),
        (["--recompute", "--dhp-recompute", "auto"], "drop one of them"),
        (["--steps", "1e9"], "over the limit of 10,000 steps"),
        (["--output", "picture.txt"], "end its name in .png"),
    ],
)
def test_simulate_refuses_bad_flags(table, capsys, flags, message):
    assert main(["simulate", table, *flags]) == 2
    assert message in capsys.readouterr().err


def test_simulate_takes_measured_costs_only_for_their_own_model(table, capsys):
    Profile(shape=load_model("qwen3-vl-8b").shape, cost=COST, device="test").save("profile.json")
    flags = [table, *SMALL, "--skip-megatron", "--profile", "profile.json"]
    assert simulate(capsys, *flags)["problem"]["cost"]["seconds_per_token"] == COST.seconds_per_token
    assert main(["simulate", *flags, "--model", "qwen3-vl-2b"]) == 2
    assert "measured with layers = 36" in capsys.readouterr().err


def test_simulate_reads_a_manifest_and_its_index(tmp_path, capsys):
    from megatron_dhp.demo.tiny import write_tiny_model

    turns = [[{"role": "user", "content": "a " * n}, {"role": "assistant", "content": "b"}] for n in (5, 50, 500)]
    (tmp_path / "data.jsonl").write_text("".join(json.dumps({"messages": turn}) + "\n" for turn in turns))
    flags = ["--model", write_tiny_model(str(tmp_path / "model")), *SMALL, "--skip-megatron"]
    from_manifest = simulate(capsys, tmp_path / "data.jsonl", *flags, "--index-workers", 1)
    (index,) = tmp_path.glob(".dhp-index/*.index")
    assert simulate(capsys, index, *flags) == from_manifest


TEXT = {"num_hidden_layers": 4, "hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 8}
TEXT |= {"vocab_size": 1000}
VISION = {"depth": 2, "hidden_size": 64, "intermediate_size": 128, "patch_size": 16, "spatial_merge_size": 2}
LATENT = {"q_lora_rank": 64, "kv_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32}
HYBRID = {**TEXT, "linear_num_key_heads": 16, "layer_types": ["linear_attention"] * 3 + ["full_attention"]}


@pytest.mark.parametrize(
    ("config", "hosts", "reason"),
    [
        ({**TEXT, "model_type": "llama"}, ["pretrain_vlm.py", "pretrain_gpt.py", "Megatron-Bridge"], None),
        (
            {**TEXT, "model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2},
            ["vlm.py", "gpt.py", "Bridge"],
            None,
        ),
        ({**TEXT, **LATENT, "model_type": "deepseek_v3"}, ["gpt.py", "Bridge"], None),
        ({**TEXT, **LATENT, "model_type": "deepseek_v32"}, [], "multi-latent attention"),
        ({"model_type": "qwen3_5", "text_config": HYBRID, "vision_config": VISION}, ["vlm.py", "Bridge"], None),
        ({"model_type": "qwen3_vl_moe", "text_config": TEXT, "vision_config": VISION}, ["vlm.py"], None),
        (
            {**TEXT, "model_type": "qwen2_vl", "vision_config": {"depth": 2, "embed_dim": 64, "patch_size": 14}},
            [],
            "no family trains",
        ),
        ({**TEXT, "model_type": "bert", "architectures": ["BertForMaskedLM"]}, [], "no family trains"),
        (
            {"model_type": "gpt2", "n_layer": 2, "n_embd": 256, "n_head": 4, "vocab_size": 1000},
            ["gpt.py", "Bridge"],
            None,
        ),
    ],
    ids=lambda value: value["model_type"] if isinstance(value, dict) else "",
)
def test_any_config_is_priced_and_only_those_that_train_get_flags(table, capsys, config, hosts, reason):
    Path("config.json").write_text(json.dumps(config))
    Path(table).write_text("duration,text_tokens\n3,20\n40,20\n")
    flags = [table, *SMALL, "--skip-megatron", "--model", "config.json"]
    result = simulate(capsys, *flags)
    assert result["results"]["default"]["step_seconds"] > 0
    assert all(host.endswith(end) for host, end in zip(result["hosts"], hosts, strict=True))
    assert bool(result["flags"]) == bool(hosts)
    if reason:
        assert reason in result["notes"][-1]


def test_the_encoder_is_priced_by_the_datas_frames(table, capsys):
    Path(table).write_text("width,height\n640,320\n")
    assert simulate(capsys, table, *SMALL, "--skip-megatron")["problem"]["cost"]["patches_per_frame"] == 40 * 20
