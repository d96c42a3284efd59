"""`megatron-dhp verify`, as users run it."""

import json
import os
import re
import sys
from types import ModuleType

import pytest
import torch
import torch.distributed as dist

from megatron_dhp.cli import main
from megatron_dhp.runtime import transport
from megatron_dhp.tools.verify import checks, parity, speed
from tests.ranks import launch

SMALL = ["verify", "--device", "cpu", "--heads", "2", "--kv-heads", "2", "--tokens", "100", "--message-mb", "0.01"]
SMALL += ["--linear-key-heads", "0"]
DELTA_NET = ["--linear-key-heads", "1", "--linear-value-heads", "2"]


def rank_main(prepare, flags):
    parity.SAMPLE_LENGTHS = (7, 1, 64, 2, 129)  # the long ones are for the tiles of accelerators' kernels
    if prepare:
        prepare()
    return main([*SMALL, *flags])


def verify(tmp_path, ranks, *flags, prepare=None):
    """Each rank's exit status, what rank 0 printed, and the report."""
    path = tmp_path / "new folder" / "report.json"
    outcomes = launch(rank_main, ranks, prepare, ["--report", str(path), "--timeout", "60", *flags])
    assert [outcome.error for outcome in outcomes] == [None] * ranks
    report = json.loads(path.read_text(), parse_constant=pytest.fail) if path.exists() else None
    return [outcome.value for outcome in outcomes], outcomes[0].output, report


def cases(report, check, status):
    return [row["case"] for row in report["findings"] if (row["check"], row["status"]) == (check, status)]


def two_nodes():
    os.environ.update(NCCL_DEBUG="WARN", NCCL_NET_AUTH="private", NCCL_COMM_ID="private:1", NCCL_ALGO="/private")
    sys.modules["megatron_dhp.runtime.groups"]._machine_name = lambda: f"node{dist.get_rank() // 3}"


def test_a_sound_cluster_passes(tmp_path):
    statuses, output, report = verify(tmp_path, 4, *DELTA_NET, prepare=two_nodes)
    assert statuses == [0] * 4 and "PASSED" in output and "kernel cpu" in output
    assert (report["version"], report["passed"], report["node_of_rank"]) == (1, True, [0, 0, 0, 1])
    assert len(cases(report, "attention", "ok")) == 7 and "group of 4, a2a 2 x ring 2" in output
    assert [case for case in cases(report, "attention", "ok") if "exchange" in case] == [
        "group of 3, a2a 1 x exchange 3"
    ]
    assert cases(report, "link", "measured") == ["within a node", "between nodes", "a ring of all ranks"]
    assert len(cases(report, "speed", "measured")) == 5 and cases(report, "control", "ok")
    assert len(cases(report, "window", "ok")) == len(cases(report, "soft cap", "ok")) == 6
    assert len(cases(report, "prefix", "ok")) == 6
    sizes = [f"group of {size}" for size in (1, 2, 3, 4)]
    assert cases(report, "delta net", "ok") == ["kernel", "communication turned off", *sizes]
    assert report["settings"]["NCCL_DEBUG"] == "WARN" and "private" not in json.dumps(report)


def test_both_schedules_are_timed_within_a_node(tmp_path):
    statuses, _, report = verify(tmp_path, 3, "--max-shapes", "1")
    both = ["group of 3, a2a 1 x ring 3", "group of 3, a2a 1 x exchange 3"]
    assert statuses == [0] * 3 and cases(report, "attention", "ok") == cases(report, "speed", "measured")[-2:] == both


def test_attention_without_communication_is_caught(tmp_path):
    statuses, output, report = verify(tmp_path, 2, "--no-communication", "--skip-speed")
    assert statuses == [1, 1] and report["passed"] is False and re.search(r"FAILED: \d+ of \d+ checks", output)
    assert all(cases(report, check, "FAILED") for check in ("window", "soft cap", "prefix"))
    assert cases(report, "attention", "FAILED") == ["group of 2, a2a 1 x ring 2", "group of 2, a2a 2 x ring 1"]


def one_rank_sends_nan():
    start = transport.Communicator.start
    if os.environ["RANK"] == "1":
        transport.Communicator.start = lambda self, sends, receives: start(
            self, {peer: tensor * torch.nan for peer, tensor in sends.items()}, receives
        )


def test_a_link_that_corrupts_data_is_caught(tmp_path):
    statuses, _, report = verify(tmp_path, 2, "--skip-speed", *DELTA_NET, prepare=one_rank_sends_nan)
    assert cases(report, "delta net", "FAILED") == ["group of 2"]
    assert statuses == [1, 1] and len(cases(report, "attention", "FAILED")) == 2
    assert cases(report, "collectives", "FAILED") and not cases(report, "one device", "FAILED")


def alone_and_crashing():
    del os.environ["RANK"]

    def fail(*_):
        raise TypeError("Connection reset by private-host [192.0.2.7], in /home/private")

    speed.torch_unsplit = fail


def test_a_crash_without_torchrun_still_leaves_a_report(tmp_path):
    statuses, output, report = verify(tmp_path, 1, prepare=alone_and_crashing)
    assert "private-host" in output and report["findings"][-1]["detail"] == "TypeError (connection reset)"
    assert (
        not re.search(r"private|192\.0\.2|/|new folder", json.dumps(report)) and "verify.checks:" in report["traceback"]
    )
    assert statuses == [1] and not report["finished"] and "TypeError" in report["traceback"]
    assert len(cases(report, "one device", "ok")) == 4 and cases(report, "attention", "skipped")


def test_a_kernel_that_cannot_run_fails_on_every_rank(tmp_path):
    statuses, output, report = verify(tmp_path, 2, "--kernel", "flash3")
    assert statuses == [1, 1] and "flash3 runs on cuda only" in output and cases(report, "kernel", "FAILED")


def test_a_users_file_stops_every_rank_before_any_check(tmp_path):
    (path := tmp_path / "valid.jsonl").write_text('{"text": "mine"}\n')
    for outcome in launch(rank_main, 2, None, ["--report", str(path)]):
        assert outcome.value == 2 and "is not a report of verify" in outcome.output
        assert "one device" not in outcome.output
    assert path.read_text() == '{"text": "mine"}\n'


class DotProductAttention:
    """Transformer Engine's module: its CP gathers the whole sample here, and only `p2p` is installed."""

    def __init__(self, num_attention_heads, kv_channels, num_gqa_groups=None, *, qkv_format, attn_mask_type):
        assert (qkv_format, attn_mask_type) == ("sbhd", "causal")
        self.group = None

    def set_context_parallel_group(self, cp_group, cp_global_ranks, cp_stream, cp_comm_type="p2p"):
        assert type(cp_group) is dist.ProcessGroup and cp_global_ranks == [0, 1]
        if cp_comm_type != "p2p":
            raise NotImplementedError(cp_comm_type)
        self.group = cp_group

    def __call__(self, *qkv):
        from torch.distributed.nn.functional import all_gather

        if self.group is None:
            return speed.torch_unsplit(*(tensor[:, 0] for tensor in qkv)).flatten(1)[:, None]
        gathered = [torch.cat(all_gather(tensor[:, 0], self.group)).chunk(4) for tensor in qkv]
        out = speed.torch_unsplit(*(torch.cat([c[0], c[2], c[3], c[1]]) for c in gathered)).chunk(4)
        return torch.cat([out[dist.get_rank()], out[3 - dist.get_rank()]]).flatten(1)[:, None]


def with_transformer_engine():
    module = sys.modules["transformer_engine.pytorch"] = ModuleType("transformer_engine.pytorch")
    module.DotProductAttention = DotProductAttention
    checks._PEER_SAMPLE_TOKENS = 128
    checks.Checks._has_transformer_engine = lambda self: True
    torch.cuda.Stream = object


def test_the_vendors_own_cp_is_a_peer(tmp_path):
    statuses, _, report = verify(tmp_path, 2, prepare=with_transformer_engine)
    assert statuses == [0, 0] and cases(report, "speed", "skipped") == ["Transformer Engine, a2a"]
    gaps = {row["case"]: row["figures"]["relative_gap"] for row in report["findings"] if row["check"] == "peer"}
    assert list(gaps) == ["Transformer Engine, unsplit", "Transformer Engine, p2p"] and max(gaps.values()) < 1e-5


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--kv-heads", "3"], "--kv-heads 3 does not divide --heads 2"),
        (["--tokens", "0"], "--tokens is 0"),
        (["--heads", "4000000000"], "from 1 to 1024"),
        (["--timeout", "1e300"], "--timeout is 1e+300"),
        (["--timeout", "nan"], "--timeout is nan"),
        (["--no-communication"], "needs two or more ranks"),
    ],
)
def test_bad_flags(capsys, flags, message):
    assert main([*SMALL, *flags]) == 2
    assert message in capsys.readouterr().err
