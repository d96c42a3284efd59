"""Processes that work ahead of training, so that planning and decoding never hold the training thread's GIL."""

import gc
import multiprocessing
import os
import signal
import threading
import time
import warnings
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, Generic, TypeVar

import torch
import torch.multiprocessing  # makes tensors travel through shared memory

from megatron_dhp.errors import DHPError

Key = TypeVar("Key", bound=Hashable)
Result = TypeVar("Result")

_work: Callable[..., Any]


class Ahead(Generic[Key, Result]):
    """`work(key)` in forked processes. The workers start on first use and never touch a device or a communicator."""

    def __init__(self, work: Callable[[Key], Result], workers: int) -> None:
        context = multiprocessing.get_context("fork")
        self._pool = ProcessPoolExecutor(workers, context, _start_worker, (work, os.getpid()))
        self._futures: dict[Key, Future[Result]] = {}

    def get(self, key: Key, expected_next: Sequence[Key]) -> Result:
        """The result for `key`, which is kept until another is asked for. Wrong expectations cost only time."""
        wanted = (key, *expected_next)
        for stale in self._futures.keys() - set(wanted):
            self._futures.pop(stale).cancel()
        try:
            with warnings.catch_warnings():
                # Python warns of forking beside threads; as with torch's data loader, the workers use none of them.
                warnings.simplefilter("ignore", DeprecationWarning)
                for each in wanted:
                    if each not in self._futures:
                        self._futures[each] = self._pool.submit(_do_work, each)
            return self._futures[key].result()
        except BrokenProcessPool as error:
            raise DHPError(
                "a data worker died. If it ran out of memory or of shared memory, lower --num-workers or enlarge "
                "/dev/shm."
            ) from error

    def close(self) -> None:
        workers = list((self._pool._processes or {}).values())
        results = self._pool._result_queue
        self._pool.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.kill()  # what it is decoding will never be asked for
            worker.join()
        if results is not None:  # else the pool's thread waits for ever for the rest of a result, and exit for it
            results._writer.close()  # type: ignore[attr-defined]
        self._futures.clear()


def shared_bytes(count: int) -> torch.Tensor:
    """Made in shared memory, as torch's data loader makes its batches: any other tensor is copied there to travel."""
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(torch.UntypedStorage._new_shared(count, device="cpu"))


def _start_worker(work: Callable[..., Any], parent: int) -> None:
    global _work
    _work = work
    gc.freeze()  # collecting a device tensor that came with the fork would abort the worker
    gc.enable()  # under --manual-gc only the rank collects, and some PyAV releases leave cycles for every frame
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the rank may still finish a step and save; then it ends us
    threading.Thread(target=_die_with, args=(parent,), daemon=True).start()


def _die_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _do_work(key: Hashable) -> Any:
    return _work(key)
