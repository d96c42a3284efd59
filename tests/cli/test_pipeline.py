import json
import math
import re
import shlex
import sys
import warnings
from pathlib import Path

import pytest
import yaml

from megatron_dhp.pipeline import parse_problem, plan_pipeline

MANUAL = Path(__file__).parents[2] / "docs" / "pipeline.md"


def test_the_manuals_examples_print_what_it_shows(save, pipeline, capsys):
    manual = MANUAL.read_text()
    for name, text in re.findall(r"```yaml\n# (\S+)\n(.*?)```", manual, re.DOTALL):
        save(name, text)
    shown = re.findall(r"```console\n\$ megatron-dhp pipeline (.*?)\n(.*?)```", manual, re.DOTALL)
    assert len(shown) == 2
    for words, expected in shown:
        assert pipeline(*shlex.split(words)) == expected
    apart = "".join(pipeline(*words.split()) for words in re.findall(r"^megatron-dhp pipeline (.*)", manual, re.M))
    rows = [line.split()[:4] for line in apart.splitlines() if line[:1].isdigit()]
    assert sorted(rows) == [line.split()[:4] for line in shown[0][1].splitlines() if line[:1].isdigit()]
    exec(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1])
    assert "--pipeline-model-parallel-layout" in capsys.readouterr().out


def test_a_case_worked_by_hand(save, pipeline):
    text = """
    micro_batches: 4
    layers:
      - {seconds: 2, output_bytes: 9e9, parameter_bytes: 1e9}
      - {seconds: 1, output_bytes: 1e9, parameter_bytes: 1e9}
      - {seconds: 1, output_bytes: 9e9, parameter_bytes: 1e9}
    sites:
      - {name: a, gpus: 2, bytes_per_second: 1e9, link_to_next: {bytes_per_second: 1e9, latency_seconds: 0.5}}
      - {name: b, gpus: 1, speed: 2, bytes_per_second: 1e9, link_to_next: {bytes_per_second: 1}}
    """
    plan = json.loads(pipeline("plan", save("p.yaml", text), "--json"))
    assert plan["iteration_seconds"] == (4 + 2 - 1) * (3 / 2 + 2 / 4)
    keys = ("site", "first_layer", "last_layer", "replicas", "compute_seconds", "communication_seconds")
    assert [tuple(map(stage.get, keys)) for stage in plan["stages"]] == [("a", 0, 1, 2, 2, 0), ("b", 2, 2, 1, 0.5, 1.5)]
    slow = save("slow.yaml", text.replace("0.5}", "5}"))
    assert "Bottleneck: the link from a to b, into stage 1" in pipeline("plan", slow)


def test_json_and_windows_files_give_the_same_plan(problem, save, pipeline):
    expected = pipeline("plan", save("p.yaml", problem))
    Path("windows.yaml").write_text(yaml.safe_dump(problem), encoding="utf-16", newline="\r\n")
    assert pipeline("plan", "windows.yaml") == expected
    assert pipeline("plan", save("p.json", json.dumps(problem, indent="\t"))) == expected


def test_a_thousand_gpus_in_eight_sites():
    # Nothing costs but compute, so the optimum is known: a stage for each site, sharing the layers equally.
    layer = {"seconds": 1, "output_bytes": 0, "parameter_bytes": 0, "count": 128}
    site = {"gpus": 128, "bytes_per_second": 1, "link_to_next": {"bytes_per_second": 1}}
    sites = [site | {"name": index} for index in range(8)]
    plan = plan_pipeline(parse_problem({"micro_batches": 9, "layers": [layer], "sites": sites}))
    assert plan.iteration_seconds == (9 + 8 - 1) * 16 / 128
    assert [(stage.first_layer, stage.replicas) for stage in plan.stages] == [(16 * i, 128) for i in range(8)]


def test_drawing_keeps_names_as_text(problem, save, pipeline, monkeypatch):
    problem["sites"][0]["name"] = r"$\north$ <b>"
    pipeline("plan", save("p.yaml", problem), "--draw", "plan.svg")
    picture = Path("plan.svg").read_text()
    assert r"$\north$ &lt;b&gt;: 0" in picture and "bottleneck" in picture
    assert "end its name in .png" in pipeline("plan", "p.yaml", "--draw", "plan.doc", status=2)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "megatron-dhp[report]" in pipeline("plan", "p.yaml", "--draw", "plan.png", status=2)


@pytest.mark.parametrize("suffix", ["png", "svg", "pdf"])
def test_a_picture_replaces_only_an_earlier_one(problem, save, pipeline, suffix):
    from matplotlib.figure import Figure

    words, picture = ("plan", save("p.yaml", problem), "--draw", f"plan.{suffix}"), Path(f"plan.{suffix}")
    Figure(figsize=(11, 8.5)).savefig(picture)
    users_own = picture.read_bytes()
    assert "is not a picture of a pipeline" in pipeline(*words, status=2) and picture.read_bytes() == users_own
    Figure(figsize=(11, 1.8 + 0.34 * 3)).savefig(picture, dpi=110)  # unsigned, as release 0.1.0 saved it
    for _ in range(2):
        pipeline(*words)
        assert b"megatron-dhp" in picture.read_bytes()


def test_names_in_any_script_line_up_and_draw_without_missing_glyphs(problem, save, pipeline, caplog):
    problem["sites"][0]["name"], problem["sites"][1]["name"] = "北京", "\U0010fffd"  # no font has the second
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        printed = pipeline("plan", save("p.yaml", problem), "--draw", "plan.svg").splitlines()
    assert printed[1].replace("北京", "wide").index("0-") == printed[0].index("layers")
    assert "site 2: " in Path("plan.svg").read_text()
    assert "findfont" not in caplog.text


def test_the_largest_constants_give_a_finite_time():
    layer = {"seconds": 1e30, "output_bytes": 1e30, "parameter_bytes": 1e30, "count": 4}
    link = {"bytes_per_second": 1e-30, "latency_seconds": 1e30}
    sites = [
        {"name": name, "gpus": 2, "speed": 1e-30, "bytes_per_second": 1e-30, "link_to_next": link} for name in "ab"
    ]
    problem = parse_problem({"micro_batches": 2**31 - 1, "layers": [layer], "sites": sites})
    assert all(math.isfinite(plan_pipeline(problem, megatron=equal).iteration_seconds) for equal in (False, True))


GOOD = """micro_batches: 4
layers:
  - {seconds: 1, output_bytes: 1e6, parameter_bytes: 1e9, count: 6}
sites:
  - name: a
    gpus: 2
    bytes_per_second: 1e10
    link_to_next: {bytes_per_second: 1e9}
  - {name: b, gpus: 1, bytes_per_second: 1e10}
"""


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (GOOD, "", "p.yaml: the problem is empty: give a mapping"),
        ("gpus: 2", "gpu: 2", "p.yaml:6: unknown key 'gpu' in sites[0]; did you mean 'gpus'?"),
        ("gpus: 2", "gpus: 2.5", "p.yaml:6: sites[0].gpus is 2.5: give a whole number"),
        ("gpus: 2", "gpus: true", "p.yaml:6: sites[0].gpus is True"),
        ("gpus: 2", "gpus: 1e9", "from 1 to 65536"),
        ("gpus: 2", f"gpus: {10**99}", "from 1 to 65536"),
        ("seconds: 1", "seconds: 1e300", "from 0 to 1e+30"),
        ("second: 1e10\n", "second: 1e-300\n", "from 1e-30"),
        (
            "count: 6}\nsites:\n  - name: a\n    gpus: 2",
            "count: 999}\nsites:\n  - name: a\n    gpus: 999",
            "limit of 4 GB",
        ),
        (
            "count: 6}\nsites:\n  - name: a\n    gpus: 2",
            "count: 4000}\nsites:\n  - name: a\n    gpus: 200",
            "comparisons",
        ),
        ("sites:\n", "sites:\n" + "  - a\n" * 300, "a list of 1 to 256 sites"),
        ("seconds: 1", "seconds: .nan", "p.yaml:3: layers[0].seconds is nan"),
        ("seconds: 1", "seconds: -1", "p.yaml:3: layers[0].seconds is -1"),
        ("seconds: 1", "seconds: 12ms", "is '12ms': give a number"),
        ("seconds: 1, ", "", "p.yaml:3: layers[0] lacks seconds"),
        ("count: 6", "count: 1e9", "more than 4096 layers"),
        ("second: 1e9", "second: 0", "p.yaml:8: sites[0].link_to_next.bytes_per_second is 0: give a number from 1e-30"),
        ("    link_to_next: {bytes_per_second: 1e9}\n", "", "p.yaml:5: sites[0] lacks link_to_next"),
        ("name: b", "name: a", "two sites are named 'a'"),
        ("name: b", "name: no", "in quotes"),
        ("batches: 4", "batches: 0", "p.yaml:1: micro_batches is 0"),
        ("micro", "version: 2\nmicro", "reads version 1"),
        ("micro", "pre_partition: {overlap: 1, shares: [1]}\nmicro", "a list of 2 numbers"),
    ],
)
def test_bad_input_names_the_place(save, pipeline, old, new, message):
    assert message in pipeline("plan", save("p.yaml", GOOD.replace(old, new)), status=2)


@pytest.mark.parametrize(
    ("changes", "memory", "message"),
    [
        ({"stages": 1}, None, "each of the 2 sites needs one: 1 too few"),
        ({"stages": 8}, None, "the model has 6: 2 too few"),
        ({"stages": 5}, None, "can hold only 3: 2 too many"),
        ({"replicas": 3}, None, "site 'a' has 2 GPUs: 1 too few"),
        ({"min_first_stage_layers": 6}, None, "at least 7 layers (the first needs 6), but the model has 6: 1 too few"),
        ({"min_first_stage_layers": 5, "pre_partition": {"overlap": 0}}, None, "overlap is 0 and must be at least 1"),
        ({}, 1.75e9, "250 MB over, where layers 4-5 need 2 GB and a GPU of site 'b' has 1.75 GB"),
        (
            {"stages": 2},
            2e9,
            "1 GB over, where layers 3-5 need 3 GB and a GPU of site 'b' has 2 GB; add memory or raise",
        ),
    ],
)
def test_an_impossible_problem_says_which_limit_fails_and_by_how_much(save, pipeline, changes, memory, message):
    problem = yaml.safe_load(GOOD) | changes
    for site in problem["sites"]:
        site["memory_bytes"] = memory
    assert message in pipeline("plan", save("p.yaml", problem), status=2)


def test_memory_that_is_exactly_enough_fits():
    problem = yaml.safe_load(GOOD)
    for site in problem["sites"]:
        site["memory_bytes"] = 2e9
    assert [stage.memory_bytes for stage in plan_pipeline(parse_problem(problem)).stages] == [2e9] * 3
