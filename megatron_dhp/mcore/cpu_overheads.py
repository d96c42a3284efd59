"""Keeps a CPU rank's core for training: the allocator and gloo would each take a few percent of it."""

import contextlib
import ctypes
import os
import platform
from collections.abc import Callable, Iterator
from typing import Any

from megatron_dhp.mcore.patching import Hook

# With these gloo tells connections apart by rank alone, so each group needs a listener of its own.
_LISTENER_PER_GROUP = ("GLOO_ENABLE_RANK_AS_SEQUENCE_NUMBER", "TORCH_GLOO_LAZY_INIT")
_first_options: dict[int, Any] = {}  # by process, since a fork leaves threads behind


def keep_freed_memory() -> None:
    """Stops glibc from handing memory back, after which each micro-batch would fault its pages in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # the options' numbers in malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(mmap_threshold, 32 << 20)


@contextlib.contextmanager
def _new_threads_wait_their_turn() -> Iterator[None]:
    """Keeps threads made inside from displacing a running one: gloo's would spin on its lock for a time slice."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(AttributeError, OSError):  # only Linux has this policy, and a sandbox may deny it
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _share_gloo_device(initialise: Callable[..., None], group: Any, *args: Any, **kwargs: Any) -> None:
    """Builds all groups on one gloo device. Each has a thread that wakes every 10 ms, and Megatron makes dozens."""
    given = {name for name, value in kwargs.items() if value is not False}
    if len(args) != 3 or given != {"timeout"} or any(map(os.environ.get, _LISTENER_PER_GROUP)):
        initialise(group, *args, **kwargs)
    elif (first := _first_options.get(os.getpid())) is None:
        with _new_threads_wait_their_turn():
            initialise(group, *args, **kwargs)
        _first_options[os.getpid()] = group.options
    else:
        options = type(first)()
        options._devices, options._threads, options._timeout = first._devices, first._threads, kwargs["timeout"]
        initialise(group, *args, options)


GLOO_HOOK = Hook(
    "torch.distributed:ProcessGroupGloo.__init__", _share_gloo_device, "one thread serves all groups", optional=True
)
