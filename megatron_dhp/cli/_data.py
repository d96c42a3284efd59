"""What `index`, `preview` and `chat` share: the data's flags, opening it, and choosing rows."""

import argparse
import re
import tempfile
from typing import TYPE_CHECKING

import numpy as np

from megatron_dhp.config.flags import number
from megatron_dhp.data.settings import DataSettings, add_data_arguments
from megatron_dhp.errors import DHPError
from megatron_dhp.planner import SizeTable

if TYPE_CHECKING:
    from megatron_dhp.data.corpus import Corpus

MAX_ROWS = 1000
_USUAL_ROWS = 6
_STRETCH = re.compile(r"([0-9]{1,15})(?:-([0-9]{1,15}))?")


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--hf-model",
        metavar="NAME_OR_DIR",
        help="the checkpoint that you will train (default: the demo's tiny Qwen3-VL)",
    )


def add_rows(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--rows",
        nargs="+",
        metavar="N",
        help=f"such as 1,5-7, counted from 1 through all files (default: {_USUAL_ROWS}, spread over the data)",
    )


def add_data(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser.add_argument(
        "manifests",
        nargs="+",
        metavar="DATA",
        help="as for --data-path: JSON, JSONL, Parquet or Arrow files or folders, each after its weight if any",
    )
    parser.add_argument(
        "--max-tokens", type=number, metavar="N", help="longer samples are over-long (default: the model's context)"
    )
    return add_data_arguments(parser)


def open_data(arguments: argparse.Namespace, model: str | None, *, decode: bool = False) -> "Corpus":
    """Without the samples that are bad or over-long. Without a model, for the demo's."""
    settings = DataSettings.from_arguments(arguments)
    if arguments.max_tokens is not None and not arguments.max_tokens >= 1:
        raise DHPError(f"--max-tokens is {arguments.max_tokens}: give a number above 0")

    # Imported late, so that --help and mistakes in the flags need not wait for torch.
    from megatron_dhp.data.blend import parse_blend
    from megatron_dhp.data.corpus import survey_corpus
    from megatron_dhp.data.processors import load_processor, require_vision_extra
    from megatron_dhp.demo.tiny import write_tiny_model

    if not model:
        require_vision_extra()
    with tempfile.TemporaryDirectory() as folder:
        processor = load_processor(model or write_tiny_model(folder), settings)
    most = arguments.max_tokens or (model and processor.context_length)
    return survey_corpus(
        parse_blend(arguments.manifests),
        processor,
        settings,
        limit=(lambda sizes: SizeTable(sizes).tokens <= most) if most else None,
        limit_name=f"--max-tokens {most}" if arguments.max_tokens else f"the model's context of {most} tokens",
        progress=True,
        decode=decode,
    )


def parse_rows(words: list[str] | None) -> list[int]:
    """The rows of --rows, from 0."""
    rows: list[int] = []
    for word in " ".join(words or ()).replace(",", " ").split():
        found = _STRETCH.fullmatch(word)
        first, last = (int(found[1]), int(found[2] or found[1])) if found else (0, 0)
        if not 1 <= first <= last:
            raise DHPError(f"--rows has {word[:60]!r}: give numbers from 1, as in 1,5-7, after the data's paths")
        if len(rows) + last - first >= MAX_ROWS:
            raise DHPError(f"--rows names more than the limit of {MAX_ROWS:,} rows: choose fewer")
        rows += range(first - 1, last)
    return rows


def choose(corpus: "Corpus", rows: list[int]) -> list[range]:
    """The sample or the pair of each row. With no rows, some that are spread over the data."""
    if not len(corpus):
        raise DHPError(f"the data has no usable sample ({next(corpus.problems(), 'it is empty')})")
    if not rows:
        sides = len(corpus) // corpus.rows
        spread = np.unique(np.linspace(0, corpus.rows - 1, _USUAL_ROWS).round().astype(int))
        return [range(place * sides, (place + 1) * sides) for place in spread.tolist()]
    try:
        return list(map(corpus.samples_of, rows))
    except IndexError as error:
        raise DHPError(f"--rows goes up to {max(rows) + 1:,}, but {error}") from None
