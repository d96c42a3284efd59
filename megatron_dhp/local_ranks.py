"""Starts ranks on this machine, for the commands that train by themselves."""

import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated

import torch

from megatron_dhp.config.values import Between
from megatron_dhp.errors import DHPError
from megatron_dhp.mcore.installed import require_megatron
from megatron_dhp.outputs import OutputKind, write_failure, write_output
from megatron_dhp.runtime.device import accelerator

LocalRanks = Annotated[int, Between(1, 256)]

_REFUSAL = "pretrain_vlm: "
_TORCHRUN_REPORT = re.compile(r"^.*(?:Sending process \d+ closing signal|failed \(exitcode)", re.MULTILINE)
_KILLED = "failed (exitcode: -9)"
_LINES_OF_A_CRASH = 40
_HEADING = "megatron-dhp: all that the ranks printed\n"
_BYTES_TO_RECOGNISE = 2**20


def _is_ranks_log(path: Path) -> bool:
    """Those of release 0.1.0 have no heading, but list the generated model beside them among Megatron's arguments."""
    with path.open("rb") as file:
        start = file.read(_BYTES_TO_RECOGNISE)
    model = re.escape(os.fsencode(path.absolute().parent.name)) + rb"/model\n"
    arguments = (rb" hf_model \.+ (.*/)?" + model, rb" random_init \.+ True")
    return start.startswith(_HEADING.encode()) or all(re.search(argument, start) for argument in arguments)


RANKS_LOG = OutputKind("a log of `demo` or `bench`", _is_ranks_log)


def natural_ranks(cpu: bool) -> int:
    """How many ranks to start: one for each accelerator, or else for each core that this process may use."""
    if not cpu and (kind := accelerator()) != "cpu":
        return getattr(torch, kind).device_count()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):  # a container may see more cores than it is given time on
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, max(1, int(quota) // int(period)))
    return cores


@contextlib.contextmanager
def scratch_folder(command: str) -> Iterator[Path]:
    """A temporary folder. It stays if a job in it failed, since the error points to the job's output."""
    folder, keep = Path(tempfile.mkdtemp(prefix=f"megatron-dhp-{command}-")), False
    try:
        yield folder
    except DHPError as error:
        keep = str(folder) in str(error)
        raise
    finally:
        if not keep:
            shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def reserved_port() -> Iterator[int]:
    """A port on which a job's store can listen, and which no other connection is given while the job starts."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def train_locally(
    flags: Sequence[str],
    ranks: int,
    log: Path,
    show: Callable[[str], bool] = lambda line: False,
    entry_point: str = "megatron_dhp.pretrain_vlm",
) -> None:
    """Runs the training entry point under torchrun, on loopback. Its output goes to `log`, and some to the console."""
    require_megatron()
    torchrun = ["--nproc-per-node", str(ranks), "--master-addr", "127.0.0.1"]
    defaults = {"OMP_NUM_THREADS": "1", "CUDA_DEVICE_MAX_CONNECTIONS": "1", "PYTHONUNBUFFERED": "1"}
    if sys.platform == "linux":
        defaults["GLOO_SOCKET_IFNAME"] = "lo"
    command = [sys.executable, "-m", "torch.distributed.run", *torchrun]
    environment = {**defaults, **os.environ, "PYTHONIOENCODING": "utf-8:backslashreplace"}
    with write_output(log, RANKS_LOG) as file:
        file.write(_HEADING)
    with (
        reserved_port() as port,
        subprocess.Popen(
            [*command, "--master-port", str(port), "-m", "--", entry_point, *flags, "--verbose"],
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        ) as job,
    ):
        previous = signal.signal(signal.SIGTERM, lambda *_: job.terminate())  # torchrun then ends its ranks
        try:
            for line in _logged(job.stdout or (), log):
                if show(line):
                    print(line, end="", flush=True)
        except BaseException:
            job.terminate()
            raise
        finally:
            signal.signal(signal.SIGTERM, previous)
    if job.returncode != 0:
        cause = _cause(log.read_text("utf-8", "replace").removeprefix(_HEADING))
        raise DHPError(f"{cause}\nTraining failed; its whole output is in {log}.")


def _logged(lines: Iterable[bytes], log: Path) -> Iterator[str]:
    """The lines as text. Each is appended to the log as it comes, so that the log can be followed."""
    try:
        with log.open("ab", buffering=0) as file:
            for line in lines:
                file.write(line)
                yield line.decode(errors="replace")
    except OSError as error:
        raise write_failure(log, error) from None


def _cause(output: str) -> str:
    """A rank's own last words, without torchrun's report on the rank's end."""
    if _KILLED in output:
        return "a rank was ended by SIGKILL. If nobody ended it, the machine may have run out of memory."
    output = _TORCHRUN_REPORT.split(output)[0]
    if _REFUSAL in output:
        return output.split(_REFUSAL)[1].strip()
    return "\n" + "\n".join(output.splitlines()[-_LINES_OF_A_CRASH:])
