"""Bridge is imported once, in a process of its own, and every rank is forked from there."""

import importlib
import importlib.metadata
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests import ranks


def prepare():
    importlib.import_module("tests.hosts.bridge.stand_ins").import_bridge()
    ranks._CONTEXT = multiprocessing.get_context("fork")


def launch(name, count, args):
    module, function = name.split(".")
    job = getattr(importlib.import_module(f"tests.hosts.bridge.{module}"), function)
    return ranks.launch(job, count, *args, timeout=120, grace=25)


class Host:
    """Functions are named as "module.function" of this folder, since pytest's process cannot import them."""

    def __init__(self, executor):
        self.executor = executor

    def launch(self, name, count, *args):
        return self.executor.submit(launch, name, count, args).result()

    def run(self, name, count, *args):
        outcomes = self.launch(name, count, *args)
        failures = [f"--- rank {r}\n{o.output[-300:]}\n...{o.error[-1500:]}" for r, o in enumerate(outcomes) if o.error]
        assert not failures, failures[0] + "".join(f"\n{failure[-300:]}" for failure in failures[1:])
        return outcomes


@pytest.fixture(scope="session")
def bridge():
    if not os.environ.get("MEGATRON_DHP_BRIDGE_SITE") and not [
        *importlib.metadata.distributions(name="megatron-bridge")
    ]:
        pytest.skip("Megatron-Bridge is not installed: see tests/hosts/bridge/requirements.txt")
    with ProcessPoolExecutor(1, ranks._CONTEXT) as executor:
        executor.submit(prepare).result()
        yield Host(executor)
