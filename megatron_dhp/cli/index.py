"""`megatron-dhp index`: size every sample of some manifests, and report the bad ones and the lengths."""

import argparse
from collections.abc import Iterator, Sequence

import numpy as np

from megatron_dhp.cli._data import add_data, add_model, open_data
from megatron_dhp.data.settings import DataSettings

_BAR_WIDTH = 40


def main(argv: Sequence[str]) -> int:
    arguments = _parser().parse_args(argv)
    corpus = open_data(arguments, arguments.hf_model, decode=arguments.decode)
    for line in corpus.problems():
        print(line)
    sizes = corpus.size_table(np.arange(len(corpus)))
    print(*corpus.summary("left out"), *_histogram(sizes.tokens), sep="\n", flush=True)
    if not arguments.hf_model:
        print(
            "\nThese lengths are for the demo's tiny Qwen3-VL. For those of your own model, add --hf-model.", flush=True
        )
    corpus.refuse_problems(DataSettings.from_arguments(arguments), shown=0)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="megatron-dhp index",
        description="Size every sample from its media's headers, and report the bad ones and the lengths. Training "
        "with the same model and data flags uses the same index. Exits with 2 if the samples would stop a run.",
    )
    add_model(parser)
    parser.add_argument(
        "--decode", action="store_true", help="index afresh and decode every picture, to find damage inside files"
    )
    return add_data(parser)


def _histogram(tokens: np.ndarray) -> Iterator[str]:
    """Samples by powers of two of their length."""
    if not len(tokens):
        return
    powers = np.log2(tokens).astype(int)
    counts = np.bincount(powers)
    yield f"\n{'tokens':>21}  {'samples':>9}"
    for power in range(powers.min(), len(counts)):
        bar = "#" * int(np.ceil(_BAR_WIDTH * counts[power] / counts.max()))
        yield f"{2**power:>9,} - {2 ** (power + 1) - 1:>9,}  {counts[power]:>9,}  {bar}".rstrip()
