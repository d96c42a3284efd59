"""Pools without a network: ranks as threads on one device, and a rank whose communication is turned off."""

import queue
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from megatron_dhp.runtime.groups import RankPool
from megatron_dhp.runtime.transport import Transfer

T = TypeVar("T")

_Mailboxes = Mapping[tuple[int, int], "queue.SimpleQueue[Tensor | None]"]
_PATIENCE_SECONDS = 300


@dataclass
class _Delivery:
    """A message arrives only when it is waited for, which exposes a buffer that is read too soon."""

    mailbox: "queue.SimpleQueue[Tensor | None]"
    target: Tensor

    def wait(self) -> None:
        message = self.mailbox.get(timeout=_PATIENCE_SECONDS)
        if message is None:
            raise RuntimeError("another rank failed")
        self.target.copy_(message.view(self.target.shape))


@dataclass
class _ThreadLink:
    rank: int
    mailboxes: _Mailboxes

    def start(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> Transfer:
        for peer, tensor in sends.items():
            self.mailboxes[self.rank, peer].put(tensor.clone())
        return Transfer([_Delivery(self.mailboxes[peer, self.rank], tensor) for peer, tensor in receives.items()])


def on_threads(work: Callable[[RankPool], T], size: int, device: torch.device) -> list[T]:
    """Run `work` as each rank of a pool that lives on one device. The threads share its default stream."""
    mailboxes: _Mailboxes = {(sender, peer): queue.SimpleQueue() for sender in range(size) for peer in range(size)}

    def run_rank(rank: int) -> T:
        if device.type != "cpu":
            getattr(torch, device.type).set_device(device)
        # autograd has one thread for a device, in which a rank waiting for another would block it.
        with torch.autograd.set_multithreading_enabled(False):
            return work(RankPool(range(size), rank, [0] * size, device, _ThreadLink(rank, mailboxes)))

    with ThreadPoolExecutor(size) as threads:
        futures = [threads.submit(run_rank, rank) for rank in range(size)]
        try:
            for future in as_completed(futures):
                future.result()
        finally:
            for mailbox in mailboxes.values():
                mailbox.put(None)
    return [future.result() for future in futures]


class _EchoLink:
    def start(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> Transfer:
        for sent, target in zip(sends.values(), receives.values(), strict=True):
            # In the one exchange a member may get twice or half of what it sends.
            for piece in target.view(-1).split(sent.numel()):
                piece.copy_(sent.view(-1)[: len(piece)])
        return Transfer()


def cut_off_pool(rank: int, size: int, device: torch.device) -> RankPool:
    """A pool in which attention does all of its usual work, but receives only what this rank itself sent."""
    return RankPool(range(size), rank, [0] * size, device, _EchoLink())
