"""`megatron-dhp index`: size every sample of some manifests, and report the bad ones and the lengths."""

import argparse
import tempfile
from collections.abc import Iterator, Sequence

import numpy as np

from megatron_dhp.config.flags import number
from megatron_dhp.data.settings import DataSettings, add_data_arguments
from megatron_dhp.errors import DHPError
from megatron_dhp.planner import SizeTable

_BAR_WIDTH = 40


def main(argv: Sequence[str]) -> int:
    arguments = _parser().parse_args(argv)
    settings = DataSettings.from_arguments(arguments)
    if arguments.max_tokens is not None and not arguments.max_tokens >= 1:
        raise DHPError(f"--max-tokens is {arguments.max_tokens}: give a number above 0")

    # Imported late, so that --help and mistakes in the flags need not wait for torch.
    from megatron_dhp.data.corpus import survey_corpus
    from megatron_dhp.data.processors import load_processor, require_vision_extra
    from megatron_dhp.demo.tiny import write_tiny_model

    if not arguments.hf_model:
        require_vision_extra()
    with tempfile.TemporaryDirectory() as folder:
        processor = load_processor(arguments.hf_model or write_tiny_model(folder), settings)
    most = arguments.max_tokens or (arguments.hf_model and processor.context_length)
    corpus = survey_corpus(
        [(None, manifest) for manifest in arguments.manifests],
        processor,
        settings,
        limit=(lambda sizes: SizeTable(sizes).tokens <= most) if most else None,
        limit_name=f"--max-tokens {most}" if arguments.max_tokens else f"the model's context of {most} tokens",
        progress=True,
        decode=arguments.decode,
    )
    for line in corpus.problems():
        print(line)
    sizes = corpus.size_table(np.arange(len(corpus)))
    print(*corpus.summary("left out"), *_histogram(sizes.tokens), sep="\n", flush=True)
    if not arguments.hf_model:
        print(
            "\nThese lengths are for the demo's tiny Qwen3-VL. For those of your own model, add --hf-model.", flush=True
        )
    corpus.refuse_problems(settings, shown=0)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="megatron-dhp index",
        description="Size every sample from its media's headers, and report the bad ones and the lengths. Training "
        "with the same model and data flags uses the same index. Exits with 2 if the samples would stop a run.",
    )
    parser.add_argument("manifests", nargs="+", metavar="MANIFEST", help="a JSON or JSONL file of conversations")
    parser.add_argument(
        "--hf-model",
        metavar="NAME_OR_DIR",
        help="the checkpoint that you will train (default: the demo's tiny Qwen3-VL)",
    )
    parser.add_argument(
        "--max-tokens", type=number, metavar="N", help="longer samples are over-long (default: the model's context)"
    )
    parser.add_argument(
        "--decode", action="store_true", help="index afresh and decode every picture, to find damage inside files"
    )
    return add_data_arguments(parser)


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
