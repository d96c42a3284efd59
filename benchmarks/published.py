"""Memory and time to index and to read datasets as they are published, at two sizes. All figures are measured.

    python benchmarks/published.py --pictures 1000 --texts 10000

Each is written, then measured, in a process of its own, on one thread, with the tiny Qwen3-VL's processor. Memory is
how far the resident set grows at its peak. A sample is read from the page cache, tokenised and decoded.
"""

import argparse
import gzip
import io
import json
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from megatron_dhp.data.corpus import open_corpus
from megatron_dhp.data.processors import Processor, load_processor
from megatron_dhp.data.settings import DataSettings
from megatron_dhp.demo.tiny import write_tiny_model

Result = TypeVar("Result")

_SAMPLES_READ = 100

_processor: Processor  # loaded once, and inherited by the forks


def table_of(rows: int, with_pictures: bool) -> pa.Table:
    draw = np.random.default_rng(0)
    columns = {name: [draw.bytes(30).hex(" ", 3) for _ in range(rows)] for name in ("instruction", "output")}
    if with_pictures:
        noise, columns["image"] = draw.integers(0, 256, (rows + 256, 256, 3), np.uint8), []
        for row in range(rows):
            Image.fromarray(noise[row : row + 256]).save(stream := io.BytesIO(), "jpeg", quality=90)
            columns["image"].append({"bytes": stream.getvalue()})
    return pa.table(columns)


def write_arrow(table: pa.Table, path: Path) -> None:
    with pa.ipc.new_stream(str(path), table.schema) as writer:
        writer.write_table(table, max_chunksize=1000)


def write_gzip(table: pa.Table, path: Path) -> None:
    path.write_bytes(gzip.compress("\n".join(map(json.dumps, table.to_pylist())).encode(), 1))


PICTURES = {
    "Parquet, snappy, 100 rows a group": partial(pq.write_table, row_group_size=100),
    "Parquet, not compressed, 100 MB a group": partial(
        pq.write_table, row_group_size=1700, compression="none", use_dictionary=False
    ),
    "Parquet, snappy, one group": pq.write_table,
    "Arrow": write_arrow,
}
TEXTS = {"Parquet, snappy, 1,000 rows a group": partial(pq.write_table, row_group_size=1000), "JSONL, gzip": write_gzip}


def write_all(folder: Path, rows: int, with_pictures: bool) -> None:
    table = table_of(rows, with_pictures)
    for name, write in (PICTURES if with_pictures else TEXTS).items():
        write(table, folder / name)


def measure(path: Path) -> str:
    held, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    with tempfile.TemporaryDirectory() as cache:
        settings = DataSettings(index_cache=cache, index_workers=1)
        corpus = open_corpus([(None, str(path))], _processor, settings, progress=False)
        indexed = time.process_time()
        for index in corpus.order(0, _SAMPLES_READ, seed=0).tolist():
            corpus.decode(index, range(len(corpus.sample(index).frames)))
        each = (time.process_time() - indexed) / _SAMPLES_READ
        sizes = [file.stat().st_size / 1e6 for file in (path, *Path(cache).glob("*.index"))]
    grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - held) / 1024
    return f"{sizes[0]:.0f} | {sizes[1]:.1f} | {indexed - start:.1f} | {each * 1000:.1f} | {grown:.0f}"


def forked(work: Callable[..., Result], *arguments: object) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(work, *arguments).result()


def main(argv: Sequence[str]) -> int:
    global _processor
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pictures", type=int, default=1000, metavar="N", help="rows with a JPEG (default: 1000)")
    parser.add_argument("--texts", type=int, default=10_000, metavar="N", help="rows of text (default: 10000)")
    arguments = parser.parse_args(argv)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    with tempfile.TemporaryDirectory() as folder:
        _processor = load_processor(write_tiny_model(folder))
    print("| Rows | Stored as | File, MB | Index, MB | CPU seconds to index | ms a sample | Memory, MB |")
    print("| --- " * 7 + "|")
    for kind, forms, usual in (("pictures", PICTURES, arguments.pictures), ("texts", TEXTS, arguments.texts)):
        for rows in (usual, 10 * usual):
            with tempfile.TemporaryDirectory() as folder:
                forked(write_all, Path(folder), rows, forms is PICTURES)
                for name in forms:
                    print(f"| {rows:,} {kind} | {name} | {forked(measure, Path(folder, name))} |", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
