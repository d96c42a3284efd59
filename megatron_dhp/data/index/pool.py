"""Works through chunks in forked processes, which end with their parent."""

import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import chain, islice
from multiprocessing.connection import wait
from typing import Any, TypeVar

from tqdm import tqdm

from megatron_dhp.errors import DHPError

Item = TypeVar("Item")
Result = TypeVar("Result")

_MAX_WORKERS = 32
_FIRST_CHUNK, _LARGEST_CHUNK = 8, 256  # small at first, so that a short job is shared out too
_function: Callable[[Any], Any]


def progress_bar(title: str, total: int, shown: bool) -> tqdm:
    return tqdm(
        desc=title,
        total=total,
        bar_format="{l_bar}{bar}| {elapsed}<{remaining}",
        mininterval=0.2 if sys.stderr.isatty() else 10,
        disable=not shown,
    )


def map_in_chunks(
    function: Callable[[Item], Result], items: Iterator[Item], workers: int | None, name: Callable[[Item], str]
) -> Generator[tuple[list[Item], list[Result]], None, None]:
    """Chunks of items with their results, in order. Close the generator to stop the workers early."""
    workers = workers or _cores()
    chunks = _chunks(items)
    first = list(islice(chunks, workers))
    if len(first) < 2 or multiprocessing.current_process().daemon:  # a daemon may have no children
        yield from ((chunk, list(map(function, chunk))) for chunk in chain(first, chunks))
        return
    # Forked, because a spawned worker would import the user's training script again.
    pool = ProcessPoolExecutor(len(first), multiprocessing.get_context("fork"), _start_worker, (function,))
    pending: deque[tuple[list[Item], Future[list[Result]]]] = deque()
    try:
        for chunk in chain(first, chunks, [[]]):
            if chunk:
                pending.append((chunk, pool.submit(_work, chunk)))
            while len(pending) > (4 * workers if chunk else 0):
                yield pending[0][0], pending[0][1].result()
                pending.popleft()
    except BrokenProcessPool:
        raise DHPError(
            f"a worker died between {name(pending[0][0][0])} and {name(pending[-1][0][-1])}: lower --index-workers "
            "if memory ran out, else look there for a file that crashes its decoder"
        ) from None
    finally:
        for process in list(pool._processes.values()) if pending else ():
            process.kill()  # it may be minutes from the end of its chunk
        pool.shutdown(cancel_futures=True)


def _cores() -> int:
    return min(_MAX_WORKERS, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)


def _chunks(items: Iterator[Item]) -> Iterator[list[Item]]:
    done = 0
    while chunk := list(islice(items, min(_LARGEST_CHUNK, max(_FIRST_CHUNK, done // 64)))):
        yield chunk
        done += len(chunk)


def _start_worker(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        wait([parent.sentinel])
        os._exit(1)


def _work(chunk: list[Any]) -> list[Any]:
    return list(map(_function, chunk))
