"""`--quick` leaves out the training jobs. No test is marked by hand: `tests/ranks.py` knows a job by its flags."""

import gc
import os
from pathlib import Path

import pytest

from tests import ranks  # limits threads, which works only before torch is imported

ONLY_JOBS = (
    *("bridge/test_training.py", "calibration/test_training.py", "calibration/test_hosts.py"),
    *("test_old_core.py", "test_published.py", "test_examples.py"),
)
FOLDERS_OF_LONG_TESTS = ("families", "finetune", "floors", "hosts", "engine")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="skip the tests that need a training job")


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would begin with the files of many tests, which are the short ones
    if config.getoption("quick"):
        os.environ[ranks.QUICK] = "1"


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What is imported stays, so looking for garbage in it is wasted time, now and later."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    """Long tests go first, so that the workers end together."""
    folders = [Path(__file__).with_name(name) for name in FOLDERS_OF_LONG_TESTS]
    items.sort(key=lambda item: not any(map(item.path.is_relative_to, folders)))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """These tests do slow work before their job starts."""
    if "oracle" in item.fixturenames or any(map(item.path.match, ONLY_JOBS)):
        ranks.skip_training_if_quick()


@pytest.fixture
def saved(tmp_path):
    def save(content, name="a.yaml"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save
