"""Finds out which Megatron is there, without importing it: on Ascend, MindSpeed must come first."""

import importlib.util
import runpy
import sys
from pathlib import Path

from megatron_dhp.errors import DHPError

OLDEST_CORE = (0, 17, 1)


def require_megatron() -> tuple[int, int, int]:
    """Return megatron-core's version. A checkout on the path counts, though pip knows nothing of it."""
    spec = importlib.util.find_spec("megatron") and importlib.util.find_spec("megatron.core")
    if spec is None or spec.origin is None:
        raise DHPError(f"Megatron is not installed. {_remedy()}")
    folder = Path(spec.origin).parent
    info = runpy.run_path(str(folder / "package_info.py"))
    version = info["MAJOR"], info["MINOR"], info["PATCH"]
    if version < OLDEST_CORE:
        raise DHPError(f"the megatron-core in {folder} is {dotted(version)}, which is too old. {_remedy()}")
    return version


def require_core(oldest: tuple[int, ...], feature: str) -> None:
    """For a feature that follows plans only through parts of Megatron that older versions lack."""
    if (version := require_megatron()) < oldest:
        raise DHPError(
            f"DHP trains {feature} only on megatron-core {dotted(oldest)} or newer, and this is {dotted(version)}: "
            "upgrade it, or train without DHP."
        )


def dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


def _remedy() -> str:
    oldest = dotted(OLDEST_CORE)
    if sys.version_info >= (3, 12):
        return f"Install {oldest} or newer with `pip install 'megatron-core>={oldest},<0.22'`."
    return (
        f"On Python {dotted(sys.version_info[:2])}, run `pip install --no-deps --ignore-requires-python "
        f"megatron-core=={oldest}`, or put a checkout of Megatron-LM's core_v{oldest} on PYTHONPATH."
    )
