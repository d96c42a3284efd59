"""The package of docs/families.md, built and installed as its user would, and the parity helper that checks it."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from megatron_dhp import registry
from megatron_dhp.cli import main
from megatron_dhp.demo import parity
from megatron_dhp.demo.tiny import write_tiny_model
from megatron_dhp.errors import DHPError
from megatron_dhp.models.description import ModelDescription
from tests import ranks

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/families.md").read_text()


def test_the_example_package_trains_as_transformers_does(tmp_path):
    ranks.skip_training_if_quick()
    source, site = tmp_path / "source", tmp_path / "site"
    for name, text in re.findall(r"^### `(\S+\.(?:py|toml))`\n.*?^```\w+\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE):
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_text(text)
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", *offline, "--target", site, source], check=True)
    script = (source / "check_llava.py").rename(tmp_path / "check_llava.py")
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(site), str(ROOT)])}
    with ranks.one_job_at_a_time():
        done = subprocess.run(
            [sys.executable, script], cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=900
        )
    assert done.returncode == 0, done.stderr[-3000:]
    assert "StepFigures(tokens=[" in done.stdout


@pytest.mark.parametrize(
    ("fault", "message"),
    [({"tokens": [1, 2, 3]}, "correct the processor"), ({"loss": 6.001}, "first loss"), ({"grad_norm": 2.001}, "norm")],
)
def test_the_parity_helper_names_what_differs(fault, message, checkpoint, monkeypatch):
    figures = parity.StepFigures([5, 6, 7], 6.0, 2.0)
    monkeypatch.setattr(parity, "_in_transformers", lambda *args, **kwargs: figures)
    monkeypatch.setattr(parity, "_in_megatron", lambda *args: figures._replace(**fault))
    with pytest.raises(DHPError, match=message):
        parity.check_parity(checkpoint("llama", False))


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts on the path a package whose entry point names the `FAMILY` of this code."""

    def write(code):
        (tmp_path / "dhp_other.py").write_text(f"from megatron_dhp.registry import Family\n{code}")
        record = tmp_path / "dhp_other-1.0.dist-info"
        record.mkdir()
        (record / "METADATA").write_text("Name: dhp-other\nVersion: 1.0\n")
        (record / "entry_points.txt").write_text("[megatron_dhp.families]\nother = dhp_other:FAMILY\n")
        monkeypatch.syspath_prepend(tmp_path)
        registry.families.cache_clear()

    yield write
    sys.modules.pop("dhp_other", None)
    registry.families.cache_clear()


def test_the_pages_text_family_is_indexed(install, tmp_path, capsys):
    config = write_tiny_model(tmp_path / "model", "llama") / "config.json"
    config.write_text(json.dumps({**json.loads(config.read_text()), "model_type": "mistral", "sliding_window": None}))
    (tmp_path / "train.jsonl").write_text('{"text": "A red ball moves."}\n')
    command = [
        "index",
        f"{tmp_path}/train.jsonl",
        "--hf-model",
        str(config.parent),
        "--index-cache",
        f"{tmp_path}/index",
    ]
    assert main(command) == 2 and "no family trains" in capsys.readouterr().err
    install(re.search(r"```python\n(FAMILY = .*?)```", PAGE, re.DOTALL)[1])
    assert main(command) == 0 and ModelDescription.load(config.parent).family.name == "mistral"
    config.write_text(config.read_text().replace("sliding_window", "left_to_the_default"))
    with pytest.raises(DHPError, match="transformers' defaults, calls for a sliding window"):
        ModelDescription.load(config.parent)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("FAMILY = 3", "dhp_other:FAMILY is of type int"),
        ("import absent_package", "cannot import dhp_other:FAMILY"),
        ("FAMILY = Family(name='mine', model_types=('llama',), decoders=(), processor='')", "both claim"),
    ],
)
def test_a_faulty_registration_is_named(code, message, install):
    install(code)
    with pytest.raises(DHPError, match=message):
        registry.families()
