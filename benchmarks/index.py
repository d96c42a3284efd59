"""What indexing short text rows costs, beside the tokenizer and the chat template alone. All figures are measured.

    python benchmarks/index.py --hf-model HuggingFaceTB/SmolLM2-135M-Instruct --rows 100000

Each contender runs in a process of its own, forked once the tokenizer is loaded, on one thread. Times are CPU seconds,
and memory is how far the resident set grows at its peak.
"""

import argparse
import json
import multiprocessing
import os
import random
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path

from transformers.utils.chat_template_utils import _compile_jinja_template

from megatron_dhp.data.corpus import open_corpus
from megatron_dhp.data.processors import Processor, load_processor
from megatron_dhp.data.settings import DataSettings

_WORDS = "a the bird lands on sings river bridge why when does quickly northern engine seven measure light 1984"
_BATCH = 256

_processor: Processor  # loaded once, and inherited by the forks


def conversations(rows: int, turns: int, words: int) -> Iterator[list[dict[str, str]]]:
    draw, vocabulary = random.Random(0), _WORDS.split()
    for _ in range(rows):
        yield [
            {"role": ("user", "assistant")[turn % 2], "content": " ".join(draw.choices(vocabulary, k=words)) + "."}
            for turn in range(turns)
        ]


def read_batches(manifest: Path) -> Iterator[list[list[dict[str, str]]]]:
    with manifest.open(encoding="utf-8") as lines:
        while batch := [json.loads(line)["messages"] for line in islice(lines, _BATCH)]:
            yield batch


def index(manifest: Path) -> int:
    with tempfile.TemporaryDirectory() as cache:
        settings = DataSettings(index_cache=cache, index_workers=1)
        corpus = open_corpus([(None, str(manifest))], _processor, settings, progress=False)
        return int(corpus.sizes(range(len(corpus)))[:, 0].sum())


def apply_chat_template(manifest: Path) -> int:
    apply = _processor.tokenizer.apply_chat_template
    return sum(len(ids) for batch in read_batches(manifest) for ids in apply(batch, return_dict=True)["input_ids"])


def bare(manifest: Path) -> int:
    """The compiled template, and the tokenizer's fastest call, which finds no offsets."""
    tokenizer = _processor.tokenizer
    template, tokens = _compile_jinja_template(tokenizer.chat_template), tokenizer.special_tokens_map
    total = 0
    for batch in read_batches(manifest):
        texts = [template.render(tokens, messages=messages, add_generation_prompt=False) for messages in batch]
        total += sum(map(len, tokenizer.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=False)))
    return total


def measure(work: Callable[[Path], int], manifest: Path) -> tuple[int, float, float]:
    """Tokens, CPU seconds and MB."""
    start, held = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    tokens = work(manifest)
    return tokens, time.process_time() - start, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - held) / 1024


def main(argv: Sequence[str]) -> int:
    global _processor
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--hf-model", required=True, metavar="NAME_OR_DIR", help="a text model with a chat template")
    parser.add_argument("--rows", type=int, default=100_000, metavar="N", help="(default: 100000)")
    parser.add_argument("--turns", type=int, default=2, metavar="N", help="in a row (default: 2)")
    parser.add_argument("--words", type=int, default=12, metavar="N", help="in a turn (default: 12)")
    arguments = parser.parse_args(argv)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    _processor = load_processor(arguments.hf_model)

    with tempfile.TemporaryDirectory() as folder:
        manifest = Path(folder, "train.jsonl")
        with manifest.open("w", encoding="utf-8") as file:
            for messages in conversations(arguments.rows, arguments.turns, arguments.words):
                print(json.dumps({"messages": messages}), file=file)
        print(f"{arguments.rows:,} rows, {manifest.stat().st_size / 2**20:,.0f} MB\n")
        results = {}
        for name, work in {"index": index, "apply_chat_template": apply_chat_template, "bare": bare}.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                results[name] = pool.submit(measure, work, manifest).result()
    print("| | Tokens | CPU seconds | Index over this | MB |\n| --- | --- | --- | --- | --- |")
    for name, (tokens, seconds, megabytes) in results.items():
        print(f"| {name} | {tokens:,} | {seconds:.1f} | {results['index'][1] / seconds:.2f} | {megabytes:.0f} |")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
