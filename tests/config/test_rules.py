"""The start-up rules, through `megatron-dhp check` and on configs built in code."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

import megatron_dhp
from megatron_dhp.cli import main
from megatron_dhp.config import rules as validation
from megatron_dhp.config.unsupported import UNSUPPORTED

CP4 = "--context-parallel-size 4"
HIERARCHY = "--cp-comm-type a2a+p2p --hierarchical-context-parallel-sizes"
GQA = "--num-attention-heads 8 --group-query-attention --num-query-groups"

REFUSED = [
    (f"{CP4} --cp-comm-type a2a+p2p", "--hierarchical-context-parallel-sizes is not set"),
    (f"{CP4} --cp-comm-type p2p a2a+p2p", "--hierarchical-context-parallel-sizes is not set"),
    (f"--context-parallel-size 12 {HIERARCHY} 2 2 3", "two positive whole numbers"),
    (f"--context-parallel-size 6 {HIERARCHY} -2 -3", "two positive whole numbers"),
    (f"{CP4} {HIERARCHY} 4", "two positive whole numbers"),
    (f"{CP4} {HIERARCHY} 2 3", "make 6 ranks"),
    (f"{CP4} --hierarchical-context-parallel-sizes 2 2", "no layer uses it"),
    (f"--context-parallel-size 6 {HIERARCHY} 3 2 {GQA} 4", "a2a size 3"),
    (f"--context-parallel-size 6 {HIERARCHY} 3 2 --num-query-groups 4", "a2a size 3"),
    (f"{CP4} {HIERARCHY} 4 1 {GQA} 4 --tensor-model-parallel-size 2", "the 2 KV heads"),
    (f"{CP4} --cp-comm-type a2a {GQA} 2", "a2a size 4"),
    (f"{CP4} --cp-comm-type p2p+a2a", "--cp-comm-type is 'p2p+a2a', an unknown type"),
    (f"{CP4} --cp-comm-type p2p a2a --num-layers 3", "2 types for 3 layers"),
    (f"{CP4} --seq-length 1004", "use 1008"),
    (f"{CP4} --world-size 6", "6 ranks cannot be divided"),
    ("--context-parallel-size 0", "is 0: give a whole number from 1 to"),
]
REFUSED_WITH_DHP = [
    ("--num-experts 4 --moe-router-load-balancing-type global_aux_loss --moe-aux-loss-coeff 0.1", "order of micro"),
    ("--num-experts 4 --moe-aux-loss-coeff 0.1 --micro-batch-size 2", "would couple sequences"),
    ("--dynamic-context-parallel", "second set of groups"),
    ("--cuda-graph-impl local", "CUDA graphs"),
    ("--attention-dropout 0.1", "set it to 0"),
    ("--tensor-parallel-num-weight-shards 2", "above the TP size"),
    ("--window-size 128,1", "must end at its own token"),
    ("--window-size 128", "such as 127,0"),
    ("--softmax-type sparse", "off-by-one, learnable"),
    ("--attn-logit-softcapping -1", "positive number"),
    ("--hf-model Qwen/Qwen3-VL-8B-Instruct --window-size 127,0", "has plain attention"),
    ("--hybrid-layer-pattern M*M-", "mix tokens outside attention"),
    ("--hybrid-override-pattern G-K-", "use only G"),
    ("--hybrid-layer-pattern G-*-/*- --reset-attention-mask", "multi-token prediction ignores that mask"),
    ("--hybrid-layer-pattern G-*-/M-", "mix tokens outside"),
    ("--is-hybrid-model", "give --hybrid-layer-pattern"),
    ("--experimental-attention-variant gdn2", "use gdn"),
    ("--hybrid-layer-pattern G-*- --reset-attention-mask", "ignore that mask"),
    (f"--dhp-a2a-size 3 {GQA} 4", "among 1, 2, 4"),
    (f"--dhp-a2a-size 4 {CP4} {HIERARCHY} 2 2", "over the bound 2"),
    ("--dhp-solver static --dhp-static-degree 8 --world-size 8 --tensor-model-parallel-size 2", "pool has 4 ranks"),
    ("--dhp-static-degree 2", "set --dhp-solver to static"),
    ("--dhp-solver fast", "give one of default, paper, static"),
    ("--dhp-max-tokens-per-rank 0", "is 0: give a whole number from 1 to"),
    ("--dhp-recompute full", "give one of auto, off"),
    ("--dhp-recompute auto --recompute-granularity full", "cannot be used with --dhp-recompute auto"),
    ("--dhp-solvr paper", "--dhp-solver"),
    ("--dhp-kernel flash9", "torch-flash"),
    ("--context-parallel-size 2 --context-parallel-algo ulysses_cp_algo", "MindSpeed"),
]
ACCEPTED = [
    "",
    "--window-size 127,0 --window-attn-skip-freq 2 --softmax-type learnable --attn-logit-softcapping 50",
    f"{CP4} {HIERARCHY} 2 2 {GQA} 2 --seq-length 1024 --world-size 8 --lr 1e-4 --bf16 --data-path 0.5 a 0.5 b",
    f"--context-parallel-size 6 --cp-comm-type p2p a2a+p2p --hierarchical-context-parallel-sizes 2 3 {GQA} 4",
    "--context-parallel-size=3 --cuda-graph-impl none --attention-dropout 0",
    "--experimental-attention-variant gated_delta_net --linear-attention-freq 4 --attention-output-gate",
    "--hybrid-layer-pattern GEGE|G-*E --is-hybrid-model",
]


def check(flags, capsys):
    status = main(["check", *flags.split()])
    return status, capsys.readouterr().err


@pytest.mark.parametrize("dhp", ["", "--dhp"])
@pytest.mark.parametrize(("flags", "reason"), REFUSED)
def test_refused_with_or_without_dhp(flags, reason, dhp, capsys):
    status, message = check(f"{flags} {dhp}", capsys)
    assert status == 2 and reason in message, message


@pytest.mark.parametrize(("flags", "reason"), REFUSED_WITH_DHP)
def test_refused_with_dhp(flags, reason, capsys):
    status, message = check(f"--dhp {flags}", capsys)
    assert status == 2 and reason in message, message


@pytest.mark.parametrize("dhp", ["", "--dhp"])
@pytest.mark.parametrize("flags", ACCEPTED)
def test_accepted(flags, dhp, capsys):
    assert check(f"{flags} {dhp}", capsys) == (0, "")


def test_megatrons_features_are_its_own_business_without_dhp(capsys):
    assert check("--dynamic-context-parallel --cuda-graph-impl local --attention-dropout 0.1", capsys) == (0, "")


@pytest.mark.parametrize(
    ("version", "flags", "needed"),
    [
        ("1.11.0+abc", f"{HIERARCHY} 2 2", "1.12"),
        ("1.12.0", f"{HIERARCHY} 2 2", None),
        ("2.18.1", f"{HIERARCHY} 2 2 --sft", "2.19"),
        ("2.9.0", "--cp-comm-type a2a --sft", "2.10"),
        ("2.10.0", "--cp-comm-type a2a --sft", None),
        ("1.11.0", f"{HIERARCHY} 2 2 --dhp", None),
    ],
)
def test_transformer_engine_must_be_new_enough_where_it_runs_cp(version, flags, needed, monkeypatch, capsys):
    monkeypatch.setattr(validation, "transformer_engine_version", lambda: version)
    status, message = check(f"{CP4} {flags}", capsys)
    assert status == (2 if needed else 0) and (needed is None or f"Transformer Engine {needed}" in message)


def test_all_reasons_come_at_once():
    config = SimpleNamespace(context_parallel_size=4, cp_comm_type=["p2p", "a2a+p2p"], attention_dropout=0.1)
    with pytest.raises(megatron_dhp.DHPError, match=r"(?s)is not set.*attention-dropout"):
        megatron_dhp.validate(config, megatron_dhp.DHPConfig(enabled=True))


def test_the_trap_is_refused_under_optimisation_and_without_torch():
    code = "import sys; from megatron_dhp.cli import main; status = main(sys.argv[1:]); "
    code += "sys.exit(status + 10 * ('torch' in sys.modules))"
    flags = f"check {CP4} --cp-comm-type a2a+p2p".split()
    assert subprocess.run([sys.executable, "-O", "-c", code, *flags], capture_output=True, timeout=60).returncode == 2


@pytest.mark.parametrize(
    ("settings", "megatron_recomputes", "planned"),
    [
        ({}, False, True),
        ({}, True, False),
        ({"max_tokens_per_rank": 64}, False, False),
        ({"max_tokens_per_rank": 64, "recompute": "auto"}, False, True),
        ({"recompute": "off"}, False, False),
    ],
)
def test_recompute_is_planned_unless_the_job_has_settled_its_memory(settings, megatron_recomputes, planned):
    assert megatron_dhp.DHPConfig(**settings).plans_recompute(megatron_recomputes) is planned


def test_no_feature_is_listed_twice():
    assert len({feature.flag for feature in UNSUPPORTED}) == len(UNSUPPORTED)
