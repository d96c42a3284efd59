"""Forked worker processes: they size a manifest's records, and plan and decode steps ahead of training."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from itertools import chain, islice
from typing import Any, Generic, TextIO, TypeVar

import torch
import torch.multiprocessing  # makes tensors travel through shared memory
from tqdm import tqdm

from megatron_dhp.errors import DHPError

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)
Result = TypeVar("Result")

_MOST_WORKERS = 32
_FIRST_CHUNK, _LARGEST_CHUNK = 8, 256  # items: few at first, so that a short job is shared out too
_CHUNK_BYTES = 2**18
_CHUNKS_IN_FLIGHT = 4  # for each worker

_work: Callable[[Any], Any]  # set in a worker only


class ForkPool(Generic[Item, Result]):
    """Runs `work(item)` in processes that start on first use, touch no device and end with their parent.

    They are forked, so `work` need not pickle, and the user's training script is not imported again.
    """

    def __init__(self, work: Callable[[Item], Result], workers: int) -> None:
        context = multiprocessing.get_context("fork")
        self._executor = ProcessPoolExecutor(workers, context, _start_worker, (work, os.getpid()))

    def submit(self, item: Item) -> Future[Result]:
        with warnings.catch_warnings():
            # Python warns of forking beside threads; as with torch's data loader, the workers use none of them.
            warnings.simplefilter("ignore", DeprecationWarning)
            return self._executor.submit(_do_work, item)

    def close(self) -> None:
        """Ends the workers at once, even in the middle of an item."""
        workers = list((self._executor._processes or {}).values())
        results = self._executor._result_queue
        self._executor.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.kill()
            worker.join()
        if results is not None:  # else the executor's thread waits for ever for the rest of a result, and exit for it
            results._writer.close()  # type: ignore[attr-defined]


class Ahead(Generic[Key, Result]):
    """Works on the keys that will be asked for next, so that it never holds the training thread's GIL."""

    def __init__(self, work: Callable[[Key], Result], workers: int) -> None:
        self._pool = ForkPool(work, workers)
        self._futures: dict[Key, Future[Result]] = {}

    def get(self, key: Key, expected_next: Sequence[Key]) -> Result:
        """The result for `key`, which is kept until another is asked for. Wrong expectations cost only time."""
        wanted = (key, *expected_next)
        for stale in self._futures.keys() - set(wanted):
            self._futures.pop(stale).cancel()
        try:
            for each in wanted:
                if each not in self._futures:
                    self._futures[each] = self._pool.submit(each)
            return self._futures[key].result()
        except BrokenProcessPool as error:
            raise DHPError(
                "a data worker died. If it ran out of memory or of shared memory, lower --num-workers or enlarge "
                "/dev/shm."
            ) from error

    def close(self) -> None:
        self._pool.close()
        self._futures.clear()


def map_in_chunks(
    work: Callable[[list[Item]], list[Result]],
    items: Iterator[Item],
    workers: int | None,
    name: Callable[[Item], str],
    size: Callable[[Item], int] = lambda _: 0,
) -> Generator[tuple[list[Item], list[Result]], None, None]:
    """Chunks of items with the results of `work`, in order. Close the generator to stop the workers early.

    `name` places an item in messages, and `size` gives its bytes, which bound how many are held at once.
    """
    workers = workers or _cores()
    chunks = _chunks(items, size)
    first = list(islice(chunks, workers))
    if len(first) < 2 or multiprocessing.current_process().daemon:  # a daemon may have no children
        yield from ((chunk, work(chunk)) for chunk in chain(first, chunks))
        return
    pending: deque[tuple[list[Item], Future[list[Result]]]] = deque()
    try:
        with closing(ForkPool(work, len(first))) as pool:
            for chunk in chain(first, chunks, [[]]):
                if chunk:
                    pending.append((chunk, pool.submit(chunk)))
                while len(pending) > (_CHUNKS_IN_FLIGHT * workers if chunk else 0):
                    yield pending[0][0], pending[0][1].result()
                    pending.popleft()
    except BrokenProcessPool:
        raise DHPError(
            f"a worker died between {name(pending[0][0][0])} and {name(pending[-1][0][-1])}: lower --index-workers "
            "if memory ran out, else look there for a file that crashes its decoder"
        ) from None


class _ProgressLines(tqdm):
    """For a log, which cannot draw over a line."""

    @staticmethod
    def status_printer(file: TextIO) -> Callable[[str], None]:
        return lambda line: print(line, file=file, flush=True)


def progress_bar(title: str, total: int, shown: bool) -> tqdm:
    if sys.stderr.isatty():
        return tqdm(desc=title, total=total, bar_format="{l_bar}{bar}| {elapsed}<{remaining}", disable=not shown)
    layout = "{l_bar} {elapsed}<{remaining}"
    return _ProgressLines(desc=title, total=total, bar_format=layout, mininterval=10, delay=10, disable=not shown)


def shared_bytes(count: int) -> torch.Tensor:
    """A uint8 tensor that reaches the parent without a copy, since it is made in shared memory."""
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(torch.UntypedStorage._new_shared(count, device="cpu"))


def _cores() -> int:
    return min(_MOST_WORKERS, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)


def _chunks(items: Iterator[Item], size: Callable[[Item], int]) -> Iterator[list[Item]]:
    chunk: list[Item] = []
    held = 0
    for done, item in enumerate(items):
        chunk.append(item)
        held += size(item)
        if held >= _CHUNK_BYTES or len(chunk) >= min(_LARGEST_CHUNK, max(_FIRST_CHUNK, done // 64)):
            yield chunk
            chunk, held = [], 0
    if chunk:
        yield chunk


def _start_worker(work: Callable[[Item], Result], parent: int) -> None:
    global _work
    _work = work
    gc.freeze()  # collecting a device tensor that came with the fork would abort the worker
    gc.enable()  # under --manual-gc only the rank collects, and some PyAV releases leave cycles for every frame
    torch.set_num_threads(1)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a rank may still finish a step and save; then it ends us
    threading.Thread(target=_die_with, args=(parent,), daemon=True).start()


def _die_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _do_work(item: object) -> Any:
    return _work(item)
