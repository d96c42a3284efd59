"""`megatron-dhp verify`: prove attention and measure links on the user's own devices."""

import argparse
from collections.abc import Sequence
from datetime import timedelta
from typing import Annotated

from megatron_dhp.config.dhp import KERNEL_NAMES
from megatron_dhp.config.refusals import flag
from megatron_dhp.config.values import Annotation, Between, Count, convert
from megatron_dhp.errors import DHPError

_UpTo1024 = Annotated[int, Between(1, 1024)]
_LIMITS: dict[str, Annotation] = {
    "heads": _UpTo1024,
    "kv_heads": _UpTo1024,
    "head_dim": _UpTo1024,
    "linear_key_heads": Annotated[int, Between(0, 256)],
    "linear_value_heads": Annotated[int, Between(1, 256)],
    "linear_head_dim": Annotated[int, Between(1, 256)],
    "max_shapes": Count,
    "tokens": Annotated[int, Between(1, 2**24)],
    "message_mb": Annotated[float, Between(1e-6, 16384)],
    "timeout": Annotated[float, Between(1e-3, 1e6)],
}


def main(argv: Sequence[str]) -> int:
    given = {name: value for name, value in vars(_parser().parse_args(argv)).items() if value is not None}
    for name, kind in _LIMITS.items():
        convert(kind | None, given.get(name), flag(name))
    if given["heads"] % given["kv_heads"]:
        raise DHPError(f"--kv-heads {given['kv_heads']} does not divide --heads {given['heads']}; change one of them")
    if (keys := given["linear_key_heads"]) and (values := given["linear_value_heads"]) % keys:
        raise DHPError(f"--linear-key-heads {keys} does not divide --linear-value-heads {values}; change one of them")

    # Imported late, so that --help and mistakes in the flags need not wait for torch.
    from megatron_dhp.tools.verify import run

    path = given.pop("report")
    device = run.join_job(given.pop("device", None), timedelta(seconds=given["timeout"]))
    defaults = run.DEFAULTS_ON_CPU if device.type == "cpu" else run.DEFAULTS_ON_ACCELERATORS
    options = convert(run.Options, {**defaults, **given, "device": device.type}, "the flags")
    return 0 if run.verify(options, device, path) else 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="megatron-dhp verify",
        description="Compare attention over groups of every shape with unsplit attention, then measure links and "
        "speed. Exits with 1 if a check fails. Alone it checks one device; for a cluster, start it as you start "
        "training: torchrun --nproc-per-node 8 -m megatron_dhp verify",
    )
    add = parser.add_argument
    add("--device", choices=("cuda", "npu", "cpu"), help="default: the accelerator, if there is one")
    add("--kernel", choices=KERNEL_NAMES, default="auto", help="default: the fastest that fits")
    add("--dtype", choices=("bf16", "fp16", "fp32"), help="default: bf16, or fp32 on the CPU")
    add("--heads", type=int, default=32, metavar="N", help="query heads of one TP rank (default: 32)")
    add("--kv-heads", type=int, default=8, metavar="N", help="KV heads of one TP rank (default: 8)")
    add("--head-dim", type=int, metavar="N", help="default: 128, or 16 on the CPU")
    add("--linear-key-heads", type=int, default=16, metavar="N", help="of a gated delta net; 0 skips it (default: 16)")
    add("--linear-value-heads", type=int, default=32, metavar="N", help="of a gated delta net (default: 32)")
    add("--linear-head-dim", type=int, metavar="N", help="default: 128, or 8 on the CPU")
    add("--max-shapes", type=int, default=32, metavar="N", help="beyond this many, check a spread (default: 32)")
    add("--tokens", type=int, metavar="N", help="length of the timed sample (default: 65536, or 2048 on the CPU)")
    add("--message-mb", type=float, metavar="MB", help="size of the timed messages (default: 64, or 4 on the CPU)")
    add("--skip-speed", action="store_true", help="check results only")
    add("--no-communication", action="store_true", help="cut attention off from its peers, to see the checks fail")
    add("--timeout", type=float, default=300, metavar="SECONDS", help="for a rank to wait for another (default: 300)")
    add("--report", default="dhp-verify.json", metavar="PATH", help="written by rank 0 (default: dhp-verify.json)")
    return parser
