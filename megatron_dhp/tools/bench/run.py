"""The bench's launch, in which one rank and the solvers take turns."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from megatron_dhp.data.processors import require_vision_extra
from megatron_dhp.demo.clips import DEMO_MANIFEST
from megatron_dhp.engine.step_log import STEP_LOG
from megatron_dhp.errors import DHPError
from megatron_dhp.files import parse_json, read_lines
from megatron_dhp.local_ranks import RANKS_LOG, train_locally
from megatron_dhp.outputs import check_output
from megatron_dhp.planner.profile import Profile, check_destination
from megatron_dhp.tools.bench.contest import CONTENDERS, turns
from megatron_dhp.tools.bench.results import BenchResults, LoggedStep, Timed, summarise
from megatron_dhp.tools.bench.workload import ON_ACCELERATORS, ON_CPU

# No weights are loaded, and they do not move, so that every turn on a batch must have the same loss.
_FLAGS = ("--dhp", "--random-init", "--lr", "0", "--lr-decay-style", "constant", "--log-interval", "10")
_NO_PAUSES = "--manual-gc"  # or a full collection stalls whichever contender has the turn
_SET_BY_THE_BENCH = (
    *("--dhp-solver", "--dhp-static-degree", "--dhp-profile", "--dhp-calibrate-only", "--dhp-step-log", "--dhp-config"),
    *("--train-iters", "--train-samples", "--epochs", "--eval-iters", "--load", "--save", "--export-hf"),
)


def run_bench(folder: Path, ranks: int, batches: int, rounds: int, extra: Sequence[str], *, cpu: bool) -> BenchResults:
    """Writes the workload into `folder`, trains it under every contender, and sums up the step log."""
    order, log, profile = turns(batches, rounds), folder / "steps.jsonl", folder / "profile.json"
    check_output(folder / "train.log", RANKS_LOG)
    check_output(log, STEP_LOG)
    check_destination(profile)
    flags = [*_FLAGS, _NO_PAUSES, "--eval-iters", "0", *_write_workload(folder, ranks, batches, extra, cpu), *extra]
    flags += ["--train-iters", str(len(order)), "--dhp-step-log", str(log)]
    flags += ["--dhp-calibrate", "--dhp-profile", str(profile)]
    print(f"training {len(order)} steps on {ranks} rank(s): {', '.join(CONTENDERS)}", flush=True)
    words = [str(batches), str(rounds), *flags]
    train_locally(words, ranks, folder / "train.log", _is_news, "megatron_dhp.tools.bench.ranks")
    steps: list[LoggedStep] = [parse_json(line, log) for line in read_lines(log)]
    if len(steps) != len(order):
        raise DHPError(f"training ended after {len(steps)} of {len(order)} steps; see {folder / 'train.log'}.")
    ends = [*(step["began_at"] for step in steps[1:]), steps[-1]["began_at"] + steps[-1]["seconds"]]
    timed = [Timed(turn, step, end - step["began_at"]) for turn, step, end in zip(order, steps, ends, strict=True)]
    return summarise([each for each in timed if each.turn.round is not None], Profile.load(profile))


def _is_news(line: str) -> bool:
    return line.startswith(("[dhp] calibrat", "[dhp] token budget", "[dhp] costs: mean", "[dhp] warning: the timings"))


def _write_workload(folder: Path, ranks: int, batches: int, extra: Sequence[str], cpu: bool) -> list[str]:
    """Writes a model and data, unless the user brings them. Returns the flags that train them."""
    require_vision_extra()
    if taken := [flag for flag in extra if flag.partition("=")[0] in _SET_BY_THE_BENCH]:
        raise DHPError(f"{taken[0]} would change what the bench compares: drop it.")
    workload = ON_CPU if cpu else ON_ACCELERATORS
    parser = argparse.ArgumentParser(prog="megatron-dhp bench --", allow_abbrev=False, add_help=False)
    parser.add_argument("--hf-model")
    parser.add_argument("--data-path", "--train-data-path", nargs="+")
    parser.add_argument("--global-batch-size", type=int, default=max(workload.samples_per_batch, 4 * ranks))
    given = parser.parse_known_args(extra)[0]
    if not given.data_path:
        check_output(folder / "data" / "train.jsonl", DEMO_MANIFEST)
    flags = [flag for flag in workload.flags if flag != "--bf16" or "--fp16" not in extra]
    flags += ["--global-batch-size", str(given.global_batch_size)]
    if not given.hf_model:
        flags += ["--hf-model", str(workload.write_model(folder / "model"))]
    if not given.data_path:
        manifest = workload.write_data(folder / "data", batches * given.global_batch_size)
        flags += ["--data-path", str(manifest), "--index-cache", str(folder / "index")]
    return flags
