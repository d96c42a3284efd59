"""The `megatron-dhp` command. Each subcommand is a module here with `main(argv) -> int`, imported on use."""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence

from megatron_dhp.data.escapes import printable
from megatron_dhp.errors import DHPError
from megatron_dhp.version import __version__

COMMANDS = {
    "demo": "train a tiny Qwen3-VL on generated clips, with no download",
    "check": "check a launch script's flags or a recipe, with no GPU",
    "index": "size every sample of a manifest and report the bad ones",
    "preview": "write a page that shows rows as the model gets them",
    "export": "write a trained checkpoint in transformers' format",
    "chat": "run an exported model on a few rows, and show its answers beside the references",
    "plan": "plan the steps of a problem file",
    "simulate": "predict the gain on your data and cluster before you launch",
    "report": "draw the losses and the steps of a run",
    "verify": "prove attention and links on your own devices, under torchrun",
    "calibrate": "measure your model's time, memory and links, and save a cost profile",
    "bench": "train the same batches under each solver, and compare their speed",
    "pipeline": "plan pipeline stages across sites",
}


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # users' names may have letters that the locale lacks
            stream.reconfigure(errors="backslashreplace")
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="megatron-dhp",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        epilog="commands:\n" + "\n".join(f"  {name:10} {summary}" for name, summary in COMMANDS.items()),
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="see below; each takes --help")
    command = parser.parse_args(words[:1] or ["--help"]).command
    try:
        status = importlib.import_module(f"{__name__}.{command}").main(words[1:])
        sys.stdout.flush()
        return status
    except DHPError as error:
        print(printable(f"megatron-dhp {command}: {error}", but="\n\t"), file=sys.stderr)
        return 2
    except BrokenPipeError:  # the reader, such as `head`, has seen enough; Python flushes once more as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
