"""The recipes inside a built package."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile

from megatron_dhp.recipes.files import shipped_recipes
from tests.cli.test_check import ROOT


def test_a_wheel_built_from_the_source_archive_finds_its_recipes(tmp_path):
    def build(kind, folder):
        code = f"from setuptools import build_meta; build_meta.build_{kind}({str(tmp_path)!r})"
        # A compiler that fails saves compiling the planner's search, which is optional.
        subprocess.run([sys.executable, "-c", code], cwd=folder, env=os.environ | {"CC": "false"}, check=True)

    source = tmp_path / "source"
    for name in ("megatron_dhp", "configs"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__", "*.so"))
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build("sdist", source)
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as archive:
        archive.extractall(tmp_path / "unpacked", filter="data")
    build("wheel", next((tmp_path / "unpacked").iterdir()))
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site := tmp_path / "site")

    code = "from megatron_dhp.recipes.files import shipped_recipes as s; print(*s().values(), sep='\\n')"
    found = subprocess.run([sys.executable, "-c", code], cwd=site, capture_output=True, text=True, check=True)
    assert found.stdout.splitlines() == [str(site / f"megatron_dhp/configs/{name}.yaml") for name in shipped_recipes()]
