"""Starts jobs as far as Megatron's checks of their flags: `python -m tests.floors.start_jobs JOBS.json [CORE]...`.

Each CORE is a folder with another megatron-core. Prints, for the installed one and each of those, what every job got.
"""

import contextlib
import gc
import importlib
import inspect
import json
import multiprocessing
import os
import runpy
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace

import torch

import megatron_dhp

ALIKE_ON_EVERY_CORE = (  # and slow to import
    "pytest",
    "torch._dynamo",
    "torch._inductor.compile_fx",
    "transformers.models.internvl.modeling_internvl",
    "transformers.models.qwen3_vl.modeling_qwen3_vl",
    "megatron_dhp.data.corpus_steps",
)


class Accepted(BaseException):
    """Carries the checked arguments past every handler of errors."""


def in_a_fork(function, *args):
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def call():
        try:
            sender.send(function(*args))
        except BaseException:
            sender.send({"error": traceback.format_exc()})

    process = multiprocessing.get_context("fork").Process(target=call)
    process.start()
    sender.close()
    result = receiver.recv()
    process.join()
    return result


def start(job):
    from megatron.training import arguments, ft_integration, initialize, inprocess_restart

    validate_args = arguments.validate_args

    def validate_and_stop(args, *rest, **kwargs):
        validate_args(args, *rest, **kwargs)
        # These two parse the command line once more, without the script's own flags.
        inprocess_restart.maybe_wrap_for_inprocess_restart(print)
        if not inspect.signature(ft_integration.setup).parameters:
            ft_integration.setup()
        raise Accepted(args)

    validate_and_stop.__wrapped__ = validate_args
    for module in (arguments, initialize):
        if hasattr(module, "validate_args"):
            module.validate_args = validate_and_stop
    torch.cuda.get_device_properties = lambda device: SimpleNamespace(major=9, minor=0)
    os.environ.update(WORLD_SIZE=str(job["ranks"]), RANK="0")
    sys.argv = job["words"]
    try:
        runpy.run_module(job["words"][0], run_name="__main__")
    except Accepted as accepted:
        names = ("data_path", "lr", "global_batch_size", "world_size", "dhp")
        return {name: getattr(accepted.args[0], name) for name in names}


def start_all(core, jobs):
    sys.path[:0] = [core] if core else []
    for module in ("tests.preload", "megatron.training.training"):
        importlib.import_module(module)
    megatron_dhp.install()
    version = sys.modules["megatron.core.package_info"].__shortversion__
    return {version: {name: in_a_fork(start, job) for name, job in jobs.items()}}


def main(file, *cores):
    gc.disable()
    for module in ALIKE_ON_EVERY_CORE:
        importlib.import_module(module)
    jobs, results = json.loads(Path(file).read_text()), {}
    with contextlib.redirect_stdout(sys.stderr):
        for core in (None, *cores):
            results |= in_a_fork(start_all, core, jobs)
    print(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
