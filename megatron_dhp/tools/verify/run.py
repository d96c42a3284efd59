"""One run of `megatron-dhp verify`: join the job, run the checks, print them and write the report."""

import contextlib
import os
import traceback
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from megatron_dhp.errors import DHPError
from megatron_dhp.outputs import check_output, is_stream
from megatron_dhp.runtime.delta.kernels import DeltaHeads, DeltaWorkload
from megatron_dhp.runtime.device import accelerator, backend_for, leave_job
from megatron_dhp.runtime.groups import RankPool
from megatron_dhp.runtime.kernels import select_kernel
from megatron_dhp.tools.verify.checks import Checks, from_all_ranks
from megatron_dhp.tools.verify.delta_net import delta_net_findings
from megatron_dhp.tools.verify.report import REPORT_FILE, Finding, Report, environment
from megatron_dhp.tools.verify.speed import Heads
from megatron_dhp.tools.verify.variants import variant_findings

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
DEFAULTS_ON_CPU = {"dtype": "fp32", "head_dim": 16, "linear_head_dim": 8, "tokens": 2048, "message_mb": 4}
DEFAULTS_ON_ACCELERATORS = {"dtype": "bf16", "head_dim": 128, "linear_head_dim": 128, "tokens": 65536, "message_mb": 64}


@dataclass(frozen=True, kw_only=True)
class Options:
    """The flags that say what to check. All go into the report, so none is a path or free text."""

    device: str
    kernel: str
    dtype: str
    heads: int
    kv_heads: int
    head_dim: int
    linear_key_heads: int
    linear_value_heads: int
    linear_head_dim: int
    max_shapes: int
    tokens: int
    message_mb: float
    skip_speed: bool
    no_communication: bool
    timeout: float


def join_job(device_type: str | None, timeout: timedelta) -> torch.device:
    """Take this rank's device and start torch.distributed, as torchrun's variables say, or alone without them."""
    available = accelerator()
    device = torch.device("cpu")
    if device_type not in (None, "cpu", available):
        raise DHPError(f"--device {device_type}: torch finds no such device here; use --device {available}")
    if (device_type or available) != "cpu":
        module, index = getattr(torch, available), int(os.environ.get("LOCAL_RANK", "0"))
        count = module.device_count()
        # A launcher may show each rank only its own device.
        if index >= count > 1:
            raise DHPError(f"local rank {index} has no device, as this node has {count}; use --nproc-per-node {count}")
        device = torch.device(available, index % count)
        module.set_device(device)
    if "RANK" in os.environ:
        dist.init_process_group(backend_for(device.type), timeout=timeout)
    else:
        dist.init_process_group(backend_for(device.type), timeout=timeout, store=dist.HashStore(), rank=0, world_size=1)
    return device


def verify(options: Options, device: torch.device, path: str) -> bool:
    """Runs the checks in a job that has been joined, and leaves it. Returns whether every check passed."""
    rank, report = dist.get_rank(), Report(options=asdict(options), ranks=dist.get_world_size())
    if refusal := from_all_ranks(_refusal(options, path) if rank == 0 else None)[0]:
        leave_job()
        raise DHPError(refusal)
    try:
        for finding in _findings(options, device, report):
            report.findings.append(finding)
            _say(finding)
            # Saved as it grows: a hang ends in a kill, and the report should show how far the run came.
            if rank == 0 and not is_stream(path):
                with contextlib.suppress(DHPError):  # the last save raises it, once no rank waits for this one
                    report.save(path)
    except DHPError:
        raise
    except Exception as error:
        _report_crash(report, error, path)
        return False
    report.finished, passed, failed = True, report.count("ok"), report.count("FAILED")
    _say(f"\n{'FAILED' if failed else 'PASSED'}: {passed} of {passed + failed} checks")
    try:
        if rank == 0:
            report.save(path)
            _say(f"Report: {path}")
    finally:
        leave_job()
    return not failed


def _refusal(options: Options, path: str) -> str | None:
    """Why the run must not begin. Only rank 0 can judge the path, as other nodes have other disks."""
    if options.no_communication and dist.get_world_size() == 1:
        return "--no-communication needs two or more ranks; start them with torchrun"
    try:
        check_output(path, REPORT_FILE)
    except DHPError as error:
        return str(error)
    return None


def _report_crash(report: Report, error: Exception, path: str) -> None:
    """The other ranks may be out of reach, so this one reports for itself."""
    rank = dist.get_rank()
    traceback.print_exception(error)
    report.crash = error
    report.findings.append(Finding("run", f"rank {rank}", "FAILED", type(error).__name__, error_text=str(error)))
    print(report.findings[-1], flush=True)
    own = path if rank == 0 or is_stream(path) else f"{path}.rank{rank}"
    report.save(own)
    print(f"Report: {own}", flush=True)


def _findings(options: Options, device: torch.device, report: Report) -> Iterator[Finding]:
    """Run the checks, and add what is learnt about the job to `report`."""
    dtype = _DTYPES[options.dtype]
    heads = Heads(heads=options.heads, kv_heads=options.kv_heads, head_dim=options.head_dim, dtype=dtype, device=device)
    own, refusal = environment(device), ""
    try:
        kernel = select_kernel(options.kernel, device=device, dtype=dtype, head_dim=heads.head_dim)
        own["kernel"] = kernel.name
    except DHPError as error:
        refusal = str(error)
    environments, refusals = zip(*from_all_ranks((own, refusal)), strict=True)
    ranks_with: dict[tuple[tuple[str, str], ...], list[int]] = {}
    for rank, found in enumerate(environments):
        ranks_with.setdefault(tuple(found.items()), []).append(rank)
    report.environments = [{"ranks": ranks, **dict(versions)} for versions, ranks in ranks_with.items()]
    for versions, ranks in ranks_with.items():
        _say(f"{len(ranks)} of {report.ranks} ranks: {', '.join(map(' '.join, versions))}")
    for rank, refusal in enumerate(refusals):
        if refusal:
            yield Finding("kernel", options.kernel, "FAILED", f"refused on rank {rank}", error_text=refusal)
            return
    pool = RankPool.create([range(report.ranks)], device=device, timeout=timedelta(seconds=options.timeout))
    report.node_of_rank = pool.node_of
    _say(
        f"nodes: {len(set(pool.node_of))}; attention: {options.dtype}, {heads.heads} heads, {heads.kv_heads} KV heads, "
        f"head size {heads.head_dim}\n"
    )
    checks = Checks(pool, heads, kernel)
    yield from checks.one_device()
    yield from checks.control()
    yield from checks.groups(options.max_shapes, communicate=not options.no_communication)
    yield from variant_findings(
        pool, heads, options.kernel, options.max_shapes, communicate=not options.no_communication
    )
    if options.linear_key_heads:
        size = options.linear_head_dim
        linear = DeltaHeads(
            key_heads=options.linear_key_heads, value_heads=options.linear_value_heads, key_dim=size, value_dim=size
        )
        workload = DeltaWorkload(device=device, dtype=dtype, heads=linear)
        yield from delta_net_findings(pool, workload, options.max_shapes, communicate=not options.no_communication)
    if not options.skip_speed:
        yield from checks.links(max(4, int(options.message_mb * 1e6)))
        yield from checks.speeds(options.tokens)


def _say(line: object) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)
