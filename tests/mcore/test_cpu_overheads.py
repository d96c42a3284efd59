import contextlib
import os
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests import ranks

pytestmark = pytest.mark.skipif(torch.__version__ < "2.8", reason="its gloo threads have no name to find them by")


def polling_threads():
    """The scheduling policy of each."""
    tasks = [name.parent for name in Path("/proc/self/task").glob("*/comm") if "gloo_tcp_loop" in name.read_text()]
    return [os.sched_getscheduler(int(task.name)) for task in tasks]


def policy_after_asking_for_batch():
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    return os.sched_getscheduler(0)


def many_groups():
    from megatron_dhp.mcore import cpu

    cpu.enable()
    dist.init_process_group("gloo")
    groups = [dist.new_group() for _ in range(8)]
    values = [torch.tensor(number + dist.get_rank()) for number in range(8)]
    # Ranks start them in opposite orders, so a group that held up another would hang.
    order = sorted(range(8), reverse=dist.get_rank() == 1)
    for work in [dist.all_reduce(values[number], group=groups[number], async_op=True) for number in order]:
        work.wait()
    threads, impatient = polling_threads(), dist.new_group(timeout=timedelta(seconds=2))
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match="2000ms"):
            dist.all_reduce(torch.ones(1), group=impatient)
    dist.barrier()
    return threads, os.sched_getscheduler(0), [value.item() for value in values]


@pytest.mark.skipif(not Path("/proc/self/task").is_dir(), reason="it counts threads as Linux lists them")
def test_groups_share_one_polling_thread_and_keep_their_own_traffic_and_timeouts():
    with ThreadPoolExecutor(1) as thread:
        patient = thread.submit(policy_after_asking_for_batch).result()
    expected = [patient], os.sched_getscheduler(0), [2 * number + 1 for number in range(8)]
    assert ranks.run(many_groups, 2, timeout=60) == [expected] * 2


def groups_that_connect_lazily():
    from megatron_dhp.mcore import cpu

    os.environ["TORCH_GLOO_LAZY_INIT"] = "1"
    cpu.enable()
    dist.init_process_group("gloo")
    value = torch.ones(1)
    for group in [dist.new_group() for _ in range(2)]:
        dist.all_reduce(value, group=group)
    return len(polling_threads()), value.item()


@pytest.mark.skipif(not Path("/proc/self/task").is_dir(), reason="it counts threads as Linux lists them")
def test_groups_that_connect_lazily_keep_a_listener_each():
    assert ranks.run(groups_that_connect_lazily, 2, timeout=60) == [(3, 4)] * 2
