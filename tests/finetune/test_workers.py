"""Work ahead of training leaves nothing behind."""

import gc
import threading
import time
import weakref

from tests import ranks


def _close_while_results_are_in_flight():
    from megatron_dhp.data.workers import Ahead

    before = threading.active_count()
    for attempt in range(12):
        ahead = Ahead(lambda key: bytes(1 << 22), workers=2)
        assert len(ahead.get(0, range(1, 6))) == 1 << 22
        time.sleep(attempt / 2000)
        ahead.close()
        ahead.close()
    deadline = time.monotonic() + 10
    while threading.active_count() > before and time.monotonic() < deadline:
        time.sleep(0.05)
    return threading.active_count() - before


def test_closing_leaves_no_thread_that_would_block_the_exit():
    assert ranks.run(_close_while_results_are_in_flight, 1) == [0]


def _cycles_kept_by_a_worker_under_manual_collection():
    from megatron_dhp.data.workers import Ahead

    class Cycle:
        def __init__(self):
            self.me = self

    def litter(count):
        alive = weakref.WeakSet()
        for _ in range(count):
            alive.add(Cycle())
        return len(alive)

    gc.disable()  # as Megatron's --manual-gc does
    ahead = Ahead(litter, workers=1)
    try:
        return ahead.get(100_000, []), gc.isenabled()
    finally:
        ahead.close()
        gc.enable()


def test_workers_collect_garbage_although_their_rank_does_not():
    [(kept, rank_collects)] = ranks.run(_cycles_kept_by_a_worker_under_manual_collection, 1)
    assert kept < 20_000
    assert not rank_collects
