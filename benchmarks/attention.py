"""Forward plus backward of our attention, as a share of the speed of torch's fused, unsplit attention.

    torchrun --nproc-per-node 2 benchmarks/attention.py     real groups of 1 and of all ranks
    python benchmarks/attention.py --degrees 1 2 4 8        one member of larger groups, on one device

In the second form a message is a copy within the device, so the figures show what kernels, merging and reordering
cost, and nothing about links.
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable, Sequence
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from megatron_dhp.config.dhp import KERNEL_NAMES
from megatron_dhp.runtime.device import synchronize
from megatron_dhp.runtime.groups import RankPool
from megatron_dhp.runtime.kernels import select_kernel
from megatron_dhp.tools.verify.checks import from_all_ranks
from megatron_dhp.tools.verify.run import join_job
from megatron_dhp.tools.verify.speed import Attend, Heads, ours, rest, torch_unsplit
from megatron_dhp.tools.verify.stand_ins import cut_off_pool


def sample_lengths(tokens: int, samples: int) -> list[int]:
    """Long-tailed lengths that sum to `tokens`."""
    weights = np.random.default_rng(0).lognormal(sigma=1.0, size=samples)
    lengths = 1 + (weights / weights.sum() * (tokens - samples)).astype(int)
    lengths[lengths.argmax()] += tokens - lengths.sum()
    return lengths.tolist()


def sample_by_sample(lengths: Sequence[int], backend: torch.nn.attention.SDPBackend | None) -> Attend:
    def attend(*qkv: Tensor) -> Tensor:
        if len(lengths) == 1:
            return torch_unsplit(*qkv)
        return torch.cat(
            [torch_unsplit(*sample) for sample in zip(*(t.split(list(lengths)) for t in qkv), strict=True)]
        )

    return attend if backend is None else torch.nn.attention.sdpa_kernel(backend)(attend)


def measure(work: Callable[[], object], device: torch.device) -> tuple[float, float]:
    """The slowest rank's wall and processor seconds."""
    from_all_ranks(None)
    synchronize(device)
    wall, processor = time.perf_counter(), time.process_time()
    work()
    synchronize(device)
    times = from_all_ranks((time.perf_counter() - wall, time.process_time() - processor))
    return max(wall for wall, _ in times), max(processor for _, processor in times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, nargs="+", default=[8192])
    parser.add_argument("--samples", type=int, nargs="+", default=[1], help="samples that share the tokens")
    parser.add_argument("--degrees", type=int, nargs="+", help="group sizes, of which one member is run")
    parser.add_argument("--heads", type=int, nargs=3, default=[4, 2, 64], metavar=("QUERY", "KV", "SIZE"))
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), default="float32")
    parser.add_argument("--kernel", choices=KERNEL_NAMES, default="auto")
    parser.add_argument("--peer", choices=("FLASH_ATTENTION", "CUDNN_ATTENTION"), help="default: torch's choice")
    parser.add_argument("--repeats", type=int, default=7)
    arguments = parser.parse_args()

    torch.set_num_threads(1)
    device = join_job(None, timedelta(minutes=10))
    query_heads, kv_heads, head_dim = arguments.heads
    dtype = getattr(torch, arguments.dtype)
    heads = Heads(heads=query_heads, kv_heads=kv_heads, head_dim=head_dim, dtype=dtype, device=device)
    kernel = select_kernel(arguments.kernel, device=device, dtype=dtype, head_dim=head_dim)
    backend = getattr(torch.nn.attention.SDPBackend, arguments.peer) if arguments.peer else None
    real = RankPool.create([range(dist.get_world_size())], device=device)
    pools = [cut_off_pool(degree // 2, degree, device) for degree in arguments.degrees or [1]]
    pools += [real] if real.size > 1 else []

    for tokens in arguments.tokens:
        for samples in arguments.samples:
            lengths = sample_lengths(tokens, samples)
            # What runs on one rank runs while the others rest.
            unsplit = heads.training_step(sample_by_sample(lengths, backend), tokens) if real.rank == 0 else rest
            cases: dict[str, tuple[int, Callable[[], object]]] = {"unsplit": (1, unsplit)}
            for pool in pools:
                for a2a in sorted({1, math.gcd(pool.size, kv_heads)}):
                    group, runs_here = pool.view(range(pool.size), a2a), pool is real or real.rank == 0
                    for schedule in ("ring", "exchange") if group.ring > 2 else ("ring",):
                        step = heads.training_step(*ours(lengths, group, kernel, schedule == "exchange"))
                        cases[f"a2a {a2a} x {schedule} {group.ring}"] = pool.size, step if runs_here else rest
            # The cases take turns, so that a change in the machine's load reaches all of them.
            rounds = [[measure(work, device) for _, work in cases.values()] for _ in range(arguments.repeats + 1)][1:]
            if real.rank:
                continue
            print(f"{tokens} tokens in {samples} samples, {kernel.name} kernel, {arguments.dtype}")
            for index, (name, (ranks, _)) in enumerate(cases.items()):
                wall, processor = (
                    statistics.median(times[0][clock] / ranks / max(times[index][clock], 1e-9) for times in rounds)
                    for clock in (0, 1)
                )
                milliseconds = statistics.median(times[index][0] for times in rounds) * 1e3
                by_processor = f"  ({processor:.1%} by processor time)" if device.type == "cpu" else ""
                print(f"  {name:20} {milliseconds:9.2f} ms  {wall:7.1%} of {ranks} x unsplit{by_processor}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
