"""Lets rank 0 go first at a time when no process group exists yet."""

import contextlib
import os
from collections.abc import Iterator
from datetime import timedelta

import torch.distributed as dist

_PATIENCE = timedelta(days=1)  # indexing a large corpus can take hours; a launcher ends the job if rank 0 dies


@contextlib.contextmanager
def rank_zero_first(name: str) -> Iterator[bool]:
    """Yields whether this is rank 0. All leave together, so that an error which all ranks meet is shown by all."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield True
        return
    store, rank, world_size = next(dist.rendezvous("env://", timeout=_PATIENCE))
    key = f"dhp/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{name}"
    if rank > 0:
        store.wait([f"{key}/ready"], _PATIENCE)
    try:
        yield rank == 0
    finally:
        store.set(f"{key}/ready", "")
        if store.add(f"{key}/done", 1) == world_size:
            store.set(f"{key}/all", "")
        # Rank 0 may be the store's server, and then a peer that is still listening hears it close.
        with contextlib.suppress(dist.DistNetworkError):
            store.wait([f"{key}/all"], _PATIENCE)
        _STORES.append(store)


_STORES: list[dist.Store] = []  # kept, so that the server stays up until the process group has taken it over
