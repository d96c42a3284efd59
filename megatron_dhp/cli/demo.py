"""`megatron-dhp demo`: a tiny Qwen3-VL on generated clips, through the entry point of real training."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

from megatron_dhp.config.values import Count, convert
from megatron_dhp.demo.job import demo_flags
from megatron_dhp.engine.step_log import STEP_LOG
from megatron_dhp.files import parse_json, read_lines
from megatron_dhp.local_ranks import RANKS_LOG, LocalRanks, train_locally
from megatron_dhp.outputs import check_output

_WORTH_SHOWING = re.compile(r"\[dhp\]|\| +consumed samples|loss at iteration|(?i:indexing)|successfully (saved|loaded)")


def main(argv: Sequence[str]) -> int:
    words = list(argv)
    own, extra = (words[: words.index("--")], words[words.index("--") + 1 :]) if "--" in words else (words, [])
    parser = argparse.ArgumentParser(
        prog="megatron-dhp demo",
        usage="%(prog)s [--ranks 4] [--steps N] [--output DIR] [--data MANIFEST] [-- MEGATRON FLAGS]",
        description="Train a tiny Qwen3-VL with DHP on this machine, with no download. It uses the accelerators if "
        "there is one for each rank, and CPU ranks otherwise. Flags after -- go to pretrain_vlm.py, and win.",
    )
    parser.add_argument("--ranks", type=int, default=4, metavar="N", help="processes to start (default: 4)")
    parser.add_argument("--steps", type=int, metavar="N", help="steps to train (default: the recipe's, 20)")
    parser.add_argument("--output", type=Path, default="dhp-demo", metavar="DIR", help="(default: dhp-demo)")
    parser.add_argument("--data", metavar="MANIFEST", help="your own manifest, in place of generated clips")
    args = parser.parse_args(own)
    convert(LocalRanks, args.ranks, "--ranks")
    convert(Count | None, args.steps, "--steps")
    log = args.output / "train.log"
    check_output(log, RANKS_LOG)
    check_output(step_log := args.output / "steps.jsonl", STEP_LOG)
    flags = demo_flags(args.output, args.ranks, args.steps, args.data, extra)
    print(f"starting {args.ranks} rank(s); Megatron's whole output goes to {log}", flush=True)
    train_locally(flags, args.ranks, log, show=lambda line: _WORTH_SHOWING.search(line) is not None)
    if str(step_log) in flags:  # or else it is an earlier run's
        _summarise(step_log)
    return 0


def _summarise(log: Path) -> None:
    steps = [parse_json(line, log) for line in read_lines(log)] if log.is_file() else []
    if not steps:
        return
    groups = [group for step in steps for batch in step["micro_batches"] for group in batch]
    shapes = sorted({(len(group["ranks"]), group["a2a"]) for group in groups})
    first, last = (
        f"{step['loss']:.3f}" if step["loss"] is not None else "not finite" for step in (steps[0], steps[-1])
    )
    print(f"\nloss: {first} at step {steps[0]['step']}, {last} at step {steps[-1]['step']}")
    names = [f"{size} (a2a {a2a} x ring {size // a2a})" if a2a > 1 else str(size) for size, a2a in shapes]
    print(f"groups used: {', '.join(names)}")
    print(f"every step is in {log}; draw them with: megatron-dhp report {log.parent}")
