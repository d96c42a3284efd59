import hashlib
import json
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from megatron_dhp import DHPError
from megatron_dhp.pipeline import parse_problem, plan_pipeline
from tests.pipeline.oracle import random_problem


def shared_part(problem):
    return problem | {"sites": [site["name"] for site in problem["sites"]]}


def steps(problem):
    """Each command of the exchange, in order: the site, its words, and the messages that it reads."""
    names = [site["name"] for site in problem["sites"]]
    for step, order in (("forward", range(len(names))), ("backtrack", reversed(range(len(names))))):
        for index in order:
            name, last = names[index], index == len(names) - 1
            inputs = {"--summary": f"{name}.summary"} if index else {}
            if step == "forward":
                rest = ["-o", f"{name}.cut" if last else f"{names[index + 1]}.summary"]
            else:
                inputs["--cut"] = f"{name}.cut"
                rest = ["--json", *(["-o", f"{names[index - 1]}.cut"] if index else [])]
            words = [step, "--model", "model.yaml", "--site", f"{name}.yaml", *sum(inputs.items(), ()), *rest]
            yield name, words, list(inputs.values())


@pytest.fixture
def exchange(save, pipeline):
    def run(problem):
        save("model.yaml", shared_part(problem))
        for site in problem["sites"]:
            save(f"{site['name']}.yaml", site)
        printed = [pipeline(*words) for _, words, _ in steps(problem)]
        return [json.loads(text) for text in printed[len(problem["sites"]) :]][::-1]

    return run


def placement(stages):
    return [(stage["site"], stage["first_layer"], stage["last_layer"], stage["replicas"]) for stage in stages]


def test_sites_apart_find_the_plan_of_one_process(exchange):
    solved = 0
    for seed in range(30):
        problem = random_problem(random.Random(seed), 10, 4, 6)
        if seed % 3 == 1:
            problem["replicas"] = 1 + seed % 2
        if seed % 5 == 1:
            problem["pre_partition"] = {"overlap": 1, "shares": [site["gpus"] for site in problem["sites"]]}
        try:
            whole = plan_pipeline(parse_problem(problem)).to_json()
        except DHPError:
            with pytest.raises(AssertionError, match=r"too few|too many| over, |must be at least"):
                exchange(problem)
            continue
        parts = exchange(problem)
        assert placement(stage for part in parts for stage in part["stages"]) == placement(whole["stages"])
        assert {part["iteration_seconds"] for part in parts} == {whole["iteration_seconds"]}
        assert parts[0].get("megatron") == whole.get("megatron")
        solved += 1
    assert solved > 12


def test_each_site_runs_in_its_own_process_and_folder_without_torch(problem, tmp_path):
    program = "import sys; from megatron_dhp.cli import main; sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    sites, post, stages = {site["name"]: site for site in problem["sites"]}, {}, []
    for number, (name, words, messages) in enumerate(steps(problem)):
        folder = tmp_path / str(number)
        folder.mkdir()
        (folder / "model.yaml").write_text(yaml.safe_dump(shared_part(problem)))
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(sites[name]))
        for message in messages:
            (folder / message).write_bytes(post[message])
        command = [sys.executable, "-c", program, "pipeline", *words]
        done = subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, timeout=60)
        post |= {path.name: path.read_bytes() for path in folder.iterdir() if path.suffix != ".yaml"}
        if words[0] == "backtrack":
            stages = json.loads(done.stdout)["stages"] + stages
    assert placement(stages) == placement(plan_pipeline(parse_problem(problem)).to_json()["stages"])


def messages():
    return {path.name: path.read_text() for path in Path().iterdir() if path.suffix in (".summary", ".cut")}


def test_messages_hold_no_gpu_count_bandwidth_or_topology(problem, exchange):
    for site, gpus in zip(problem["sites"], (37, 23, 41), strict=True):
        site |= {"gpus": gpus, "speed": site["speed"] * 1.01, "memory_bytes": 7.7e10}
    exchange(problem)

    def numbers(value):
        if isinstance(value, dict | list):
            return {n for item in (value.values() if isinstance(value, dict) else value) for n in numbers(item)}
        return {value} if isinstance(value, int | float) else set()

    envelope = {"version", "kind", "model", "from", "to", "checksum"}
    cut = {"answers", "stages", "layers", "total_stages", "bottleneck_seconds", "later_stages"}
    assert len(messages()) == 5
    for name, text in messages().items():
        message = json.loads(text)
        assert set(message) == envelope | ({"seconds"} if name.endswith(".summary") else cut)
        assert not message.get("later_stages") and message.pop("version") == 1
        assert not numbers(message) & numbers(problem["sites"])
        assert len(text) < 3000


def test_different_hardware_can_send_the_very_same_bytes(problem, exchange):
    # Where the link out is what limits a site, nothing at all of its inside shows.
    problem["sites"][0] |= {"gpus": 40, "link_to_next": {"bytes_per_second": 1e8}}
    problem["layers"] = [layer | {"seconds": 0.01} for layer in problem["layers"]]
    exchange(problem)
    before = messages()
    problem["sites"][0] |= {"gpus": 12, "speed": 0.5, "bytes_per_second": 9e9, "memory_bytes": 8e10}
    exchange(problem)
    assert messages() == before


def resealed(name, **changes):
    """Changes a message and gives it a checksum that matches."""
    message = json.loads(Path(name).read_text()) | changes
    del message["checksum"]
    checksum = hashlib.sha256(json.dumps(message, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
    Path(name).write_text(json.dumps(message | {"checksum": checksum}))


def edited(name, old, new):
    text = Path(name).read_text()
    assert old in text
    Path(name).write_text(text.replace(old, new, 1))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: edited("south.summary", "[[0.", "[[1."), "corrupt: its checksum"),
        (lambda: edited("south.summary", "]]", ""), "not valid JSON"),
        (lambda: edited("south.cut", '"layers":', '"layers":1'), "corrupt: its checksum"),
        (lambda: Path("south.summary").write_text("[]"), "not a pipeline message"),
        (lambda: resealed("south.summary", version=2), "version 2"),
        (lambda: resealed("south.summary", seconds=[[0.1]]), "corrupt: seconds"),
        (lambda: resealed("south.summary", seconds=[[float("nan")] * 12]), "corrupt: seconds"),
        (lambda: resealed("south.cut", layers=99), "corrupt: layers"),
        (lambda: resealed("south.cut", later_stages=[["east", 1]]), "corrupt: later_stages"),
        (lambda: resealed("south.cut", bottleneck_seconds=1e-9), "did not offer"),
        (lambda: Path("east.summary").replace("south.summary"), "out of order.*from 'north' to 'south'"),
        (lambda: Path("east.cut").replace("south.cut"), "out of order.*from 'east' to 'south'"),
        (lambda: Path("east.summary").replace("south.cut"), "out of order: it is a summary"),
        (lambda: edited("model.yaml", "seconds: 0.1\n", "seconds: 0.2\n"), "another model"),
        (lambda: edited("model.yaml", "micro_batches: 32", "micro_batches: 33"), "another model"),
        (lambda: edited("south.yaml", "gpus: 4", "gpus: 5"), "stale"),
        (lambda: edited("south.yaml", "name: south", "name: west"), "one of the model file's sites"),
    ],
)
def test_bad_messages_are_refused_and_nothing_is_written(problem, exchange, pipeline, damage, message):
    exchange(problem)
    Path("north.cut").unlink()
    damage()
    words = next(words for name, words, _ in steps(problem) if (name, words[0]) == ("south", "backtrack"))
    assert re.search(message, pipeline(*words, status=2))
    assert not Path("north.cut").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("forward --site south.yaml -o x", "give --summary"),
        ("forward --site north.yaml --summary south.summary -o x", "is the first"),
        ("forward --site south.yaml --summary south.summary -o south.summary", "would overwrite"),
        ("forward --site north.yaml -o south.yaml", "is not a megatron-dhp pipeline summary"),
        ("forward --site north.yaml -o model.yaml", "is left alone"),
        ("forward --site north.yaml -o south.cut", "is left alone"),
        ("backtrack --site south.yaml --summary south.summary --cut south.cut -o south.cut", "would overwrite"),
        ("backtrack --site south.yaml --summary south.summary --cut south.cut", "give --output"),
        ("backtrack --site north.yaml --cut north.cut -o x", "drop --output"),
    ],
)
def test_wrong_steps_are_refused(problem, exchange, pipeline, words, message):
    exchange(problem)
    assert message in pipeline(*words.split(), "--model", "model.yaml", status=2)


def test_a_message_survives_being_reformatted_on_its_way(problem, exchange, pipeline):
    expected = exchange(problem)[0]
    text = json.dumps(json.loads(Path("north.cut").read_text()), indent=2, sort_keys=True)
    Path("north.cut").write_text(text, encoding="utf-16", newline="\r\n")
    assert json.loads(pipeline(*list(steps(problem))[-1][1])) == expected
