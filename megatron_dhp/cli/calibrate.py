"""`megatron-dhp calibrate`: the start-up of a training run, as far as its cost profile."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from megatron_dhp import pretrain_vlm
from megatron_dhp.config.dhp import add_dhp_arguments
from megatron_dhp.config.values import convert
from megatron_dhp.demo.clips import write_demo_data
from megatron_dhp.demo.job import demo_flags
from megatron_dhp.errors import DHPError
from megatron_dhp.local_ranks import LocalRanks, natural_ranks, scratch_folder, train_locally
from megatron_dhp.planner.profile import check_destination
from megatron_dhp.recipes.arguments import add_recipe_argument, apply_recipes

_DEFAULT_OUTPUT = "dhp-profile.json"
_DATA_FLAGS = ("--data-path", "--train-data-path", "--data-args-path", "--per-split-data-args-path")
_SINGLE_FLAGS = ("--hf-model", "--load", "--num-layers", "--train-iters", "--train-samples", "--epochs", "--lr")


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="megatron-dhp calibrate",
        usage="%(prog)s [--output FILE] [--ranks N] [TRAINING FLAGS]",
        allow_abbrev=False,
        description="Measure a model's time, memory and links, and save a profile for --dhp-profile. Give the flags "
        "that you give pretrain_vlm.py; with no model, it measures the demo's. It starts ranks on this machine, "
        "unless it runs as `torchrun ... -m megatron_dhp calibrate ...`.",
    )
    parser.add_argument("--output", metavar="FILE", help=f"(default: your --dhp-profile, or else {_DEFAULT_OUTPUT})")
    parser.add_argument("--ranks", type=int, metavar="N", help="processes to start (default: the devices or cores)")
    args, flags = parser.parse_known_args(argv)
    flags = [flag for flag in flags if flag != "--"]
    given, launched = _peek(flags), "RANK" in os.environ and "WORLD_SIZE" in os.environ
    if convert(LocalRanks | None, args.ranks, "--ranks") and launched:
        raise DHPError(f"--ranks is {args.ranks}: drop it under torchrun.")
    output = os.path.expanduser(args.output or given.dhp_profile or _DEFAULT_OUTPUT)
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if launched else args.ranks or natural_ranks(given.dhp_cpu)
    if not launched:
        check_destination(output)
    with scratch_folder("calibrate") as folder:
        flags = [*_completed(flags, given, folder, ranks), "--dhp", "--dhp-calibrate-only", "--dhp-profile", output]
        if launched:
            sys.argv = [sys.argv[0], *flags, "--verbose"]
            return pretrain_vlm.main()
        print(f"starting {ranks} rank(s)", flush=True)
        train_locally(flags, ranks, folder / "calibrate.log", show=lambda line: line.startswith("[dhp]"))
    print(f"train with: --dhp --dhp-profile {output}")
    return 0


def _peek(flags: Sequence[str]) -> argparse.Namespace:
    """What the flags and their recipes say of the model, the data and the schedule."""
    parser = argparse.ArgumentParser(prog="megatron-dhp calibrate", allow_abbrev=False, add_help=False)
    for name in _DATA_FLAGS:
        parser.add_argument(name, nargs="*")
    for name in _SINGLE_FLAGS:
        parser.add_argument(name)
    given = add_recipe_argument(add_dhp_arguments(parser)).parse_known_args(flags)[0]
    apply_recipes(given, parser, flags, whole_parser=False)
    return given


def _completed(flags: Sequence[str], given: argparse.Namespace, folder: Path, ranks: int) -> list[str]:
    """The flags of a whole job. A model of the user's own gets only what Megatron demands, which changes no cost."""
    if not (given.hf_model or given.load):
        if given.num_layers:
            raise DHPError(
                f"the flags describe a model of {given.num_layers} layers, but name no --hf-model. To measure the "
                "model of another script, run that script with --dhp --dhp-calibrate-only --dhp-profile FILE."
            )
        print("no model was given, so the demo's is measured", flush=True)
        return demo_flags(folder, ranks, None, None, flags)
    added = [] if given.lr else ["--lr", "1e-5"]
    if not (given.train_iters or given.train_samples or given.epochs):
        added += ["--train-iters", "1"]
    if not any(getattr(given, name[2:].replace("-", "_")) for name in _DATA_FLAGS):
        print("no data was given, so frames have the small size of the demo's clips", flush=True)
        added += ["--data-path", str(write_demo_data(folder / "data", 16)), "--index-cache", str(folder / "index")]
        added += ["--long-samples", "skip"]
    return [*added, *flags]
