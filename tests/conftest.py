"""`--quick` leaves out the training jobs. No test is marked by hand: `tests/ranks.py` knows a job by its flags."""

import os

import pytest

from tests import ranks  # limits threads, which works only before torch is imported

ONLY_JOBS = (
    *("bridge/test_training.py", "calibration/test_training.py", "calibration/test_hosts.py"),
    *("test_old_core.py", "test_published.py", "test_examples.py"),
)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="skip the tests that need a training job")


def pytest_configure(config):
    if config.getoption("quick"):
        os.environ[ranks.QUICK] = "1"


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
