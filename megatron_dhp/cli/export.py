"""`megatron-dhp export`: from a run's checkpoint to one that transformers loads."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from megatron_dhp.errors import DHPError


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="megatron-dhp export",
        description="Write a checkpoint of pretrain_vlm.py in transformers' format, whatever its TP and PP. "
        "It runs in one process, on the CPU.",
    )
    parser.add_argument("checkpoint", type=Path, metavar="CHECKPOINT", help="the folder that --save named")
    parser.add_argument("--output", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--hf-model", metavar="NAME_OR_DIR", help="(default: the model that the run started from)")
    parser.add_argument("--iteration", type=int, metavar="N", help="(default: the latest)")
    parser.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), help="(default: as trained)")
    parser.add_argument(
        "--adapter", action="store_true", help="of a LoRA run, write a folder for peft (default: merged weights)"
    )
    args = parser.parse_args(argv)

    import torch  # only now, so that --help answers at once

    from megatron_dhp.models.export import export, export_adapter
    from megatron_dhp.models.megatron_checkpoint import find_iteration
    from megatron_dhp.models.origin import Origin

    folder = find_iteration(args.checkpoint, args.iteration)
    source, dtype = args.hf_model, args.dtype and getattr(torch, args.dtype)
    if source is None:
        if (origin := Origin.load(folder.absolute().parent)) is None:
            raise DHPError(f"{args.checkpoint} does not say which model it started from: give --hf-model.")
        source = origin.hf_model
    if args.adapter:
        count = export_adapter(folder, source, args.output, dtype, names_source=args.hf_model is not None)
    else:
        count = export(folder, source, args.output, dtype)
    print(f"wrote {count} tensors of {folder} to {args.output}, with the tokenizer and processor of {source}")
    return 0
