"""Parity on megatron-core 0.17.1: `pip install --no-deps --target DIR megatron-core==0.17.1`, and name DIR."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

OLD_CORE = os.environ.get("MEGATRON_DHP_OLD_CORE")


@pytest.mark.skipif(not OLD_CORE, reason="MEGATRON_DHP_OLD_CORE names no folder with megatron-core 0.17.1")
def test_training_matches_on_the_oldest_core(tmp_path):
    cases = Path(__file__).with_name("old_core_cases.py")
    result = subprocess.run(  # each job has its own time limit, which begins when its turn comes
        [sys.executable, "-m", "pytest", "-q", "--tb=short", "--disable-warnings", f"--basetemp={tmp_path}", cases],
        env=os.environ | {"PYTHONPATH": os.path.abspath(OLD_CORE), "PYTEST_ADDOPTS": ""},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0 and "3 passed" in result.stdout, result.stdout[-6000:] + result.stderr[-2000:]
