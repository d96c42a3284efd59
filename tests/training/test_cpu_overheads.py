from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests import ranks


def polling_threads():
    return sum(task.read_text().startswith("gloo_tcp_loop") for task in Path("/proc/self/task").glob("*/comm"))


def many_groups():
    from megatron_dhp.hosts import cpu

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
    return threads, [value.item() for value in values]


@pytest.mark.skipif(not Path("/proc/self/task").is_dir(), reason="it counts threads as Linux lists them")
def test_groups_share_one_polling_thread_and_keep_their_own_traffic_and_timeouts():
    assert ranks.run(many_groups, 2, timeout=60) == [(1, [2 * number + 1 for number in range(8)])] * 2
