"""What release 0.1.0 (commit 47e8978) stored opens whole. `expected.json` has what that release got from the files.

They are never written again: a new format gets new files beside them.
"""

import dataclasses
import importlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml

from megatron_dhp import pipeline, planner
from tests.hosts.bridge.conftest import bridge  # noqa: F401
from tests.released import runs
from tests.released.runs import FAMILIES, FILES, NORTH, SOUTH, command, train

EXPECTED = json.loads((FILES / "expected.json").read_text())


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    """Every test works in a copy of the files."""
    shutil.copytree(FILES, tmp_path, dirs_exist_ok=True)
    shutil.unpack_archive(FILES / "checkpoints.tar.xz", tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def read(name):
    return json.loads(Path(name).read_text())


@pytest.mark.parametrize("family", FAMILIES)
def test_a_checkpoint_resumes_under_its_recipe(family):
    """The second step shows the optimizer's state. The profile was made for the first family."""
    profile = "--dhp-profile profile.json" if family == FAMILIES[0] else ""
    steps, output = train("megatron_dhp.pretrain_vlm", f"{runs.vlm_flags(family)} --load {family}-checkpoint {profile}")
    np.testing.assert_allclose(steps, EXPECTED[family]["steps"], rtol=1e-4)
    assert "other data" not in output
    if profile:
        planned_by = json.loads(Path("trained.jsonl").read_text().splitlines()[0])["problem"]["cost"]
        times = read("profile.json")["cost"]
        del times["tokens_per_patch"]  # a CPU measures no memory, so that charge is always the estimate
        assert planned_by.items() >= times.items()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_checkpoint_exports_the_same_weights(family):
    command(f"export {family}-checkpoint --output exported --dtype float32")
    assert runs.weights_digest("exported") == EXPECTED[family]["export"]


def test_a_loader_resumes_past_the_items_that_its_note_names():
    assert read("counting-loader/iter_0000003/dhp_loader.json")["skip"] > 0
    steps, _ = train("megatron_dhp.launch", runs.RESUME_COUNTING)
    np.testing.assert_allclose(steps, EXPECTED["counting"], rtol=1e-4)


@pytest.mark.parametrize("writable", [True, False])
def test_an_index_is_built_again(writable, monkeypatch, tmp_path):
    """That release counted no supervised tokens, and passed over keys that change a sample."""
    from megatron_dhp.data.corpus import open_corpus
    from megatron_dhp.data.processors import load_processor
    from megatron_dhp.data.settings import DataSettings
    from tests.data.helpers import deny_writing

    def indexes():
        return {path: (path.stat().st_ino, path.read_bytes()) for path in Path().glob("**/*.index")}

    for decoder, version in EXPECTED["index"]["decoders"].items():  # other versions would rightly build it again
        monkeypatch.setattr(importlib.import_module(decoder), "__version__", version)
    runs.fix_times_and_modes("data")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "own"))
    if not writable:
        deny_writing("index", monkeypatch)
    before = indexes()
    command(runs.INDEX)
    settings = DataSettings(index_cache="index")
    corpus = open_corpus([(1.0, runs.INDEXED_MANIFEST)], load_processor("qwen3_vl", settings), settings)
    batch = corpus.order(0, 6, seed=1)
    assert corpus.sizes(batch).tolist() == EXPECTED["index"]["sizes"]
    for number, (tokens, _, _) in zip(batch, EXPECTED["index"]["sizes"], strict=True):
        sample = corpus.sample(number)
        assert len(sample.tokens) == tokens
        assert corpus.size_table([number])[0].supervised_tokens == sample.supervised.sum()
        assert len(corpus.decode(number, range(len(sample.frames)))) == len(sample.frames)
    assert len(before) == 1 and len(indexes()) == 2 - writable and (before.items() <= indexes().items()) != writable
    digests = [json.loads(data.splitlines()[1])["digest"] for _, data in (*before.values(), *indexes().values())]
    assert len(set(digests)) == 1  # by which a resumed job knows its data


def test_simulate_takes_lengths_from_an_index_and_costs_from_a_profile():
    (index,) = Path("index").glob("*.index")
    job = "--model qwen3_vl --world-size 1 --global-batch-size 6 --max-tokens-per-rank 1k --steps 1"
    result = json.loads(command(f"simulate {index} --profile profile.json {job} --skip-megatron --json"))
    assert result["problem"]["cost"]["seconds_per_token"] == read("profile.json")["cost"]["seconds_per_token"]


def test_a_plan_suits_its_problem_and_keeps_its_predicted_time():
    command("plan problem.json --output again.json")
    fields = read("problem.json")
    steps, problem = fields.pop("steps"), planner.Problem.from_json(fields)
    for sizes, old, new in zip(steps, read("plans.json")["steps"], read("again.json")["steps"], strict=True):
        sizes, plan = [planner.SampleSize(*size) for size in sizes], planner.Plan.from_json(old["micro_batches"])
        planner.check_plan(problem, sizes, plan)
        assert plan.to_json() == old["micro_batches"] == new["micro_batches"]
        assert planner.step_seconds(problem, sizes, plan) == pytest.approx(old["predicted_seconds"])
        assert new["bound_seconds"] == pytest.approx(old["bound_seconds"])


def test_a_step_log_is_reported_and_can_be_planned_again():
    command("report steps.jsonl --output report.png")
    assert Path("report.png").read_bytes().startswith(b"\x89PNG")
    for step in map(json.loads, Path("steps.jsonl").read_text().splitlines()):
        problem, sizes = planner.Problem.from_json(step["problem"]), np.array(step["sizes"])
        stored = step["problem"]
        assert problem.cost.to_json().items() >= stored.pop("cost").items()
        assert problem.to_json().items() >= stored.items()
        planner.check_plan(problem, sizes, planner.solve(problem, sizes, step["solver"]))


def test_a_recipe_passes_the_check():
    assert "--dhp" in command("check --world-size 2 --dhp-config recipe.yaml")


def bridge_section(path):
    from megatron_dhp.bridge import load_config

    config = load_config(path)
    return dataclasses.asdict(config.dhp), config.model.num_layers


def test_a_saved_bridge_config_loads_with_its_section(bridge, tmp_path):  # noqa: F811
    saved = yaml.safe_load(Path("run_config.yaml").read_text())
    assert saved["dhp"].pop("_target_") == "megatron_dhp.hosts.bridge.container.DHPSection"
    outcome = bridge.executor.submit(runs.ranks.run, bridge_section, 1, str(tmp_path / "run_config.yaml"))
    [(section, layers)] = outcome.result()
    assert section.items() >= saved["dhp"].items() and layers == saved["model"]["num_layers"]


def test_a_pipeline_problem_has_the_same_plan():
    assert json.loads(command("pipeline plan pipeline/problem.yaml --json")) == read("pipeline/plan.json")
    assert pipeline.plan_pipeline(pipeline.load_problem("pipeline/problem.yaml")).to_json() == read(
        "pipeline/plan.json"
    )


def test_sites_go_on_from_stored_messages():
    """Sites upgrade at different times, so each message meets an answer of the other release."""
    summary = "--summary pipeline/to-south.json"
    command(f"pipeline forward {SOUTH} {summary} -o best.json")
    assert read("best.json") == read("pipeline/best.json")
    south = command(f"pipeline backtrack {SOUTH} {summary} --cut pipeline/best.json -o to-north.json --json")
    north = command(f"pipeline backtrack {NORTH} --cut pipeline/to-north.json --json")
    stages = read("pipeline/plan.json")["stages"]
    stages[1]["communication_seconds"] = None  # of the link into the south, which only the north knows
    assert json.loads(north)["stages"] + json.loads(south)["stages"] == stages
