"""Lets rank 0 go first, and the others follow its choices, at a time when no process group exists yet."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch.distributed as dist

_PATIENCE = timedelta(days=1)  # indexing a large corpus can take hours; a launcher ends the job if rank 0 dies
_STORES: list[dist.Store] = []  # kept, so that the server stays up until the process group has taken it over

_Json = TypeVar("_Json")


@dataclass(frozen=True)
class Turn:
    """A rank's turn. Those of the others begin once rank 0's has ended."""

    is_first: bool
    store: dist.Store | None = None

    def agreed(self, name: str, choose: Callable[[], _Json]) -> _Json:
        """Rank 0's choice. If that failed, the others try too, and so meet the same error."""
        if self.store is not None and not self.is_first and self.store.check([name]):
            return json.loads(self.store.get(name))
        choice = choose()
        if self.store is not None and self.is_first:
            self.store.set(name, json.dumps(choice))
        return choice


@contextlib.contextmanager
def rank_zero_first() -> Iterator[Turn]:
    """All leave together, so that an error which all ranks meet is shown by all."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Turn(is_first=True)
        return
    shared, rank, world_size = next(dist.rendezvous("env://", timeout=_PATIENCE))
    store = dist.PrefixStore(f"dhp/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/start", shared)
    if rank > 0:
        store.wait(["ready"], _PATIENCE)
    try:
        yield Turn(rank == 0, store)
    finally:
        store.set("ready", "")
        if store.add("done", 1) == world_size:
            store.set("all", "")
        # Rank 0 may be the store's server, and then a peer that is still listening hears it close.
        with contextlib.suppress(dist.DistNetworkError):
            store.wait(["all"], _PATIENCE)
        _STORES.append(shared)
