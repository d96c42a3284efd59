"""A thread and a gloo group for the work that is done ahead of training. Neither touches NCCL or HCCL."""

import pickle
import queue
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, TypeVar, cast

import numpy as np
import torch
import torch.distributed as dist

Value = TypeVar("Value")

_ALIGNMENT = 16
_PATIENCE_SECONDS = 20


class ReadAheadThread:
    """Runs tasks one at a time, so ranks that submit alike communicate alike. Every rank of the job makes one."""

    def __init__(self, device: torch.device, timeout: timedelta | None) -> None:
        self._group = cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=timeout))
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._tasks: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._closed = False
        self._thread = threading.Thread(target=self._work, args=(device,), name="dhp-read-ahead", daemon=True)
        self._thread.start()

    def submit(self, task: Callable[[], Value]) -> Future[Value]:
        if self._closed:
            raise RuntimeError("the read-ahead has been closed")
        future: Future[Value] = Future()
        self._tasks.put((task, future))
        return future

    def close(self) -> None:
        """Ends the thread. Tasks get time to finish, since other ranks are in them; a failed rank must get out."""
        if not self._closed:
            self._closed = True
            self._tasks.put(None)
            self._thread.join(_PATIENCE_SECONDS)

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value. Call it within a task."""
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self._group)
        return values

    def exchange(self, messages: Mapping[int, Value]) -> dict[int, Value]:
        """Sends each rank its message and returns those that arrive, by sender. Call it within a task."""
        parts = [_serialise(messages[rank]) if rank in messages else [] for rank in range(self.size)]
        sent = torch.tensor([sum(part.size for part in message) for message in parts])
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=self._group)
        outgoing = np.concatenate([np.empty(0, np.uint8), *(part for message in parts for part in message)])
        incoming = torch.empty(int(received.sum()), dtype=torch.uint8)
        dist.all_to_all_single(incoming, torch.from_numpy(outgoing), received.tolist(), sent.tolist(), self._group)
        pieces = incoming.split(received.tolist())
        return {rank: _deserialise(piece.numpy()) for rank, piece in enumerate(pieces) if len(piece)}

    def _work(self, device: torch.device) -> None:
        if device.type != "cpu":
            getattr(torch, device.type).set_device(device)  # or a loader would pin memory through device 0
        while (entry := self._tasks.get()) is not None:
            task, future = entry
            try:
                future.set_result(task())
            except BaseException as error:
                future.set_exception(error)


def _serialise(value: object) -> list[np.ndarray]:
    """A table of sizes, then the parts. Arrays stay outside the pickle, whose copying would hold the GIL."""
    buffers: list[pickle.PickleBuffer] = []
    head = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    parts = [np.frombuffer(head, np.uint8), *(np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers)]
    table = np.array([len(parts), *(part.size for part in parts)], np.int64).view(np.uint8)
    return [each for part in (table, *parts) for each in (part, np.zeros(-part.size % _ALIGNMENT, np.uint8))]


def _deserialise(data: np.ndarray) -> Any:
    count = int(data[:8].view(np.int64)[0])
    parts, offset = [], 0
    for size in (8 * (count + 1), *data[8 : 8 * (count + 1)].view(np.int64).tolist()):
        parts.append(data[offset : offset + size].data)
        offset += size + -size % _ALIGNMENT
    return pickle.loads(parts[1], buffers=parts[2:])
