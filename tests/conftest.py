"""`--quick` leaves out the training jobs. No test is marked by hand: `tests/ranks.py` knows a job by its flags."""

import os

import pytest

from tests import ranks  # limits threads, which works only before torch is imported


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="skip the tests that need a training job")


def pytest_configure(config):
    if config.getoption("quick"):
        os.environ[ranks.QUICK] = "1"


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """These tests do slow work before their job starts."""
    if "oracle" in item.fixturenames or item.path.match("bridge/test_training.py") or "old_core" in item.path.name:
        ranks.skip_training_if_quick()
