"""One run of `megatron-dhp verify`: join the job, run the checks, print them and write the report."""

import argparse
import contextlib
import json
import os
import traceback
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from megatron_dhp.errors import DHPError
from megatron_dhp.outputs import OWN_FILE, write_output
from megatron_dhp.runtime.device import accelerator, backend_for
from megatron_dhp.runtime.groups import RankPool
from megatron_dhp.runtime.kernels import select_kernel
from megatron_dhp.tools.verify import report
from megatron_dhp.tools.verify.checks import Checks, from_all_ranks
from megatron_dhp.tools.verify.report import Finding
from megatron_dhp.tools.verify.speed import Heads

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_ON_CPU = {"dtype": "fp32", "head_dim": 16, "tokens": 2048, "message_mb": 4}
_ON_ACCELERATOR = {"dtype": "bf16", "head_dim": 128, "tokens": 65536, "message_mb": 64}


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
    alone: dict[str, Any] = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    dist.init_process_group(backend_for(device.type), timeout=timeout, **alone)
    return device


def verify(arguments: argparse.Namespace) -> bool:
    """Whether every check passed."""
    device = join_job(arguments.device, timedelta(seconds=arguments.timeout))
    defaults = _ON_CPU if device.type == "cpu" else _ON_ACCELERATOR
    options = argparse.Namespace(**(defaults | {k: v for k, v in vars(arguments).items() if v is not None}))
    if options.no_communication and dist.get_world_size() == 1:
        dist.destroy_process_group()
        raise DHPError("--no-communication needs two or more ranks; start them with torchrun")
    header: dict[str, Any] = {"options": vars(options), "ranks": dist.get_world_size(), "settings": report.settings()}
    findings: list[Finding] = []
    try:
        for finding in _findings(options, device, header):
            findings.append(finding)
            _say(finding)
            # Saved as it grows: a hang ends in a kill, and the report should show how far the run came.
            if dist.get_rank() == 0:
                with contextlib.suppress(DHPError):
                    _save(options.report, header, findings, finished=False)
    except DHPError:
        raise
    except Exception as error:
        # The other ranks may be out of reach, so this one reports for itself.
        stopped = Finding("run", f"rank {dist.get_rank()}", "FAILED", f"{type(error).__name__}: {error}")
        path = options.report if dist.get_rank() == 0 else f"{options.report}.rank{dist.get_rank()}"
        _save(path, header | {"traceback": traceback.format_exc()}, [*findings, stopped], finished=False)
        print(f"{stopped}\nThe traceback is in {path}", flush=True)
        return False
    failed = sum(finding.status == "FAILED" for finding in findings)
    passed = sum(finding.status == "ok" for finding in findings)
    _say(f"\n{'FAILED' if failed else 'PASSED'}: {passed} of {passed + failed} checks")
    try:
        if dist.get_rank() == 0:
            _save(options.report, header, findings, finished=True)
            _say(f"Report: {options.report}")
    finally:
        # torchrun stops every rank as soon as one exits with an error.
        from_all_ranks(None)
        dist.destroy_process_group()
    return not failed


def _findings(options: argparse.Namespace, device: torch.device, header: dict[str, Any]) -> Iterator[Finding]:
    """Run the checks, and add what is learnt about the job to `header`."""
    dtype = _DTYPES[options.dtype]
    heads = Heads(heads=options.heads, kv_heads=options.kv_heads, head_dim=options.head_dim, dtype=dtype, device=device)
    environment, refusal = report.environment(device), ""
    try:
        kernel = select_kernel(options.kernel, device=device, dtype=dtype, head_dim=heads.head_dim)
        environment["kernel"] = kernel.name
    except DHPError as error:
        refusal = f"on rank {dist.get_rank()}, {error}"
    environments, refusals = zip(*from_all_ranks((environment, refusal)), strict=True)
    header["environments"] = [
        {"ranks": [rank for rank, other in enumerate(environments) if other == distinct], **distinct}
        for distinct in {repr(found): found for found in environments}.values()
    ]
    for found in header["environments"]:
        versions = ", ".join(f"{name} {value}" for name, value in found.items() if name != "ranks")
        _say(f"{len(found['ranks'])} of {len(environments)} ranks: {versions}")
    if any(refusals):
        yield Finding("kernel", options.kernel, "FAILED", next(filter(None, refusals)))
        return
    pool = RankPool.create([range(len(environments))], device=device, timeout=timedelta(seconds=options.timeout))
    header["node_of_rank"] = pool.node_of
    _say(
        f"nodes: {len(set(pool.node_of))}; attention: {options.dtype}, {heads.heads} heads, {heads.kv_heads} KV heads, "
        f"head size {heads.head_dim}\n"
    )
    checks = Checks(pool, heads, kernel)
    yield from checks.one_device()
    yield from checks.control()
    yield from checks.groups(options.max_shapes, communicate=not options.no_communication)
    if not options.skip_speed:
        yield from checks.links(max(4, int(options.message_mb * 1e6)))
        yield from checks.speeds(options.tokens)


def _say(line: object) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def _save(path: str, header: dict[str, Any], findings: list[Finding], *, finished: bool) -> None:
    # A pipe or a terminal gets the report once.
    if finished or os.path.isfile(path) or not os.path.exists(path):
        with write_output(path, OWN_FILE) as stream:
            json.dump(report.as_json(header, findings, finished=finished), stream, indent=1)
