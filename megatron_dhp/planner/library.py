"""Compiles the search. setup.py runs this file on its own, so it imports nothing from the package."""

import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from pathlib import Path

SOURCES = Path(__file__).parent / "search"
# Fused multiply-adds round differently from one processor to the next, and so would change plans.
FLAGS = ["-std=c11", "-O2", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden", "-fPIC", "-shared"]


def library_name() -> str:
    """The compiled file's name. It holds a digest of the sources, so that a stale library is never loaded."""
    digest = hashlib.sha256(" ".join(FLAGS).encode())
    for path in sorted(SOURCES.glob("*.[ch]")):
        digest.update(path.read_bytes())
    return f"search-{platform.system().lower()}-{platform.machine()}-{digest.hexdigest()[:16]}.so"


def build_library(folder: Path) -> Path:
    """Compiles the search into `folder`. Ranks may do so at once: each builds apart, and renames the result."""
    target = folder / library_name()
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        built = Path(scratch, target.name)
        # As one unit, the cost model is inlined into the search's loops.
        unit = "".join(f'#include "{path.name}"\n' for path in sorted(SOURCES.glob("*.c")))
        compiler = shlex.split(os.environ.get("CC") or "cc")
        command = [*compiler, *FLAGS, f"-I{SOURCES}", "-o", str(built), "-x", "c", "-", "-lm"]
        subprocess.run(command, input=unit, text=True, capture_output=True, check=True)
        built.replace(target)
    return target
