"""Run a function on several ranks. They are forked from one process that has done the slow imports."""

import fcntl
import multiprocessing
import os
import pickle
import re
import sys
import tempfile
import time
import traceback
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from multiprocessing.connection import wait
from pathlib import Path

import pytest

os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false", GLOO_SOCKET_IFNAME="lo")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # else older releases of torch start a pool of compilers
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.preload"])


@dataclass
class Outcome:
    """How one rank ended."""

    value: object = None
    error: str | None = None
    output: str = ""


QUICK = "MEGATRON_DHP_QUICK_TESTS"  # the variable that `pytest --quick` sets
_TRAINING_FLAGS = re.compile(r"--(lr|dhp-cpu)\b")


def skip_training_if_quick():
    if os.environ.get(QUICK):
        pytest.skip("--quick runs no training job")


def one_job_at_a_time():
    """For a training job that starts its own ranks. Begin its time limit inside."""
    skip_training_if_quick()
    return _turn()


@contextmanager
def _turn():
    """Small machines cannot hold two jobs of several ranks, so parallel test sessions take turns."""
    with open(Path(tempfile.gettempdir(), "megatron-dhp-ranks.lock"), "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _rank_main(call, environment, stem):
    function, args = pickle.loads(call)
    os.environ.update(environment)
    log = os.open(f"{stem}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    try:
        outcome = Outcome(value=function(*args))
    except BaseException:
        outcome = Outcome(error=traceback.format_exc())
    Path(f"{stem}.result").write_bytes(pickle.dumps(outcome))
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(int(outcome.error is not None))


@cache
def _wait_for_imports():
    """So that they take up neither a job's turn nor its time limit."""
    process = _CONTEXT.Process()
    process.start()
    process.join()


def launch(function, ranks, *args, timeout=180, grace=10):
    """Every rank's `Outcome`, under torchrun's environment variables. Ranks get `grace` seconds after a failure."""
    from megatron_dhp.local_ranks import reserved_port  # it imports torch, which must follow the variables above

    if _TRAINING_FLAGS.search(" ".join(map(str, args))):
        skip_training_if_quick()
    _wait_for_imports()
    with _turn() if ranks > 1 else nullcontext(), tempfile.TemporaryDirectory() as folder, reserved_port() as port:
        shared = dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, WORLD_SIZE=ranks, LOCAL_WORLD_SIZE=ranks)
        stems = [f"{folder}/{rank}" for rank in range(ranks)]
        call, processes = pickle.dumps((function, args)), []  # multiprocessing would keep a file open for each tensor
        for rank, stem in enumerate(stems):
            environment = {k: str(v) for k, v in dict(shared, RANK=rank, LOCAL_RANK=rank).items()}
            processes.append(_CONTEXT.Process(target=_rank_main, args=(call, environment, stem)))
            processes[-1].start()
        try:
            _await_end(processes, timeout, grace)
        finally:
            for process in processes:
                process.kill()
                process.join()
        return [_outcome(stem, process) for stem, process in zip(stems, processes, strict=True)]


def _await_end(processes, timeout, grace):
    """Time in which a rank waits for a core does not count, so a busy machine is not taken for a hang."""
    start, starved, elapsed = time.monotonic(), 0, 0
    while (alive := [process for process in processes if process.is_alive()]) and elapsed < timeout:
        starved = max(starved, *map(_seconds_without_a_core, alive))
        wait([process.sentinel for process in alive], 0.5)
        elapsed = time.monotonic() - start - starved
        if any(process.exitcode for process in processes):
            timeout = min(timeout, elapsed + grace)


def _seconds_without_a_core(process):
    try:
        return int(Path(f"/proc/{process.pid}/schedstat").read_text().split()[1]) / 1e9
    except OSError:  # it has just ended, or the kernel keeps no such count
        return 0


def _outcome(stem, process):
    result, log = Path(f"{stem}.result"), Path(f"{stem}.log")
    ended = Outcome(error=f"no result: it hung or died (exit code {process.exitcode})")
    outcome = pickle.loads(result.read_bytes()) if result.exists() else ended
    outcome.output = log.read_text(errors="replace") if log.exists() else ""
    return outcome


def run(function, ranks, *args, timeout=180):
    """What `function(*args)` returned on each rank. It must be importable, and set up torch.distributed itself."""
    outcomes = launch(function, ranks, *args, timeout=timeout, grace=2)
    failures = [f"--- rank {r}\n{o.output[-1500:]}\n{o.error}" for r, o in enumerate(outcomes) if o.error]
    assert not failures, "\n".join(failures)
    return [outcome.value for outcome in outcomes]
