"""The pool of ranks and its groups. A group is a view on one of two communicators, so it costs nothing to form."""

import contextlib
import hashlib
import socket
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d

from megatron_dhp.errors import DHPError
from megatron_dhp.runtime.collectives import ExchangeGroup
from megatron_dhp.runtime.transport import Communicator, Transfer, Transport

_RECENT_VIEWS = 128


class RankPool:
    """The DP x CP ranks of one TP x PP coordinate. Make it with `create`."""

    def __init__(
        self,
        global_ranks: Sequence[int],
        rank: int,
        node_of: Sequence[int],
        device: torch.device,
        node_link: Transport | None = None,
        pool_link: Transport | None = None,
    ) -> None:
        self.global_ranks = tuple(global_ranks)
        self.size = len(self.global_ranks)
        self.rank = rank
        self.node_of = tuple(node_of)
        self.device = device
        self._node_link, self._pool_link = node_link, pool_link
        self._views: weakref.WeakValueDictionary[tuple[tuple[int, ...], int], GroupView] = weakref.WeakValueDictionary()
        self._recent: deque[GroupView] = deque(maxlen=_RECENT_VIEWS)

    @classmethod
    def create(
        cls,
        pools: Sequence[Sequence[int]],
        *,
        device: torch.device,
        timeout: timedelta | None = None,
        node_name: str | None = None,
    ) -> "RankPool":
        """Make and warm every communicator that DHP will use. All ranks of the job call it with the same `pools`.

        Ranks with one `node_name` share a node; by default it identifies the machine. Nodes are numbered from 0
        within the pool, in rank order.
        """
        device = torch.device(device)
        pools = [[int(rank) for rank in pool] for pool in pools]
        nodes = _agree_and_locate(pools, node_name or _machine_name(), device)
        me = dist.get_rank()
        own = next(pool for pool in pools if me in pool)
        node_link = pool_link = None
        for pool in pools:
            by_node: dict[int, list[int]] = {}
            for rank in pool:
                by_node.setdefault(nodes[rank], []).append(rank)
            for members in by_node.values():
                if len(members) > 1:
                    node_link = Communicator.create(members, device, timeout, all_pairs=True) or node_link
            if len(by_node) > 1:
                pool_link = Communicator.create(pool, device, timeout) or pool_link
        for link in filter(None, (node_link, pool_link)):
            link.warm()
        numbers: dict[int, int] = {}
        node_of = [numbers.setdefault(nodes[rank], len(numbers)) for rank in own]
        return cls(own, own.index(me), node_of, device, node_link, pool_link)

    def view(self, ranks: Sequence[int], a2a: int = 1) -> "GroupView":
        """The group of these pool indices, in this order. Each `a2a` consecutive entries form an all-to-all set."""
        key = (tuple(map(int, ranks)), int(a2a))
        view = self._views.get(key)
        if view is None:
            self._check_group(*key)
            on_one_node = len({self.node_of[rank] for rank in key[0]}) == 1
            view = self._views[key] = GroupView(self, *key, self._node_link if on_one_node else self._pool_link)
            self._recent.append(view)
        return view

    def _check_group(self, ranks: tuple[int, ...], a2a: int) -> None:
        if len(set(ranks)) != len(ranks) or not all(0 <= rank < self.size for rank in ranks):
            raise DHPError(f"group {list(ranks)} must list distinct ranks of the pool, from 0 to {self.size - 1}")
        if self.rank not in ranks:
            raise DHPError(f"pool rank {self.rank} is not in group {list(ranks)}; a rank can view only its own groups")
        if a2a < 1 or len(ranks) % a2a:
            raise DHPError(f"a2a size {a2a} does not divide group {list(ranks)}; use a divisor of {len(ranks)}")


class GroupView(ExchangeGroup):
    """Some ranks of a pool, shaped a2a x ring, that torch.distributed accepts as a group. Get it from `pool.view`."""

    def __init__(self, pool: RankPool, ranks: tuple[int, ...], a2a: int, link: Transport | None) -> None:
        super().__init__(ranks.index(pool.rank), len(ranks))  # type: ignore[call-arg, arg-type]
        self.pool = pool
        self.ranks = ranks
        self.global_ranks = tuple(pool.global_ranks[rank] for rank in ranks)
        self.a2a = a2a
        self.ring = len(ranks) // a2a
        self.device = pool.device
        self._link = link
        registry, key = distributed_c10d._world.pg_group_ranks, _RegistryKey(self)
        registry[key] = {rank: index for index, rank in enumerate(self.global_ranks)}  # type: ignore[index]
        weakref.finalize(self, registry.pop, key, None)  # type: ignore[arg-type]

    def __repr__(self) -> str:
        return f"GroupView(ranks={list(self.ranks)}, a2a={self.a2a}, ring={self.ring})"

    def __deepcopy__(self, memo: object) -> "GroupView":
        return self

    def levels(self) -> list["GroupView"]:
        """This rank's all-to-all set (consecutive members) and its ring (strided ones), as Megatron orders them."""
        position = self.rank() % self.a2a
        first = self.rank() - position
        return [
            self.pool.view(self.ranks[first : first + self.a2a], self.a2a),
            self.pool.view(self.ranks[position :: self.a2a]),
        ]

    def exchange(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> Transfer:
        """Start one batch of messages, keyed by index in the group. Leave the tensors alone until `wait()`.

        Members that exchange messages must start their batches in one order. Empty messages are dropped, one to
        this rank itself is a copy, and a receiving tensor must be contiguous.
        """
        for peer, tensor in (*sends.items(), *receives.items()):
            if not 0 <= peer < self.size():
                raise DHPError(f"{self} has no member {peer}; peers are indices in the group")
            if tensor.device.type != self.device.type:
                raise DHPError(f"{self} carries {self.device.type} tensors, got one on {tensor.device}; move it first")
        if not all(tensor.is_contiguous() for tensor in receives.values()):
            raise DHPError(f"{self} can receive only into contiguous tensors")
        outgoing = {peer: tensor.detach().contiguous() for peer, tensor in sends.items() if tensor.numel()}
        incoming = {peer: tensor.detach() for peer, tensor in receives.items() if tensor.numel()}
        source, target = outgoing.pop(self.rank(), None), incoming.pop(self.rank(), None)
        if source is not None and target is not None and source.numel() == target.numel():
            target.copy_(source.view(target.shape))
        elif source is not None or target is not None:
            raise DHPError(f"member {self.rank()} of {self} must receive from itself exactly what it sends to itself")
        if self._link is None:
            return Transfer()
        return self._link.start(
            {self.global_ranks[peer]: tensor for peer, tensor in outgoing.items()},
            {self.global_ranks[peer]: tensor for peer, tensor in incoming.items()},
        )


class _RegistryKey:
    """Stands for a view in torch's table of group ranks, which would otherwise keep every view alive for ever."""

    def __init__(self, view: GroupView) -> None:
        self._view, self._hash = weakref.ref(view), hash(view)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._view()


def _machine_name() -> str:
    # Containers on different machines can share a host name.
    with contextlib.suppress(OSError):
        return socket.gethostname() + Path("/proc/sys/kernel/random/boot_id").read_text()
    return socket.gethostname()


def _digest(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:7], "big")


def _agree_and_locate(pools: list[list[int]], node_name: str, device: torch.device) -> list[int]:
    """A number for the node of each global rank, once it is certain that all ranks hold the same valid pools."""
    if not dist.is_initialized():
        raise DHPError("a rank pool needs torch.distributed; call init_process_group first")
    own = torch.tensor([_digest(repr(pools)), _digest(node_name)], device=device)
    gathered = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(gathered, own)
    digests, nodes = torch.stack(gathered).T.tolist()
    if differing := [rank for rank, digest in enumerate(digests) if digest != digests[0]]:
        raise DHPError(f"ranks 0 and {differing[0]} were given different pools; pass every pool on every rank")
    listed = sorted(rank for pool in pools for rank in pool)
    if listed != list(range(len(nodes))) or any(pool != sorted(pool) for pool in pools):
        raise DHPError(f"pools {pools} must list each of the job's {len(nodes)} ranks once, each pool ascending")
    return nodes
