"""`megatron-dhp bench`: real training on the same batches under each solver."""

import argparse
import contextlib
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from megatron_dhp.config.values import Between, convert
from megatron_dhp.errors import DHPError
from megatron_dhp.local_ranks import LocalRanks, natural_ranks, scratch_folder
from megatron_dhp.runtime.device import accelerator
from megatron_dhp.tools.bench.results import describe
from megatron_dhp.tools.bench.run import run_bench

_Repeats = Annotated[int, Between(1, 1000)]
_MOST_CPU_RANKS = 8  # the batch grows with the ranks, and so does the run on one rank


def main(argv: Sequence[str]) -> int:
    words = list(argv)
    cut = words.index("--") if "--" in words else len(words)
    parser = argparse.ArgumentParser(
        prog="megatron-dhp bench",
        usage="%(prog)s [--json] [--ranks N] [--batches N] [--rounds N] [--output DIR] [-- TRAINING FLAGS]",
        description="Train a generated Qwen3-VL on the same long-tailed batches of clips on one rank, under the "
        "static, paper and default solvers, and in Megatron's own layers with full logits and uniform recompute, and "
        "print tokens a second. Flags after -- go to pretrain_vlm.py, and "
        "win: --hf-model and --data-path bring your own model and data.",
    )
    parser.add_argument("--json", action="store_true", help="print the figures as JSON, and nothing else, on stdout")
    parser.add_argument("--ranks", type=int, metavar="N", help="(default: the devices, or the cores up to 8)")
    parser.add_argument("--batches", type=int, default=2, metavar="N", help="different batches (default: 2)")
    parser.add_argument("--rounds", type=int, default=3, metavar="N", help="times that each is trained (default: 3)")
    parser.add_argument("--output", type=Path, metavar="DIR", help="keep the model, data, profile and logs here")
    args, flags = parser.parse_args(words[:cut]), words[cut + 1 :]
    convert(LocalRanks | None, args.ranks, "--ranks")
    convert(_Repeats, args.batches, "--batches")
    convert(_Repeats, args.rounds, "--rounds")
    cpu = "--dhp-cpu" in flags or accelerator() == "cpu"
    present = natural_ranks(cpu)
    ranks = args.ranks or (min(present, _MOST_CPU_RANKS) if cpu else present)
    if ranks > present and not cpu:
        raise DHPError(f"--ranks is {ranks}, but there are {present} devices: lower it, or add `-- --dhp-cpu`.")
    with contextlib.redirect_stdout(sys.stderr), scratch_folder("bench") as scratch:
        if ranks > present:
            print(f"warning: {ranks} ranks share {present} core(s), so the figures say little")
        results = run_bench(args.output or scratch, ranks, args.batches, args.rounds, flags, cpu=cpu)
    print(json.dumps(results) if args.json else describe(results))
    return 0
